package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/lifecycle"
)

// errLookAgain ends a step that has changed its own premises. It is no failure.
var errLookAgain = errors.New("the VM's record or Lease has changed")

// ownership is what a worker knows of its machine's entry. The zero value knows nothing.
type ownership struct {
	standing standing
	// pod, snapshot and digest are the record's when the entry was last brought up to date.
	pod      Pod
	snapshot string
	digest   string
	// mayRun is true if the entry says that only this machine has the newest state.
	mayRun bool
}

func (w *worker) setOwnership(o ownership) { w.locked(func() { w.ownership = o }) }

// announced reports whether the Lease is known to need no news of the pushed snapshot. It needs the lock.
func (w *worker) announced() bool {
	o, r := w.ownership, w.record
	return r.Aside || !o.mayRun && o.pod == r.Pod && o.snapshot == r.Snapshot.ID && o.digest == r.Snapshot.Digest
}

func (w *worker) mayRun() bool {
	return w.record.Aside || w.ownership.mayRun && w.ownership.pod == w.record.Pod
}

// readLease returns that of the worker's VM name, with a namespace UID in every entry.
func (w *worker) readLease(ctx context.Context, r record) (Lease, error) {
	lease, err := w.Cluster.ReadLease(ctx, w.namespace, cmp.Or(r.Name, w.name))
	if err != nil || lease.Created.IsZero() {
		return lease, because(lifecycle.Cluster, err)
	}
	namespace, err := w.Cluster.Namespace(ctx, w.namespace)
	lease.Entries = slices.Clone(lease.Entries)
	for n, e := range lease.Entries {
		if lease.Entries[n].NamespaceUID = namespace.ownerOf(e.NamespaceUID, lease.Created); e.Machine == r.ID && r.Machine.NamespaceUID != "" {
			lease.Entries[n].NamespaceUID = r.Machine.NamespaceUID
		}
	}
	return lease, because(lifecycle.Cluster, err)
}

func (w *worker) writeEntry(ctx context.Context, s slot, next Entry) (slot, error) {
	s, err := s.write(ctx, w.Cluster, next)
	return s, because(lifecycle.Cluster, err)
}

// readSlot returns the machine's entry, and its record with a namespace UID.
func (w *worker) readSlot(ctx context.Context, in Intent) (s slot, r record, err error) {
	if r = w.record; r.Machine.NamespaceUID == "" {
		if r.Machine.NamespaceUID, err = w.findNamespaceUID(ctx, in); err != nil {
			return s, r, err
		}
	}
	lease, err := w.readLease(ctx, r)
	return lease.slotOf(r), r, err
}

// findNamespaceUID is for a record that has none. It goes by a time at which the machine's namespace existed.
func (w *worker) findNamespaceUID(ctx context.Context, in Intent) (string, error) {
	r := w.record
	local, _, _ := r.openSnapshot(w.path(dataDir)) // Without one, there is no time.
	seen := cmp.Or(r.Machine.NamespaceSeen, local.Created)
	if in.Pod == r.Pod && in.Spec.Created.After(seen) {
		seen = in.Spec.Created
	}
	// A machine that has never run on this node has only what it was inherited from.
	if seen.IsZero() {
		lease, err := w.readLease(ctx, r)
		if s := lease.find(func(e Entry) bool { return e.Pod == r.Pod || e.Snapshot != "" && e.Snapshot == r.Snapshot.ID }); err != nil || s.exists() {
			return s.NamespaceUID, err
		}
		t := w.lookUpTag(ctx, in, r.repository())
		if t.unanswered() {
			return "", t.failure()
		}
		seen = t.machine.NamespaceSeen
	}
	namespace, err := w.Cluster.Namespace(ctx, w.namespace)
	return namespace.ownerOf("", seen), because(lifecycle.Cluster, err)
}

// syncLease makes the Lease and a machine that has state agree. A machine whose state is
// superseded or discarded is dealt with, and errLookAgain returned.
func (w *worker) syncLease(ctx context.Context, in Intent) (slot, error) {
	return w.updateLease(ctx, in, false)
}

// updateLease is syncLease. With resuming, it also records that a guest is about to run past its snapshot.
func (w *worker) updateLease(ctx context.Context, in Intent, resuming bool) (slot, error) {
	if w.record.Aside {
		return slot{}, nil
	}
	s, r, err := w.readSlot(ctx, in)
	if err != nil {
		return s, err
	}
	if s.held() && s.Machine == r.ID && r.Saves < s.Saves {
		return s, w.yieldToNewer(ctx, s)
	}
	next := s.Entry
	if !next.exists() {
		if next, err = w.entryFromTag(ctx, in, r); errors.Is(err, errForgotten) {
			return s, w.moveAside()
		} else if err != nil {
			return s, err
		}
	}
	r.Machine.NamespaceUID = cmp.Or(next.NamespaceUID, r.Machine.NamespaceUID)
	now, err := w.takeIfFree(ctx, in, r, next)
	if err != nil {
		return s, err
	}
	switch now {
	case holder:
		// A pod that is leaving does not speak for one that has claimed the name since.
		if !in.Want.Leaving() || !next.held() || next.Machine != r.ID || next.Pod == r.Pod {
			next = next.heldBy(w.Node, r)
		}
	case spare, ancestor:
		next = next.withCopy(NodeCopy{Node: w.Node, Machine: r.ID, Snapshot: r.Snapshot.ID})
	default:
	}
	if now.hasNewest() {
		r, next = w.agreeOnSnapshot(r, next, resuming && now == holder)
	}

	// A node that has not been upgraded refuses a Lease that this one has written, so one that only keeps a copy leaves it alone.
	if !s.lease.Created.IsZero() && in.Want.Leaving() && next.Machine == s.Machine && next.Snapshot == s.Snapshot {
		r, next = w.record, s.Entry
	}
	w.setOwnership(ownership{}) // The answer to the write may be lost.
	if s, err = w.writeEntry(ctx, s, next); err != nil {
		return s, err
	}
	if r.Machine.NamespaceUID != w.record.Machine.NamespaceUID || r.Snapshot != w.record.Snapshot {
		w.note(r)
	}
	w.setOwnership(ownership{standing: now, pod: r.Pod, snapshot: r.Snapshot.ID, digest: r.Snapshot.Digest, mayRun: now == holder && next.Snapshot == ""})

	switch atRest := w.presence == lifecycle.Absent && !r.asleep(); {
	case now == superseded && atRest:
		if err := w.removeLateTag(ctx, in, next); err != nil {
			return s, err
		}
		return s, w.moveAside()
	case now == discarded && atRest && in.Want.Leaving():
		w.Log.Info("a kept VM has been discarded elsewhere", "vm", w.name)
		return s, cmp.Or(w.dropCopy(ctx, in, grounds{discarded: true}), errLookAgain)
	default:
		return s, nil
	}
}

// yieldToNewer is for a machine whose files are older than what it has told the cluster, as after the node's
// disk was restored from a backup. It is set aside, and its pod claims the name anew.
func (w *worker) yieldToNewer(ctx context.Context, s slot) error {
	if w.presence != lifecycle.Absent || w.record.asleep() {
		return because(lifecycle.StateElsewhere, errors.New("the VM's record is older than the cluster's, and its guest runs"))
	}
	next := s.withCopy(NodeCopy{Node: w.Node, Machine: s.Machine})
	next.Released = true
	if _, err := w.writeEntry(ctx, s, next); err != nil {
		return err
	}
	return w.moveAside()
}

// takeIfFree returns the machine's standing, which is holder if it may take the name now.
func (w *worker) takeIfFree(ctx context.Context, in Intent, r record, e Entry) (standing, error) {
	switch now := e.standingOf(r); {
	case now == unrecorded:
		return holder, nil
	case now != spare || in.Want.Leaving():
		return now, nil
	}
	if taken, err := w.claimedByOther(ctx, in, e); err != nil || taken {
		return spare, err
	}
	return holder, nil
}

// claimedByOther reports whether a pod that is not going, and is not the given one, has the name.
func (w *worker) claimedByOther(ctx context.Context, in Intent, e Entry) (bool, error) {
	if e.Pod.UID == "" || e.Pod.UID == in.Pod.UID {
		return false, nil
	}
	exists, err := w.Cluster.PodExists(ctx, e.Pod)
	return exists, because(lifecycle.Cluster, err)
}

// agreeOnSnapshot is for a machine that has its name's newest state.
func (w *worker) agreeOnSnapshot(r record, e Entry, resuming bool) (record, Entry) {
	known := r.hibernated() && e.Snapshot == r.Snapshot.ID
	switch {
	case resuming:
		return r, e.at("", "")
	case known && w.localErr != nil && e.Digest != "":
		// Only a node with the files can have pushed them again, so the entry knows better.
		if w.pushed() {
			r.setRepository(cmp.Or(e.Repository, r.repository()))
			r.Snapshot.Reference, r.Snapshot.Digest = w.Remote.Reference(r.repository()), e.Digest
		}
		return r, e
	case r.hibernated() && w.pushed():
		if !known || !w.announced() {
			e.Repository = r.repository()
			e = e.at(r.Snapshot.ID, r.Snapshot.Digest)
		}
		if e.Machine == r.ID {
			e.Saves = r.Saves
		}
		return r, e
	case known:
		return r, e // The cluster goes on remembering a snapshot that is to be pushed again.
	default:
		return r, e.at("", "")
	}
}

// errForgotten means that neither the cluster nor the registry knows a kept machine whose Lease listed no copies.
var errForgotten = errors.New("the VM has since run elsewhere and been deleted, as far as anyone knows")

// entryFromTag stands in for an entry that is missing. It is zero unless the tag has state that the machine does not descend from.
func (w *worker) entryFromTag(ctx context.Context, in Intent, r record) (Entry, error) {
	if w.Remote == nil {
		return Entry{}, nil
	}
	t := w.lookUpTag(ctx, in, r.repository())
	switch {
	case t.absent() && w.record.Machine.NamespaceUID == "" && r.hibernated() && w.pushed() && in.Want.Leaving():
		return Entry{}, errForgotten
	case t.unanswered():
		return Entry{}, because(lifecycle.Registry, t.err)
	case !t.readable(), t.ID == r.Snapshot.ID, r.ranPast(t.Snapshot), t.machine.MAC == r.Machine.MAC && t.Created.Before(r.Launched):
		return Entry{}, nil
	}
	if ours, err := w.inSameNamespace(ctx, r, t); err != nil || !ours {
		return Entry{}, err
	}
	return t.entry(r.Machine.NamespaceUID, w.Node), nil
}

// take must succeed before a guest runs past what other nodes know of.
func (w *worker) take(ctx context.Context, in Intent) (taken bool, err error) {
	if w.mayRun() {
		return true, nil
	}
	if !w.record.used() {
		err = w.takeVacantName(ctx, in)
		return err == nil, err
	}
	s, err := w.updateLease(ctx, in, true)
	switch {
	case err != nil:
		return false, err
	case w.ownership.standing == discarded:
		return false, because(lifecycle.StateLost, errDiscarded)
	case !w.mayRun():
		return false, w.nameInUse(s.Entry)
	default:
		return true, nil
	}
}

var errDiscarded = errors.New("someone has discarded the VM's saved state, with torpor snapshot rm; replace the pod to start blank")

func (w *worker) nameInUse(e Entry) error {
	return because(lifecycle.NameInUse, fmt.Errorf("the pod %.253s on the node %.253s has the VM name %s; choose another name", e.Pod.Name, e.Node, w.name))
}

// takeVacantName is for a machine that has no state. If the name has gained some since
// the claim, the machine is dropped, and its pod claims the name anew.
func (w *worker) takeVacantName(ctx context.Context, in Intent) error {
	s, r, err := w.readSlot(ctx, in)
	if err != nil {
		return err
	}
	other := s.Entry
	if !other.exists() {
		if other, err = w.entryFromTag(ctx, in, r); err != nil {
			return err
		}
	}
	if other.exists() && (!other.held() || other.Machine != r.ID) {
		return cmp.Or(w.dropCopy(ctx, in, grounds{}), errLookAgain)
	}
	if _, err := w.writeEntry(ctx, s, s.heldBy(w.Node, r)); err != nil {
		return err
	}
	w.setOwnership(ownership{standing: holder, pod: r.Pod, mayRun: true})
	return nil
}

// announceSnapshot lets other nodes start from the snapshot that the registry has.
func (w *worker) announceSnapshot(ctx context.Context, in Intent) error {
	_, err := w.syncLease(ctx, in)
	return err
}

// askForRecheck has the nodes with a copy of the newest snapshot compare it with the registry's.
func (w *worker) askForRecheck(ctx context.Context, s slot) {
	if next := s.Entry; s.Snapshot != "" && s.nodeWithNewest(w.Node) != "" {
		next.Recheck = true
		_, _ = w.writeEntry(ctx, s, next) // The caller fails, and asks again at its next attempt.
	}
}

// leaveLease is the last word of a machine whose files are gone. If its state was discarded,
// so are the tag and the entry. Otherwise the entry goes on naming the newest snapshot.
func (w *worker) leaveLease(ctx context.Context, in Intent) error {
	if w.record.Aside {
		return nil
	}
	s, r, err := w.readSlot(ctx, in)
	if err != nil {
		return err
	}
	holds := s.held() && s.Machine == r.ID
	// A pod on another node may count on the snapshot, with nothing but the tag.
	claimedElsewhere := s.Snapshot != "" && s.Pod != r.Pod && holds
	lastCopy := s.hasState() && s.Released && s.Snapshot != "" && s.Snapshot == r.Snapshot.ID
	next := s.Entry
	switch ends := r.Retire || r.Snapshot.ID == ""; {
	case ends && (holds && !claimedElsewhere || lastCopy):
		// From here on, no other node starts from the tag that is about to go.
		if s, err = w.writeEntry(ctx, s, s.heldBy(w.Node, r).at("", "")); err != nil {
			return err
		}
		if r.Retire || s.Repository != "" {
			err = w.removeTag(ctx, in, r)
		}
		next = s.discard()
	case holds:
		next.Released = true
	case w.Remote == nil:
	case !s.exists() && r.Retire && r.used():
		err = w.remote(in, nil).Retire(ctx, r.repository(), r.lineage())
	default:
		err = w.removeLateTag(ctx, in, s.Entry)
	}
	if err != nil {
		return because(lifecycle.Registry, err)
	}
	_, err = w.writeEntry(ctx, s, next.without(r.ID))
	return err
}
