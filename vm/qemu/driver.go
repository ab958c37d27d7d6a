// Package qemu runs VMs under QEMU, over QMP, with KVM or by emulation.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// Name identifies this driver in vm.Platform.Hypervisor.
const Name = "qemu"

// Program is the usual name of the QEMU binary.
const Program = "qemu-system-x86_64"

// These are the accelerators that New accepts.
const (
	KVM = "kvm"
	TCG = "tcg"
)

// These files are in a VM's directory.
const (
	qmpSocket   = "qmp.sock"
	agentSocket = "agent.sock"
	draftFile   = "memory.draft"
)

type driver struct {
	binary   string
	platform vm.Platform
	machines []string
}

// New returns a driver for the given QEMU binary and accelerator. It does not check that KVM works,
// because only running a guest can prove that.
func New(ctx context.Context, binary, accelerator string) (vm.Driver, error) {
	path, err := exec.LookPath(binary)
	if err != nil {
		return nil, fmt.Errorf("find QEMU (Debian's qemu-system-x86): %w", err)
	}
	d := &driver{}
	d.binary, err = filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	d.platform, d.machines, err = inspect(ctx, d.binary, accelerator)
	if err != nil {
		return nil, err
	}
	return d, nil
}

func (d *driver) Platform() vm.Platform { return d.platform }

func (d *driver) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	if err := supported(spec); err != nil {
		return nil, err
	}
	if err := vmproc.FreshMemory(spec); err != nil {
		return nil, err
	}
	return d.launch(ctx, spec, d.platform, "")
}

func (d *driver) Restore(ctx context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	if err := errors.Join(supported(spec), d.CanRestore(from.Platform)); err != nil {
		return nil, err
	}
	if err := vmproc.SavedMemory(spec); err != nil {
		return nil, err
	}
	return d.launch(ctx, spec, from.Platform, from.Dir)
}

func supported(spec vm.Spec) error {
	if spec.HugePages || spec.Windows {
		return fmt.Errorf("%w: huge pages and Windows need Cloud Hypervisor, and this VM has QEMU", errors.ErrUnsupported)
	}
	return nil
}

func (*driver) Adopt(ctx context.Context, dir string) (vm.Instance, error) { return Adopt(ctx, dir) }

// Adopt is like vm.Driver.Adopt, but works without QEMU being installed.
func Adopt(_ context.Context, dir string) (vm.Instance, error) {
	proc, err := vmproc.Adopt(dir)
	if err != nil {
		return nil, err
	}
	return &instance{proc}, nil
}

// launch starts QEMU paused, and waits for its monitor. Saved is the directory of the device state to load, if any.
func (d *driver) launch(ctx context.Context, spec vm.Spec, p vm.Platform, saved string) (vm.Instance, error) {
	j := jail.New(Devices(p.Accelerator)...)
	defer j.Close()
	theirs := vmproc.Admit(j, spec)
	guard := vmproc.TrackWrites
	if spec.CopyOnWrite {
		// A process can have only one seccomp listener, and the jail needs it for this.
		theirs.MemoryFile, guard = j.SharePrivately(spec.MemoryFile), vmproc.NoGuard
	} else {
		theirs.MemoryFile = j.Own(spec.MappedFile())
	}
	taps, release, err := vmproc.OpenTaps(spec.NICs...)
	if err != nil {
		return nil, err
	}
	defer release()
	// QEMU gets its sockets ready made, so that it needs no directory to write to.
	monitor, monitorErr := listen(filepath.Join(spec.Dir, qmpSocket))
	agent, agentErr := listen(filepath.Join(spec.Dir, agentSocket))
	closeSockets := func() { _, _ = monitor.Close(), agent.Close() } // Closing a nil or closed file only returns an error.
	defer closeSockets()
	if err := errors.Join(monitorErr, agentErr); err != nil {
		return nil, err
	}
	fds := descriptors{monitor: j.Inherit(monitor), agent: j.Inherit(agent)}
	for _, tap := range taps {
		fds.taps = append(fds.taps, j.Inherit(tap))
	}
	args := d.arguments(theirs, p, fds)
	if saved != "" {
		args = append(args, "-incoming", "defer")
	}

	proc, err := vmproc.Start(ctx, spec, vmproc.Launch{
		Jail: j, Program: d.binary, Args: args,
		PrivateRAM: vmproc.CheckPrivateRAM() == nil, Blank: saved == "", Guard: guard,
		Prepare: func(proc *vmproc.Process) error {
			// With these copies open, a call would go on waiting after QEMU has exited.
			closeSockets()
			i := &instance{proc}
			answers := func() bool {
				_, err := i.State(ctx)
				return err == nil
			}
			if err := proc.Await(ctx, answers); err != nil || saved == "" {
				return err
			}
			return i.load(ctx, saved)
		},
	})
	if err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	return &instance{proc}, nil
}

// Devices lists those that a hypervisor with the accelerator needs.
func Devices(accelerator string) []string {
	if accelerator == KVM {
		return []string{vmproc.KVMDevice}
	}
	return nil
}

// listen returns a listening socket at path.
func listen(path string) (*os.File, error) {
	listener, err := unixsock.Listen(path)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.File()
}
