package machine

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

// A wake from hibernation is the steps Restore and Resume. Pull comes first if the node has no copy.

// pull fetches exactly the snapshot that the record names, and never an older one.
func (w *worker) pull(ctx context.Context, in spec.Intent) error {
	switch {
	case w.store.Files().Discarded:
		return ownership.ErrDiscarded
	case w.node.Remote == nil:
		return w.snapshotLost("no registry is set")
	}
	if err := w.checkRestorable(); err != nil {
		return err
	}
	began := time.Now()
	slot, err := w.owner.Sync(ctx, in)
	if err != nil {
		return err
	}
	if w.owner.Status().Standing == lifecycle.GivenUp {
		return ownership.ErrDiscarded
	}
	r, found := w.record(), w.owner.FindSnapshot(ctx, in, slot.Entry)
	if found.Absent() {
		w.owner.AskForRecheck(ctx, slot)
		if node := slot.NodeWithNewest(w.node.Node); node != "" && slot.Snapshot == r.Snapshot.ID {
			return lifecycle.Because(lifecycle.StateElsewhere, fmt.Errorf("the registry has lost the VM's snapshot; the pod waits for the node %.253s to push its copy again", node))
		}
		return w.snapshotLost("not in " + w.node.Remote.Reference(r.Repository()))
	}

	var done snapshot.Progress
	err = found.Err
	if err == nil {
		done, err = w.transfer(in, func(remote *snapshot.Remote) error {
			return remote.Pull(ctx, found.Repository, found.Stored, w.dir().Data())
		})
	}
	if err != nil {
		w.node.Metrics.Interrupted("pull", done.Moved)
		return w.pullFailed(ctx, slot, found, err)
	}
	if local := w.store.Files().Err; errors.Is(local, snapshot.ErrUnreadable) {
		w.events.Warning(in.Pod, "LocalCopyDamaged", "the registry's copy replaces the node's: %v", local)
	}
	w.history.launch = launch{pulledWake, began}
	w.node.Metrics.Pulled(time.Since(began), done.Moved)
	w.node.Metrics.Logical("pull", found.DataBytes)
	r.SetRepository(found.Repository)
	r.SetPushed(w.node.Remote, found.Stored)
	return w.store.Save(r)
}

func (w *worker) pullFailed(ctx context.Context, slot ownership.Slot, found ownership.Tag, err error) error {
	switch {
	case errors.Is(err, snapshot.ErrDamaged):
		w.owner.AskForRecheck(ctx, slot)
	case errors.Is(err, snapshot.ErrUnreadable):
		return state.Unusable(err)
	case errors.Is(err, syscall.ENOSPC) && !gc.CouldFit(w.node.root, found.DataBytes):
		return lifecycle.Because(lifecycle.Storage, fmt.Errorf("the snapshot's %s would not fit even without the node's spare copies", units.Bytes(found.DataBytes)))
	}
	return transfer.Failed(err)
}

// snapshotLost returns the error for a snapshot that is neither on the node nor in the registry, which elsewhere explains.
func (w *worker) snapshotLost(elsewhere string) error {
	local := w.store.Files().Err
	if state.Unsure(local) {
		return local
	}
	return lifecycle.Because(lifecycle.StateLost, fmt.Errorf(
		"the VM's snapshot is not on this node (%w) and %s; put either copy back, or replace the pod with one that is annotated %s=true or %s=true",
		local, elsewhere, spec.RestoreOlderAnnotation, spec.DeclareLostAnnotation))
}

// restore starts a paused hypervisor from the local snapshot.
func (w *worker) restore(ctx context.Context, in spec.Intent) error {
	if err := w.checkRestorable(); err != nil {
		return err
	}
	if w.history.launch.kind != pulledWake {
		w.history.launch = launch{localWake, time.Now()}
	}
	if err := w.owner.Take(ctx, in); err != nil {
		return err
	}
	if err := w.startOwnSnapshot(ctx, in.Spec); err != nil {
		return err
	}
	w.events.Normal(in.Pod, "Woken", "the guest continues where it was saved")
	return nil
}

func (w *worker) checkRestorable() error {
	if err := w.driver().CanRestore(w.record().Machine.Platform); err != nil {
		return state.Unusable(err)
	}
	return nil
}

// startOwnSnapshot is startSaved for the snapshot that the record names.
func (w *worker) startOwnSnapshot(ctx context.Context, wanted spec.VM) error {
	if err := snapshot.Unseal(w.dir().Data()); err != nil {
		return err
	}
	r := w.record()
	r.Machine.Memory.Shared = false
	return w.startSaved(ctx, r, wanted)
}
