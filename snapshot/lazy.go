package snapshot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

// prefetchFrames is the most that one request of a prefetch reads, so that several processors can decode a long span.
const prefetchFrames = 32

var (
	// ErrEager marks the reason why a snapshot cannot be pulled lazily from this registry. Pull may still work.
	ErrEager = errors.New("it must be pulled whole")
	// ErrPartial means that a snapshot's files still lack pages.
	ErrPartial = errors.New("the snapshot is still being pulled")
)

// PullStatus says how far a lazy pull has come.
type PullStatus = partial.Status

// IsPartial reports whether the files in dir lack pages, or may do so. They must then be read only through a pager.
func IsPartial(dir string) bool {
	lacks, _ := partial.Lacks(dir)
	return lacks
}

// StatusOfPull returns the zero value if dir has not been pulled lazily.
func StatusOfPull(dir string) PullStatus { return partial.ReadStatus(dir) }

// SyncPartial makes the pages that the files in dir have now outlast a restart of the host, if they lack any.
func SyncPartial(dir string) error { return partial.Sync(dir) }

// ProgressOf describes a lazy pull as any other transfer.
func ProgressOf(s PullStatus) Progress {
	return Progress{Phase: Receiving, Done: (s.Pages - s.Absent) * pageSize, Total: s.Pages * pageSize, Moved: s.Moved}
}

// Lazy asks for a lazy pull.
type Lazy struct {
	// Pin is a tag that the pull points at the snapshot, which keeps its blobs from the registry's garbage collector.
	// Unpin removes it.
	Pin string
	// Paged names the files that may lack pages. All others are whole when PullLazily returns.
	Paged []string
}

// PullLazily replaces dir with a snapshot whose files have only the pages that its guest needs first. A pager or
// Complete fetches the others.
func (r *Remote) PullLazily(ctx context.Context, vm string, stored Stored, dir string, lazy Lazy) error {
	if slices.ContainsFunc(stored.packs, func(p pageindex.Pack) bool { return p.Table.Size == 0 }) {
		return fmt.Errorf("%w: an earlier release has pushed it", ErrEager)
	}
	return r.pullInto(ctx, vm, stored, dir, func(p *pull, ctx context.Context, dir string) error {
		p.pin = lazy.Pin
		var pinning errgroup.Group
		pinning.Go(func() error { return r.At(lazy.Pin).pin(ctx, vm, stored) })
		err := p.prefetch(ctx, dir, lazy.Paged)
		if errors.Is(err, registry.ErrNoRanges) {
			err = fmt.Errorf("%w: %w", ErrEager, err)
		}
		if unpinned := pinning.Wait(); err == nil {
			err = unpinned
		}
		return err
	})
}

// pin points the tag at a copy of the manifest that no other tag has. A registry refuses that if it lacks a blob.
func (r *Remote) pin(ctx context.Context, vm string, stored Stored) error {
	manifest := stored.manifest.DeepCopy()
	annotate(manifest, tagAnnotation, r.tag)
	r.label(manifest, vm)
	err := r.use(ctx, vm, transport.PushScope, func(s *registry.Session) error {
		_, err := moveTag(ctx, s, r.tagOf(vm), *manifest)
		return err
	})
	switch {
	case registry.LacksBlob(err):
		return fmt.Errorf("%w: a blob is missing", ErrDamaged)
	case err != nil && ctx.Err() == nil:
		// The cause is only text, so that a denial does not pass for one of the pull.
		return fmt.Errorf("%w: no tag can protect its blobs meanwhile: %s", ErrEager, err.Error())
	default:
		return err
	}
}

// Unpin removes the tag of a lazy pull, unless it has come to name another snapshot than the one with the given ID.
func (r *Remote) Unpin(ctx context.Context, vm, pin, snapshot string) error {
	return r.At(pin).Retire(ctx, vm, Lineage{Parent: snapshot})
}

func (p *pull) prefetch(ctx context.Context, dir string, paged []string) error {
	p.meter.begin(Receiving, p.stored.Bytes)
	// The tables of the packs are fetched at the same time as the maps.
	tables := make([][]byte, len(p.stored.packs))
	var first errgroup.Group
	first.SetLimit(1 + 2*p.requests)
	first.Go(func() error { return p.begin(ctx, dir) })
	for n, pack := range p.stored.packs {
		if n == 0 || pack.Base != "" || slices.ContainsFunc(p.stored.prefetch, func(s span) bool { return s.pack() == n }) {
			first.Go(func() (err error) {
				tables[n], err = readTable(ctx, p.blobs, pack)
				p.meter.add(Progress{Moved: int64(len(tables[n]))})
				return err
			})
		}
	}
	err := first.Wait()
	for n := 0; n < len(tables) && err == nil; n++ {
		if tables[n] != nil {
			err = os.WriteFile(tablePath(dir, p.stored.packs[n]), tables[n], 0o600)
		}
	}
	if err != nil {
		return err
	}
	d, err := openDownload(dir, p.stored.key, p.meter)
	if err != nil {
		return err
	}
	defer d.copy.Close()

	fetching, ctx := errgroup.WithContext(ctx)
	fetching.SetLimit(1 + 2*p.requests)
	// The files and their sizes must outlast a restart of the host. Their pages need not.
	fetching.Go(func() error { return partial.SyncLayout(dir) })
	for _, s := range spansOf(p.neededFirst(d, paged), prefetchFrames) {
		fetching.Go(func() error { return d.fetch(ctx, p.blobs, s, hooks{}) })
	}
	if err := fetching.Wait(); err != nil {
		return err
	}
	status := partial.ReadStatus(dir)
	status.Pages, status.Absent, status.Moved = d.copy.Pages, d.copy.Absent(), p.meter.moved()
	if err := errors.Join(d.copy.Settle(paged), status.Write(dir)); err != nil {
		return err
	}
	return p.describe(dir)
}

// neededFirst returns the frames of the working set, and of all files that are not paged.
func (p *pull) neededFirst(d *download, paged []string) (frames []partial.Frame) {
	for _, s := range p.stored.prefetch {
		for n := s.first(); n < s.end(); n++ {
			frames = append(frames, partial.Frame{Pack: s.pack(), N: n})
		}
	}
	for n, file := range p.stored.Files {
		if !slices.Contains(paged, file.Name) {
			frames = append(frames, d.copy.Missing(n, 0, file.Size)...)
		}
	}
	return frames
}

// Complete fetches all that the files in dir lack. No pager may be serving them.
func (r *Remote) Complete(ctx context.Context, dir string) error {
	for {
		f, err := OpenFiller(ctx, dir, func() (*Remote, error) { return r, nil })
		if errors.Is(err, partial.ErrWhole) {
			return nil
		} else if err != nil {
			return err
		}
		f.meter.report = r.caller.Progress
		err = f.attempt(ctx)
		f.Close()
		if !errors.Is(err, ErrSwitched) {
			return err
		}
	}
}
