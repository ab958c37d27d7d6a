package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

// PartialSuffix is appended to a snapshot's directory to name that of an unfinished pull. Such a
// directory may be removed while no pull runs.
const PartialSuffix = ".partial"

// Pull replaces dir with a snapshot that Lookup returned. If the download fails, dir is unchanged, and
// the next attempt reuses the packs that arrived.
func (r *Remote) Pull(ctx context.Context, vm string, stored Stored, dir string) error {
	return r.pullInto(ctx, vm, stored, dir, (*pull).fill)
}

// pullInto has fill make a directory beside dir, which then takes the place of dir.
func (r *Remote) pullInto(ctx context.Context, vm string, stored Stored, dir string, fill func(*pull, context.Context, string) error) error {
	beside := dir + PartialSuffix
	err := r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error { return fill(r.newPull(s, vm, stored), ctx, beside) })
	if errors.Is(err, ErrUnreadable) || errors.Is(err, syscall.ENOSPC) {
		err = errors.Join(err, os.RemoveAll(beside))
	}
	if err != nil {
		return fmt.Errorf("pull %s: %w", r.Reference(vm), err)
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return durable.Rename(beside, dir)
}

// Verify downloads and checks a snapshot as Pull does, but writes nothing.
func (r *Remote) Verify(ctx context.Context, vm string, stored Stored) error {
	if err := r.use(ctx, vm, transport.PullScope, func(s *registry.Session) error { return r.newPull(s, vm, stored).verify(ctx) }); err != nil {
		return fmt.Errorf("verify %s: %w", r.Reference(vm), err)
	}
	return nil
}

func (r *Remote) newPull(s *registry.Session, vm string, stored Stored) *pull {
	p := &pull{blobs: s, origin: s.Repository.Name(), name: vm, requests: r.requests, stored: stored, meter: &meter{report: r.caller.Progress}}
	if r.caller.Bases != nil {
		p.bases = r.caller.Bases(stored.Snapshot)
	}
	return p
}

// fill downloads the whole snapshot into dir.
func (p *pull) fill(ctx context.Context, dir string) error {
	if p.stored.Format == 0 {
		return errors.New("the snapshot is not one that Lookup returned")
	}
	p.meter.begin(Receiving, p.stored.Bytes)
	// What has arrived is not synced, so it is reused only within one boot of the host.
	if !partial.Resumable(dir, p.stored.manifest.Config.Digest.String()) {
		if err := p.begin(ctx, dir); err != nil {
			return err
		}
	}
	d, err := openDownload(dir, p.stored.key, p.meter)
	if err != nil {
		return err
	}
	defer d.copy.Close()
	err = p.eachPack(ctx, func(n int) error {
		pack := p.stored.packs[n]
		whole := span{n, 0, partial.Frames(pack)}
		if !d.needsAny(whole) {
			p.meter.add(Progress{Done: pack.Size})
			return nil
		}
		if d.hasBase(pack) {
			if err := d.fetch(ctx, p.blobs, whole, hooks{}); !errors.Is(err, registry.ErrNoRanges) {
				return err
			}
		}
		return p.receivePack(ctx, n, d)
	})
	if err != nil {
		return err
	}
	// The next attempt starts over if a sync fails. The kernel reports a failed write only once, so a second sync
	// would wrongly succeed.
	if err := d.finish(); err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}
	return errors.Join(os.RemoveAll(filepath.Join(dir, partial.Dir)), p.describe(dir))
}

// begin makes dir a directory whose files lack every page. It fetches and checks the maps, and no pack.
func (p *pull) begin(ctx context.Context, dir string) error {
	began := time.Now()
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	room, err := sparse.Room(dir)
	if err != nil {
		return err
	}
	if p.stored.DataBytes > room {
		return &os.PathError{Op: fmt.Sprintf("write more than the %d MiB that there is room for in", room>>20), Path: dir, Err: syscall.ENOSPC}
	}
	index, err := pageindex.Open(dir)
	if err != nil {
		return err
	}
	err = errors.Join(index.SetOrigin(p.origin), index.KeepChanges(pageindex.Changes{Baseline: p.stored.ID, Files: p.stored.Names(), Pulling: true}))
	if err != nil {
		return err
	}
	if err := p.plan(ctx, dir, index, partial.Begin); err != nil {
		return err
	}
	for _, base := range p.bases {
		// The link keeps the file for as long as it is needed. Without one, its pages are downloaded.
		_ = os.Link(base.Path, partial.BasePath(dir, base.id()))
	}
	return partial.Status{Began: began}.Write(dir)
}

func (p *pull) source() partial.Source {
	source := partial.Source{
		Snapshot: p.stored.ID, Name: p.name, Tag: p.pin, Config: p.stored.manifest.Config.Digest.String(), Key: p.stored.Key,
		Pages: p.stored.DataBytes / pageSize, Packs: p.stored.packs,
	}
	for _, file := range p.stored.Files {
		source.Files = append(source.Files, partial.File(file))
	}
	return source
}

// describe makes the files in dir a snapshot.
func (p *pull) describe(dir string) error {
	return durable.Write(filepath.Join(dir, descriptionFile), p.stored.Snapshot)
}
