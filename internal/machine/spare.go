package machine

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// upkeep is a worker's state for looking after a saved machine. A new pod resets it.
type upkeep struct {
	// reviewAt and pollAt are when the Lease and the tag are next looked at.
	reviewAt, pollAt time.Time
	// tagMissed is true if the last look did not find the snapshot under its tag.
	tagMissed bool
	// confirmed is the snapshot that was seen in the registry after its pod began to leave.
	confirmed savedAs
	// recheck is true if another node could not get the snapshot from the registry.
	recheck bool
	// verifyAfter holds back the next full read, of which verifications counts the earlier ones.
	verifyAfter   time.Time
	verifications int
}

// surplus reports whether the node has no use for a saved machine whose pod is leaving. It needs the lock.
func (w *worker) surplus(want lifecycle.Want) bool {
	left := w.record.Left
	return want != lifecycle.Keep || w.ownership.standing == ancestor || w.KeepUnclaimed > 0 && !left.IsZero() && time.Since(left) > w.KeepUnclaimed
}

// addUpkeep needs the lock.
func (w *worker) addUpkeep(f *lifecycle.Facts, want lifecycle.Want) {
	now := w.ownership.standing
	f.Outdated, f.Surplus = now != unrecorded && !now.hasNewest(), w.surplus(want)
	f.Confirmed = w.upkeep.confirmed == w.record.Snapshot
	f.VerifyDue = (f.Surplus || w.upkeep.recheck) && !time.Now().Before(w.upkeep.verifyAfter)
}

// confirm holds a leaving pod until its tag and every blob have been seen. It reads no blob.
func (w *worker) confirm(ctx context.Context, in Intent) error {
	t := tag{repository: w.record.repository()}
	if t.Stored, t.err = w.remote(in, nil).Lookup(ctx, t.repository, ""); t.err == nil && t.ID == w.record.Snapshot.ID {
		t.err = w.remote(in, nil).Confirm(ctx, t.repository, t.Stored)
	}
	whole := t.err == nil && t.ID == w.record.Snapshot.ID
	if w.Metrics.Attempted(metrics.Verify, whole); t.unanswered() {
		return t.failure()
	}
	if !whole {
		t.machine, _ = identityOf(t.Snapshot) // What cannot be read is of no namespace.
		return w.repairTag(ctx, in, t)
	}
	if in.Spec.Archive && in.Want != lifecycle.Keep {
		if err := w.archiveHibernated(ctx, in); err != nil {
			return err
		}
	}
	w.locked(func() { w.upkeep.confirmed = w.record.Snapshot })
	return nil
}

// verify reads the registry's whole copy. If that is good, a surplus machine leaves the node, and
// otherwise it is pushed again. No pod waits for this, so a failure only delays the next attempt.
func (w *worker) verify(ctx context.Context, in Intent) error {
	err := w.verifyOnce(ctx, in)
	if errors.Is(err, errLookAgain) || errors.Is(err, ErrLeaseChanged) || ctx.Err() != nil {
		return err
	}
	if err != nil {
		w.Log.Warn("the node keeps its copy of a VM that has no pod", "vm", w.name, "reason", err)
	}
	every := cmp.Or(w.ReviewEvery, time.Minute)
	delay := backoff.Policy{First: every / 60, Max: 30 * every}.Delay(w.upkeep.verifications)
	w.locked(func() { w.upkeep.verifyAfter, w.upkeep.verifications = time.Now().Add(delay), w.upkeep.verifications+1 })
	return nil
}

func (w *worker) verifyOnce(ctx context.Context, in Intent) error {
	s, err := w.syncLease(ctx, in)
	if err != nil {
		return err
	}
	now := w.ownership.standing
	if now == ancestor {
		return w.dropCopy(ctx, in, grounds{descendant: s.Entry})
	} else if !now.hasNewest() {
		return nil
	}
	if next := s.Entry; next.Recheck {
		next.Recheck = false
		if _, err := w.writeEntry(ctx, s, next); err != nil {
			return err
		}
	}
	var surplus bool
	if w.locked(func() { surplus = w.surplus(in.Want) }); surplus {
		err = w.dropCopy(ctx, in, grounds{})
	} else {
		err = w.mayGo(ctx, in, grounds{})
	}
	failed := tag{repository: w.record.repository(), err: err}
	if failed.unanswered() && !errors.Is(err, errNotTagged) {
		return err
	}
	if w.locked(func() { w.upkeep.recheck = false }); err == nil {
		return nil
	}
	if !errors.Is(err, snapshot.ErrDamaged) {
		failed = w.lookUpTag(ctx, in, failed.repository)
	}
	return w.repairTag(ctx, in, failed)
}

// repairTag acts on a registry that does not have the machine's snapshot whole under its tag.
// The node's copy is then an only copy, until it has been pushed again.
func (w *worker) repairTag(ctx context.Context, in Intent, t tag) error {
	r := w.record
	damaged := errors.Is(t.err, snapshot.ErrDamaged)
	if t.unanswered() {
		return t.failure()
	}
	if w.localErr != nil && !damaged {
		if err := w.retag(ctx, in, t); !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrConflict) && !errors.Is(err, snapshot.ErrDamaged) {
			return because(lifecycle.Registry, err)
		}
	}
	// A push reuses the blobs that it knows to exist, and would not notice that one has rotted.
	if damaged && w.localErr == nil {
		if err := snapshot.Forget(w.path(dataDir)); err != nil {
			return err
		}
	}
	if damaged {
		w.tell(in.Pod, true, "RegistryCopyDamaged", "the node keeps its copy, and pushes it again: %v", t.err)
	} else {
		w.tellOfMissingTag(in.Pod, t)
	}
	r.Snapshot = r.Snapshot.unpushed()
	r.Snapshot.Untagged = t.absent()
	w.note(r)
	signal(w.grown)
	return nil
}

// retag gives the tag back to the snapshot of a machine that has no files, while the registry has its manifest.
func (w *worker) retag(ctx context.Context, in Intent, t tag) error {
	// The Lease is read after the tag, so the tag cannot hold a newer snapshot than the Lease.
	s, err := w.syncLease(ctx, in)
	if err != nil || !w.ownership.standing.hasNewest() {
		return err
	}
	r := w.record
	if err := w.keepSetDeleted(ctx, in, s); err != nil {
		return err
	}
	lineage, err := w.replacing(ctx, r, t)
	if err == nil {
		err = w.remote(in, nil).Retag(ctx, r.repository(), r.Snapshot.Digest, lineage)
	}
	if err == nil {
		w.tellOfMissingTag(in.Pod, t)
	}
	return err
}

func (w *worker) tellOfMissingTag(pod Pod, t tag) {
	w.tell(pod, true, "SnapshotMissing", "%s %s, and the node puts the VM's newest snapshot back if it can", w.Remote.Reference(t.repository), t.describe())
}
