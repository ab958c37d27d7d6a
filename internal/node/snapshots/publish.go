package snapshots

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/node/admin"
	"github.com/torpor/torpor/snapshot"
)

// Published says where a template was written. Its JSON form is a stable interface.
type Published struct {
	Template string `json:"template"`
	Digest   string `json:"digest,omitempty"`
	Bytes    int64  `json:"bytes,omitempty"`
}

// Publish pushes a template of a VM on this node to the registry, under reference.
// With force it may replace the last snapshot of a deleted VM.
func (s *Store) Publish(ctx context.Context, vm, reference string, p machine.Publication, force bool) (result Published, err error) {
	write, err := s.toRegistry(ctx, reference, force, &result)
	if err != nil {
		return result, err
	}
	err = admin.Client{StateDir: s.StateDir}.WithTemplate(ctx, vm, p, write)
	return result, err
}

// PublishToDir writes a template of a VM on this node to a new directory, which appears whole or not at all.
func (s *Store) PublishToDir(ctx context.Context, vm, dir string, p machine.Publication) (Published, error) {
	target, err := filepath.Abs(dir)
	if err != nil {
		return Published{}, err
	}
	if _, err := os.Lstat(target); err == nil {
		return Published{}, fmt.Errorf("--to-dir: %s exists; name a new directory", target)
	}
	if _, err := os.Stat(filepath.Dir(target)); err != nil {
		return Published{}, fmt.Errorf("--to-dir: %w", err)
	}
	err = admin.Client{StateDir: s.StateDir}.WithTemplate(ctx, vm, p, func(source string) error { return copyTemplate(ctx, source, target) })
	return Published{Template: target}, err
}

// toRegistry checks that the tag may be replaced, before the VM is paused. It returns the function that pushes.
func (s *Store) toRegistry(ctx context.Context, reference string, force bool, result *Published) (func(dir string) error, error) {
	if s.Remote == nil {
		return nil, errors.New("no registry is set; set --oci-registry, or write the template to a directory with --to-dir")
	}
	t, err := s.Remote.ParseTemplate(reference)
	if err != nil {
		return nil, err
	}
	if t.Digest != "" || t.Tag == snapshot.HibernateTag {
		return nil, fmt.Errorf("give the template a tag other than %s, and no digest", snapshot.HibernateTag)
	}
	remote := s.Remote.At(t.Tag)
	result.Template = remote.Reference(t.Name)
	current, err := remote.Lookup(ctx, t.Name, "")
	switch {
	case errors.Is(err, snapshot.ErrAbsent), errors.Is(err, snapshot.ErrDamaged) && force:
	case errors.Is(err, snapshot.ErrUnreadable):
		return nil, fmt.Errorf("%w; choose another name or tag", err)
	case err != nil:
		return nil, err
	case !fork.IsTemplate(current.Snapshot) && !force:
		return nil, fmt.Errorf("%s holds a VM's last snapshot; add --force to replace that", result.Template)
	}
	return func(dir string) error {
		template, err := snapshot.Open(dir)
		if err != nil {
			return err
		}
		return s.withProgress(t.Name, func(progress func(snapshot.Progress)) error {
			stored, err := remote.For(snapshot.Caller{Progress: progress}).Push(ctx, t.Name, dir, snapshot.Lineage{Writer: template.Writer, Parent: current.ID})
			result.Digest, result.Bytes = stored.Digest, stored.Bytes
			return err
		})
	}, nil
}

func copyTemplate(ctx context.Context, source, target string) error {
	draft, err := os.MkdirTemp(filepath.Dir(target), ".publishing-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	from, err := os.OpenRoot(source)
	if err != nil {
		return err
	}
	defer from.Close()
	template, err := snapshot.Describe(from)
	if err == nil {
		err = snapshot.Copy(ctx, draft, from, template)
	}
	if err != nil {
		return err
	}
	return durable.Rename(draft, target)
}
