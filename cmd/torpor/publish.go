package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/snapshot"
)

// published says where a template is.
type published struct {
	Template string `json:"template"`
	Digest   string `json:"digest,omitempty"`
	Bytes    int64  `json:"bytes,omitempty"`
}

func (s *snapshots) publish(ctx context.Context, args []string) error {
	if (len(args) == 2) == (s.toDir != "") {
		return errors.New("give either the template's name or --to-dir")
	}
	var result published
	var write func(dir string) error
	var err error
	if s.toDir != "" {
		write, err = s.toDirectory(ctx, &result)
	} else {
		write, err = s.toRegistry(ctx, args[1], &result)
	}
	if err == nil {
		err = s.withTemplate(ctx, args[0], write)
	}
	if err != nil {
		return err
	}
	fmt.Fprintln(s.aside, "Pods of every namespace can now read all that was in this VM's memory and on its disk, its Secrets and tokens too.")
	rows := [][]string{{"TEMPLATE", "SIZE", "DIGEST"}, {result.Template, machine.Bytes(result.Bytes), result.Digest}}
	if s.toDir != "" {
		rows = [][]string{{"TEMPLATE"}, {result.Template}}
	}
	return show(s.output, result, rows)
}

// toRegistry finds out whether the tag may be replaced before the VM is paused.
func (s *snapshots) toRegistry(ctx context.Context, reference string, result *published) (func(dir string) error, error) {
	if s.remote == nil {
		return nil, errors.New("no registry is set; see --oci-registry, or --to-dir")
	}
	t, err := s.remote.ParseTemplate(reference)
	if err != nil {
		return nil, err
	} else if t.Digest != "" || t.Tag == snapshot.HibernateTag {
		return nil, fmt.Errorf("a template is published under a tag other than %s, and without a digest", snapshot.HibernateTag)
	}
	remote := s.remote.At(t.Tag)
	result.Template = remote.Reference(t.Name)
	held, err := remote.Lookup(ctx, t.Name, "")
	switch {
	case errors.Is(err, snapshot.ErrAbsent), errors.Is(err, snapshot.ErrDamaged) && s.force:
	case errors.Is(err, snapshot.ErrUnreadable):
		return nil, fmt.Errorf("%w; choose another name or tag", err)
	case err != nil:
		return nil, err
	case !machine.IsTemplate(held.Snapshot) && !s.force:
		return nil, fmt.Errorf("%s holds a VM's last snapshot; add --force to replace that", result.Template)
	}
	return func(dir string) error {
		own, err := snapshot.Open(dir)
		if err != nil {
			return err
		}
		return s.following(t.Name, func(progress func(snapshot.Progress)) error {
			stored, err := remote.For(snapshot.Caller{Progress: progress}).Push(ctx, t.Name, dir, snapshot.Lineage{Writer: own.Writer, Parent: held.ID})
			result.Digest, result.Bytes = stored.Digest, stored.Bytes
			return err
		})
	}, nil
}

// toDirectory makes the directory appear whole or not at all.
func (s *snapshots) toDirectory(ctx context.Context, result *published) (write func(dir string) error, err error) {
	if result.Template, err = filepath.Abs(s.toDir); err != nil {
		return nil, err
	} else if _, err := os.Lstat(result.Template); err == nil {
		return nil, fmt.Errorf("--to-dir: %s exists", result.Template)
	} else if _, err := os.Stat(filepath.Dir(result.Template)); err != nil {
		return nil, fmt.Errorf("--to-dir: %w", err)
	}
	return func(dir string) error {
		draft, err := os.MkdirTemp(filepath.Dir(result.Template), ".publishing-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(draft)
		from, err := os.OpenRoot(dir)
		if err != nil {
			return err
		}
		defer from.Close()
		own, err := snapshot.Describe(from)
		if err == nil {
			err = snapshot.Copy(ctx, draft, from, own)
		}
		if err != nil {
			return err
		}
		return durable.Rename(draft, result.Template)
	}, nil
}
