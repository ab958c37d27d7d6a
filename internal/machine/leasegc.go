package machine

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

// reviewsPerCollection is how many times ReviewEvery passes between two looks at all of the node's Leases.
const reviewsPerCollection = 10

// collectLeases tidies the entries that name this node and that no worker looks after.
func (m *Manager) collectLeases(ctx context.Context) {
	if m.ReviewEvery == 0 {
		return
	}
	// The first look comes soon, since a crash is what leaves entries behind.
	pace := backoff.Policy{First: m.ReviewEvery, Max: reviewsPerCollection * m.ReviewEvery}
	for round := 0; ; round++ {
		select {
		case <-ctx.Done():
			return
		case <-m.leasesStale:
			round = 0
		case <-time.After(pace.Delay(round)):
		}
		if err := m.collectLeasesOnce(ctx); err != nil && ctx.Err() == nil {
			m.Log.Debug("cannot tidy the node's Leases", "error", err)
		}
	}
}

func (m *Manager) collectLeasesOnce(ctx context.Context) error {
	leases, err := m.Cluster.ListLeases(ctx, m.ownLeases())
	if err != nil {
		return err
	}
	holders, formerHolders := map[string]bool{}, map[string]bool{}
	for _, lease := range leases {
		for _, e := range lease.Entries {
			holders[e.Machine] = holders[e.Machine] || !e.Released
			for _, c := range e.Copies {
				formerHolders[c.Machine] = true
			}
		}
	}
	// A guest with no record stays only for as long as someone may still come back for it.
	if err := m.stopDamaged(ctx, func(id string) bool { return formerHolders[id] || !holders[id] && !m.hasDirectory(id) }); err != nil {
		return err
	}
	for _, lease := range leases {
		for n, e := range lease.Entries {
			if !e.exists() {
				continue // An entry of version 1 is converted by its own worker.
			}
			if problem := m.collectEntry(ctx, slot{e, lease, n}); problem != nil {
				// After a write, the Lease's other entries wait for the next look.
				err = errors.Join(err, problem)
				break
			}
		}
	}
	return err
}

// ownLeases selects those that name this node. One of version 1 has no label to say so, which matters only to a damaged VM.
func (m *Manager) ownLeases() LeaseFilter {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.damaged) > 0 {
		return LeaseFilter{}
	}
	return LeaseFilter{Node: m.Node}
}

// collectEntry returns errLookAgain if it has written the Lease.
func (m *Manager) collectEntry(ctx context.Context, s slot) error {
	next := s.Entry
	for _, c := range s.Copies {
		if c.Node == m.Node && (!m.hasDirectory(c.Machine) || m.isAside(c.Machine)) {
			next = next.without(c.Machine)
		}
	}
	// A claim that was cut short has taken the name for a machine that never came to be.
	if s.held() && s.Node == m.Node && s.Snapshot != "" && !m.hasDirectory(s.Machine) {
		next.Released = true
	}
	if len(next.Copies) != len(s.Copies) || next.Released != s.Released {
		_, err := s.write(ctx, m.Cluster, next)
		return errors.Join(err, errLookAgain)
	}
	if s.Released && s.Node == m.Node {
		return m.discardIfSetDeleted(ctx, m.Remote, s)
	}
	return nil
}

// hasDirectory is false only if it is proven that the machine has none. The ID comes from a Lease.
func (m *Manager) hasDirectory(id string) bool {
	if !filepath.IsLocal(id) {
		return false
	}
	_, err := os.Lstat(filepath.Join(m.Dir, id))
	return !errors.Is(err, os.ErrNotExist)
}

func (m *Manager) isAside(id string) bool {
	r, err := readRecord(filepath.Join(m.Dir, id))
	return err == nil && r.Aside
}
