package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/vm"
)

// ErrNoPrevious means that the command has not been restarted.
var ErrNoPrevious = errors.New("the command has no previous run")

var echoPoll = backoff.Policy{First: 5 * time.Millisecond, Max: 25 * time.Millisecond}

// Guest is a pod's running VM, for those who want in. Its calls end when the VM
// hibernates or stops.
type Guest struct {
	worker *worker
	watch  *watch
}

// owner needs the lock.
func (m *Manager) owner(uid string) (*worker, lifecycle.Report) {
	w := m.byPod[uid]
	if w == nil {
		return nil, lifecycle.Report{}
	}
	report := w.report(w.find(uid))
	if w.record.Pod.UID != uid || !w.record.used() {
		return nil, report
	}
	return w, report
}

func notRunning(r lifecycle.Report) error {
	switch {
	case r.State == lifecycle.Hibernated || r.State == lifecycle.Hibernating:
		return fmt.Errorf("the pod's VM is %s; wake it first", r.State)
	case r.Message != "":
		return fmt.Errorf("the pod's VM is not running: %s", r.Message)
	default:
		return errors.New("the pod's VM is not running")
	}
}

// Enter is Guest for a session. It wakes a VM that sleeps, and keeps it awake until leave is called.
func (m *Manager) Enter(ctx context.Context, uid string) (g Guest, leave func(), err error) {
	if leave, err = m.visit(ctx, uid); err != nil {
		return g, nil, err
	}
	if g, err = m.Guest(uid); err != nil {
		leave()
	}
	return g, leave, err
}

// Guest says why if the pod has none that runs.
func (m *Manager) Guest(uid string) (Guest, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w, report := m.owner(uid)
	if w == nil || w.watch == nil {
		return Guest{}, notRunning(report)
	}
	return Guest{w, w.watch}, nil
}

// Logs returns what writes the output of the command's current run, or of the one
// before. If follow is set, that goes on until the run ends, through any hibernation.
func (m *Manager) Logs(uid string, previous, follow bool, q podlog.Query) (func(context.Context, io.Writer) error, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w, report := m.owner(uid)
	if w == nil {
		return nil, notRunning(report)
	}
	run, over := w.currentRun()
	// As on a kubelet, a run that awaits its successor is both the current and the previous one.
	if previous && w.heard.agent.Command != guest.BackingOff {
		run--
	}
	if run < 0 {
		return nil, ErrNoPrevious
	}
	if follow && !previous && !over {
		q.Follow = func() bool {
			m.mu.Lock()
			defer m.mu.Unlock()
			now, over := w.currentRun()
			return m.byPod[uid] == w && w.record.Pod.UID == uid && (now == run && !over || w.heard.logged < w.heard.agent.Logged && w.record.Stage == lifecycle.Live)
		}
	}
	dir := w.path(logDir)
	return func(ctx context.Context, to io.Writer) error { return podlog.Read(ctx, dir, run, q, to) }, nil
}

// currentRun numbers that of the command, and says whether all its output is in. It needs the lock.
func (w *worker) currentRun() (number int, over bool) {
	r, h := w.current(), w.heard
	return r.Restarts + r.Reruns, r.Stage == lifecycle.Finished || h.agent.Command == guest.BackingOff && h.logged >= h.agent.Logged
}

// during ends ctx with the guest's run, and then says so.
func (g Guest) during(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The agent's streams end by themselves, and it must not take that for the caller's leaving.
	if g.watch.system {
		defer context.AfterFunc(g.watch.ctx, cancel)()
	}
	err := call(ctx)
	switch {
	case err != nil && g.watch.ctx.Err() != nil:
		return errors.New("the session has ended, because the VM hibernated or stopped, or its node restarted")
	case errors.Is(err, guest.ErrNoAgent) && g.watch.system:
		return errors.New("the guest is a system that runs no torpor-guest agent, which exec and cp need; kubectl attach reaches its serial console")
	case errors.Is(err, guest.ErrNoAgent):
		return errors.New("the guest's agent has not answered yet; try again")
	case err != nil:
		return errors.New(lifecycle.Clean(err.Error()))
	default:
		return nil
	}
}

// Exec runs a program beside the command.
func (g Guest) Exec(ctx context.Context, exec guest.Exec, session guest.Session) (exitCode uint8, err error) {
	err = g.during(ctx, func(ctx context.Context) (err error) {
		if exec, err = g.worker.withOwnEnvironment(ctx, g.watch, exec); err != nil {
			return err
		}
		exitCode, err = g.watch.link.Join(ctx, guest.Call{Exec: &exec}, session)
		return err
	})
	return exitCode, err
}

// Attach joins the command, or the serial console of a system.
func (g Guest) Attach(ctx context.Context, session guest.Session) error {
	return g.during(ctx, func(ctx context.Context) error {
		if !g.watch.system {
			_, err := g.watch.link.Join(ctx, guest.Call{Attach: &guest.Attach{Stdin: session.Stdin != nil}}, session)
			return err
		}
		if console, has := g.watch.instance.(vm.Console); has && session.Stdin != nil {
			keyboard, err := console.Keyboard()
			if err != nil {
				return err
			}
			defer keyboard.Close()
			go func() { _, _ = io.Copy(keyboard, session.Stdin) }()
		}
		err := tailConsole(ctx, g.watch.console, -1, echoPoll, func(_ int64, text []byte) (err error) {
			if session.Stdout != nil {
				_, err = session.Stdout.Write(text)
			}
			return err
		})
		return errors.Join(err, ctx.Err())
	})
}

// Forward connects conn to a port: on the guest's loopback if it has an agent, and otherwise at its address.
func (g Guest) Forward(ctx context.Context, port uint16, conn io.ReadWriter) error {
	return g.during(ctx, func(ctx context.Context) error {
		if !g.watch.system || g.watch.link.Connected() {
			_, err := g.watch.link.Join(ctx, guest.Call{Forward: port}, guest.Session{Stdin: conn, Stdout: conn})
			return err
		}
		far, err := (&net.Dialer{Timeout: guest.Patience}).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(g.watch.address, port))
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = far.Close() })
		go func() {
			_, _ = io.Copy(far, conn)
			_ = far.CloseWrite()
		}()
		_, err = io.Copy(conn, far)
		return err
	})
}

// Usage is what the VM costs the host.
func (g Guest) Usage() (vm.Usage, error) {
	if meter, has := g.watch.instance.(vm.Meter); has {
		return meter.Usage()
	}
	return vm.Usage{}, errors.ErrUnsupported
}
