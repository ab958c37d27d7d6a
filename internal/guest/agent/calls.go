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

// session serves an accepted call until it ends, and returns the last answer.
type session func() guest.Answer

func (a *agent) answer(s *guest.Stream) {
	defer s.Close()
	call, err := guest.ReceiveValue[guest.Call](s, guest.MaxRequest, nil)
	var rest session
	if err == nil {
		rest, err = a.accept(s, call)
	}
	answer := answerFor(err)
	switch {
	case err != nil:
	case call.Clock != nil:
		answer.Time = time.Now()
	case call.Sleep:
		answer.Sleep = a.sleep.terms()
	case call.Usage:
		answer.Usage, answer.Disks = a.pod.usage(), a.pod.files.claims.usage()
	}
	// If the node is gone, the session notices that by itself.
	_ = guest.SendValue(s, answer)
	if rest != nil {
		_ = guest.SendValue(s, rest())
	}
}

func answerFor(err error) guest.Answer {
	if err == nil {
		return guest.Answer{}
	}
	return guest.Answer{Problem: summary(err)}
}

// accept takes the calls that are about the whole guest.
func (a *agent) accept(s *guest.Stream, call guest.Call) (session, error) {
	switch {
	case call.Forward != 0:
		return forward(s, call.Host, call.Forward)
	case !call.Time.IsZero():
		return nil, setClock(call.Time)
	case call.Clock != nil:
		return nil, shiftClock(call.Clock.Shift)
	case call.Sleep:
		return nil, nil
	case a.pod == nil && call.Flush != nil:
		unix.Sync()
		return nil, nil
	case a.pod == nil && call.Exec != nil:
		return a.exec(s, *call.Exec, 0, guest.Workload{})
	case a.pod == nil:
		return nil, errors.New("the agent does not run this guest's command")
	case call.Supply != nil:
		return nil, a.pod.supply(*call.Supply)
	case call.Usage:
		return nil, nil
	case call.Flush != nil:
		a.pod.files.claims.flush(call.Flush.Final)
		return nil, nil
	case call.Grow != nil:
		return nil, a.pod.files.grow(*call.Grow)
	case call.Stop != nil && call.Stop.Final:
		a.pod.change(func() { a.pod.end(call.Stop.Grace) })
		return nil, nil
	}
	c := a.pod.find(call.Container)
	if c == nil {
		return nil, fmt.Errorf("the guest has no container %q yet", call.Container)
	}
	return c.accept(s, call)
}

// accept takes the calls that are about one container.
func (c *supervisor) accept(s *guest.Stream, call guest.Call) (session, error) {
	switch {
	case call.Exec != nil:
		current, as, err := c.running()
		if err != nil {
			return nil, err
		}
		return c.pod.agent.exec(s, *call.Exec, current.pid, as)
	case call.Attach != nil:
		current, _, err := c.running()
		if current == nil {
			return nil, err
		}
		return current.attach(s, *call.Attach), nil
	case call.Stop != nil:
		c.stopRun(*call.Stop)
		return nil, nil
	case call.Probed != nil:
		c.markProbed(call.Probed.Run)
		return nil, nil
	case call.Logs != nil:
		return func() guest.Answer {
			c.journal.send(s, call.Logs.From)
			return guest.Answer{}
		}, nil
	case call.Image != nil:
		return func() guest.Answer { return answerFor(c.receiveImage(*call.Image, &guest.Reader{Stream: s})) }, nil
	default:
		return nil, errors.New("the guest's agent is too old for this")
	}
}

// exec runs a program with the settings of a workload, in the container of the process beside.
func (a *agent) exec(s *guest.Stream, call guest.Exec, beside int, as guest.Workload) (session, error) {
	as.Args, as.Stdin, as.TTY = call.Args, call.Stdin, call.TTY
	p, err := a.children.exec(beside, as, call.Size)
	if err != nil {
		return nil, err
	}
	p.widen()
	return func() guest.Answer {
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
			return guest.Answer{ExitCode: p.code}
		case <-s.Context().Done():
			return guest.Answer{}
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

// ownHosts returns the guest's addresses, beginning with loopback.
func ownHosts() []string {
	hosts := []string{"127.0.0.1", "::1"}
	own, _ := net.InterfaceAddrs()
	for _, address := range own {
		if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			hosts = append(hosts, network.IP.String())
		}
	}
	return hosts
}

// forward connects to a TCP port of a host, or of the guest itself if host is empty.
func forward(s *guest.Stream, host string, port uint16) (session, error) {
	hosts := []string{host}
	if host == "" {
		hosts = ownHosts()
	}
	var first error
	for _, host := range hosts {
		conn, err := new(net.Dialer).DialContext(s.Context(), "tcp", net.JoinHostPort(host, fmt.Sprint(port)))
		if err == nil {
			return func() guest.Answer {
				relay(s, conn.(*net.TCPConn))
				return guest.Answer{}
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
