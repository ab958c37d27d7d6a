package transfer

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// Replace gives up what a blank or hibernated VM has now, for a new snapshot with the files of the source and the
// given machine. Only the registry has that afterwards. The node must have a registry.
func (m Mover) Replace(ctx context.Context, in spec.Intent, source ownership.Tag, machine state.Machine) error {
	o, store, remote := m.Owner, m.Owner.Store, m.Owner.Remote(in)
	if !store.Record().Used() {
		if err := o.Take(ctx, in); err != nil {
			return err
		}
	}
	if err := m.PrepareToPush(ctx, in); err != nil {
		return err
	}
	// From here on, no other node starts from what is being replaced.
	if err := o.Take(ctx, in); err != nil {
		return err
	}
	r := store.Record()
	tagged := ownership.LookUpTag(ctx, remote, r.Repository())
	lineage, err := tagged.Replacing(ctx, o.Cluster, r)
	if err != nil {
		return err
	}
	machine.Checkpoint = false
	label := snapshot.Label{ID: snapshot.NewID(), Writer: r.ID, Created: time.Now(), Machine: machine.Encode()}
	stored, err := remote.Derive(ctx, source.Repository, source.Stored, r.Repository(), label, lineage)
	if errors.Is(err, snapshot.ErrConflict) {
		return o.SettleConflict(ctx, in, err)
	}
	if err != nil {
		return Failed(err)
	}
	r.Machine, r.Parent, r.Scheduled.Snapshot = machine, stored.ID, stored.ID
	r.SetPushed(store.Remote, stored)
	r.Saves++
	if r.Stage != lifecycle.Saved && in.Spec.From.Name() != "" && in.Want == lifecycle.Run {
		r.NewFork = state.NewFork{Snapshot: stored.ID, Pod: in.Pod.UID}
	}
	if r.Stage == lifecycle.Saved {
		err = store.Save(r)
	} else {
		err = store.Advance(r, lifecycle.Saved)
	}
	if err != nil {
		return err
	}
	// Files that stay are no longer the record's snapshot, and the pull replaces them.
	_ = os.RemoveAll(store.Dir().Data())
	return nil
}
