package gc

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
)

// Until a lazy pull is whole, a tag keeps its blobs in the registry, and the Lease has the VM's earlier nodes keep their
// copies. If the registry loses a blob all the same, one of those nodes pushes the snapshot again under that tag.

// pullChecks spaces the checks of a lazy pull, which are further apart while they find a problem.
var pullChecks = backoff.Policy{First: 250 * time.Millisecond, Max: 15 * time.Second}

func (u *Upkeep) nextPullCheck() time.Time {
	return time.Now().Add(pullChecks.Delay(u.status.pullProblems))
}

// CheckPull helps a lazy pull that is failing, and winds up one that is over.
func (u *Upkeep) CheckPull(ctx context.Context, in spec.Intent) {
	u.status.pull = check{}
	data, remote := u.Owner.Store.Dir().Data(), u.Owner.Remote(in)
	partial := snapshot.IsPartial(data)
	status, failing := snapshot.StatusOfPull(data), true
	switch {
	case !partial:
		failing = u.unpin(ctx, in, status) != nil
	case status.Problem == "" || remote == nil:
		failing = false
	default:
		// The pager may only lack a credential that has changed. The next check tries all of this again.
		_ = pager.Renew(ctx, data, remote)
		if status.Damaged {
			if slot, err := u.Owner.Sync(ctx, in); err == nil {
				u.Owner.AskForRecheck(ctx, slot)
			}
		}
	}
	u.status.pullProblems++
	if !failing {
		u.status.pullProblems = 0
	}
}

func (u *Upkeep) unpin(ctx context.Context, in spec.Intent, status snapshot.PullStatus) error {
	// This tells the other nodes that their copies are no longer needed.
	if _, err := u.Owner.Sync(ctx, in); err != nil {
		return err
	}
	if err := u.Owner.Unpin(ctx, in); err != nil {
		return err
	}
	r := u.Owner.Store.Record()
	r.Pin = state.Pin{}
	u.Owner.Store.Note(r)
	if took := status.Ended.Sub(status.Began); !status.Ended.IsZero() {
		u.Metrics.Pulled(took, status.Moved)
		u.Owner.Events.Normal(in.Pod, "PulledWhole", "all of the snapshot is on the node after %s, for which %s was fetched", took.Round(time.Millisecond), units.Bytes(status.Moved))
	}
	return nil
}

// serveLazyPull pushes the node's copy again, for a guest elsewhere that runs on it and cannot get the rest from the registry.
func (u *Upkeep) serveLazyPull(ctx context.Context, in spec.Intent, slot ownership.Slot) error {
	store := u.Owner.Store
	r := store.Record()
	asked, intact := slot.Recheck && slot.Pulling == r.Snapshot.ID, store.Files().Err == nil
	if !asked || !intact || store.Remote == nil {
		return nil
	}
	u.Owner.Events.Warning(in.Pod, "RegistryCopyDamaged", "the node %.253s cannot get all of the snapshot, so this node pushes its copy again", slot.Node)
	if err := snapshot.Forget(store.Dir().Data()); err != nil {
		return err
	}
	if _, err := u.Owner.Remote(in).At(state.WakeTag).Push(ctx, r.Repository(), store.Dir().Data(), snapshot.Lineage{Writer: r.ID, Parent: r.Snapshot.ID}); err != nil {
		return err
	}
	u.status.recheck = false
	slot, err := u.Owner.Sync(ctx, in)
	if err != nil {
		return err
	}
	return u.Owner.AcceptRecheck(ctx, slot)
}
