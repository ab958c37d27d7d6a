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
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// blobReader is the part of a registry that decoding needs.
type blobReader interface {
	Read(ctx context.Context, digest v1.Hash, size int64, read func(io.Reader) error, blames func(error) bool) error
}

// pull decodes one artifact. Without files and a page index, it only verifies the artifact.
//
// As each pack arrives, its stored pages are written to the first place where they occur. Duplicates
// are copied from there at the end.
type pull struct {
	blobs    blobReader
	origin   string
	requests int
	stored   Stored
	meter    *meter
	files    files
	index    *pageindex.Index

	amendment []byte
	// starts holds the position in home of each pack's first stored page, followed by the length of
	// home.
	starts []int64
	// home holds, for each stored page, the first place where it occurs plus one. Zero means that it
	// is unused.
	home []uint64
}

func isMalformed(err error) bool {
	return errors.Is(err, frame.ErrMalformed) || errors.Is(err, pagemap.ErrMalformed) || errors.Is(err, ErrUnreadable)
}

func (p *pull) read(ctx context.Context, b pageindex.Blob, read func(io.Reader) error) error {
	arrived := tally(func(n int64) { p.meter.add(Progress{Done: n, Moved: n}) })
	err := p.blobs.Read(ctx, b.Digest, b.Size, func(blob io.Reader) error { return read(io.TeeReader(blob, arrived)) }, isMalformed)
	if isMalformed(err) {
		return unreadable(fmt.Errorf("blob %s: %w", b.Digest, err))
	}
	return err
}

func (p *pull) fetch(ctx context.Context) (err error) {
	p.meter.begin(Receiving, p.stored.Bytes)
	p.starts = []int64{0}
	for n, pack := range p.stored.packs {
		p.starts = append(p.starts, p.starts[n]+pack.Pages)
	}
	var arrived []pageindex.Pack
	if p.index != nil {
		var free func()
		p.home, free, err = scratch.Array[uint64](p.index.Scratch(), p.starts[len(p.stored.packs)])
		if err != nil {
			return err
		}
		defer free()
		arrived, err = p.index.Packs()
		if err != nil {
			return err
		}
	}
	if err := p.fetchMaps(ctx); err != nil {
		return err
	}

	// When one pack fails, downloads in progress still finish, so that the next attempt can reuse
	// them.
	fetching, failed := errgroup.WithContext(ctx)
	fetching.SetLimit(p.requests)
	for n, pack := range p.stored.packs {
		if slices.Contains(blobsOf(arrived), pack.Blob) {
			p.meter.add(Progress{Done: pack.Size})
			continue
		}
		fetching.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			return p.fetchPack(ctx, pack, p.starts[n])
		})
	}
	if err := fetching.Wait(); err != nil || p.index == nil {
		return err
	}
	return p.index.Base(func(_ pageindex.Base, whole []byte) error { return p.copyRepeats(ctx, bytes.NewReader(whole)) })
}

// fetchMaps downloads and validates the page maps, before any pack is requested.
func (p *pull) fetchMaps(ctx context.Context) (err error) {
	maps := p.stored.layers[:len(p.stored.layers)-len(p.stored.packs)]
	readMap := func(b pageindex.Blob, use func(io.Reader) error) error {
		return p.read(ctx, b, func(blob io.Reader) error {
			data, err := frame.NewReader(blob, p.stored.key)
			if err != nil {
				return err
			}
			return use(data)
		})
	}
	if len(maps) > 1 {
		err = readMap(maps[1], func(data io.Reader) (err error) {
			p.amendment, err = io.ReadAll(io.LimitReader(data, maxAmendment+1))
			if len(p.amendment) > maxAmendment {
				return fmt.Errorf("%w: an amendment may have %d KiB", pagemap.ErrMalformed, maxAmendment>>10)
			}
			return err
		})
	}
	if err != nil {
		return err
	}
	var draft *pageindex.Draft
	if p.index != nil {
		draft, err = p.index.Draft()
		if err != nil {
			return err
		}
		defer draft.Close()
	}

	base := pageindex.Base{Blob: maps[0]}
	err = readMap(maps[0], func(data io.Reader) error {
		if draft != nil {
			data = io.TeeReader(data, draft)
		}
		w := p.walk(data)
		for at, number := range w.pages(ctx) {
			if p.home != nil && p.home[number] == 0 {
				p.home[number] = uint64(at) + 1
			}
		}
		base.Runs = w.base.Count
		return w.err
	})
	if err != nil || draft == nil {
		return err
	}
	return draft.KeepAsBase(base)
}

// walk is one pass over the page map and its amendment.
type walk struct {
	*pull
	base, changes *pagemap.Reader
	err           error
}

func (p *pull) walk(base io.Reader) *walk {
	most := maxRuns(p.stored.DataBytes / pageSize)
	return &walk{pull: p, base: pagemap.NewReader(base, most), changes: pagemap.NewReader(bytes.NewReader(p.amendment), most)}
}

// pages yields the place of each non-zero page, with the position of its stored page in home. It sets
// w.err if the map is invalid.
func (w *walk) pages(ctx context.Context) iter.Seq2[pagemap.Place, int64] {
	return func(yield func(pagemap.Place, int64) bool) {
		left, packs := w.stored.DataBytes/pageSize, w.stored.packs
		refuse := func(cause string) {
			w.err = cmp.Or(w.base.Err, w.changes.Err, fmt.Errorf("%w: %s", pagemap.ErrMalformed, cause))
		}
		for run := range pagemap.Amend(w.base, w.changes) {
			w.err = ctx.Err()
			if w.err != nil {
				return
			}
			if last := run.End() - 1; last.File() != run.At.File() || last.File() >= len(w.stored.Files) || last.Offset() >= w.stored.Files[last.File()].Size {
				refuse("a run is out of bounds of its file")
				return
			}
			left -= int64(run.Count)
			if left < 0 {
				refuse("it has more pages than its description says")
				return
			}
			for at, number := run.At, run.Number; at < run.End(); {
				n, found := packs.Find(number)
				if !found {
					refuse(fmt.Sprintf("stored page %d is in no pack", number))
					return
				}
				for ; at < run.End() && number < packs[n].End(); at, number = at+1, number+1 {
					if !yield(at, w.starts[n]+int64(number-packs[n].First)) {
						return
					}
				}
			}
		}
		w.err = cmp.Or(w.base.Err, w.changes.Err)
		if left > 0 {
			refuse("it has fewer pages than its description says")
		}
	}
}

func (p *pull) fetchPack(ctx context.Context, pack pageindex.Pack, start int64) (err error) {
	var table *pageindex.Draft
	if p.index != nil {
		table, err = p.index.Draft()
		if err != nil {
			return err
		}
		defer table.Close()
	}
	err = p.read(ctx, pack.Blob, func(blob io.Reader) error {
		codec, err := frame.Open(blob, p.stored.key)
		if err != nil {
			return err
		}
		frames := func(yield func(pipeline.Job[[]pageindex.StoredPage]) bool) {
			for n := int64(0); ; n++ {
				count := min(pack.Pages-n*framePages, framePages)
				stored, err := frame.Next(blob)
				switch ended := errors.Is(err, io.EOF); {
				case ended && count <= 0:
					return
				case ended, err == nil && count <= 0:
					err = fmt.Errorf("%w: it does not hold %d pages", frame.ErrMalformed, pack.Pages)
				}
				if err != nil {
					yield(pipeline.Failed[[]pageindex.StoredPage](err))
					return
				}
				if !yield(func() ([]pageindex.StoredPage, error) { return p.unpack(codec, n, stored, start+n*framePages, count) }) {
					return
				}
			}
		}
		return pipeline.Run(ctx, depth(min(len(p.stored.packs), p.requests)), frames, func(storedPages []pageindex.StoredPage) error {
			if table == nil {
				return nil
			}
			return table.Add(storedPages)
		})
	})
	if err != nil || table == nil {
		return err
	}
	return table.KeepAsPack(pack)
}

// unpack decodes frame n and writes its pages, which begin at the position start in home.
func (p *pull) unpack(codec frame.Codec, n int64, stored []byte, start, count int64) ([]pageindex.StoredPage, error) {
	size := len(stored)
	data, err := codec.Decode(uint64(n), stored)
	if err != nil {
		return nil, err
	}
	defer frame.Recycle(data)
	if int64(len(data)) != count*pageSize {
		return nil, fmt.Errorf("%w: frame %d has %d bytes for %d pages", frame.ErrMalformed, n, len(data), count)
	}
	if p.index == nil {
		return nil, nil
	}
	homes := p.home[start : start+count]
	for first, end := 0, 1; first < len(homes); first, end = end, end+1 {
		if homes[first] == 0 {
			continue
		}
		at := pagemap.Place(homes[first] - 1)
		for end < len(homes) && homes[end] == homes[end-1]+1 && pagemap.Place(homes[end]-1).File() == at.File() {
			end++
		}
		if err := p.write(at, data[first*pageSize:end*pageSize]); err != nil {
			return nil, err
		}
	}
	return p.index.Describe(data, size), nil
}

// write writes whole pages at a place, without the padding of a file's last page.
func (p *pull) write(at pagemap.Place, pages []byte) error {
	f, size := p.files[at.File()], min(int64(len(pages)), p.stored.Files[at.File()].Size-at.Offset())
	_, err := f.WriteAt(pages[:size], at.Offset())
	if size >= frame.MaxData/4 {
		// Start writeback now, so that it overlaps with the download. The final sync reports any
		// error.
		_ = unix.SyncFileRange(int(f.Fd()), at.Offset(), size, unix.SYNC_FILE_RANGE_WRITE)
	}
	return err
}

// copyRepeats fills in the pages that are duplicates of an earlier page.
func (p *pull) copyRepeats(ctx context.Context, base io.Reader) error {
	var from, to pagemap.Place
	buffer, count := frame.Buffer(), pagemap.Place(0)
	defer frame.Recycle(buffer)
	flush := func() error {
		pages := buffer[:count*pageSize]
		count = 0
		if len(pages) == 0 {
			return nil
		}
		if err := pageindex.ReadPages(p.files[from.File()], pages, from.Offset()); err != nil {
			return err
		}
		return p.write(to, pages)
	}
	w := p.walk(base)
	for at, number := range w.pages(ctx) {
		home := pagemap.Place(p.home[number] - 1)
		if home == at {
			continue
		}
		if count == 0 || count == framePages || at != to+count || home != from+count || at.File() != to.File() || home.File() != from.File() {
			if err := flush(); err != nil {
				return err
			}
			from, to = home, at
		}
		count++
	}
	return errors.Join(w.err, flush())
}
