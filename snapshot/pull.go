package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
)

const (
	// PartialSuffix is appended to a snapshot's directory to name that of an unfinished pull. Such a
	// directory may be removed while no pull runs.
	PartialSuffix = ".partial"
	// pullingFile records which snapshot a partial directory holds.
	pullingFile = ".pulling"
)

// Pull replaces dir with a snapshot that Lookup returned. If the download fails, dir is unchanged, and
// the next attempt reuses the packs that arrived.
func (r *Remote) Pull(ctx context.Context, vm string, stored Stored, dir string) error {
	partial := dir + PartialSuffix
	err := r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error { return r.newPull(s, stored).fill(ctx, partial) })
	if errors.Is(err, ErrUnreadable) || errors.Is(err, syscall.ENOSPC) {
		err = errors.Join(err, os.RemoveAll(partial))
	}
	if err != nil {
		return fmt.Errorf("pull %s: %w", r.Reference(vm), err)
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return durable.Rename(partial, dir)
}

// Verify downloads and checks a snapshot as Pull does, but writes nothing.
func (r *Remote) Verify(ctx context.Context, vm string, stored Stored) error {
	if err := r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error { return r.newPull(s, stored).fetch(ctx) }); err != nil {
		return fmt.Errorf("verify %s: %w", r.Reference(vm), err)
	}
	return nil
}

func (r *Remote) newPull(s *registry.Session, stored Stored) *pull {
	return &pull{blobs: s, origin: s.Repository.Name(), requests: r.requests, stored: stored, meter: &meter{report: r.caller.Progress}}
}

// fill downloads the snapshot into dir.
func (p *pull) fill(ctx context.Context, dir string) (err error) {
	if p.stored.Format == 0 {
		return errors.New("the snapshot is not one that Lookup returned")
	}
	if err := claim(dir, p.stored.Digest); err != nil {
		return err
	}
	p.files, err = openFiles(dir, p.stored.Files, os.O_RDWR|os.O_CREATE)
	if err != nil {
		return err
	}
	defer p.files.close()
	room, err := sparse.Room(dir)
	if err != nil {
		return err
	}
	if p.stored.DataBytes-p.files.allocated() > room {
		return &os.PathError{Op: fmt.Sprintf("write more than the %d MiB that there is room for in", room>>20), Path: dir, Err: syscall.ENOSPC}
	}
	for n, f := range p.files {
		if err := f.Truncate(p.stored.Files[n].Size); err != nil {
			return err
		}
	}
	p.index, err = pageindex.Open(dir)
	if err != nil {
		return err
	}
	if err := p.fetch(ctx); err != nil {
		return err
	}
	// Remove pullingFile before syncing, so that the next attempt starts over if a sync fails. The
	// kernel reports a failed write only once, so a second sync would wrongly succeed.
	if err := errors.Join(p.index.SetOrigin(p.origin), os.Remove(filepath.Join(dir, pullingFile))); err != nil {
		return err
	}
	for _, f := range p.files {
		if err := f.Sync(); err != nil {
			return err
		}
	}
	return durable.Write(filepath.Join(dir, descriptionFile), p.stored.Snapshot)
}

// claim empties dir unless it holds part of the same snapshot. A partial download is not synced, so it
// is reused only within one boot of the host.
func claim(dir, digest string) error {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	want := fmt.Sprintln(digest, string(boot))
	if held, _ := os.ReadFile(filepath.Join(dir, pullingFile)); err == nil && string(held) == want {
		return nil
	}
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, pullingFile), []byte(want), 0o600)
}
