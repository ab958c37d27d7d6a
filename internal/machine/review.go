package machine

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// review checks, now and then, what a machine counts on. It returns how soon it
// has more to do. What it cannot find out changes nothing, and leaves no mark.
func (w *worker) review(ctx context.Context, in Intent) time.Duration {
	r := w.record
	kept := !r.asleep() && in.Want.Leaving() && in.Want != lifecycle.Delete && (r.Stage == lifecycle.Saved || r.Stage == lifecycle.Cold)
	hibernated := in.Want == lifecycle.Hibernate && r.Stage == lifecycle.Saved && w.pushed()
	unconfirmed := in.Want == lifecycle.Run && (r.Stage == lifecycle.Live && w.presence == lifecycle.Running || r.asleep()) && w.deeded() && w.held != w.ownDeed("")
	if r.Pod != in.Pod || !unconfirmed && (w.presence != lifecycle.Absent || !kept && !hibernated) || w.ReviewEvery == 0 {
		w.reviewAt, w.untagged = time.Time{}, false
		return lookAgain
	}
	if kept && r.Left.IsZero() {
		r.Left = time.Now()
		w.note(r)
	}
	if due := time.Until(w.reviewAt); due > 0 {
		return due
	} else if w.reviewAt.IsZero() {
		w.reviewAt = time.Now().Add(backoff.Policy{First: w.ReviewEvery, Max: w.ReviewEvery}.Delay(0))
		return 0
	}
	w.reviewAt = time.Time{}

	ctx, cancel := context.WithTimeout(ctx, lookAgain)
	defer cancel()
	unchanged := false
	w.locked(func() {
		pod := w.serving()
		unchanged = pod != nil && pod.Pod == in.Pod && pod.Want == in.Want
		w.idleUntil(cancel)
	})
	switch {
	case !unchanged:
	case kept:
		w.reviewKept(ctx, in)
	case unconfirmed:
		w.confirmDeed(ctx, in)
	default:
		w.reviewHibernated(ctx, in)
	}
	w.locked(func() { w.stopIdling = nil })
	return 0
}

// reviewKept gives up a machine that no successor has come for, or whose successor went elsewhere.
func (w *worker) reviewKept(ctx context.Context, in Intent) {
	r, spare := w.record, w.record.Stage == lifecycle.Saved && w.pushed()
	giveUp := func(why string) {
		w.Log.Warn("the node gives up a VM that has no pod: "+why, "vm", w.name, "pod", r.Pod.Namespace+"/"+r.Pod.Name)
		r.Stage = lifecycle.Discarded
		w.note(r)
	}
	// One that is still to be pushed waits for that, however long.
	expendable := spare || w.Remote == nil || r.Aside || r.Stage == lifecycle.Saved && w.localErr != nil && !unsure(w.localErr)
	switch d, err := w.readDeed(ctx); {
	case err != nil:
	case spare && d.Machine == r.ID && d.Snapshot == "":
		r.Snapshot = r.Snapshot.unpushed() // A successor has missed the tag.
		w.note(r)
		w.locked(func() { w.held = Deed{} })
	case w.KeepUnclaimed > 0 && time.Since(r.Left) > w.KeepUnclaimed && expendable:
		giveUp("its time is up")
	case !w.deeded() || d.Machine == r.ID || d.Snapshot != "" && d.Snapshot == r.Snapshot.ID:
	case d.others(r) && spare:
		giveUp("it has moved to another node")
	case d.others(r):
		_ = w.moveAside() // The next review tries again.
	case spare:
		if held, err := w.remote(in, nil).Lookup(ctx, r.repository(), ""); errors.Is(err, snapshot.ErrAbsent) || err == nil && held.ID != r.Snapshot.ID && !w.isOthers(held.Snapshot) {
			giveUp("it has since run elsewhere")
		}
	}
}

// reviewHibernated puts back a tag that has gone, or gone back in time. cocoon-operator deletes it just before
// it asks for a wake, so it must be missing twice.
func (w *worker) reviewHibernated(ctx context.Context, in Intent) {
	r, remote := w.record, w.remote(in, nil)
	held, err := remote.Lookup(ctx, r.repository(), "")
	if r.ranPast(held.Snapshot) {
		err = snapshot.ErrAbsent
	}
	twice := w.untagged
	if w.untagged = errors.Is(err, snapshot.ErrAbsent); !w.untagged || !twice {
		return
	}
	if d, err := w.readDeed(ctx); err != nil || d.others(r) && d.Snapshot != r.Snapshot.ID {
		return
	}
	if w.localErr != nil {
		if err = remote.Retag(ctx, r.repository(), r.Snapshot.Digest, r.lineage()); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
			return
		}
	}
	w.tell(in.Pod, true, "SnapshotMissing", "%s has disappeared, and the node puts it back if it can", r.Snapshot.Reference)
	if err != nil {
		r.Snapshot = r.Snapshot.unpushed()
		w.note(r)
	}
}
