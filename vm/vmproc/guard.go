package vmproc

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc/diskguard"
)

// cgroupLink points to the VM's cgroup, so that a restarted disk guard can be placed in it.
const cgroupLink = "cgroup.link"

// StartGuarded is like Start, but the hypervisor's writes wait while the disk is full.
func StartGuarded(ctx context.Context, spec vm.Spec, l Launch) (*Process, error) {
	link := filepath.Join(spec.Dir, cgroupLink)
	err := os.RemoveAll(link)
	if err == nil && spec.Cgroup != "" {
		err = os.Symlink(spec.Cgroup, link)
	}
	if err != nil {
		return nil, err
	}
	prepare := l.Prepare
	l.Prepare = func(p *Process) error {
		guard, err := p.openGuard()
		if err != nil {
			return err
		}
		defer guard.Close()
		// The guard starts in parallel with prepare, so that it does not slow down a wake.
		guarded := make(chan error, 1)
		go func() { guarded <- p.ensure(ctx, guard) }()
		err = prepare(p)
		return errors.Join(err, <-guarded)
	}
	return start(ctx, spec, l, diskguard.StartFiltered)
}

func (p *Process) openGuard() (*diskguard.Guard, error) {
	if p.proc == nil {
		return nil, diskguard.ErrUnguarded
	}
	return diskguard.Open(p.proc)
}

func (p *Process) ensure(ctx context.Context, guard *diskguard.Guard) error {
	// Errors are ignored here, because a guard without its cgroup or log is better than no guard.
	cgroup, _ := os.Readlink(filepath.Join(p.Dir, cgroupLink))
	log, err := os.OpenFile(filepath.Join(p.Dir, LogFile), os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		defer log.Close()
	}
	return guard.Ensure(ctx, cgroup, log)
}

// WriteWaits reports whether a write of a guarded hypervisor is waiting for free space. If the guard
// has been killed, it first starts a new one.
func (p *Process) WriteWaits(ctx context.Context) bool {
	guard, err := p.openGuard()
	if err != nil {
		return false
	}
	defer guard.Close()
	if guard.PID() == 0 {
		// If this fails, writes keep waiting and the next call tries again.
		_ = p.ensure(ctx, guard)
	}
	return guard.Waiting()
}
