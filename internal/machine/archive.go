package machine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

const lastSavePatience = 2 * time.Minute

func (m *Manager) archives(spec Spec) bool { return spec.Archive && m.Remote != nil }

// latest finds the VM's repository whose tag latest is free or holds an earlier VM of
// the same namespace. A template, and whatever cannot be read, is never replaced.
func (w *worker) latest(ctx context.Context, in Intent) (repository string, replacing snapshot.Lineage, err error) {
	remote, r := w.remote(in, nil).At(snapshot.LatestTag), w.record
	candidates := r.repositories()
	for _, repository = range candidates[max(0, slices.Index(candidates, r.repository())):] {
		held, err := remote.Lookup(ctx, repository, "")
		machine, unknown := identityOf(held.Snapshot)
		free := errors.Is(err, snapshot.ErrAbsent)
		if err == nil && unknown == nil && !machine.Template {
			free, err = w.inSameNamespace(ctx, r, tag{Stored: held, machine: machine})
		}
		switch {
		case free:
			return repository, snapshot.Lineage{Writer: r.ID, Parent: held.ID}, nil
		case err != nil && !errors.Is(err, snapshot.ErrUnreadable) && !errors.Is(err, snapshot.ErrDamaged):
			return "", replacing, because(lifecycle.Registry, err)
		}
	}
	return "", replacing, because(lifecycle.SnapshotConflict, fmt.Errorf("%s holds something else, which is not overwritten", remote.Reference(repository)))
}

// saveOrGiveUp lets a deletion go ahead without the last snapshot, since it may be
// what frees a full disk or ends a hypervisor that hangs.
func (w *worker) saveOrGiveUp(ctx context.Context, in Intent) error {
	if in.Want != lifecycle.Delete {
		return w.save(ctx, in)
	}
	saving := ctx
	if w.presence == lifecycle.Silent {
		var cancel context.CancelFunc
		saving, cancel = context.WithTimeout(ctx, lookAgain)
		defer cancel()
	}
	err := w.save(saving, in)
	var since time.Time
	if w.locked(func() { since = w.find(in.Pod.UID).since }); err == nil || time.Since(since) < lastSavePatience || errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	w.tell(in.Pod, true, "NotArchived", "the VM is deleted without its last snapshot, which could not be saved: %v", err)
	return w.discard(ctx, in)
}

// archive pushes the last snapshot of a deleted pod. It goes to a tag from which no namesake wakes.
func (w *worker) archive(ctx context.Context, in Intent) error {
	if lost := w.checkLocal(); unsure(lost) {
		return lost
	} else if lost != nil || w.Remote == nil {
		w.tell(in.Pod, true, "NotArchived", "the VM's last snapshot is damaged, or the node has no registry any more")
	} else if err := w.pushLatest(ctx, in); err != nil && reasonOf(err) == lifecycle.SnapshotConflict {
		w.tell(in.Pod, true, "NotArchived", "%v", err)
	} else if err != nil {
		return err
	}
	return w.discard(ctx, in)
}

func (w *worker) pushLatest(ctx context.Context, in Intent) error {
	repository, replacing, err := w.latest(ctx, in)
	if err != nil {
		return err
	}
	remote, r := w.remote(in, nil).At(snapshot.LatestTag), w.record
	if r.Stage == lifecycle.Saved && r.Snapshot.Digest != "" && repository == r.repository() {
		err = remote.Retag(ctx, repository, r.Snapshot.Digest, replacing)
	} else {
		_, err = w.showing(func(progress func(snapshot.Progress)) error {
			_, err := w.remote(in, progress).At(snapshot.LatestTag).Push(ctx, repository, w.path(dataDir), replacing)
			return err
		})
	}
	if err != nil {
		return transferFailed(err)
	}
	w.tell(in.Pod, false, "Archived", "%s holds the VM's last snapshot, which pods of this namespace can clone", remote.Reference(repository))
	return nil
}

// archiveHibernated is for a VM whose newest snapshot the registry has. That one stays
// there whatever happens, so only a failure that may pass is worth the wait.
func (w *worker) archiveHibernated(ctx context.Context, in Intent) error {
	err := w.pushLatest(ctx, in)
	if err != nil && (reasonOf(err) != lifecycle.Registry || errors.Is(err, snapshot.ErrAbsent)) {
		w.tell(in.Pod, true, "NotArchived", "%v", err)
		return nil
	}
	return err
}
