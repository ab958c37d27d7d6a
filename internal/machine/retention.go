package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// ErrMayBeOnlyCopy is why a copy stays on its node.
var ErrMayBeOnlyCopy = errors.New("it may be the only copy")

// errNotTagged means that the registry has answered, and its tag does not name the snapshot.
var errNotTagged = errors.New("the tag names another snapshot")

// grounds are what a caller knows in favour of removing a copy.
type grounds struct {
	// discarded is true if someone has given up the state on purpose.
	discarded bool
	// descendant is the entry of a VM that has run past the copy, if one has.
	descendant Entry
}

// mayGo is the only judge of whether a node may remove a machine's files. It returns nil if
// they hold no state, if that is discarded, or if a copy at least as new has been read and
// verified elsewhere: by the node that runs the VM now, or here and now in the registry.
func (c Copy) mayGo(ctx context.Context, remote *snapshot.Remote, g grounds) error {
	repository, id := c.Name, c.ID
	switch {
	case g.discarded, !c.record.used(), c.Saved && !c.hasFiles():
		return nil
	case !c.Saved:
		return fmt.Errorf("%w: it is not hibernated", ErrMayBeOnlyCopy)
	case g.descendant.held() && g.descendant.Snapshot == "":
		return nil // A node takes the name only after it has pulled and verified the snapshot.
	case g.descendant.exists():
		repository, id = cmp.Or(g.descendant.Repository, repository), g.descendant.Snapshot
	case remote != nil && c.Pushed != remote.Reference(c.Name):
		id = ""
	}
	if remote == nil || id == "" {
		return fmt.Errorf("%w: it is still to be pushed to this registry", ErrMayBeOnlyCopy)
	}
	// A manifest without a tag is not enough, since the registry may collect it.
	held, err := remote.Lookup(ctx, repository, "")
	if held.ID != "" && held.ID != id {
		err = fmt.Errorf("%s: %w", remote.Reference(repository), errNotTagged)
	} else if err == nil {
		err = remote.Verify(ctx, repository, held)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrMayBeOnlyCopy, err)
	}
	return nil
}

// hasFiles reports whether a saved machine's directory has any of its state, whole or not.
func (c Copy) hasFiles() bool { return !errors.Is(c.Absence, snapshot.ErrAbsent) || hasRemains(c.Dir) }

// hasRemains reports whether a data directory has, or may have, a disk or a memory.
func hasRemains(dir string) bool {
	for _, name := range []string{diskFile, memoryFile} {
		if _, err := os.Lstat(dir + "/" + name); !errors.Is(err, os.ErrNotExist) {
			return true
		}
	}
	return false
}

func (w *worker) mayGo(ctx context.Context, in Intent, g grounds) error {
	return copyOf(w.path(), w.record).mayGo(ctx, w.remoteIfAny(in), g)
}

// dropCopy is the only way into the stage Discarded. It goes on even if that cannot be
// stored, because deleting is what frees a full disk.
func (w *worker) dropCopy(ctx context.Context, in Intent, g grounds) error {
	if err := w.mayGo(ctx, in, g); err != nil {
		return err
	}
	r := w.record
	r.Stage, r.Retire = lifecycle.Discarded, (g.discarded || !r.used()) && (r.Snapshot.ID != "" || r.Parent != "")
	_ = os.Remove(w.path(headroomFile)) // That makes room for the record, if it is there.
	w.note(r)
	return nil
}

// deletedWithSet reports whether an entry's CocoonSet and its tag are both gone, which is how cocoon-operator discards a VM.
func (m *Manager) deletedWithSet(ctx context.Context, remote *snapshot.Remote, s slot) (bool, error) {
	if remote == nil || !s.hasState() || s.Owner == "" || s.Snapshot == "" && !s.Released {
		return false, nil
	}
	if deleted, err := m.Cluster.SetDeleted(ctx, s.lease.Namespace, s.Controller, s.Owner); err != nil || !deleted {
		return false, because(lifecycle.Cluster, err)
	}
	if exists, err := m.Cluster.PodExists(ctx, s.Pod); err != nil || exists {
		return false, because(lifecycle.Cluster, err)
	}
	var t tag
	if _, t.err = remote.Lookup(ctx, cmp.Or(s.Repository, s.lease.Name), ""); t.unanswered() {
		return false, t.failure()
	}
	return t.absent(), nil
}

// discardIfSetDeleted gives up the state of such an entry, and then returns errLookAgain.
func (m *Manager) discardIfSetDeleted(ctx context.Context, remote *snapshot.Remote, s slot) error {
	if deleted, err := m.deletedWithSet(ctx, remote, s); err != nil || !deleted {
		return err
	}
	if _, err := s.write(ctx, m.Cluster, s.discard()); err != nil {
		return because(lifecycle.Cluster, err)
	}
	m.Log.Info("discarded a VM whose CocoonSet and tag have been deleted", "namespace", s.lease.Namespace, "vm", s.lease.Name)
	return errLookAgain
}

// keepSetDeleted keeps a machine whose pod is leaving from putting back a tag that went with its
// CocoonSet. It pushes the last snapshot that the set's policy asks for first.
func (w *worker) keepSetDeleted(ctx context.Context, in Intent, s slot) error {
	if !in.Want.Leaving() {
		return nil
	}
	s.Controller = cmp.Or(s.Controller, w.record.Machine.Controller) // An entry of version 1 has none.
	if deleted, err := w.deletedWithSet(ctx, w.remote(in, nil), s); err != nil || !deleted {
		return err
	}
	if in.Spec.Archive && in.Want != lifecycle.Keep && w.upkeep.confirmed.ID != w.record.Snapshot.ID {
		if err := w.archiveHibernated(ctx, in); err != nil {
			return err
		}
	}
	if _, err := w.writeEntry(ctx, s, s.discard()); err != nil {
		return err
	}
	_, err := w.syncLease(ctx, in)
	return cmp.Or(err, errLookAgain)
}
