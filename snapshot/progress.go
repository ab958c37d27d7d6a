package snapshot

import (
	"io"
	"sync"
)

// Phase is a stage of a transfer. Its text is meant to be shown to users.
type Phase string

// These are the phases. A push may go through Sending and Repacking more than once.
const (
	Scanning  Phase = "reading pages"
	Sending   Phase = "sending new pages"
	Repacking Phase = "repacking"
	Receiving Phase = "receiving"
)

// Progress describes how far a transfer has come.
type Progress struct {
	Phase Phase
	// Done and Total count the bytes of this phase. A scan skips holes, and may end short of its
	// total.
	Done, Total int64
	// Read is how much of the files has been read to find out what has changed.
	Read int64
	// Changed is the size of the new pages that have been uploaded.
	Changed int64
	// Moved is the number of bytes sent to or received from the registry.
	Moved int64
}

// meter adds up the progress of several goroutines, and calls report from one at a time.
type meter struct {
	mu     sync.Mutex
	now    Progress
	report func(Progress)
}

func (m *meter) begin(phase Phase, total int64) {
	m.update(func(p *Progress) { p.Phase, p.Done, p.Total = phase, 0, total })
}

func (m *meter) add(more Progress) {
	m.update(func(p *Progress) {
		p.Done = min(p.Done+more.Done, p.Total)
		p.Read += more.Read
		p.Changed += more.Changed
		p.Moved += more.Moved
	})
}

func (m *meter) update(change func(*Progress)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.now)
	if m.report != nil {
		m.report(m.now)
	}
}

func (m *meter) moved() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.now.Moved
}

// counting counts what is read from the registry.
func (m *meter) counting(r io.Reader) io.Reader {
	return io.TeeReader(r, tally(func(n int64) { m.add(Progress{Done: n, Moved: n}) }))
}

// tally is a Writer that only reports the size of each write.
type tally func(bytes int64)

func (t tally) Write(p []byte) (int, error) {
	t(int64(len(p)))
	return len(p), nil
}
