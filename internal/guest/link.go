package guest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// ErrNoAgent means that no agent has answered.
var ErrNoAgent = errors.New("no agent answers in the guest")

// Refusal is an error that the agent returned for a call.
type Refusal string

func (r Refusal) Error() string { return fmt.Sprintf("%.512s", string(r)) }

// Link is the node's end of the protocol.
type Link struct {
	// OnTime is optional. Follow calls it as soon as the guest's clock is known to be set, and may
	// call it again later.
	OnTime func()

	// calls is set while the agent is connected and has acknowledged its Setup.
	calls atomic.Pointer[Mux]
	// pace limits statuses, and unasked limits the bytes that the node did not ask for. Reconnecting resets neither.
	pace, unasked *rate.Limiter
	// home caches homeDirectory.
	home atomic.Pointer[string]
}

// Connected reports whether calls can be made.
func (l *Link) Connected() bool { return l.calls.Load() != nil }

// call opens a stream, sends call, and returns the stream with the agent's first answer.
func (l *Link) call(ctx context.Context, call Call) (*Stream, Answer, error) {
	var answer Answer
	mux := l.calls.Load()
	if mux == nil {
		return nil, answer, ErrNoAgent
	}
	s, err := mux.open(ctx, call.isSession())
	if err != nil {
		return nil, answer, err
	}
	overdue := time.AfterFunc(Patience, s.Close)
	err = SendValue(s, call)
	if err == nil {
		answer, err = s.answer(nil)
	}
	if inTime := overdue.Stop(); !inTime {
		err = fmt.Errorf("the guest's agent did not answer within %s", Patience)
	}
	if err != nil {
		s.Close()
		return nil, answer, err
	}
	return s, answer, nil
}

func (s *Stream) answer(other func(Kind, []byte) error) (Answer, error) {
	answer, err := ReceiveValue[Answer](s, maxAnswer, other)
	if err == nil && answer.Problem != "" {
		err = Refusal(answer.Problem)
	}
	return answer, err
}

// Tell makes a call that has no input or output: Supply, Stop, Probed, Flush, Grow, Time or Clock.
func (l *Link) Tell(ctx context.Context, call Call) error {
	s, _, err := l.call(ctx, call)
	if err == nil {
		s.Close()
	}
	return err
}

// Usage returns what each running container uses, and what each mounted claim holds.
func (l *Link) Usage(ctx context.Context) (map[string]Usage, map[string]DiskUsage, error) {
	s, answer, err := l.call(ctx, Call{Usage: true})
	if err == nil {
		s.Close()
	}
	return answer.Usage, answer.Disks, err
}

// SleepTerms returns none for an agent that is too old to have any.
func (l *Link) SleepTerms(ctx context.Context) (SleepTerms, error) {
	s, answer, err := l.call(ctx, Call{Sleep: true})
	if _, refused := errors.AsType[Refusal](err); refused {
		return SleepTerms{}, nil
	}
	if err == nil {
		s.Close()
	}
	return answer.Sleep, err
}

// Logs passes each chunk of a container's output to keep, until keep or the connection fails.
func (l *Link) Logs(ctx context.Context, container string, from uint64, keep func(Chunk) error) error {
	s, _, err := l.call(ctx, Call{Container: container, Logs: &Logs{from}})
	if err != nil {
		return err
	}
	defer s.Close()
	_, err = s.answer(func(_ Kind, payload []byte) error {
		chunk, err := decodeChunk(payload)
		if err != nil {
			return err
		}
		return keep(chunk)
	})
	return err
}

// Session holds the caller's streams for an exec, an attach or a port forward. Any field may be nil.
type Session struct {
	// Stdin is read until it ends, which may be after the call has returned.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Sizes          <-chan TerminalSize
}

// Join makes a call that has input and output: Exec, Attach or Forward.
func (l *Link) Join(ctx context.Context, call Call, session Session) (exitCode uint8, err error) {
	s, _, err := l.call(ctx, call)
	if err != nil {
		return 0, err
	}
	return s.join(session)
}

// Dial has the guest connect to a host. The connection lasts until it is closed or ctx ends.
func (l *Link) Dial(ctx context.Context, host string, port uint16) (net.Conn, error) {
	s, _, err := l.call(ctx, Call{Forward: port, Host: host})
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	context.AfterFunc(ctx, func() { _ = far.Close() })
	go func() {
		defer far.Close()
		_, _ = s.join(Session{Stdin: far, Stdout: far}) // The caller sees the connection end.
	}()
	return near, nil
}

// join connects an accepted call to the caller's streams until it ends.
func (s *Stream) join(session Session) (exitCode uint8, err error) {
	defer s.Close()
	if session.Stdin != nil {
		go func() {
			_, _ = io.Copy(Writer{s, Data}, session.Stdin)
			_ = s.Send(End, nil)
		}()
	}
	go func() {
		for {
			select {
			case size := <-session.Sizes:
				// Encoding a fixed-size value cannot fail.
				payload, _ := binary.Append(nil, binary.BigEndian, size)
				_ = s.Send(Resize, payload)
			case <-s.ctx.Done():
				return
			}
		}
	}()
	last, err := s.answer(func(kind Kind, payload []byte) (err error) {
		switch {
		case len(payload) == 0 || kind != Data && kind != Errors:
			err = errors.New("the guest sent a malformed frame")
		case kind == Data && session.Stdout != nil:
			_, err = session.Stdout.Write(payload)
		case kind == Errors && session.Stderr != nil:
			_, err = session.Stderr.Write(payload)
		}
		return err
	})
	return last.ExitCode, err
}
