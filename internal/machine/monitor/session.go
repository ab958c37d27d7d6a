package monitor

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/vm"
)

// Guest is a pod's running guest, as exec, attach and port-forward see it. Its sessions end when the VM hibernates or stops.
type Guest struct{ m *Monitor }

// Guest returns the monitor's guest.
func (m *Monitor) Guest() Guest { return Guest{m} }

// session runs call until it returns or the monitor stops, and turns its error into one for the user.
func (g Guest) session(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The streams to a container guest's agent end by themselves, and the agent must not take that for the client's leaving.
	if g.m.fullOS {
		defer context.AfterFunc(g.m.ctx, cancel)()
	}
	err := call(ctx)
	switch {
	case err == nil:
		return nil
	case g.m.ctx.Err() != nil:
		return errors.New("the session has ended, because the VM hibernated or stopped, or its node restarted")
	case errors.Is(err, guest.ErrNoAgent) && g.m.fullOS:
		return errors.New("the full-OS guest runs no torpor-guest agent, which exec and cp need; kubectl attach reaches its serial console")
	case errors.Is(err, guest.ErrNoAgent):
		return errors.New("the guest's agent has not answered yet; try again")
	default:
		return errors.New(lifecycle.Clean(err.Error()))
	}
}

// Exec runs a program in a container.
func (g Guest) Exec(ctx context.Context, container string, exec guest.Exec, session guest.Session) (exitCode uint8, err error) {
	err = g.session(ctx, func(ctx context.Context) error {
		if err := g.m.checkKnown(container); err != nil {
			return err
		}
		exec, err := g.m.withOwnEnvironment(ctx, exec)
		if err != nil {
			return err
		}
		exitCode, err = g.m.link.Join(ctx, guest.Call{Container: container, Exec: &exec}, session)
		return err
	})
	return exitCode, err
}

// Attach joins a container's command, or the serial console of a full-OS guest.
func (g Guest) Attach(ctx context.Context, container string, session guest.Session) error {
	return g.session(ctx, func(ctx context.Context) error {
		if err := g.m.checkKnown(container); err != nil {
			return err
		}
		if g.m.fullOS {
			return g.attachToConsole(ctx, session)
		}
		_, err := g.m.link.Join(ctx, guest.Call{Container: container, Attach: &guest.Attach{Stdin: session.Stdin != nil}}, session)
		return err
	})
}

func (g Guest) attachToConsole(ctx context.Context, session guest.Session) error {
	if console, has := g.m.config.Instance.(vm.Console); has && session.Stdin != nil {
		keyboard, err := console.Keyboard()
		if err != nil {
			return err
		}
		defer keyboard.Close()
		go func() { _, _ = io.Copy(keyboard, session.Stdin) }()
	}
	err := tailConsole(ctx, g.m.config.Dir.Console(), fromEnd, echoPoll, func(_ int64, text []byte) (err error) {
		if session.Stdout != nil {
			_, err = session.Stdout.Write(text)
		}
		return err
	})
	return errors.Join(err, ctx.Err())
}

// Forward connects conn to a port: on the guest's loopback if it has an agent, and otherwise at its address.
func (g Guest) Forward(ctx context.Context, port uint16, conn io.ReadWriter) error {
	return g.session(ctx, func(ctx context.Context) error {
		if !g.m.fullOS || g.m.link.Connected() {
			_, err := g.m.link.Join(ctx, guest.Call{Forward: port}, guest.Session{Stdin: conn, Stdout: conn})
			return err
		}
		dialer := net.Dialer{Timeout: guest.Patience}
		far, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(g.m.config.Address, port))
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

// Usage returns what the VM costs the host.
func (g Guest) Usage() (vm.Usage, error) {
	if meter, has := g.m.config.Instance.(vm.Meter); has {
		return meter.Usage()
	}
	return vm.Usage{}, errors.ErrUnsupported
}

// ContainerUsage returns what each running container uses and each mounted claim holds, or nothing if the guest does not answer.
// Counts is false for a guest whose agent keeps no such figures.
func (g Guest) ContainerUsage(ctx context.Context) (usage map[string]guest.Usage, disks map[string]guest.DiskUsage, counts bool) {
	if now := g.m.Status(); g.m.fullOS || now.AgentAnswered() && now.Agent.Version < guest.ContainersVersion {
		return nil, nil, false
	}
	usage, disks, _ = g.m.link.Usage(ctx)
	return usage, disks, true
}
