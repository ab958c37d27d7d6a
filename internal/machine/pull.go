package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// pull fetches exactly the snapshot that the record names, and never an older one.
func (w *worker) pull(ctx context.Context, in Intent) error {
	if w.files.discarded {
		return because(lifecycle.StateLost, errDiscarded)
	}
	if w.Remote == nil {
		return w.snapshotLost("no registry is set")
	}
	if err := w.driver().CanRestore(w.record.Machine.Platform); err != nil {
		return unusable(err)
	}
	began := time.Now()
	s, err := w.syncLease(ctx, in)
	if err != nil {
		return err
	} else if w.ownership.standing == discarded {
		return because(lifecycle.StateLost, errDiscarded)
	}
	r := w.record
	t := w.findSnapshot(ctx, in, s.Entry)
	if t.absent() {
		w.askForRecheck(ctx, s)
		if node := s.nodeWithNewest(w.Node); node != "" && s.Snapshot == r.Snapshot.ID {
			return because(lifecycle.StateElsewhere, fmt.Errorf("the registry has lost the VM's snapshot; the pod waits for the node %.253s to push its copy again", node))
		}
		return w.snapshotLost("not in " + w.Remote.Reference(r.repository()))
	}
	var done snapshot.Progress
	if err = t.err; err == nil {
		done, err = w.showing(func(progress func(snapshot.Progress)) error {
			return w.remote(in, progress).Pull(ctx, t.repository, t.Stored, w.path(dataDir))
		})
	}
	if err != nil {
		w.Metrics.Interrupted("pull", done.Moved)
	}
	switch {
	case errors.Is(err, snapshot.ErrDamaged):
		w.askForRecheck(ctx, s)
		return transferFailed(err)
	case errors.Is(err, snapshot.ErrUnreadable):
		return unusable(err)
	case errors.Is(err, syscall.ENOSPC) && !w.couldFit(t.DataBytes):
		return because(lifecycle.Storage, fmt.Errorf("the snapshot's %s would not fit even without the node's spare copies", Bytes(t.DataBytes)))
	case err != nil:
		return transferFailed(err)
	}
	if errors.Is(w.localErr, snapshot.ErrUnreadable) {
		w.tell(in.Pod, true, "LocalCopyDamaged", "the registry's copy replaces the node's: %v", w.localErr)
	}
	w.launch = launch{began: began, restored: true, pulled: true}
	w.Metrics.Pulled(time.Since(began), done.Moved)
	w.Metrics.Logical("pull", t.DataBytes)
	r.setRepository(t.repository)
	r.Snapshot = w.savedAs(r, t.Stored)
	return w.store(r)
}

// findSnapshot looks for the record's by the digest that it was last pushed with, and then by the tag.
func (w *worker) findSnapshot(ctx context.Context, in Intent, e Entry) tag {
	r := w.record
	repository, digest := r.repository(), r.Snapshot.Digest
	if e.Snapshot == r.Snapshot.ID {
		repository, digest = cmp.Or(e.Repository, repository), cmp.Or(e.Digest, digest)
	}
	if w.files.disowned {
		digest = ""
	}
	t := w.lookUp(ctx, in, repository, digest)
	if digest != "" && (t.absent() || errors.Is(t.err, snapshot.ErrDamaged)) {
		if tagged := w.lookUpTag(ctx, in, repository); tagged.ID == r.Snapshot.ID || tagged.unanswered() {
			t = tagged
		}
	}
	if t.err == nil && t.ID != r.Snapshot.ID {
		t.err = errNoTag
	}
	return t
}

func (w *worker) snapshotLost(why string) error {
	if unsure(w.localErr) {
		return w.localErr
	}
	return because(lifecycle.StateLost, fmt.Errorf(
		"the VM's snapshot is not on this node (%w) and %s; put either copy back, or replace the pod with one that is annotated %s=true or %s=true",
		w.localErr, why, RestoreOlderAnnotation, DeclareLostAnnotation))
}
