package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// session serves an accepted call until it ends, and returns its exit code.
type session func() (exitCode uint8)

func (a *agent) answer(s *guest.Stream) {
	defer s.Close()
	call, err := guest.ReceiveValue[guest.Call](s, guest.MaxRequest, nil)
	var rest session
	if err == nil {
		rest, err = a.accept(s, call)
	}
	var answer guest.Answer
	if err != nil {
		answer.Problem = summary(err)
	} else if call.Clock != nil {
		answer.Time = time.Now()
	}
	// If the node is gone, the session notices that by itself.
	_ = guest.SendValue(s, answer)
	if rest != nil {
		code := rest()
		_ = guest.SendValue(s, guest.Answer{ExitCode: code})
	}
}

func (a *agent) accept(s *guest.Stream, call guest.Call) (session, error) {
	switch {
	case call.Exec != nil:
		return a.exec(s, *call.Exec)
	case call.Forward != 0:
		return forward(s, call.Forward)
	case !call.Time.IsZero():
		return nil, setClock(call.Time)
	case call.Clock != nil:
		return nil, shiftClock(call.Clock.Shift)
	case a.command == nil:
		return nil, errors.New("the agent does not run this guest's command")
	case call.Supply != nil:
		return nil, a.command.supply(*call.Supply)
	case call.Stop != nil:
		a.command.stop(*call.Stop)
		return nil, nil
	case call.Attach != nil:
		return a.command.attach(s, *call.Attach)
	case call.Logs != nil:
		return func() uint8 {
			a.command.journal.send(s, call.Logs.From)
			return 0
		}, nil
	default:
		return nil, errors.New("the guest's agent is too old for this")
	}
}

func (a *agent) exec(s *guest.Stream, call guest.Exec) (session, error) {
	var as guest.Workload
	if a.command != nil {
		var err error
		as, err = a.command.sessionWorkload()
		if err != nil {
			return nil, err
		}
	}
	as.Args, as.Stdin, as.TTY = call.Args, call.Stdin, call.TTY
	p, err := a.children.start(as, call.Size)
	if err != nil {
		return nil, err
	}
	return func() uint8 {
		go func() {
			feed(s, p, call.Stdin, p.endInput)
			p.endInput()
			if call.Tied {
				p.signalGroup(unix.SIGKILL)
			}
			if p.running() {
				p.hangUp()
			}
		}()
		var pumps sync.WaitGroup
		for kind, output := range p.outputs {
			pumps.Go(func() { p.pump(output, guest.Writer{Stream: s, Kind: kind}) })
		}
		pumps.Wait()
		select {
		case <-p.exited:
			return p.code
		case <-s.Context().Done():
			return 0
		}
	}, nil
}

// feed passes the caller's input and terminal sizes to p until the stream ends. It calls ended when
// the caller closes its input.
func feed(s *guest.Stream, p *program, stdin bool, ended func()) {
	for {
		kind, payload, err := s.Receive()
		var size guest.TerminalSize
		switch {
		case err != nil:
			return
		case kind == guest.Data && stdin:
			p.write(s.Context(), payload)
		case kind == guest.End:
			ended()
		case kind == guest.Resize:
			if _, err := binary.Decode(payload, binary.BigEndian, &size); err == nil {
				p.resize(size)
			}
		}
	}
}

// forward connects to a TCP port of the guest. It tries loopback first, and then the guest's own
// addresses.
func forward(s *guest.Stream, port uint16) (session, error) {
	hosts := []string{"127.0.0.1", "::1"}
	own, _ := net.InterfaceAddrs()
	for _, address := range own {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			hosts = append(hosts, network.IP.String())
		}
	}
	var first error
	for _, host := range hosts {
		conn, err := new(net.Dialer).DialContext(s.Context(), "tcp", net.JoinHostPort(host, fmt.Sprint(port)))
		if err == nil {
			return func() uint8 {
				relay(s, conn.(*net.TCPConn))
				return 0
			}, nil
		} else if first == nil {
			first = err
		}
	}
	return nil, first
}

func relay(s *guest.Stream, conn *net.TCPConn) {
	defer conn.Close()
	go func() {
		defer conn.Close()
		for {
			kind, payload, err := s.Receive()
			if err != nil {
				return
			} else if kind == guest.End {
				_ = conn.CloseWrite()
			} else if _, err := conn.Write(payload); errors.Is(err, net.ErrClosed) {
				return
			}
		}
	}()
	_, _ = io.Copy(guest.Writer{Stream: s, Kind: guest.Data}, conn)
}
