package machine

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

const (
	// trimAgain covers a registry that was down, and copies that grew without a push.
	trimAgain = time.Minute
	// keepTemplates is how long the node's copy of one stays without a VM made from it.
	keepTemplates, keepTemplatesWhenFull = 7 * 24 * time.Hour, 10 * time.Minute
)

// Taken is the space that the copies take.
func Taken(copies []Copy) (bytes int64) {
	for _, c := range copies {
		bytes += c.Bytes
	}
	return bytes
}

// Trim offers drop one copy after another while all together take more than the
// budget, and returns what they take then. Drop reports whether the copy is gone.
func Trim(copies []Copy, budget int64, drop func(Copy) bool) (taken int64) {
	taken = Taken(copies)
	for _, c := range copies {
		if taken > budget && c.Bytes > 0 && drop(c) {
			taken -= c.Bytes
		}
	}
	return taken
}

// keepBudget drops the spare copies of hibernated VMs, and never an only one.
func (m *Manager) keepBudget(ctx context.Context) {
	for full, wasOver := false, false; ; {
		copies, _ := Copies(m.Dir) // A record that cannot be read keeps its files.
		budget := m.Budget
		if m.Shelf.Prune(keepTemplates); full {
			m.Shelf.Prune(keepTemplatesWhenFull)
			budget = min(budget, Taken(copies)-1)
		}
		var census metrics.Store
		dropped := map[string]bool{}
		taken := Trim(copies, budget, func(c Copy) bool {
			dropped[c.Dir] = m.dropSpare(ctx, c)
			return dropped[c.Dir]
		})
		for _, c := range copies {
			if c.Pushed == "" {
				census.Only += c.Bytes
			} else if !dropped[c.Dir] {
				census.Spare += c.Bytes
			}
		}
		census.Budget = m.Budget
		m.Metrics.Stored(census)
		over := taken > m.Budget
		if over && !wasOver {
			m.Log.Warn("saved VMs take more than their budget, and none of them is a spare copy", "bytes", taken, "budget", m.Budget)
		}

		select {
		case <-ctx.Done():
			return
		case <-m.diskFull:
			full = true
		case <-m.grown:
			full = false
		case <-time.After(trimAgain):
			full = false
		}
		wasOver = over
	}
}

// couldFit reports whether dropping spare copies might make room for so many bytes.
func (m *Manager) couldFit(bytes int64) bool {
	copies, _ := Copies(m.Dir)
	_, free, err := sparse.Space(m.Dir)
	return err != nil || bytes <= free+Taken(slices.DeleteFunc(copies, func(c Copy) bool { return c.Pushed == "" }))
}

func (m *Manager) dropSpare(ctx context.Context, c Copy) bool {
	var remote *snapshot.Remote
	m.mu.Lock()
	w := m.byName[c.record.vmName()]
	if w != nil && m.Remote != nil {
		if pod := w.serving(); pod != nil && pod.Pod == c.Pod && (pod.Want == lifecycle.Hibernate || pod.Want == lifecycle.Keep) {
			remote = m.Remote.For(snapshot.Caller{Keychains: w.keychains(pod.Intent)})
		}
	}
	m.mu.Unlock()
	err := c.Drop(ctx, remote)
	if w == nil {
		return err == nil // Its record was damaged when the daemon started.
	}
	if errors.Is(err, snapshot.ErrDamaged) && c.Absence == nil {
		w.tell(c.Pod, true, "RegistryCopyDamaged", "the node keeps its copy: %v", err)
		signal(w.wake)
	}
	if err != nil {
		m.Log.Debug("a local copy stays", "vm", c.Name, "reason", err)
		return false
	}
	w.tell(c.Pod, false, "LocalCopyDropped", "the node made room by dropping its copy of %s; a wake pulls %s", Bytes(c.Bytes), c.Pushed)
	signal(w.wake)
	return true
}

// Bytes is a size as people read it.
func Bytes(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
