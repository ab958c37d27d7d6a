package gc

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// tagChecksPerPeriod is how many tags a node checks in one period. A check costs at most three
// requests with its login, so at the default period of a minute that is one request a second.
const tagChecksPerPeriod = 20

// Schedule spreads the periodic checks of all of a node's VMs over time. Any goroutine may use it.
type Schedule struct {
	// Period is how often a VM is checked against its Lease and its tag. Zero means never.
	Period time.Duration
	// KeepUnclaimed is how long a spare copy stays without a pod. Zero means for ever.
	KeepUnclaimed time.Duration

	mu sync.Mutex
	// lastTagCheck is the latest time that has been given out for a check of a tag.
	lastTagCheck time.Time
}

// Surplus reports whether the node has no more use for the saved VM of a leaving pod.
func (s *Schedule) Surplus(want lifecycle.Want, standing lifecycle.Standing, r state.Record) bool {
	var unclaimed time.Duration
	if !r.Left.IsZero() {
		unclaimed = time.Since(r.Left)
	}
	return lifecycle.Surplus(want, standing, unclaimed, s.KeepUnclaimed)
}

func (s *Schedule) nextLeaseCheck() time.Time {
	withJitter := backoff.Policy{First: s.Period, Max: s.Period}
	return time.Now().Add(withJitter.Delay(0))
}

// nextTagCheck gives out the node's next free time to check a tag, at least one period from now.
func (s *Schedule) nextTagCheck() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastTagCheck = s.lastTagCheck.Add(s.Period / tagChecksPerPeriod)
	if earliest := time.Now().Add(s.Period); s.lastTagCheck.Before(earliest) {
		s.lastTagCheck = earliest
	}
	return s.lastTagCheck
}

// check is the timer of one periodic check. The zero value is not scheduled.
type check struct {
	at  time.Time
	due bool
}

// plan schedules the check if it is needed, and returns how long until it is due.
func (c *check) plan(needed bool, next func() time.Time) time.Duration {
	if !needed {
		*c = check{}
		return lifecycle.ResyncPeriod
	}
	if c.at.IsZero() {
		c.at = next()
	}
	left := max(time.Until(c.at), 0)
	c.due = left == 0
	return left
}

// Plan schedules the checks that the VM needs now, and returns how long until it has more to do.
func (u *Upkeep) Plan(needs lifecycle.Checks) time.Duration {
	status, enabled := &u.status, u.Schedule.Period > 0
	if r := u.Owner.Store.Record(); enabled && needs.Unclaimed && r.Left.IsZero() {
		r.Left = time.Now()
		u.Owner.Store.Note(r)
	}
	if !needs.Tag {
		status.tagMissed = false
	}
	rest := min(
		status.lease.plan(enabled && needs.Lease, u.Schedule.nextLeaseCheck),
		status.tag.plan(enabled && needs.Tag, u.Schedule.nextTagCheck),
		status.pull.plan(needs.Pull && u.Owner.Store.Record().Pin != state.Pin{}, u.nextPullCheck))
	if left := time.Until(status.verifyAfter); needs.Unclaimed && left > 0 {
		rest = min(rest, left)
	}
	return rest
}

// Postpone keeps the checks from being due until the next Plan. It is for a VM that is about to change.
func (u *Upkeep) Postpone() {
	u.status.lease.due, u.status.tag.due, u.status.pull.due = false, false, false
}

// LeaseCheckPlanned reports whether the VM has a check of its Lease ahead of it.
func (s Status) LeaseCheckPlanned() bool { return !s.lease.at.IsZero() }

// Check takes the step CheckLease, CheckPull or CheckTag, for a limited time.
func (u *Upkeep) Check(ctx context.Context, step lifecycle.Step, in spec.Intent) {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.ResyncPeriod)
	defer cancel()
	switch step {
	case lifecycle.CheckLease:
		u.CheckLease(ctx, in)
	case lifecycle.CheckPull:
		u.CheckPull(ctx, in)
	default:
		u.CheckTag(ctx, in)
	}
}

// CheckLease writes an entry that is missing, and learns what has become of a kept VM's name and of its controller.
// If the cluster cannot be reached, nothing changes.
func (u *Upkeep) CheckLease(ctx context.Context, in spec.Intent) {
	u.status.lease = check{}
	slot, err := u.Owner.Sync(ctx, in)
	if err != nil {
		return
	}
	if in.Want.Leaving() {
		_, _ = u.Owner.CheckLifetime(ctx, slot) // The next check asks again.
	}
	if slot.Recheck && u.Owner.Store.Files().Err == nil {
		u.status.recheck = true
		if slot.Pulling != "" {
			// A guest is waiting.
			u.status.verifyAfter = time.Time{}
		}
	}
}

// CheckTag puts back a tag that has gone, or has gone back in time. If the registry cannot be reached, nothing changes.
func (u *Upkeep) CheckTag(ctx context.Context, in spec.Intent) {
	u.status.tag = check{}
	if u.Owner.Status().Standing.Outdated() {
		return
	}
	r, remote := u.Owner.Store.Record(), u.Owner.Remote(in)
	missedBefore := u.status.tagMissed
	u.status.tagMissed = false
	if digest, err := remote.TagDigest(ctx, r.Repository()); err == nil && digest == r.Snapshot.Digest {
		return
	}
	// That HEAD request proves nothing, because its answer has no body, and it tries only one credential.
	tag := ownership.LookUpTag(ctx, remote, r.Repository())
	if tag.Readable() && tag.ID == r.Snapshot.ID {
		// Another node may have pushed the same snapshot again.
		r.SetPushed(remote, tag.Stored)
		if r.Snapshot != u.Owner.Store.Record().Snapshot {
			u.Owner.Store.Note(r)
		}
		return
	}
	if tag.Unanswered() {
		return
	}
	// cocoon-operator deletes a hibernated pod's tag just before it asks for a wake, so such a tag must be missed twice.
	u.status.tagMissed = true
	if !missedBefore && !in.Want.Leaving() {
		return
	}
	// A VM that has moved on has a tag of its own, or none. If the cluster cannot say, this copy may be the only one.
	_, err := u.Owner.Sync(ctx, in)
	movedOn := errors.Is(err, lifecycle.ErrStartOver) || err == nil && !u.Owner.Status().Standing.HasNewest()
	if !movedOn && ctx.Err() == nil {
		_ = u.repairTag(ctx, in, tag) // The next check tries again.
	}
}
