// Package nested runs a command inside an emulated AMD host. KVM works there,
// even on a machine where it does not, because QEMU emulates the virtualization extensions.
//
// The emulated host sees this machine's files read-only, and has no network. Its only
// writable place is a scratch disk at TMPDIR.
package nested

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/lab/tools"
)

const (
	// Variable is set inside the emulated host. It tells a command that it may change the host's kernel settings.
	Variable = "TORPOR_EMULATED_HOST"
	// OutVariable names a directory of this machine that the command may write to.
	OutVariable = "TORPOR_EMULATED_OUT"

	memory      = "6G"
	scratchSize = 32 << 30
	jobFile     = "job.json"
	jobVersion  = 1
	codeFile    = "exit-code"
)

// drivers are the kernel modules that are loaded at boot, because the emulated host cannot load any later.
var drivers = []string{
	"kvm_amd", "9pnet_virtio", "9p", "tun", "bridge", "veth",
	"nf_tables", "nft_reject_ipv4", "nft_chain_nat", "nft_masq", "sch_ingress", "sch_tbf", "cls_bpf",
	// NetworkPolicies, bandwidth and kube-proxy need these.
	"br_netfilter", "nft_ct", "nf_conntrack_netlink", "ifb", "cls_u32", "act_mirred", "nft_nat", "nft_numgen", "nft_fib_ipv4", "nft_fib_ipv6", "nft_reject_ipv6",
	// The test of the package installs it on an overlay.
	"overlay",
	// The pager needs this.
	"fuse",
}

type job struct {
	Version int      `json:"version"`
	Command []string `json:"command"`
	Env     []string `json:"env"`
	Dir     string   `json:"dir"`
	Out     string   `json:"out"`
}

// Run boots the emulated host, runs the command in it, and returns the command's exit code.
// The calling program is also the host's first process, so its main must call Init if IsInit is true.
func Run(ctx context.Context, cache tools.Cache, command []string, out io.Writer) (int, error) {
	kernel, err := cache.HostKernel(ctx, out)
	if err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("/var/tmp", "torpor-host-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)

	from := bootfiles.Sources{Kernel: kernel, Init: "/proc/self/exe"}
	for _, name := range drivers {
		from.Drivers = append(from.Drivers, bootfiles.Driver{Name: name})
	}
	files, err := bootfiles.Build(from, filepath.Join(dir, "boot"))
	if err != nil {
		return 0, err
	}
	j := job{Version: jobVersion, Command: command, Env: os.Environ(), Out: os.Getenv(OutVariable)}
	shared := filepath.Join(dir, "job")
	scratch := filepath.Join(dir, "scratch")
	j.Dir, err = os.Getwd()
	err = errors.Join(err,
		os.Mkdir(shared, 0o700),
		durable.Write(filepath.Join(shared, jobFile), j),
		sparse.Create(scratch, scratchSize, func(*os.File) error { return nil }),
		exec.CommandContext(ctx, "mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard", scratch).Run())
	if err != nil {
		return 0, fmt.Errorf("prepare the emulated host: %w", err)
	}

	cmd := exec.CommandContext(ctx, "qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		// The host has one processor. With two, QEMU before 8.1 can run stale code while the kernel patches
		// itself, which it does whenever a first VM starts, and the host panics.
		"-machine", "q35", "-accel", "tcg", "-cpu", "EPYC,+svm,+npt", "-smp", "1", "-m", memory,
		"-kernel", files.Kernel, "-initrd", files.Initramfs, "-append", "console=ttyS0 loglevel=2 panic=-1 no_timer_check mitigations=off",
		"-serial", "stdio", "-device", "virtio-rng-pci",
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+scratch,
		"-virtfs", "local,mount_tag=root,security_model=none,multidevs=remap,readonly=on,path=/",
		"-virtfs", "local,mount_tag=job,security_model=none,path="+shared)
	if j.Out != "" {
		cmd.Args = append(cmd.Args, "-virtfs", "local,mount_tag=out,security_model=none,path="+strings.ReplaceAll(j.Out, ",", ",,"))
	}
	var said strings.Builder // QEMU always warns about CPU features, so this is shown only on failure.
	cmd.Stdout, cmd.Stderr = out, &said
	if err := process.RunTied(cmd); err != nil {
		return 0, fmt.Errorf("run the emulated host: %w: %s", err, said.String())
	}
	code, err := os.ReadFile(filepath.Join(shared, codeFile))
	if err != nil {
		return 0, errors.New("the emulated host ended before its command did; its console output above may say why")
	}
	return strconv.Atoi(string(code))
}
