package agent

import (
	"bytes"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/guest"
)

const (
	// journalSize is how much output the guest keeps for a node that is disconnected, or that it has
	// just moved to.
	journalSize = 1 << 20
	// chunkCost is the bookkeeping overhead that each chunk counts against journalSize.
	chunkCost = 64
	// stallLimit is how long a write to a full journal waits for the node before the oldest output is
	// dropped.
	stallLimit = 5 * time.Second
)

// journal holds the most recent output of one container.
type journal struct {
	// onUnread is called to tell the node that there may be output which no one is reading.
	onUnread func()

	mu     sync.Mutex
	chunks []guest.Chunk
	cost   int
	// end counts the bytes written since boot, and sent counts those that have been sent to a node.
	end, sent uint64
	readers   int
	announced bool
	// stalled is true once the node has read nothing for stallLimit.
	stalled bool
	// moved is closed and replaced when end or sent changes.
	moved chan struct{}
}

func (j *journal) length() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.end
}

// move wakes everyone who waits for end or sent to change. The caller must hold mu.
func (j *journal) move() {
	close(j.moved)
	j.moved = make(chan struct{})
}

func (j *journal) add(run uint32, data []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for j.cost+len(data) > journalSize {
		// Keep the last window of sent chunks, because they may still be in flight and are lost if the
		// node disconnects. A full journal always has many more chunks than a window.
		if oldest := j.chunks[0]; j.chunks[guest.Window+2].Offset < j.sent || j.stalled {
			j.chunks = j.chunks[1:]
			j.cost -= len(oldest.Data) + chunkCost
			continue
		}
		moved, sent := j.moved, j.sent
		j.mu.Unlock()
		select {
		case <-moved:
			j.mu.Lock()
		case <-time.After(stallLimit):
			j.mu.Lock()
			j.stalled = j.sent == sent
		}
	}
	j.chunks = append(j.chunks, guest.Chunk{ChunkHeader: guest.ChunkHeader{Offset: j.end, UnixNano: time.Now().UnixNano(), Run: run}, Data: slices.Clone(data)})
	j.cost += len(data) + chunkCost
	j.end += uint64(len(data))
	j.move()
	if j.readers == 0 && !j.announced {
		j.announced = true
		j.onUnread()
	}
}

// send streams the output from the given offset, until the stream ends.
func (j *journal) send(s *guest.Stream, from uint64) {
	j.mu.Lock()
	j.readers++
	for s.Context().Err() == nil {
		if from != j.sent {
			j.sent, j.stalled = from, false
			j.move()
		}
		n := sort.Search(len(j.chunks), func(n int) bool { return j.chunks[n].Offset+uint64(len(j.chunks[n].Data)) > from })
		if n == len(j.chunks) {
			moved := j.moved
			j.mu.Unlock()
			select {
			case <-moved:
			case <-s.Context().Done():
			}
		} else {
			chunk := j.chunks[n]
			j.mu.Unlock()
			if err := s.Send(guest.Data, chunk.Encode()); err == nil {
				from = chunk.Offset + uint64(len(chunk.Data))
			}
		}
		j.mu.Lock()
	}
	j.readers--
	j.announced = false
	j.mu.Unlock()
	j.onUnread()
}

// tail returns up to the last most bytes of a run's output.
func (j *journal) tail(run uint32, most int) (text []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, chunk := range slices.Backward(j.chunks) {
		if chunk.Run != run || len(text) >= most {
			break
		}
		text = slices.Concat(chunk.Data, text)
	}
	return text[max(len(text)-most, 0):]
}

// lines writes whole lines to the journal, so that standard output and standard error do not mix
// within a line.
type lines struct {
	journal *journal
	run     uint32
	pending []byte
}

func (l *lines) Write(p []byte) (int, error) {
	l.pending = append(l.pending, p...)
	for {
		n := bytes.LastIndexByte(l.pending[:min(len(l.pending), guest.MaxChunk)], '\n') + 1
		if n == 0 && len(l.pending) < guest.MaxChunk {
			return len(p), nil
		} else if n == 0 {
			n = guest.MaxChunk
		}
		l.journal.add(l.run, l.pending[:n])
		l.pending = slices.Delete(l.pending, 0, n)
	}
}

func (l *lines) flush() {
	if len(l.pending) > 0 {
		l.journal.add(l.run, l.pending)
	}
}
