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
	// journalSize is how much output the guest keeps for a node that is away, or new to it.
	journalSize = 1 << 20
	chunkCost   = 64
	// stallLimit is how long output waits for the node, before the oldest makes way.
	stallLimit = 5 * time.Second
)

// journal is the end of the command's output.
type journal struct {
	// unheard is called when there is output and no one to read it.
	unheard func()

	mu     sync.Mutex
	chunks []guest.Chunk
	cost   int
	// end counts the bytes written, and sent those that a node has taken.
	end, sent uint64
	readers   int
	announced bool
	// stalled means that the node has taken nothing for too long.
	stalled bool
	// moved is closed and replaced when end or sent changes.
	moved chan struct{}
}

func (j *journal) length() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.end
}

// move needs the lock.
func (j *journal) move() {
	close(j.moved)
	j.moved = make(chan struct{})
}

func (j *journal) add(run uint32, data []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for j.cost+len(data) > journalSize {
		// What is still on its way is lost if the node hangs up. A full journal has many more chunks than that.
		if oldest := j.chunks[0]; j.chunks[guest.Window+2].Offset < j.sent || j.stalled {
			j.chunks, j.cost = j.chunks[1:], j.cost-len(oldest.Data)-chunkCost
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
	j.cost, j.end = j.cost+len(data)+chunkCost, j.end+uint64(len(data))
	if j.move(); j.readers == 0 && !j.announced {
		j.announced = true
		j.unheard()
	}
}

// send returns when the stream ends.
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
			if s.Send(guest.Data, chunk.Encode()) == nil {
				from = chunk.Offset + uint64(len(chunk.Data))
			}
		}
		j.mu.Lock()
	}
	j.readers, j.announced = j.readers-1, false
	j.mu.Unlock()
	j.unheard()
}

// tail returns the last bytes of a run.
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

// lines keeps one output's lines whole, so that they do not mix with the other's.
type lines struct {
	journal *journal
	run     uint32
	pending []byte
}

func (l *lines) Write(p []byte) (int, error) {
	for l.pending = append(l.pending, p...); ; {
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
