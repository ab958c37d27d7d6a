package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// push sends a snapshot that is its name's newest, to a repository that the Lease has reserved.
func (w *worker) push(ctx context.Context, in Intent) error {
	began := time.Now()
	s, err := w.syncLease(ctx, in)
	if err != nil {
		return err
	} else if !w.ownership.standing.hasNewest() {
		return errLookAgain
	}
	if w.record.Snapshot.Untagged {
		if err := w.keepSetDeleted(ctx, in, s); err != nil {
			return err
		}
	}
	if err := w.reserveRepository(ctx, in, s); err != nil {
		return err
	}

	r := w.record
	var stored snapshot.Stored
	done, err := w.showing(func(progress func(snapshot.Progress)) (err error) {
		stored, err = w.remote(in, progress).Push(ctx, r.repository(), w.path(dataDir), r.lineage())
		return err
	})
	took, paused := time.Since(began), time.Since(w.paused)
	w.Metrics.Changed(done.Changed)
	if err != nil {
		w.Metrics.Interrupted("push", done.Moved)
	}
	if errors.Is(err, snapshot.ErrConflict) {
		return w.settleConflict(ctx, in, err)
	} else if err != nil {
		return transferFailed(err)
	}
	w.Metrics.Pushed(in.Pod.Namespace, took, done.Moved)
	w.Metrics.Logical("push", stored.DataBytes)
	if !w.paused.IsZero() {
		w.Metrics.Hibernated(paused)
	}
	r.Snapshot, w.paused = w.savedAs(r, stored), time.Time{}
	if err := errors.Join(w.store(r), os.RemoveAll(filepath.Join(w.path(dataDir), disownedFile))); err != nil {
		return err
	}
	signal(w.grown)
	w.tell(in.Pod, false, "Pushed", "%s holds the snapshot after %s: of %s, %s had changed, and %s was sent",
		r.Snapshot.Reference, took.Round(time.Millisecond), Bytes(stored.DataBytes), Bytes(done.Changed), Bytes(done.Moved))
	return nil
}

func (w *worker) savedAs(r record, stored snapshot.Stored) savedAs {
	return savedAs{ID: stored.ID, Reference: w.Remote.Reference(r.repository()), Digest: stored.Digest, Bytes: stored.Bytes}
}

// settleConflict finds another way for a snapshot whose tag holds one that the machine does not descend from.
func (w *worker) settleConflict(ctx context.Context, in Intent, conflict error) error {
	t := w.lookUpTag(ctx, in, w.record.repository())
	switch {
	case t.unanswered():
		return t.failure()
	case t.absent():
		return errLookAgain
	case !t.readable():
		return because(lifecycle.SnapshotConflict, fmt.Errorf("%w; two VMs have this name, and deleting the tag gives up the other", conflict))
	}
	// The Lease is read after the tag, so the tag cannot hold a newer snapshot than the Lease.
	if _, err := w.syncLease(ctx, in); err != nil {
		return err
	} else if !w.ownership.standing.hasNewest() {
		return errLookAgain
	}
	r := w.record
	if ours, err := w.inSameNamespace(ctx, r, t); err != nil {
		return err
	} else if !ours {
		return w.yieldRepository(in)
	}
	r.Parent = t.ID
	if err := w.store(r); err != nil {
		return err
	}
	if t.ID != r.Snapshot.ID {
		w.tellOfOverruledTag(in.Pod, t)
	}
	return errLookAgain
}
