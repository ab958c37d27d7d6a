package guest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// MaxPayload is the most that one frame carries.
	MaxPayload = 32 << 10
	// Window is how many frames of a stream may be unread. A reader acknowledges half at a time.
	Window = 16
	// maxSessions is how many calls one guest may have under way, and maxStreams
	// leaves room beyond them for the node's own.
	maxSessions, maxStreams = 256, 272

	// A frame is frameMark, and then its kind, stream and payload with no newline in them.
	frameMark   = '#'
	frameHeader = 1 + 8
	maxFrame    = 2 + 2*(frameHeader+MaxPayload)
)

// Kind says what a frame holds.
type Kind byte

// The kinds that a stream's users send.
const (
	// Data is standard input or output, or the bytes of a connection.
	Data Kind = 'd'
	// Errors is standard error.
	Errors Kind = 'e'
	// End means that no more Data follows from its sender.
	End Kind = 'z'
	// Resize has a terminal's rows and columns.
	Resize Kind = 'r'
)

const (
	opening      Kind = 'o'
	acknowledged Kind = 'a'
	closing      Kind = 'x'
	// A JSON value is any number of parts, and a last one.
	valuePart Kind = 'p'
	valueEnd  Kind = 'v'
	// A clock frame belongs to no stream. In place of the stream's number it has a time, in
	// nanoseconds since 1970. The agent sets its clock to that time, and sends the frame back.
	clock Kind = 'c'
)

var (
	newline, escapedNewline = []byte{'\n'}, []byte{0xdb, 'n'}
	escape, escapedEscape   = []byte{0xdb}, []byte{0xdb, 'e'}
)

// ErrClosed is the error of a stream that has ended.
var ErrClosed = errors.New("the connection to the guest has ended")

// Mux carries streams. Only the node opens them, and each side has room for all
// that the other may send, so no stream holds up another and a guest cannot make
// the node keep anything that it did not ask for.
type Mux struct {
	// OnClock, unless nil, is called with the time in each clock frame.
	OnClock func(time.Time)

	ctx    context.Context
	outbox chan []byte
	accept func(*Stream)

	mu      sync.Mutex
	streams map[uint64]*Stream
	// late is how many frames may still be on their way to streams that have ended.
	late int
}

// NewMux writes to w until ctx ends. Accept is nil on the node.
func NewMux(ctx context.Context, w io.Writer, accept func(*Stream)) *Mux {
	m := &Mux{ctx: ctx, outbox: make(chan []byte), accept: accept, streams: map[uint64]*Stream{}, late: 4 * Window}
	go func() {
		for {
			select {
			case line := <-m.outbox:
				_, _ = w.Write(line) // Whoever reads sees the connection fail.
			case <-ctx.Done():
				return
			}
		}
	}()
	return m
}

// Reset ends every stream.
func (m *Mux) Reset() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for id, s := range m.streams {
		s.end()
		delete(m.streams, id)
	}
}

func (m *Mux) send(ctx context.Context, kind Kind, id uint64, payload []byte) error {
	if ctx.Err() != nil {
		return ErrClosed
	}
	select {
	case m.outbox <- encodeFrame(kind, id, payload):
		return nil
	case <-ctx.Done():
		return ErrClosed
	}
}

func encodeFrame(kind Kind, id uint64, payload []byte) []byte {
	plain := append(binary.BigEndian.AppendUint64([]byte{frameMark, byte(kind)}, id), payload...)
	return append(bytes.ReplaceAll(bytes.ReplaceAll(plain, escape, escapedEscape), newline, escapedNewline), '\n')
}

// add needs the lock.
func (m *Mux) add(id uint64) *Stream {
	s := &Stream{mux: m, id: id, inbox: make(chan frame, Window), unread: make(chan struct{}, Window)}
	s.ctx, s.end = context.WithCancel(m.ctx)
	m.streams[id] = s
	return s
}

// open returns a stream that ends with ctx at the latest.
func (m *Mux) open(ctx context.Context, most int) (*Stream, error) {
	m.mu.Lock()
	if len(m.streams) >= most {
		m.mu.Unlock()
		return nil, fmt.Errorf("the guest has %d sessions and forwarded connections already", maxSessions)
	}
	s := m.add(rand.Uint64())
	m.mu.Unlock()
	detach := context.AfterFunc(ctx, s.Close)
	context.AfterFunc(s.ctx, func() { detach() })
	return s, m.send(s.ctx, opening, s.id, nil)
}

// deliver reports whether line is a frame that its sender had a right to send.
func (m *Mux) deliver(line []byte) bool {
	if len(line) == 0 || line[0] != frameMark {
		return false
	}
	plain := bytes.ReplaceAll(bytes.ReplaceAll(line[1:], escapedNewline, newline), escapedEscape, escape)
	if len(plain) < frameHeader || len(plain) > frameHeader+MaxPayload {
		return false
	}
	kind, id := Kind(plain[0]), binary.BigEndian.Uint64(plain[1:])
	if kind == clock && m.OnClock != nil {
		m.OnClock(time.Unix(0, int64(id)))
		return false // It counts against the sender's rate, as a status does.
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	switch s := m.streams[id]; {
	case s == nil && kind == opening && m.accept != nil:
		go m.accept(m.add(id))
		return true
	case s == nil:
		m.late = max(m.late-1, 0)
		return m.late > 0
	case kind == acknowledged && len(s.unread) >= Window/2:
		for range Window / 2 {
			<-s.unread
		}
		return true
	case kind != acknowledged && kind != closing && len(s.inbox) < Window:
		s.inbox <- frame{kind, plain[frameHeader:]}
		return true
	default:
		s.left.Store(kind == closing)
		s.end()
		delete(m.streams, id)
		return kind == closing
	}
}
