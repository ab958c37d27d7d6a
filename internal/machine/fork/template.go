package fork

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// From serves the request from whatever a pod of the given namespace names as its source.
func (s *Sources) From(ctx context.Context, namespace string, from spec.Source, q Request) error {
	switch {
	case from.Parent != "":
		return s.FromParent(ctx, spec.Name{Namespace: namespace, VM: from.Parent}, q)
	case from.Dir != "":
		return s.fromDir(ctx, from.Dir, q)
	case q.Remote == nil:
		return lifecycle.Because(lifecycle.InvalidPod, errors.New("a clone needs a registry for its template, and the node has none; see --oci-registry"))
	}
	template, err := q.Remote.ParseTemplate(from.Template)
	if err != nil {
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("the image of a clone is a template: %w; an image that is to be booted needs the mode run", err))
	}
	return s.fromRegistry(ctx, template, q)
}

func notATemplate(err error) error {
	return lifecycle.Because(lifecycle.Incompatible, fmt.Errorf("%w; make a template with `torpor snapshot publish`, or boot an image in the mode run", err))
}

// fromRegistry asks the registry every time, which also proves that the caller may read the snapshot.
func (s *Sources) fromRegistry(ctx context.Context, t snapshot.Template, q Request) error {
	stored, err := q.Remote.At(t.Tag).Lookup(ctx, t.Name, t.Digest)
	if errors.Is(err, snapshot.ErrUnreadable) {
		return notATemplate(err)
	}
	if errors.Is(err, snapshot.ErrAbsent) && t.Tag != snapshot.HibernateTag {
		err = fmt.Errorf("%w; check the template's name and tag, or create it with `torpor snapshot publish`", err)
	}
	if err != nil {
		return lifecycle.Because(lifecycle.ImagePull, err)
	}
	key := t.Name + "@" + stored.Digest
	// The first clone need not wait for the cache. Any further one makes it worth filling.
	if source, err := sourceOf(stored.Snapshot, ""); err == nil && q.PullOwn != nil && !q.Refetch && q.Accept(source.Machine) == nil && s.config.Templates.IsFirstUse(key) {
		if pulled, err := q.PullOwn(t, stored, source); pulled || err != nil {
			return err
		}
	}
	return s.fromCache(ctx, stored.Snapshot, key, q, func(dir string) error {
		began := time.Now()
		done, err := q.Pull(func(remote *snapshot.Remote) error { return remote.At(t.Tag).Pull(ctx, t.Name, stored, dir) })
		s.config.Metrics.Attempted(metrics.Pull, err == nil)
		switch {
		case err == nil:
			s.config.Metrics.Pulled(time.Since(began), done.Moved)
			s.config.Metrics.Logical("pull", stored.DataBytes)
			return nil
		case errors.Is(err, snapshot.ErrUnreadable):
			return notATemplate(err)
		default:
			s.config.Metrics.Transferred("pull", done.Moved)
			return transfer.Failed(err)
		}
	})
}

func (s *Sources) fromDir(ctx context.Context, path string, q Request) error {
	root, err := s.openAllowed(path)
	if err != nil {
		return err
	}
	defer root.Close()
	saved, err := snapshot.Describe(root)
	if errors.Is(err, snapshot.ErrUnreadable) {
		return notATemplate(fmt.Errorf("%s: %w", path, err))
	}
	if err != nil {
		return lifecycle.Because(lifecycle.ImagePull, err)
	}
	return s.fromCache(ctx, saved, path+"@"+saved.ID, q, func(dir string) error {
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		err := snapshot.Copy(ctx, dir, root, saved)
		if errors.Is(err, snapshot.ErrUnreadable) {
			return notATemplate(fmt.Errorf("%s: %w", path, err))
		}
		return err
	})
}

// openAllowed opens a directory below one of the CloneDirs, and follows no link out of that.
func (s *Sources) openAllowed(path string) (*os.Root, error) {
	for _, allowed := range s.config.CloneDirs {
		below, err := filepath.Rel(allowed, path)
		if err != nil || !filepath.IsLocal(below) {
			continue
		}
		parent, err := os.OpenRoot(allowed)
		if err != nil {
			return nil, lifecycle.Because(lifecycle.ImagePull, err)
		}
		defer parent.Close()
		root, err := parent.OpenRoot(below)
		return root, lifecycle.Because(lifecycle.ImagePull, err)
	}
	return nil, lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("%.256q is not below a directory that the node allows clones from; see --clone-dirs", path))
}

// fromCache serves the request from the node's copy of a template, which fetch makes if there is none under the key.
func (s *Sources) fromCache(ctx context.Context, saved snapshot.Snapshot, key string, q Request, fetch func(dir string) error) error {
	source, err := sourceOf(saved, "")
	if err != nil {
		return notATemplate(err)
	}
	if err := q.Accept(source.Machine); err != nil {
		return err
	}
	item := templates.Item{Key: key, Fetch: func(dir string) error { return s.config.Downloads.Do(ctx, func() error { return fetch(dir) }) }}
	if q.Refetch {
		item.NotBefore = q.NotBefore
	}
	return s.config.Templates.Use(ctx, item, func(dir string) error {
		source.Dir = dir
		return q.Use(source)
	})
}
