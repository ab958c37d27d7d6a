package guest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
)

type frame struct {
	kind    Kind
	payload []byte
}

// Stream carries one call. One goroutine may receive from it while any number send.
type Stream struct {
	mux  *Mux
	id   uint64
	ctx  context.Context
	end  context.CancelFunc
	left atomic.Bool
	// session is true for a call that a user has asked for.
	session bool

	inbox    chan frame
	received int
	// unread has a token for each frame sent and not yet acknowledged.
	unread chan struct{}
}

// Context ends when either side closes the stream.
func (s *Stream) Context() context.Context { return s.ctx }

// Left reports whether the other side closed the stream, as opposed to losing its connection.
func (s *Stream) Left() bool { return s.left.Load() }

// Send sends payload as one or more frames. It blocks while the window is full.
func (s *Stream) Send(kind Kind, payload []byte) error {
	for first := true; first || len(payload) > 0; first = false {
		select {
		case s.unread <- struct{}{}:
		case <-s.ctx.Done():
			return ErrClosed
		}
		n := min(len(payload), MaxPayload)
		if err := s.mux.send(s.ctx, kind, s.id, payload[:n]); err != nil {
			return err
		}
		payload = payload[n:]
	}
	return nil
}

// Receive returns the next frame. After the stream has ended, it returns the remaining frames and then
// ErrClosed.
func (s *Stream) Receive() (Kind, []byte, error) {
	var f frame
	select {
	case f = <-s.inbox:
	case <-s.ctx.Done():
		if len(s.inbox) == 0 {
			return 0, nil, ErrClosed
		}
		f = <-s.inbox
	}
	s.received++
	if s.received%(Window/2) == 0 {
		// This fails only if the stream has ended, and then no acknowledgement is needed.
		_ = s.mux.send(s.ctx, acknowledged, s.id, nil)
	}
	return f.kind, f.payload, nil
}

// Close ends the stream. It does not block, and may be called more than once.
func (s *Stream) Close() {
	m := s.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	s.end()
	if m.streams[s.id] == s {
		delete(m.streams, s.id)
		m.late = min(m.late+Window+4, maxStreams*Window)
		go func() { _ = m.send(m.ctx, closing, s.id, nil) }()
	}
}

// Writer sends what is written to it as frames of one kind.
type Writer struct {
	*Stream
	Kind Kind
}

func (w Writer) Write(p []byte) (int, error) {
	if err := w.Send(w.Kind, p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Reader reads the Data frames of a stream. It returns io.EOF only at an End frame.
type Reader struct {
	*Stream
	unread []byte
	ended  bool
}

func (r *Reader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.ended {
			return 0, io.EOF
		}
		kind, payload, err := r.Receive()
		if err != nil {
			return 0, err
		}
		r.unread, r.ended = payload, kind == End
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// SendValue sends value as JSON, in as many frames as it needs.
func SendValue[T Call | Answer](s *Stream, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	for ; len(text) > MaxPayload && err == nil; text = text[MaxPayload:] {
		err = s.Send(valuePart, text[:MaxPayload])
	}
	if err != nil {
		return err
	}
	return s.Send(valueEnd, text)
}

// ReceiveValue reads a JSON value of up to limit bytes. It passes frames of any other kind to other,
// and fails on them if other is nil.
func ReceiveValue[T Call | Answer](s *Stream, limit int, other func(Kind, []byte) error) (value T, err error) {
	var text []byte
	for {
		kind, payload, err := s.Receive()
		switch {
		case err != nil:
			return value, err
		case kind == valuePart || kind == valueEnd:
			text = append(text, payload...)
			if len(text) > limit || len(payload) == 0 {
				return value, fmt.Errorf("a message is empty, or longer than %d KiB", limit>>10)
			} else if kind == valueEnd {
				return value, json.Unmarshal(text, &value)
			}
		case other == nil:
			return value, errors.New("a frame came out of turn")
		default:
			if err := other(kind, payload); err != nil {
				return value, err
			}
		}
	}
}
