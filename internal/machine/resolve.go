package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// resolve returns the record of the newest state under the VM's name, given the node's
// own, the deed and the registry. One that it returns discarded is known to be outdated.
func (w *worker) resolve(ctx context.Context, r record, in Intent, d Deed) (record, error) {
	onlyHere := r.used() && (r.Stage != lifecycle.Saved || !w.pushed())
	switch {
	case onlyHere && d.others(r) && (d.Snapshot == "" || d.Snapshot != r.Snapshot.ID || r.Stage != lifecycle.Saved):
		return r, errSuperseded
	case onlyHere && (d != Deed{} || !w.deeded() || w.Remote == nil):
		return r, nil
	case onlyHere:
		// With no deed, a newer owner may have come and gone, and left only a tag.
		return r, w.checkTag(ctx, r, in)
	}

	stored, err := snapshot.Stored{}, snapshot.ErrAbsent
	if w.Remote != nil {
		stored, err = w.locate(ctx, &r, in)
	}
	absent := errors.Is(err, snapshot.ErrAbsent)
	switch {
	case errors.Is(err, snapshot.ErrDamaged) && stored.ID != "" && stored.ID == r.Snapshot.ID && !d.others(r):
		r.Snapshot = r.Snapshot.unpushed()
		return r, nil
	case errors.Is(err, snapshot.ErrUnreadable):
		return r, unusable(err)
	case err != nil && !absent:
		return r, because(lifecycle.Registry, err)
	case d.others(r):
		return w.resolveOthers(ctx, r, in, d, stored)
	case absent && r.used() && r.Pod != in.Pod && !in.Spec.MustRestore && (replaces(in, r.Owner) || w.deeded() && d == Deed{}):
		r.Stage = lifecycle.Discarded
		return r, nil
	case r.used() && r.ranPast(stored.Snapshot) && in.Spec.Loss != RestoreOlder:
		return w.from(r, snapshot.Stored{}) // The registry has gone back in time.
	default:
		return w.from(r, stored)
	}
}

// replaces reports whether the pod's controller is another than the one with the given
// UID. If the tag is gone too, someone has deleted both.
func replaces(in Intent, owner string) bool {
	return owner != "" && in.Spec.Owner != "" && owner != in.Spec.Owner
}

// resolveOthers is for a name that another machine has. Stored has no ID if there is no tag.
func (w *worker) resolveOthers(ctx context.Context, r record, in Intent, d Deed, stored snapshot.Stored) (record, error) {
	if d.Pod.UID != in.Pod.UID {
		if occupied, err := w.Deeds.Occupied(ctx, d.Pod); err != nil {
			return r, because(lifecycle.Cluster, err)
		} else if occupied {
			return r, because(lifecycle.NameInUse, fmt.Errorf("the pod %.253s on the node %.253s has the VM name %s; choose another name", d.Pod.Name, d.Node, w.name))
		}
	}
	givenUp := d.Snapshot != "" && stored.ID == "" && replaces(in, d.Owner) && !in.Spec.MustRestore && (r.Pod != in.Pod || !r.used())
	switch {
	case d.Snapshot != "" && d.Snapshot == stored.ID, d.Snapshot != "" && d.Snapshot == r.Snapshot.ID && w.localErr == nil && !givenUp:
		if stored.ID != d.Snapshot {
			stored = snapshot.Stored{}
		}
		return w.from(r, stored)
	case in.Spec.Loss == RestoreOlder && stored.ID != "":
		r.Overruled = d.Machine
		return w.from(r, stored)
	case in.Spec.Loss != DeclareLost && !givenUp:
		return r, cmp.Or(w.missTag(ctx, d), w.outOfReach(in, d, stored.Created))
	case r.used():
		r.Stage = lifecycle.Discarded
	default:
		r.Parent, r.Overruled = stored.ID, d.Machine
	}
	return r, nil
}

// from makes r the tag's snapshot, if there is one that r has not been told to replace.
func (w *worker) from(r record, stored snapshot.Stored) (record, error) {
	if stored.ID == "" {
		r.Snapshot = r.Snapshot.unpushed()
	}
	if stored.ID == "" || stored.ID == r.Snapshot.ID {
		return r, nil
	}
	machine, err := identityOf(stored.Snapshot)
	if err != nil {
		return r, unusable(fmt.Errorf("%s: %w", w.Remote.Reference(r.repository()), err))
	}
	machine.Template = false
	r.Stage, r.Machine, r.Parent, r.Snapshot = lifecycle.Saved, machine, stored.ID, w.savedAs(r, stored)
	r.Launched = time.Time{}
	return r, nil
}

// checkTag returns errSuperseded if the tag holds state of this namespace that r does not descend from.
func (w *worker) checkTag(ctx context.Context, r record, in Intent) error {
	held, err := w.remote(in, nil).Lookup(ctx, r.repository(), "")
	switch {
	case err == nil && !w.isOthers(held.Snapshot) && held.Writer != r.ID && held.ID != r.Parent && held.Writer != r.Overruled:
		return errSuperseded
	case err == nil, errors.Is(err, snapshot.ErrAbsent), errors.Is(err, snapshot.ErrUnreadable), errors.Is(err, snapshot.ErrDamaged):
		return nil
	default:
		return because(lifecycle.Registry, err)
	}
}
