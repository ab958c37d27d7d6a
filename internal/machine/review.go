package machine

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
)

// pollsPerReview is how many tags the node looks at within ReviewEvery. A look costs at most
// three requests with its login, so at the default of a minute that is one request a second.
const pollsPerReview = 20

// nextPoll returns the node's next free turn to look at a tag, no sooner than the given time.
func (m *Manager) nextPoll(earliest time.Time) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lastPoll = m.lastPoll.Add(m.ReviewEvery / pollsPerReview); m.lastPoll.Before(earliest) {
		m.lastPoll = earliest
	}
	return m.lastPoll
}

// review checks, now and then, what a machine counts on. It returns how soon it
// has more to do. What it cannot find out changes nothing, and leaves no mark.
func (w *worker) review(ctx context.Context, served Intent) time.Duration {
	// A pod that waits for the name does not stop the upkeep of the machine that has it.
	var in Intent
	w.locked(func() {
		if owner := w.find(w.record.Pod.UID); owner != nil {
			in = owner.Intent
		}
	})
	r, u := w.record, &w.upkeep
	if t := w.watch; t != nil && w.launch.restored && !w.launch.slept && r.Snapshot.Digest != "" && w.Remote != nil {
		t.keep("tag", r.Snapshot.ID, func(ctx context.Context) { w.warnOfOverruledTag(ctx, in, r) })
	}
	atRest := w.presence == lifecycle.Absent && !r.asleep()
	kept := atRest && in.Want.Leaving() && (r.Stage == lifecycle.Saved || r.Stage == lifecycle.Cold)
	hibernated := atRest && in.Want == lifecycle.Hibernate && r.Stage == lifecycle.Saved
	running := in.Want == lifecycle.Run && (r.Stage == lifecycle.Live && w.presence == lifecycle.Running || r.asleep())
	readsLease := !r.Aside && (kept || running && !w.mayRun() || hibernated && w.ownership.standing != holder)
	readsTag := (kept || hibernated) && r.Stage == lifecycle.Saved && w.pushed()
	if w.ReviewEvery == 0 || !readsLease {
		u.reviewAt = time.Time{}
	}
	if w.ReviewEvery == 0 || !readsTag {
		u.pollAt, u.tagMissed = time.Time{}, false
	}
	rest := lookAgain
	if wait := time.Until(u.verifyAfter); kept && wait > 0 {
		rest = wait
	}
	if w.ReviewEvery == 0 {
		return rest
	}
	if kept && r.Left.IsZero() {
		r.Left = time.Now()
		w.note(r)
	}

	if readsLease && u.reviewAt.IsZero() {
		u.reviewAt = time.Now().Add(backoff.Policy{First: w.ReviewEvery, Max: w.ReviewEvery}.Delay(0))
	}
	if readsTag && u.pollAt.IsZero() {
		u.pollAt = w.nextPoll(time.Now().Add(w.ReviewEvery))
	}
	for _, check := range []struct {
		at *time.Time
		do func(context.Context, Intent)
	}{{&u.reviewAt, w.reviewLease}, {&u.pollAt, w.reviewTag}} {
		if check.at.IsZero() {
			continue
		} else if wait := time.Until(*check.at); wait > 0 {
			rest = min(rest, wait)
			continue
		}
		w.whileIdle(ctx, served, func(ctx context.Context) {
			*check.at = time.Time{}
			check.do(ctx, in)
		})
		return 0
	}
	return rest
}

// whileIdle does short work that gives way to a new wish. It does none if there already is one.
func (w *worker) whileIdle(ctx context.Context, served Intent, work func(context.Context)) {
	ctx, cancel := context.WithTimeout(ctx, lookAgain)
	defer cancel()
	unchanged := false
	w.locked(func() {
		pod := w.serving()
		unchanged = pod != nil && pod.Pod == served.Pod && pod.Want == served.Want
		w.idleUntil(cancel)
	})
	if unchanged {
		work(ctx)
	}
	w.locked(func() { w.stopIdling = nil })
}

// reviewLease writes an entry that is missing, and learns what has become of a kept machine's name.
func (w *worker) reviewLease(ctx context.Context, in Intent) {
	if s, err := w.syncLease(ctx, in); err == nil && s.Recheck && w.localErr == nil {
		w.locked(func() { w.upkeep.recheck = true })
	}
}

// reviewTag puts back a tag that has gone, or gone back in time. cocoon-operator deletes
// a hibernated pod's just before it asks for a wake, so that one must be missed twice.
func (w *worker) reviewTag(ctx context.Context, in Intent) {
	r, missedBefore := w.record, w.upkeep.tagMissed
	if now := w.ownership.standing; now != unrecorded && !now.hasNewest() {
		return
	}
	w.upkeep.tagMissed = false
	if digest, err := w.remote(in, nil).TagDigest(ctx, r.repository()); err == nil && digest == r.Snapshot.Digest {
		return
	}
	// A HEAD has no body to prove anything with, and tries only one credential.
	t := w.lookUpTag(ctx, in, r.repository())
	if t.err == nil && t.ID == r.Snapshot.ID {
		if now := w.savedAs(r, t.Stored); now != r.Snapshot {
			r.Snapshot = now // Another node has pushed the same snapshot again.
			w.note(r)
		}
		return
	}
	if w.upkeep.tagMissed = !t.unanswered(); !w.upkeep.tagMissed || !missedBefore && !in.Want.Leaving() {
		return
	}
	// A VM that has moved on has a tag of its own, or none. If the cluster cannot say, the copy may be the only one.
	if _, err := w.syncLease(ctx, in); errors.Is(err, errLookAgain) || err == nil && !w.ownership.standing.hasNewest() || ctx.Err() != nil {
		return
	}
	_ = w.repairTag(ctx, in, t) // The next look tries again.
}
