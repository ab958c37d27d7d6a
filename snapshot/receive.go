package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/partial"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

// blobReader is the part of a registry that decoding needs.
type blobReader interface {
	Read(ctx context.Context, digest v1.Hash, size int64, read func(io.Reader) error, blames func(error) bool) error
	ReadRange(ctx context.Context, digest v1.Hash, offset, length int64, read func(io.Reader) error) error
}

// pull decodes the whole blobs of one artifact.
type pull struct {
	blobs blobReader
	// origin is the repository, and name the VM's name in it.
	origin, name string
	// pin is the tag that keeps the artifact in the registry during a lazy pull.
	pin      string
	bases    []Base
	requests int
	stored   Stored
	meter    *meter

	amendment []byte
}

func isMalformed(err error) bool {
	return errors.Is(err, frame.ErrMalformed) || errors.Is(err, pagemap.ErrMalformed) || errors.Is(err, ErrUnreadable)
}

// blame marks an error that the content of an intact blob has caused.
func blame(b pageindex.Blob, err error) error {
	if isMalformed(err) {
		return unreadable(fmt.Errorf("blob %s: %w", b.Digest, err))
	}
	return err
}

func (p *pull) read(ctx context.Context, b pageindex.Blob, read func(io.Reader) error) error {
	return blame(b, p.blobs.Read(ctx, b.Digest, b.Size, func(blob io.Reader) error { return read(p.meter.counting(blob)) }, isMalformed))
}

// verify reads and checks every blob.
func (p *pull) verify(ctx context.Context) error {
	p.meter.begin(Receiving, p.stored.Bytes)
	if _, err := p.readMaps(ctx, io.Discard); err != nil {
		return err
	}
	return p.eachPack(ctx, func(n int) error { return p.receivePack(ctx, n, nil) })
}

// eachPack works on several packs at once. When one fails, those in progress still finish, so that the next attempt can reuse them.
func (p *pull) eachPack(ctx context.Context, work func(n int) error) error {
	fetching, failed := errgroup.WithContext(ctx)
	fetching.SetLimit(p.requests)
	for n := range p.stored.packs {
		fetching.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return work(n)
		})
	}
	return fetching.Wait()
}

// plan stores the whole map in the index, and has use note in dir which frame has each page.
func (p *pull) plan(ctx context.Context, dir string, index *pageindex.Index, use func(string, partial.Source, iter.Seq2[pagemap.Run, error]) error) error {
	draft, err := index.Draft()
	if err != nil {
		return err
	}
	defer draft.Close()
	base, err := p.readMaps(ctx, draft)
	if err != nil {
		return err
	}
	whole, err := draft.Written()
	if err != nil {
		return err
	}
	if err := use(dir, p.source(), p.runs(ctx, pagemap.NewReader(whole, base.Runs))); err != nil {
		return err
	}
	return draft.KeepAsBase(base)
}

// readMaps downloads and validates the page maps, and writes the whole one to keep.
func (p *pull) readMaps(ctx context.Context, keep io.Writer) (base pageindex.Base, err error) {
	maps := p.stored.maps()
	readMap := func(b pageindex.Blob, use func(io.Reader) error) error {
		return p.read(ctx, b, func(blob io.Reader) error {
			data, err := frame.NewReader(blob, p.stored.key)
			if err != nil {
				return err
			}
			return use(data)
		})
	}
	var amending errgroup.Group
	for _, amendment := range maps[1:] {
		amending.Go(func() error {
			return readMap(amendment, func(data io.Reader) (err error) {
				p.amendment, err = io.ReadAll(io.LimitReader(data, maxAmendment+1))
				if len(p.amendment) > maxAmendment {
					return fmt.Errorf("%w: an amendment may have %d KiB", pagemap.ErrMalformed, maxAmendment>>10)
				}
				return err
			})
		})
	}
	base.Blob = maps[0]
	err = readMap(maps[0], func(data io.Reader) error {
		if err := amending.Wait(); err != nil {
			return err
		}
		whole := pagemap.NewReader(io.TeeReader(data, keep), maxRuns(p.stored.DataBytes/pageSize))
		for _, err := range p.runs(ctx, whole) {
			if err != nil {
				return err
			}
		}
		base.Runs = whole.Count
		return nil
	})
	return base, cmp.Or(amending.Wait(), err)
}

// runs yields the runs of the amended map, and ends with an error if that is invalid.
func (p *pull) runs(ctx context.Context, whole *pagemap.Reader) iter.Seq2[pagemap.Run, error] {
	return func(yield func(pagemap.Run, error) bool) {
		left := p.stored.DataBytes / pageSize
		changes := pagemap.NewReader(bytes.NewReader(p.amendment), maxRuns(left))
		var fault string
		for run := range pagemap.Amend(whole, changes) {
			left -= int64(run.Count)
			fault = p.faultOf(run, left)
			if fault != "" || ctx.Err() != nil {
				break
			}
			if !yield(run, nil) {
				return
			}
		}
		if fault == "" && left > 0 {
			fault = "it has fewer pages than its description says"
		}
		if err := cmp.Or(ctx.Err(), whole.Err, changes.Err); err != nil {
			yield(pagemap.Run{}, err)
		} else if fault != "" {
			yield(pagemap.Run{}, fmt.Errorf("%w: %s", pagemap.ErrMalformed, fault))
		}
	}
}

// faultOf says what is wrong with a run, after which the given number of pages should follow.
func (p *pull) faultOf(run pagemap.Run, left int64) string {
	files, last := p.stored.Files, run.End()-1
	if last.File() != run.At.File() || last.File() >= len(files) || last.Offset() >= files[last.File()].Size {
		return "a run is out of bounds of its file"
	}
	if left < 0 {
		return "it has more pages than its description says"
	}
	for number := run.Number; number < run.Number+run.Count; {
		n, found := p.stored.packs.Find(number)
		if !found {
			return fmt.Sprintf("stored page %d is in no pack", number)
		}
		number = p.stored.packs[n].End()
	}
	return ""
}

// receivePack reads pack n as one stream. Its pages count only once all of it has matched its digest. Without a
// download, it only verifies the pack.
func (p *pull) receivePack(ctx context.Context, n int, d *download) error {
	pack := p.stored.packs[n]
	err := p.read(ctx, pack.Blob, func(blob io.Reader) error {
		codec, err := frame.Open(blob, p.stored.key)
		if err != nil {
			return err
		}
		seen := frame.Table{Salt: codec.Salt}
		jobs := func(yield func(pipeline.Job[frame.Entry]) bool) {
			for k := range partial.Frames(pack) {
				stored, err := frame.Next(blob)
				if errors.Is(err, io.EOF) {
					err = miscounted(pack)
				}
				if err != nil {
					yield(pipeline.Failed[frame.Entry](err))
					return
				}
				if !yield(func() (frame.Entry, error) { return stage(d, pack, partial.Frame{Pack: n, N: k}, codec, stored) }) {
					return
				}
			}
		}
		err = pipeline.Run(ctx, depth(min(len(p.stored.packs), p.requests)), jobs, func(e frame.Entry) error {
			seen.Entries = append(seen.Entries, e)
			return nil
		})
		if err != nil {
			return err
		}
		return p.checkTable(blob, pack, seen)
	})
	for k := 0; err == nil && d != nil && k < partial.Frames(pack); k++ {
		d.copy.Accept(partial.Frame{Pack: n, N: k})
	}
	return err
}

func miscounted(pack pageindex.Pack) error {
	return fmt.Errorf("%w: it does not hold %d pages", frame.ErrMalformed, pack.Pages)
}

func stage(d *download, pack pageindex.Pack, f partial.Frame, codec frame.Codec, stored []byte) (frame.Entry, error) {
	entry := codec.Describe(stored)
	data, err := decodeFrame(pack, f.N, codec, stored)
	if err != nil {
		return entry, err
	}
	defer frame.Recycle(data)
	if d == nil {
		return entry, nil
	}
	return entry, d.copy.Stage(f, data, d.index.Describe(data, int(entry.Size)))
}

// decodeFrame returns the pages of frame n of a pack.
func decodeFrame(pack pageindex.Pack, n int, codec frame.Codec, stored []byte) ([]byte, error) {
	data, err := codec.Decode(uint64(n), stored)
	if count := min(pack.Pages-int64(n)*framePages, framePages); err == nil && int64(len(data)) != count*pageSize {
		return nil, fmt.Errorf("%w: frame %d has %d bytes for %d pages", frame.ErrMalformed, n, len(data), count)
	}
	return data, err
}

// checkTable reads what follows a pack's frames, so that a pack which has been verified can also be pulled lazily.
func (p *pull) checkTable(rest io.Reader, pack pageindex.Pack, seen frame.Table) error {
	encoded, err := io.ReadAll(io.LimitReader(rest, pack.Table.Size+1))
	if err == nil && int64(len(encoded)) != pack.Table.Size {
		err = miscounted(pack)
	}
	if err != nil || pack.Table.Size == 0 {
		return err
	}
	table, err := decodeTable(pack, p.stored.key, encoded)
	if errors.Is(err, ErrDamaged) || err == nil && (table.Salt != seen.Salt || !slices.EqualFunc(table.Entries, seen.Entries, frame.Entry.Matches)) {
		return fmt.Errorf("%w: its table does not describe it", frame.ErrMalformed)
	}
	return err
}
