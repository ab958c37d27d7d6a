package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// request is for the use of an original.
type request struct {
	// remote is nil if the node has no registry.
	remote func(progress func(snapshot.Progress)) *snapshot.Remote
	// showing runs a transfer, and waiting hears why a parent is not at hand.
	showing func(work func(progress func(snapshot.Progress)) error) (snapshot.Progress, error)
	waiting func(why string) error
	// notBefore is when the request was made. A parent's state, or a refetched template, is no older.
	notBefore time.Time
	refetch   bool
	// accept is asked before anything is fetched.
	accept func(identity) error
	use    func(original) error
}

// withOriginal calls use with what the pod starts from.
func (w *worker) withOriginal(ctx context.Context, in Intent, accept func(identity) error, use func(original) error) error {
	show := func(text string) {
		w.locked(func() {
			if w.progress != text {
				w.progress = text
				w.announce()
			}
		})
	}
	defer show("")
	from := in.Spec.From
	q := request{showing: w.showing, waiting: func(why string) error { show(why); return nil }, refetch: from.Refetch, accept: accept, use: use}
	w.locked(func() { q.notBefore = w.find(in.Pod.UID).since })
	if w.Remote != nil {
		q.remote = func(progress func(snapshot.Progress)) *snapshot.Remote { return w.remote(in, progress) }
	}
	switch {
	case from.Parent != "":
		return w.fromParent(ctx, vmName{in.Pod.Namespace, from.Parent}, q)
	case from.Dir != "":
		return w.fromDir(ctx, from.Dir, q)
	case w.Remote == nil:
		return because(lifecycle.InvalidPod, errors.New("a clone needs a registry for its template, and the node has none; see --oci-registry"))
	}
	template, err := w.Remote.ParseTemplate(from.Template)
	if err != nil {
		return because(lifecycle.InvalidPod, fmt.Errorf("the image of a clone is a template: %w; an image that is to be booted needs the mode run", err))
	}
	return w.fromRegistry(ctx, template, q)
}

func notATemplate(err error) error {
	return because(lifecycle.Incompatible, fmt.Errorf("%w; make a template with `torpor snapshot publish`, or boot an image in the mode run", err))
}

// fromRegistry asks the registry every time, which also proves that the caller may read the snapshot.
func (m *Manager) fromRegistry(ctx context.Context, t snapshot.Template, q request) error {
	stored, err := q.remote(nil).At(t.Tag).Lookup(ctx, t.Name, t.Digest)
	if errors.Is(err, snapshot.ErrUnreadable) {
		return notATemplate(err)
	} else if err != nil {
		return because(lifecycle.ImagePull, err)
	}
	return m.fromShelf(ctx, stored.Snapshot, t.Name+"@"+stored.Digest, q, func(dir string) error {
		began := time.Now()
		done, err := q.showing(func(progress func(snapshot.Progress)) error {
			return q.remote(progress).At(t.Tag).Pull(ctx, t.Name, stored, dir)
		})
		switch m.Metrics.Attempted(metrics.Pull, err == nil); {
		case err == nil:
			m.Metrics.Pulled(time.Since(began), done.Moved)
			m.Metrics.Logical("pull", stored.DataBytes)
			return nil
		case errors.Is(err, snapshot.ErrUnreadable):
			return notATemplate(err)
		default:
			m.Metrics.Interrupted("pull", done.Moved)
			return transferFailed(err)
		}
	})
}

// fromDir follows no link out of the directory that the node allows.
func (m *Manager) fromDir(ctx context.Context, path string, q request) error {
	root, err := m.openAllowed(path)
	if err != nil {
		return err
	}
	defer root.Close()
	s, err := snapshot.Describe(root)
	if errors.Is(err, snapshot.ErrUnreadable) {
		return notATemplate(fmt.Errorf("%s: %w", path, err))
	} else if err != nil {
		return because(lifecycle.ImagePull, err)
	}
	return m.fromShelf(ctx, s, path+"@"+s.ID, q, func(dir string) error {
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		err := snapshot.Copy(ctx, dir, root, s)
		if errors.Is(err, snapshot.ErrUnreadable) {
			return notATemplate(fmt.Errorf("%s: %w", path, err))
		}
		return err
	})
}

func (m *Manager) openAllowed(path string) (*os.Root, error) {
	for _, allowed := range m.CloneDirs {
		if below, err := filepath.Rel(allowed, path); err == nil && filepath.IsLocal(below) {
			parent, err := os.OpenRoot(allowed)
			if err != nil {
				return nil, because(lifecycle.ImagePull, err)
			}
			defer parent.Close()
			root, err := parent.OpenRoot(below)
			return root, because(lifecycle.ImagePull, err)
		}
	}
	return nil, because(lifecycle.InvalidPod, fmt.Errorf("%.256q is not below a directory that the node allows clones from; see --clone-dirs", path))
}

func (m *Manager) fromShelf(ctx context.Context, s snapshot.Snapshot, key string, q request, fetch func(dir string) error) error {
	o, err := originalOf(s, "")
	if err != nil {
		return notATemplate(err)
	}
	if err := q.accept(o.machine); err != nil {
		return err
	}
	item := templates.Item{Key: key, Fetch: func(dir string) error { return m.transfers.images.Do(ctx, func() error { return fetch(dir) }) }}
	if q.refetch {
		item.NotBefore = q.notBefore
	}
	return m.Shelf.Use(ctx, item, func(dir string) error {
		o.dir = dir
		return q.use(o)
	})
}
