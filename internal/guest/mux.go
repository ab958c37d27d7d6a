package guest

import (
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
	// Window is how many frames of a stream may be unacknowledged. A reader acknowledges half a window
	// at a time.
	Window = 16
	// maxSessions limits the exec, attach and port-forward calls to one guest. maxStreams is higher,
	// to leave room for the node's own calls, such as each container's log and three probes.
	maxSessions, maxStreams = 256, 256 + 16 + 4*MaxContainers + MaxEphemeral

	// A frame is one line. It has frameMark, and then its kind, stream id and payload with newlines
	// escaped.
	frameMark   = '#'
	frameHeader = 1 + 8
	maxFrame    = 2 + 2*(frameHeader+MaxPayload)
)

// Kind says what a frame holds.
type Kind byte

// These are the kinds of frame that users of a Stream send.
const (
	// Data is standard input or output, or the bytes of a connection.
	Data Kind = 'd'
	// Errors is standard error.
	Errors Kind = 'e'
	// End means that no more Data follows from its sender.
	End Kind = 'z'
	// Resize carries a TerminalSize.
	Resize Kind = 'r'
)

const (
	opening      Kind = 'o'
	acknowledged Kind = 'a'
	closing      Kind = 'x'
	// A JSON value is sent as any number of valuePart frames and one valueEnd frame.
	valuePart Kind = 'p'
	valueEnd  Kind = 'v'
	// A clock frame belongs to no stream. In place of the stream id it has a time, in nanoseconds
	// since 1970. The agent sets its clock to that time, and sends the frame back.
	clock Kind = 'c'
)

// lines holds the buffers of frames that have been written.
var lines = sync.Pool{New: func() any { return new([]byte) }}

// ErrClosed is the error of a stream that has ended.
var ErrClosed = errors.New("the connection to the guest has ended")

// Mux multiplexes streams over one connection. Only the node opens streams, and each side buffers a
// full window for each of them. So one stream cannot block another, and a guest cannot make the node
// store data that it did not ask for.
type Mux struct {
	// OnClock is optional, and is called with the time in each clock frame.
	OnClock func(time.Time)

	ctx    context.Context
	outbox chan *[]byte
	accept func(*Stream)

	mu      sync.Mutex
	streams map[uint64]*Stream
	// late is the number of frames that may still be in flight to closed streams. Those do not count
	// against the sender's rate.
	late int
}

// NewMux returns a Mux that writes to w until ctx ends. It calls accept for each stream that the peer
// opens. The node passes nil.
func NewMux(ctx context.Context, w io.Writer, accept func(*Stream)) *Mux {
	m := &Mux{ctx: ctx, outbox: make(chan *[]byte), accept: accept, streams: map[uint64]*Stream{}, late: 4 * Window}
	go func() {
		for {
			select {
			case line := <-m.outbox:
				// A broken connection is noticed and reported by its reader.
				_, _ = w.Write(*line)
				lines.Put(line)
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
	line := lines.Get().(*[]byte)
	*line = appendFrame((*line)[:0], kind, id, payload)
	select {
	case m.outbox <- line:
		return nil
	case <-ctx.Done():
		return ErrClosed
	}
}

func appendFrame(line []byte, kind Kind, id uint64, payload []byte) []byte {
	header := binary.BigEndian.AppendUint64([]byte{frameMark, byte(kind)}, id)
	return append(appendEscaped(appendEscaped(line, header), payload), '\n')
}

// add registers a new stream. The caller must hold mu.
func (m *Mux) add(id uint64) *Stream {
	s := &Stream{mux: m, id: id, inbox: make(chan frame, Window), unread: make(chan struct{}, Window)}
	s.ctx, s.end = context.WithCancel(m.ctx)
	m.streams[id] = s
	return s
}

// open starts a stream, unless too many are open already. The stream is closed when ctx ends.
func (m *Mux) open(ctx context.Context, session bool) (*Stream, error) {
	m.mu.Lock()
	if len(m.streams) >= maxStreams || session && m.sessions() >= maxSessions {
		m.mu.Unlock()
		return nil, fmt.Errorf("the guest has %d sessions and forwarded connections already; close one and try again", maxSessions)
	}
	s := m.add(rand.Uint64())
	s.session = session
	m.mu.Unlock()
	detach := context.AfterFunc(ctx, s.Close)
	context.AfterFunc(s.ctx, func() { detach() })
	return s, m.send(s.ctx, opening, s.id, nil)
}

// sessions counts the streams that users have asked for. The caller must hold mu.
func (m *Mux) sessions() (count int) {
	for _, s := range m.streams {
		if s.session {
			count++
		}
	}
	return count
}

// deliver routes line to its stream if it is a frame. It reports whether the frame was expected, and
// so is exempt from the sender's rate limit.
func (m *Mux) deliver(line []byte) bool {
	if len(line) == 0 || line[0] != frameMark {
		return false
	}
	plain := unescape(line[1:])
	if len(plain) < frameHeader || len(plain) > frameHeader+MaxPayload {
		return false
	}
	kind, id := Kind(plain[0]), binary.BigEndian.Uint64(plain[1:])
	if kind == clock && m.OnClock != nil {
		m.OnClock(time.Unix(0, int64(id)))
		// A clock frame counts against the sender's rate, as a status does.
		return false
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
