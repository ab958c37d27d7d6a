package ownership

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// DeletedWithSet reports whether the entry's CocoonSet and its tag are both gone, which is how cocoon-operator discards a VM.
func (s Slot) DeletedWithSet(ctx context.Context, cluster Cluster, remote *snapshot.Remote) (bool, error) {
	if remote == nil || !s.hasState() || s.Owner == "" || s.Snapshot == "" && !s.Released {
		return false, nil
	}
	if deleted, err := cluster.SetDeleted(ctx, s.lease.Namespace, s.Controller, s.Owner); err != nil || !deleted {
		return false, clusterError(err)
	}
	if exists, err := cluster.PodExists(ctx, s.Pod); err != nil || exists {
		return false, clusterError(err)
	}
	tag := LookUpTag(ctx, remote, cmp.Or(s.Repository, s.lease.Name))
	if tag.Unanswered() {
		return false, tag.Failure()
	}
	return tag.Absent(), nil
}

// DiscardIfSetDeleted discards the entry's state if it was DeletedWithSet, and then returns lifecycle.ErrStartOver.
func (s Slot) DiscardIfSetDeleted(ctx context.Context, cluster Cluster, remote *snapshot.Remote, log *slog.Logger) error {
	if deleted, err := s.DeletedWithSet(ctx, cluster, remote); err != nil || !deleted {
		return err
	}
	if err := s.Discard(ctx, cluster); err != nil {
		return err
	}
	log.Info("discarded a VM whose CocoonSet and tag have been deleted", "namespace", s.lease.Namespace, "vm", s.lease.Name)
	return lifecycle.ErrStartOver
}

// Discard records that the entry's state is given up for good.
func (s Slot) Discard(ctx context.Context, cluster Cluster) error {
	_, err := s.write(ctx, cluster, s.discard())
	return err
}
