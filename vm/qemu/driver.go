// Package qemu runs VMs under QEMU, over QMP, with KVM or by emulation.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/torpor/torpor/internal/process"
	"github.com/torpor/torpor/internal/sparse"
	"github.com/torpor/torpor/vm"
)

// The accelerators that New accepts.
const (
	KVM = "kvm"
	TCG = "tcg"
)

// Files in a VM's directory.
const (
	qmpSocket     = "qmp.sock"
	agentSocket   = "agent.sock"
	migrateSocket = "migrate.sock"
	logFile       = "qemu.log"
)

type driver struct {
	binary   string
	platform vm.Platform
	machines []string
}

// New returns a driver for the given QEMU binary and accelerator. It does not
// check that KVM works: only a guest that runs proves that.
func New(ctx context.Context, binary, accelerator string) (vm.Driver, error) {
	path, err := exec.LookPath(binary)
	if err != nil {
		return nil, fmt.Errorf("find QEMU (Debian's qemu-system-x86): %w", err)
	}
	d := &driver{}
	if d.binary, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	if d.platform, d.machines, err = inspect(ctx, d.binary, accelerator); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *driver) Platform() vm.Platform { return d.platform }

func (d *driver) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	// Checked first, because the memory file of a running VM must not be replaced.
	if running, err := d.Adopt(ctx, spec.Dir); err == nil {
		running.Release()
		return nil, fmt.Errorf("boot in %s: %w", spec.Dir, process.ErrRunning)
	} else if !errors.Is(err, vm.ErrAbsent) {
		return nil, err
	}
	if err := os.RemoveAll(spec.MemoryFile); err != nil {
		return nil, err
	}
	return d.launch(ctx, spec, arguments(spec, d.platform), func(*instance) error { return nil })
}

func (d *driver) Restore(ctx context.Context, spec vm.Spec, from vm.Saved) (vm.Instance, error) {
	if err := d.CanRestore(from.Platform); err != nil {
		return nil, err
	}
	// QEMU would quietly make up missing memory with zeros.
	if info, err := os.Stat(spec.MemoryFile); err != nil {
		return nil, err
	} else if info.Size() != spec.MemoryBytes {
		return nil, fmt.Errorf("%s holds %d bytes, but the guest has %d", spec.MemoryFile, info.Size(), spec.MemoryBytes)
	}
	args := append(arguments(spec, from.Platform), "-incoming", "defer")
	return d.launch(ctx, spec, args, func(i *instance) error { return i.load(ctx, from.Dir) })
}

func (d *driver) Adopt(_ context.Context, dir string) (vm.Instance, error) {
	proc, err := process.Find(dir)
	if errors.Is(err, process.ErrAbsent) {
		return nil, vm.ErrAbsent
	} else if err != nil {
		return nil, err
	}
	return &instance{dir: dir, proc: proc}, nil
}

// launch starts QEMU paused, waits for its monitor, and runs prepare.
func (d *driver) launch(ctx context.Context, spec vm.Spec, args []string, prepare func(*instance) error) (vm.Instance, error) {
	if err := sparse.Reserve(spec.MemoryFile, spec.MemoryBytes); err != nil {
		return nil, err
	}
	logPath := filepath.Join(spec.Dir, logFile)
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	cmd := exec.Command(d.binary, args...) //nolint:noctx // The VM outlives every context.
	cmd.Dir, cmd.Stdout, cmd.Stderr = spec.Dir, log, log
	cmd.Env = []string{} // The daemon's environment may hold credentials.
	proc, err := process.Start(spec.Dir, cmd)
	if err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	i := &instance{dir: spec.Dir, proc: proc}
	if err = i.awaitMonitor(ctx); err == nil {
		err = prepare(i)
	}
	if err != nil {
		err = errors.Join(err, i.Stop(context.WithoutCancel(ctx)))
		i.Release()
		said, _ := os.ReadFile(logPath)
		return nil, fmt.Errorf("start QEMU: %w; it said %q", err, strings.TrimSpace(string(said[max(0, len(said)-600):])))
	}
	return i, nil
}
