package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

// A wake from hibernation is the steps Restore and Resume. Pull comes first if the node has no copy.

func (w *worker) pull(ctx context.Context, in spec.Intent) error {
	switch {
	case w.store.Files().Discarded:
		return ownership.ErrDiscarded
	case w.node.Remote == nil:
		return w.snapshotLost("no registry is set")
	}
	began, lazy := time.Now(), transfer.Lazy{}
	diskOnly := w.view().diskOnly(in.Spec)
	if err := w.checkRestorable(); err != nil && !diskOnly {
		return err
	}
	if in.Want == lifecycle.Run && !diskOnly {
		lazy = w.node.lazily(w.record().Machine)
	}
	err := w.mover.Pull(ctx, in, lazy)
	switch missing, is := errors.AsType[transfer.Missing](err); {
	case is && missing.Node != "":
		return lifecycle.Because(lifecycle.StateElsewhere, fmt.Errorf("the registry has lost the VM's snapshot; the pod waits for the node %.253s to push its copy again", missing.Node))
	case is:
		return w.snapshotLost("not in " + w.node.Remote.Reference(w.record().Repository()))
	case err == nil:
		w.history.launch = launch{pulledWake, began}
	}
	return err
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
		return state.CannotResume(err)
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
