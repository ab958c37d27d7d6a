package vmproc

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc/diskguard"
)

// cgroupLink points to the VM's cgroup, so that a restarted disk guard can be placed in it.
const cgroupLink = "cgroup.link"

// GuardMode says what a hypervisor's disk guard does.
type GuardMode int

const (
	// NoGuard leaves the hypervisor's writes alone.
	NoGuard GuardMode = iota
	// TrackWrites notes which blocks of the VM's files change.
	TrackWrites
	// HoldWrites does that too, and makes writes wait while the host's disk is full.
	HoldWrites
)

func (mode GuardMode) start(spec vm.Spec, cmd *exec.Cmd, restrictions []func() error) (*process.Process, error) {
	if mode == NoGuard {
		return process.Start(spec.Dir, cmd, restrictions...)
	}
	link := filepath.Join(spec.Dir, cgroupLink)
	err := os.RemoveAll(link)
	if err == nil && spec.Cgroup != "" {
		err = os.Symlink(spec.Cgroup, link)
	}
	if err != nil {
		return nil, err
	}
	tracked := make([]string, 1+len(spec.Disks))
	if !spec.HugePages && !spec.CopyOnWrite {
		tracked[0] = spec.MappedFile()
	}
	for n, disk := range spec.Disks {
		if !disk.Block {
			tracked[1+n] = disk.Path
		}
	}
	return diskguard.StartFiltered(spec.Dir, cmd, diskguard.Options{Wait: mode == HoldWrites, Tracked: tracked}, restrictions...)
}

// whileGuardStarts runs prepare in parallel with the start of the guard, if there is one, so that this does not slow down a wake.
func (p *Process) whileGuardStarts(ctx context.Context, prepare func(*Process) error) (err error) {
	guard, err := p.openGuard()
	if errors.Is(err, diskguard.ErrUnguarded) {
		return prepare(p)
	} else if err != nil {
		return err
	}
	defer guard.Close()
	guarded := make(chan error, 1)
	go func() { guarded <- p.ensure(ctx, guard) }()
	defer func() { err = errors.Join(err, <-guarded) }()
	return prepare(p)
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

// KeepGuard starts a new guard if the hypervisor's has been killed. It reports whether a write is waiting for free space.
func (p *Process) KeepGuard(ctx context.Context) (writeWaits bool) {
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
