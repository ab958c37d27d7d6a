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

// A pod's snapshot policy may ask for a last snapshot when the pod is deleted. That goes
// to the tag latest, which pods can clone, and from which no replacement pod wakes.

// lastSaveTimeout is for how long a deletion waits for a last snapshot that cannot be saved.
const lastSaveTimeout = 2 * time.Minute

func (n *node) archives(wanted spec.VM) bool { return wanted.Archive && n.Remote != nil }

// saveOrGiveUp is save, except that a deletion in the end goes ahead without its last snapshot.
// The deletion may be what frees a full disk, or ends a hypervisor that hangs.
func (w *worker) saveOrGiveUp(ctx context.Context, in spec.Intent) error {
	if in.Want != lifecycle.Delete {
		return w.save(ctx, in)
	}
	saving := ctx
	if w.seen.presence == lifecycle.Silent {
		var cancel context.CancelFunc
		saving, cancel = context.WithTimeout(ctx, lifecycle.ResyncPeriod)
		defer cancel()
	}
	err := w.save(saving, in)
	if err == nil || errors.Is(ctx.Err(), context.Canceled) || time.Since(w.view().find(in.Pod.UID).since) < lastSaveTimeout {
		return err
	}
	w.events.Warning(in.Pod, "NotArchived", "the VM is deleted without its last snapshot, which could not be saved: %v", err)
	w.history.archiveDone = true
	return nil
}

// archive pushes the last snapshot of a pod that was deleted while it ran.
func (w *worker) archive(ctx context.Context, in spec.Intent) error {
	switch lost := w.store.CheckSnapshot(); {
	case state.Unsure(lost):
		return lost
	case lost != nil, w.node.Remote == nil:
		w.events.Warning(in.Pod, "NotArchived", "the VM's last snapshot is damaged, or the node has no registry any more")
	default:
		err := w.pushLatest(ctx, in)
		if err != nil && lifecycle.ReasonOf(err) != lifecycle.SnapshotConflict {
			return err
		}
		if err != nil {
			w.events.Warning(in.Pod, "NotArchived", "%v", err)
		}
	}
	w.history.archiveDone = true
	return nil
}

// archiveHibernated tags the snapshot of a pod that was deleted while it was hibernated. The registry
// keeps that snapshot whatever happens here, so only a failure that may pass is worth the wait.
func (w *worker) archiveHibernated(ctx context.Context, in spec.Intent) error {
	err := w.pushLatest(ctx, in)
	if err != nil && (lifecycle.ReasonOf(err) != lifecycle.Registry || errors.Is(err, snapshot.ErrAbsent)) {
		w.events.Warning(in.Pod, "NotArchived", "%v", err)
		return nil
	}
	return err
}

func (w *worker) pushLatest(ctx context.Context, in spec.Intent) error {
	latest, r := w.remote(in).At(snapshot.LatestTag), w.record()
	repository, replacing, err := w.chooseArchive(ctx, latest)
	if err != nil {
		return err
	}
	if r.Stage == lifecycle.Saved && r.Snapshot.Digest != "" && repository == r.Repository() {
		err = latest.Retag(ctx, repository, r.Snapshot.Digest, replacing)
	} else {
		_, err = w.mover.Run(in, func(remote *snapshot.Remote) error {
			_, err := remote.At(snapshot.LatestTag).Push(ctx, repository, w.dir().Data(), replacing)
			return err
		})
	}
	if err != nil {
		return transfer.Failed(err)
	}
	w.events.Normal(in.Pod, "Archived", "%s holds the VM's last snapshot, which pods of this namespace can clone", latest.Reference(repository))
	return nil
}

// chooseArchive finds the VM's first repository whose tag latest is free, or holds an earlier
// VM of the same namespace. A template, and anything that cannot be read, is never replaced.
func (w *worker) chooseArchive(ctx context.Context, latest *snapshot.Remote) (repository string, replacing snapshot.Lineage, err error) {
	r := w.record()
	for _, repository = range r.Repositories()[max(0, r.RepositoryRank()):] {
		tag := ownership.LookUpTag(ctx, latest, repository)
		if tag.Unanswered() {
			return "", replacing, tag.Failure()
		}
		free := tag.Absent()
		if tag.Readable() && !tag.Machine.IsTemplate() {
			free, err = tag.SameNamespace(ctx, w.node.Cluster, r)
		}
		if free || err != nil {
			return repository, snapshot.Lineage{Writer: r.ID, Parent: tag.ID}, err
		}
	}
	return "", replacing, lifecycle.Because(lifecycle.SnapshotConflict, fmt.Errorf("%s holds something else, which is not overwritten", latest.Reference(repository)))
}
