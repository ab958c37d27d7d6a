package gc

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// Upkeep keeps the registry's copy of one saved VM whole, and finds out when the node's own copy
// may go. Only the goroutine of the VM's worker uses it.
type Upkeep struct {
	// Owner also gives access to the VM's store, its events and the registry.
	Owner    *ownership.Owner
	Schedule *Schedule
	// Archive pushes the last snapshot that a deleted pod's snapshot policy asks for.
	Archive func(context.Context, spec.Intent) error
	// Grown is the budget's signal of that name.
	Grown   wait.Signal
	Metrics *metrics.Metrics

	status Status
}

// Status is what an Upkeep has found out about its VM since that got its pod.
type Status struct {
	// Permit is set once the node's copy may go.
	Permit Permit
	// confirmed is the snapshot that was seen in the registry after the pod began to leave.
	confirmed state.Snapshot
	// recheck is true if another node could not get the snapshot from the registry.
	recheck bool
	// verifyAfter holds back the next full read of the registry's copy. Verifications counts the earlier reads.
	verifyAfter   time.Time
	verifications int

	lease, tag, pull check
	// pullProblems counts the checks of a lazy pull in a row that have found one.
	pullProblems int
	// tagMissed is true if the last check did not find the snapshot under its tag.
	tagMissed bool
}

// Status returns what has been found out so far.
func (u *Upkeep) Status() Status { return u.status }

// Reset is for a VM that has a new pod, and for a worker that has another VM.
func (u *Upkeep) Reset() { u.status = Status{} }

// RevokePermit is for a VM that is not discarded straight after Verify, since the registry may change at any time.
func (u *Upkeep) RevokePermit() { u.status.Permit = Permit{} }

// Known is what has been found out about a node's copy at one moment.
type Known struct {
	Record state.Record
	Files  state.Files
	// Pushed is the store's answer of that name, and HasRegistry is true if the node has one.
	Pushed, HasRegistry bool
	Ownership           ownership.Status
	Upkeep              Status
}

// Known returns what is known now.
func (u *Upkeep) Known() Known {
	store := u.Owner.Store
	return Known{store.Record(), store.Files(), store.Pushed(), store.Remote != nil, u.Owner.Status(), u.status}
}

// StateDiscarded reports whether the VM's state was discarded from another node, or is that of a new fork whose pod is deleted.
func (k Known) StateDiscarded(want lifecycle.Want) bool {
	return k.Ownership.Verdict == ownership.DiscardedElsewhere || want == lifecycle.Delete && k.Record.IsNewFork()
}

// Facts returns the facts about the copy's files, its snapshot and its Lease, for a pod with the given want.
func (k Known) Facts(want lifecycle.Want, schedule *Schedule) lifecycle.Facts {
	r, s, verdict := k.Record, k.Upkeep, k.Ownership.Verdict
	surplus := schedule.Surplus(want, k.Ownership.Standing, r)
	return lifecycle.Facts{
		Stage:    r.Stage,
		Used:     r.Used(),
		Obsolete: verdict == ownership.NameTaken,
		SnapshotFacts: lifecycle.SnapshotFacts{
			Registry:     k.HasRegistry && !r.Aside,
			Local:        k.Files.Err == nil,
			Pushed:       k.Pushed,
			Unsure:       state.Unsure(k.Files.Err),
			Damaged:      k.Files.Damaged,
			Sealed:       k.Files.Seal == snapshot.Sealed,
			Touched:      k.Files.Seal == snapshot.Touched,
			Partial:      k.Files.Partial,
			PullCheckDue: s.pull.due,
			Disowned:     k.Files.Disowned,
			Confirmed:    s.confirmed == r.Snapshot,
			Surplus:      surplus,
			VerifyDue:    (surplus || s.recheck) && !time.Now().Before(s.verifyAfter),
			Verified:     s.Permit.Covers(r, k.Files),
			TagCheckDue:  s.tag.due,
		},
		OwnershipFacts: lifecycle.OwnershipFacts{
			Announced:      k.Ownership.Announced(r) && !r.IsNewFork(),
			Outdated:       k.Ownership.Standing.Outdated(),
			NameLost:       verdict == ownership.NameLost,
			StateDiscarded: k.StateDiscarded(want),
			Aside:          r.Aside,
			LeaseCheckDue:  s.lease.due,
		},
	}
}

// Confirm checks that the registry has the tag and every blob, before a leaving pod may go. It reads no blob.
func (u *Upkeep) Confirm(ctx context.Context, in spec.Intent) error {
	if whole, err := u.EnsureTagged(ctx, in); !whole {
		return err
	}
	if in.Spec.Archive && in.Want != lifecycle.Keep {
		if err := u.Archive(ctx, in); err != nil {
			return err
		}
	}
	u.status.confirmed = u.Owner.Store.Record().Snapshot
	return nil
}

// EnsureTagged reports whether the registry has the tag and every blob of the VM's snapshot. If not, it begins the repair.
func (u *Upkeep) EnsureTagged(ctx context.Context, in spec.Intent) (bool, error) {
	r, remote := u.Owner.Store.Record(), u.Owner.Remote(in)
	tag := ownership.Tag{Repository: r.Repository()}
	tag.Stored, tag.Err = remote.Lookup(ctx, tag.Repository, "")
	if tag.Err == nil && tag.ID == r.Snapshot.ID {
		tag.Err = remote.Confirm(ctx, tag.Repository, tag.Stored)
	}
	whole := tag.Err == nil && tag.ID == r.Snapshot.ID
	u.Metrics.Attempted(metrics.Verify, whole)
	if whole {
		return true, nil
	}
	tag.Machine, _ = state.MachineOf(tag.Snapshot) // A machine that cannot be read belongs to no namespace.
	return false, u.repairTag(ctx, in, tag)
}

// Verify reads the registry's whole copy. If that is good, a surplus VM gets its permit to go, and if it is not,
// the snapshot is pushed again. No pod waits for this, so a failure only delays the next attempt.
func (u *Upkeep) Verify(ctx context.Context, in spec.Intent) error {
	err := u.verify(ctx, in)
	if errors.Is(err, lifecycle.ErrStartOver) || errors.Is(err, ownership.ErrLeaseChanged) || ctx.Err() != nil {
		return err
	}
	if err != nil {
		u.Owner.Log.Warn("the node keeps its copy of a VM that has no pod", "vm", u.Owner.Name.VM, "reason", err)
	}
	period := cmp.Or(u.Schedule.Period, time.Minute)
	delay := backoff.Policy{First: period / 60, Max: 30 * period}.Delay(u.status.verifications)
	u.status.verifyAfter = time.Now().Add(delay)
	u.status.verifications++
	return nil
}

func (u *Upkeep) verify(ctx context.Context, in spec.Intent) error {
	slot, err := u.Owner.Sync(ctx, in)
	if err != nil {
		return err
	}
	r, standing := u.Owner.Store.Record(), u.Owner.Status().Standing
	local, remote := CopyOf(u.Owner.Store.Dir(), r), u.Owner.Remote(in)
	if standing == lifecycle.Ancestor && slot.Pulling != "" {
		return u.serveLazyPull(ctx, in, slot)
	}
	if standing == lifecycle.Ancestor {
		u.status.Permit, err = local.MayGo(ctx, remote, Grounds{Descendant: slot.Entry})
		return err
	}
	if !standing.HasNewest() {
		return nil
	}
	if err := u.Owner.AcceptRecheck(ctx, slot); err != nil {
		return err
	}
	permit, err := local.MayGo(ctx, remote, Grounds{})
	tag := ownership.Tag{Repository: r.Repository(), Err: err}
	if tag.Unanswered() && !errors.Is(err, errNotTagged) {
		return err
	}
	u.status.recheck = false
	if err == nil {
		if u.Schedule.Surplus(in.Want, standing, r) {
			u.status.Permit = permit
		}
		return nil
	}
	if !errors.Is(err, snapshot.ErrDamaged) {
		tag = ownership.LookUpTag(ctx, remote, tag.Repository)
	}
	return u.repairTag(ctx, in, tag)
}

// repairTag acts on a registry that does not have the VM's snapshot whole under its tag. The
// node's copy is then the only copy, until it has been pushed again.
func (u *Upkeep) repairTag(ctx context.Context, in spec.Intent, tag ownership.Tag) error {
	if tag.Unanswered() {
		return tag.Failure()
	}
	store := u.Owner.Store
	r, hasFiles := store.Record(), store.Files().Err == nil
	damaged := errors.Is(tag.Err, snapshot.ErrDamaged)
	if !hasFiles && !damaged {
		err := u.retag(ctx, in, tag)
		if !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrConflict) && !errors.Is(err, snapshot.ErrDamaged) {
			return lifecycle.Because(lifecycle.Registry, err)
		}
	}
	// A push reuses the blobs that it believes to exist, and would not notice that one is damaged.
	if hasFiles && damaged {
		if err := snapshot.Forget(store.Dir().Data()); err != nil {
			return err
		}
	}
	if damaged {
		u.Owner.Events.Warning(in.Pod, "RegistryCopyDamaged", "the node keeps its copy, and pushes it again: %v", tag.Err)
	} else {
		u.warnOfMissingTag(in.Pod, tag)
	}
	r.Snapshot = r.Snapshot.Unpushed()
	r.Snapshot.Untagged = tag.Absent()
	store.Note(r)
	u.Grown.Notify()
	return nil
}

// retag points the tag at the snapshot of a VM that has no files here, if the registry still has its manifest.
func (u *Upkeep) retag(ctx context.Context, in spec.Intent, tag ownership.Tag) error {
	// The Lease is read after the tag, so the tag cannot hold a newer snapshot than the Lease.
	slot, err := u.Owner.Sync(ctx, in)
	if err != nil || !u.Owner.Status().Standing.HasNewest() {
		return err
	}
	if err := u.DiscardIfSetDeleted(ctx, in, slot); err != nil {
		return err
	}
	r := u.Owner.Store.Record()
	lineage, err := tag.Replacing(ctx, u.Owner.Cluster, r)
	if err != nil {
		return err
	}
	if err := u.Owner.Remote(in).Retag(ctx, r.Repository(), r.Snapshot.Digest, lineage); err != nil {
		return err
	}
	u.warnOfMissingTag(in.Pod, tag)
	return nil
}

func (u *Upkeep) warnOfMissingTag(pod spec.Pod, tag ownership.Tag) {
	u.Owner.Events.Warning(pod, "SnapshotMissing", "%s %s, and the node puts the VM's newest snapshot back if it can",
		u.Owner.Store.Remote.Reference(tag.Repository), tag.Describe())
}

// DiscardIfSetDeleted keeps the VM of a leaving pod from putting back a tag that was deleted with its CocoonSet.
// It first pushes the last snapshot that the set's policy asks for. If it discards the VM, it returns lifecycle.ErrStartOver.
func (u *Upkeep) DiscardIfSetDeleted(ctx context.Context, in spec.Intent, slot ownership.Slot) error {
	if !in.Want.Leaving() {
		return nil
	}
	r := u.Owner.Store.Record()
	// An entry of version 1 does not name its controller.
	slot.Controller = cmp.Or(slot.Controller, r.Machine.Controller)
	if deleted, err := slot.DeletedWithSet(ctx, u.Owner.Cluster, u.Owner.Remote(in)); err != nil || !deleted {
		return err
	}
	if in.Spec.Archive && in.Want != lifecycle.Keep && u.status.confirmed.ID != r.Snapshot.ID {
		if err := u.Archive(ctx, in); err != nil {
			return err
		}
	}
	if err := slot.Discard(ctx, u.Owner.Cluster); err != nil {
		return err
	}
	_, err := u.Owner.Sync(ctx, in)
	return cmp.Or(err, lifecycle.ErrStartOver)
}
