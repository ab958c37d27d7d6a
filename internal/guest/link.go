package guest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// ErrNoAgent means that no agent has answered.
var ErrNoAgent = errors.New("no agent answers in the guest")

// Refusal is the reason that an agent gave for not doing as it was asked.
type Refusal string

func (r Refusal) Error() string { return fmt.Sprintf("%.512s", string(r)) }

// Link is the node's end of the protocol.
type Link struct {
	// OnTime, unless nil, is called by Follow as soon as the guest's clock is known to be set,
	// and perhaps again later.
	OnTime func()

	// calls is set while the agent has its setup.
	calls atomic.Pointer[Mux]
	pace  *rate.Limiter
	// home caches homeDirectory.
	home atomic.Pointer[string]
}

// Connected reports whether calls can be made.
func (l *Link) Connected() bool { return l.calls.Load() != nil }

// call returns a stream that the agent has accepted, and the answer with which it did.
func (l *Link) call(ctx context.Context, call Call) (*Stream, Answer, error) {
	var answer Answer
	mux := l.calls.Load()
	if mux == nil {
		return nil, answer, ErrNoAgent
	}
	most := maxSessions
	if call.Supply != nil || call.Stop != nil || call.Logs != nil || call.Clock != nil || !call.Time.IsZero() || call.Exec != nil && call.Exec.Tied {
		most = maxStreams
	}
	s, err := mux.open(ctx, most)
	if err != nil {
		return nil, answer, err
	}
	overdue := time.AfterFunc(Patience, s.Close)
	if err = SendValue(s, call); err == nil {
		answer, err = s.answer(nil)
	}
	if !overdue.Stop() {
		err = fmt.Errorf("the guest's agent did not answer within %s", Patience)
	}
	if err != nil {
		s.Close()
		return nil, answer, err
	}
	return s, answer, nil
}

func (s *Stream) answer(other func(Kind, []byte) error) (Answer, error) {
	answer, err := ReceiveValue[Answer](s, maxStatus, other)
	if err == nil && answer.Problem != "" {
		err = Refusal(answer.Problem)
	}
	return answer, err
}

// Tell makes a call that has nothing but its answer: Supply, Stop, Time or Clock.
func (l *Link) Tell(ctx context.Context, call Call) error {
	s, _, err := l.call(ctx, call)
	if err == nil {
		s.Close()
	}
	return err
}

// Logs gives each chunk to keep, for as long as that and the connection work.
func (l *Link) Logs(ctx context.Context, from uint64, keep func(Chunk) error) error {
	s, _, err := l.call(ctx, Call{Logs: &Logs{from}})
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

// Session is the caller's side of a program or a connection. Any part may be nil.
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
				payload, _ := binary.Append(nil, binary.BigEndian, size) // It has a fixed size.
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
