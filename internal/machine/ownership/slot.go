package ownership

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
)

// Slot is one entry within the Lease that it was read from. The Entry is zero if the Lease has none for the namespace.
type Slot struct {
	Entry
	lease Lease
	// index is the length of the Lease's entries if the Entry is zero.
	index int
}

// find returns the last entry that matches.
func (l Lease) find(matches func(Entry) bool) Slot {
	for n, e := range slices.Backward(l.Entries) {
		if matches(e) {
			return Slot{e, l, n}
		}
	}
	return Slot{lease: l, index: len(l.Entries)}
}

// slotOf returns the entry that names the machine, or else that of its namespace.
func (l Lease) slotOf(r state.Record) Slot {
	if s := l.find(func(e Entry) bool { return e.Mentions(r.ID) }); s.Exists() {
		return s
	}
	return l.find(func(e Entry) bool { return e.NamespaceUID == r.Machine.NamespaceUID })
}

// handed returns the latest entry that has state which the hand-over covers.
func (l Lease) handed(h HandOver) Slot {
	return l.find(func(e Entry) bool { return e.hasState() && h.Covers(e.NamespaceUID) })
}

// EntryOf returns the entry of a namespace. That is zero unless it has state.
func (l Lease) EntryOf(namespaceUID string) Entry {
	return l.find(func(e Entry) bool { return e.hasState() && e.NamespaceUID == namespaceUID }).Entry
}

// StandingOf judges a VM that has state by the entry that applies to it.
func (l Lease) StandingOf(r state.Record) lifecycle.Standing { return l.slotOf(r).StandingOf(r) }

// write replaces the entry, unless it is unchanged. An entry with no state and no copies is removed.
func (s Slot) write(ctx context.Context, cluster Cluster, next Entry) (Slot, error) {
	if reflect.DeepEqual(s.Entry, next) {
		return s, nil
	}
	lease := s.lease
	lease.Entries, lease.Created = nil, time.Time{}
	for n, e := range s.lease.Entries {
		switch {
		case n == s.index:
		case e.NamespaceUID == next.NamespaceUID && e.Discarded:
			// A namespace that is handed earlier state may have discarded a VM of its own before.
			for _, c := range e.Copies {
				next = next.withCopy(c)
			}
		default:
			lease.Entries = append(lease.Entries, e)
		}
	}
	kept := next.hasState() || len(next.Copies) > 0
	if kept {
		lease.Entries = slices.Insert(lease.Entries, min(s.index, len(lease.Entries)), next)
	}
	if len(lease.Entries) > maxEntries {
		return s, clusterError(fmt.Errorf("%d earlier namespaces named %s have left state under the VM name %s; discard some with `torpor snapshot rm --force`", maxEntries, lease.Namespace, lease.Name))
	}
	lease, err := cluster.WriteLease(ctx, lease)
	return lease.find(func(e Entry) bool { return kept && e.NamespaceUID == next.NamespaceUID }), clusterError(err)
}

func clusterError(err error) error { return lifecycle.Because(lifecycle.Cluster, err) }

// Slots returns one for each entry.
func (l Lease) Slots() (slots []Slot) {
	for n, e := range l.Entries {
		slots = append(slots, Slot{e, l, n})
	}
	return slots
}

// Prune removes what the entry says of a node's VMs that are gone, and reports whether it has written the Lease.
// Keeps says whether the node still has a VM's directory, and aside whether it keeps that VM under another name.
func (s Slot) Prune(ctx context.Context, cluster Cluster, node string, keeps, aside func(id string) bool) (written bool, err error) {
	next := s.Entry
	for _, c := range s.Copies {
		// A copy that is set aside stays listed while the entry names a snapshot, so that findByDigest ignores its tag.
		if c.Node == node && (!keeps(c.Machine) || aside(c.Machine) && s.Snapshot == "") {
			next = next.without(c.Machine)
		}
	}
	// A claim that was cut short has taken the name for a VM that was never stored.
	if s.Held() && s.Node == node && s.Snapshot != "" && !keeps(s.Machine) {
		next.Released = true
	}
	if len(next.Copies) == len(s.Copies) && next.Released == s.Released {
		return false, nil
	}
	_, err = s.write(ctx, cluster, next)
	return true, err
}
