package machine

import (
	"context"
	"errors"

	"github.com/torpor/torpor/snapshot"
)

// putTagBack gives the pushed snapshot its tag, if that names nothing.
func (w *worker) putTagBack(ctx context.Context, in Intent) error {
	r, remote := w.record, w.remote(in, nil)
	switch _, err := remote.Lookup(ctx, r.repository(), ""); {
	case errors.Is(err, snapshot.ErrAbsent):
		return remote.Retag(ctx, r.repository(), r.Snapshot.Digest, r.lineage())
	case errors.Is(err, snapshot.ErrUnreadable), errors.Is(err, snapshot.ErrDamaged):
		return nil
	default:
		return err
	}
}

// helpUntag is for a guest that has resumed for cocoon-operator, which then deletes
// the tag and waits until that has worked.
func (w *worker) helpUntag(ctx context.Context, in Intent, r record) {
	remote := w.remote(in, nil)
	if does, err := remote.DeletesByTag(ctx, r.repository()); does || err != nil {
		return
	}
	w.tell(in.Pod, true, "RegistryKeepsTags",
		"the registry does not delete by tag, which cocoon-operator needs; the node removes the tag, which lets a migration finish, but a released set stays Waking")
	_ = remote.Retire(ctx, r.repository(), r.lineage()) // The warning stands either way.
}
