package snapshots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// ExportFormats lists the formats of an exported disk.
var ExportFormats = []string{"raw", "qcow2"}

// ExportOptions are the choices of Export.
type ExportOptions struct {
	// Tag is empty for the VM's saved state. Otherwise it is that of a checkpoint or a template.
	Tag    string
	Format string
}

// Exported says what was written. Its JSON form is a stable interface.
type Exported struct {
	File   string    `json:"file"`
	Format string    `json:"format"`
	Saved  time.Time `json:"saved"`
	// From is where the snapshot was read.
	From string `json:"from"`
}

// Export writes the disk of a saved VM or volume to a new file, which appears whole or not at all. It does not ask the cluster.
func (s *Store) Export(ctx context.Context, name, file string, o ExportOptions) (Exported, error) {
	if _, err := os.Lstat(file); err == nil {
		return Exported{}, fmt.Errorf("%s exists; name a new file", file)
	}
	if _, err := exec.LookPath("qemu-img"); err != nil && o.Format != "raw" {
		return Exported{}, fmt.Errorf("the format %s needs qemu-img, from the package qemu-utils: %w", o.Format, err)
	}
	file, err := filepath.Abs(file)
	if err != nil {
		return Exported{}, err
	}
	draft, err := os.MkdirTemp(filepath.Dir(file), ".exporting-")
	if err != nil {
		return Exported{}, err
	}
	defer os.RemoveAll(draft)
	data := filepath.Join(draft, "data")
	result, err := s.fetchDisk(ctx, name, o.Tag, data)
	if err != nil {
		return result, err
	}
	result.File, result.Format = file, o.Format
	disk := filepath.Join(data, state.DiskFile)
	if o.Format != "raw" {
		converted := filepath.Join(draft, o.Format)
		if said, err := exec.CommandContext(ctx, "qemu-img", "convert", "-f", "raw", "-O", o.Format, disk, converted).CombinedOutput(); err != nil {
			return result, fmt.Errorf("qemu-img: %w: %s", err, said)
		}
		disk = converted
	}
	if err := errors.Join(os.Chmod(disk, 0o600), durable.Sync(disk)); err != nil {
		return result, err
	}
	return result, durable.Rename(disk, file)
}

// fetchDisk puts the newest snapshot's disk in dir. That is this node's, unless the registry has a later one.
func (s *Store) fetchDisk(ctx context.Context, name, tag, dir string) (Exported, error) {
	var local *gc.Copy
	// A host that is not a node has none.
	copies, _ := gc.Copies(state.Root(s.VMDir()))
	if n := slices.IndexFunc(copies, func(c gc.Copy) bool { return c.Name == name && !c.Displaced }); n >= 0 && tag == "" {
		local = &copies[n]
	}
	if local != nil && !local.Saved {
		return Exported{}, fmt.Errorf("%s is in use on this node; hibernate its pod, or take a checkpoint and give its --tag", name)
	}
	remote, stored, err := s.Remote, snapshot.Stored{}, errors.New("no registry is set")
	if remote != nil {
		remote = remote.At(cmp.Or(tag, snapshot.HibernateTag))
		stored, err = remote.Lookup(ctx, name, "")
	}
	if local != nil && local.Absence == nil && (err != nil || stored.ID == local.ID || local.RanPast(stored.Snapshot) || stored.Created.Before(local.Snapshot.Created)) {
		if err != nil && remote != nil && !errors.Is(err, snapshot.ErrAbsent) {
			s.Warn(fmt.Errorf("the registry may have a later snapshot: %w", err))
		}
		return Exported{Saved: local.Snapshot.Created, From: local.Dir}, s.withProgress(name+" on the node", func(progress func(snapshot.Progress)) error {
			return local.CopyDisk(ctx, dir, progress)
		})
	}
	if err != nil {
		return Exported{}, fmt.Errorf("this node has no snapshot of %.253s, and: %w", name, err)
	}
	return Exported{Saved: stored.Created, From: remote.Reference(name)}, s.withProgress(name+" in the registry", func(progress func(snapshot.Progress)) error {
		return remote.For(snapshot.Caller{Progress: progress}).Pull(ctx, name, stored, dir)
	})
}
