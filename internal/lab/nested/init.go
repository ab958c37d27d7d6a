package nested

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/guest/agent"
	"github.com/torpor/torpor/internal/host/sandbox"
)

const (
	shareOptions = "trans=virtio,version=9p2000.L,msize=512000"
	// scratchDir is where the scratch disk is mounted. It hides nothing that a command needs from this machine.
	scratchDir = "/run"
	kvmGroup   = 36
)

// IsInit reports whether this program was started as the emulated host's first process.
func IsInit() bool { return os.Getpid() == 1 && os.Args[0] == "/init" }

// Init runs the command inside the emulated host, and then shuts the host down.
func Init() {
	if err := runJob(); err != nil {
		fmt.Println("the emulated host failed:", err)
	}
	_ = unix.IoctlSetInt(1, unix.TCSBRK, 1) // Wait until the console has sent all output.
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1)
}

func runJob() error {
	if err := agent.PrepareKernel(); err != nil {
		return err
	}
	if err := agent.SwitchRoot("root", "9p", unix.MS_RDONLY, shareOptions+",cache=loose"); err != nil {
		return err
	}
	shared := filepath.Join(scratchDir, "job")
	err := errors.Join(
		unix.Mount("/dev/vda", scratchDir, "ext4", 0, "noinit_itable"),
		unix.Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, ""),
		// udev gives the device to a group on a real host.
		os.Chown("/dev/kvm", 0, kvmGroup), os.Chmod("/dev/kvm", 0o660),
		os.Mkdir(shared, 0o700),
		unix.Mount("job", shared, "9p", 0, shareOptions))
	if err != nil {
		return err
	}
	j, err := durable.Read[job](filepath.Join(shared, jobFile), jobVersion)
	if err == nil && j.Out != "" {
		err = unix.Mount("out", j.Out, "9p", 0, shareOptions)
	}
	if err != nil {
		return err
	}
	// The console's output ends up in a pipe or a file, so turn off the carriage returns.
	if modes, err := unix.IoctlGetTermios(1, unix.TCGETS); err == nil {
		modes.Oflag &^= unix.OPOST
		_ = unix.IoctlSetTermios(1, unix.TCSETS, modes)
	}

	for _, entry := range append(j.Env, "TMPDIR="+scratchDir, Variable+"=1") {
		name, value, _ := strings.Cut(entry, "=")
		err = errors.Join(err, os.Setenv(name, value))
	}
	if err := errors.Join(err, os.Chdir(j.Dir)); err != nil {
		return err
	}
	cmd := exec.CommandContext(context.Background(), j.Command[0], j.Command[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return os.WriteFile(filepath.Join(shared, codeFile), []byte(strconv.Itoa(sandbox.ExitCode(cmd.Run()))), 0o600)
}
