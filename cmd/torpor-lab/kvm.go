package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/hypervisor/accel"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/nested"
	"github.com/torpor/torpor/internal/lab/tools"
	"github.com/torpor/torpor/vm/qemu"
)

func withKVMCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "with-kvm -- CMD...",
		Short: "Run a command here if KVM works, and otherwise in an emulated host where it does",
		Args:  cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, command []string) error {
			cache, err := lab.Install(cmd.Context(), os.Stdout)
			if err != nil {
				return err
			}
			program, err := exec.LookPath(command[0])
			if err != nil {
				return err
			}
			verdict, err := probeKVM(cmd.Context(), cache)
			if err != nil {
				return err
			}
			if verdict.KVM {
				return syscall.Exec(program, command, os.Environ())
			}
			fmt.Printf("Running in an emulated AMD host, because %s.\n", verdict.Reason)
			code, err := nested.Run(cmd.Context(), cache, command, os.Stdout)
			if code != 0 {
				os.Exit(code)
			}
			return err
		},
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

// probeKVM boots a test guest to find out whether KVM works. The verdict is kept until this machine reboots.
func probeKVM(ctx context.Context, cache tools.Cache) (verdict accel.Verdict, err error) {
	self, err := os.Executable()
	if err != nil {
		return verdict, err
	}
	probe := accel.Probe{Dir: filepath.Join(string(cache), "probe"), Log: slog.Default()}
	from := bootfiles.Sources{Init: filepath.Join(filepath.Dir(self), "torpor-guest")}
	from.Kernel, err = cache.Kernel()
	if err != nil {
		return verdict, err
	}
	probe.Files, err = bootfiles.Build(from, filepath.Join(probe.Dir, "boot"))
	if err != nil {
		return verdict, err
	}
	probe.KVM, err = qemu.New(ctx, qemu.Program, qemu.KVM)
	if err != nil {
		return verdict, err
	}
	probe.Emulated, err = qemu.New(ctx, qemu.Program, qemu.TCG)
	if err != nil {
		return verdict, err
	}
	return probe.Run(ctx)
}
