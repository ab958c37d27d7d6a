package snapshot

import "sync"

// Phase is a part of a transfer. Its text is fit to show.
type Phase string

// The phases. A push may repack, or send more than once.
const (
	Scanning  Phase = "reading pages"
	Sending   Phase = "sending new pages"
	Repacking Phase = "repacking"
	Receiving Phase = "receiving"
)

// Progress is how far one call has come.
type Progress struct {
	Phase Phase
	// Done and Total are bytes of this phase. A scan skips holes, and may end short of its total.
	Done, Total int64
	// Changed is the size of the new pages that the registry has taken.
	Changed int64
	// Moved is what has gone to or come from the registry.
	Moved int64
}

// meter adds up the work of several goroutines, and reports it from one at a time.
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
		p.Done, p.Changed, p.Moved = min(p.Done+more.Done, p.Total), p.Changed+more.Changed, p.Moved+more.Moved
	})
}

func (m *meter) update(change func(*Progress)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if change(&m.now); m.report != nil {
		m.report(m.now)
	}
}

// tally counts what is written to it.
type tally func(bytes int64)

func (t tally) Write(p []byte) (int, error) {
	t(int64(len(p)))
	return len(p), nil
}
