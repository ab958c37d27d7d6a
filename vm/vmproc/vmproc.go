// Package vmproc holds what all drivers share. It manages a hypervisor's process and memory file, and
// checks whether saved state fits this host.
package vmproc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc/guestram"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

const (
	// LogFile receives the hypervisor's standard error.
	LogFile = "hypervisor.log"
	// maxLog limits the size of a log, because a guest can make its hypervisor log without end.
	maxLog = 1 << 20
)

var poll = backoff.Policy{First: 2 * time.Millisecond, Max: 20 * time.Millisecond}

// Process is a hypervisor and its directory.
type Process struct {
	Dir  string
	proc *process.Process
}

// Adopt returns the hypervisor that runs in dir, or vm.ErrAbsent.
func Adopt(dir string) (*Process, error) {
	proc, err := process.Find(dir)
	if errors.Is(err, process.ErrAbsent) {
		return nil, vm.ErrAbsent
	} else if err != nil {
		return nil, err
	}
	return &Process{dir, proc}, nil
}

// vacant fails if a hypervisor runs in dir.
func vacant(dir string) error {
	running, err := Adopt(dir)
	if errors.Is(err, vm.ErrAbsent) {
		return nil
	} else if err != nil {
		return err
	}
	running.Release()
	return fmt.Errorf("start a VM in %s: %w", dir, process.ErrRunning)
}

// Launch says how a hypervisor is started.
type Launch struct {
	Jail    *jail.Jail
	Program string
	Args    []string
	// PrivateRAM has a guest's changes kept out of its memory file until it is saved. See CheckPrivateRAM.
	PrivateRAM bool
	// Blank is true if the guest boots, so that its memory file holds only zeros.
	Blank bool
	// Guard says what the hypervisor's disk guard does.
	Guard GuardMode
	// Prepare is called once the process runs.
	Prepare func(*Process) error
}

// Start runs a hypervisor and prepares it. If either fails, no process is left behind, and the error includes
// the end of the hypervisor's log.
func Start(ctx context.Context, spec vm.Spec, l Launch) (*Process, error) {
	cmd, err := l.Jail.Command(l.Program, l.Args...)
	if err != nil {
		return nil, err
	}
	if err := noteMemory(spec); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(filepath.Join(spec.Dir, LogFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stderr = log
	release, err := wireConsole(cmd, spec.ConsoleLog)
	if err != nil {
		return nil, err
	}
	defer release()
	// The hypervisor inherits nothing, because the daemon's environment may hold credentials.
	cmd.Env = []string{dirVariable + "=" + spec.Dir}
	if spec.Cgroup != "" {
		cgroup, err := os.Open(spec.Cgroup)
		if err != nil {
			return nil, err
		}
		defer cgroup.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(cgroup.Fd())
	}
	restrictions, prepare := []func() error{l.Jail.Restrict}, l.Prepare
	if l.PrivateRAM && canBePrivate(spec) {
		mapping := &guestram.Mapping{File: spec.MappedFile(), Bytes: spec.MemoryBytes, Blank: l.Blank}
		if err := mapping.Prepare(cmd); err != nil {
			return nil, err
		}
		defer mapping.Close()
		restrictions = append(restrictions, mapping.Restrict)
		prepare = func(p *Process) error {
			if err := mapping.Trace(p.proc.PID()); err != nil {
				return err
			}
			return l.Prepare(p)
		}
	}
	proc, err := l.Guard.start(spec, cmd, restrictions)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", l.Program, err)
	}

	p := &Process{spec.Dir, proc}
	if err := p.whileGuardStarts(ctx, prepare); err != nil {
		err = errors.Join(err, p.Stop(context.WithoutCancel(ctx)))
		p.Release()
		if said, _ := os.ReadFile(log.Name()); len(said) > 0 {
			err = fmt.Errorf("%w; it said %q", err, strings.TrimSpace(string(said[max(0, len(said)-600):])))
		}
		return nil, err
	}
	return p, nil
}

// Await polls until holds returns true. It fails if the process exits first.
func (p *Process) Await(ctx context.Context, holds func() bool) error {
	return poll.Until(ctx, func() (bool, error) {
		if p.exited() {
			return false, errExited
		}
		return holds(), nil
	})
}

var errExited = errors.New("the process exited")

func (p *Process) exited() bool {
	select {
	case <-p.Done():
		return true
	default:
		return false
	}
}

// Trim empties the named log if it exceeds maxLog. If that fails, the next call tries again.
func (p *Process) Trim(name string) {
	path := filepath.Join(p.Dir, name)
	if info, err := os.Stat(path); err == nil && info.Size() > maxLog {
		_ = os.Truncate(path, 0)
	}
}

// Stop implements vm.Instance.
func (p *Process) Stop(ctx context.Context) error {
	guard, err := p.openGuard()
	if err != nil {
		return p.proc.Stop(ctx, syscall.SIGKILL)
	}
	defer guard.Close()
	if err := p.proc.Stop(ctx, syscall.SIGKILL); err != nil {
		return err
	}
	return guard.AwaitExit(ctx)
}

// Done implements vm.Instance.
func (p *Process) Done() <-chan struct{} { return p.proc.Done() }

// Release implements vm.Instance.
func (p *Process) Release() { p.proc.Release() }
