package snapshot

import (
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

func (p *push) upload(ctx context.Context, write func(io.Writer) error) (b pageindex.Blob, err error) {
	moved := tally(func(n int64) { p.meter.add(Progress{Moved: n}) })
	b.Key = p.key.ID
	b.Digest, b.Size, err = p.session.Upload(ctx, func(w io.Writer) error { return write(io.MultiWriter(w, moved)) })
	return b, err
}

// depth returns how many frames each stream may process at once.
func depth(streams int) int { return max(2, 2*pipeline.Workers()/streams) }

// sendPacks uploads every unplaced page. Of those, changed is the number that are new rather than
// repacked. Packs are streamed to the registry, so a push needs no disk space for them.
func (p *push) sendPacks(ctx context.Context, phase Phase, streams int, changed int64) error {
	if p.layout.Unplaced == 0 {
		return nil
	}
	p.meter.begin(phase, p.layout.Unplaced*pageSize)
	size := p.limits.PackBytes(repack.Sum(p.usage()).LiveBytes + p.layout.Unplaced*pageSize)
	// When one stream fails the others continue, so that the next attempt can reuse their packs.
	var sending errgroup.Group
	sending.SetLimit(p.requests)
	var mu sync.Mutex
	// A repack is planned for an exact number of packs.
	hot := p.hot
	if phase == Repacking {
		hot = nil
	}
	for n, stream := range p.layout.Place(p.taken, streams, hot) {
		sending.Go(func() error {
			first := repack.FirstPack(size, int64(stream.End-stream.Next)*pageSize, n%streams, streams)
			for limit := first; stream.Next < stream.End; limit = size {
				pack, err := p.sendPack(ctx, pageindex.Pack{First: stream.Next}, limit, depth(streams), p.framesOf(stream))
				if err != nil {
					return err
				}
				stream = p.layout.After(stream, pack.Pages)
				mu.Lock()
				p.taken = append(p.taken, pack)
				p.used = append(p.used, usedPack{pack, repack.Usage{Bytes: pack.Size, LiveBytes: pack.Size, Pages: pack.Pages, LivePages: pack.Pages}})
				p.meter.add(Progress{Changed: min(changed, pack.Pages) * pageSize})
				changed = max(0, changed-pack.Pages)
				mu.Unlock()
			}
			return nil
		})
	}
	return sending.Wait()
}

// packed is a frame that is ready to send.
type packed struct {
	stored      []byte
	storedPages []pageindex.StoredPage
	entry       frame.Entry
}

// frames yields the jobs that make the frames of a pack, and of whatever comes after it.
type frames func(frame.Codec) iter.Seq[pipeline.Job[packed]]

func (p *push) framesOf(stream layout.Stream) frames {
	return func(codec frame.Codec) iter.Seq[pipeline.Job[packed]] {
		return func(yield func(pipeline.Job[packed]) bool) {
			for n, left := uint64(0), stream; left.Next < left.End; n++ {
				pages, after := p.layout.Take(left, framePages)
				left = after
				if !yield(func() (packed, error) { return p.pack(codec, n, pages) }) {
					return
				}
			}
		}
	}
}

var errFull = errors.New("full")

// sendPack uploads frames until the pack reaches size, and completes the pack's description.
func (p *push) sendPack(ctx context.Context, pack pageindex.Pack, size int64, depth int, jobs frames) (pageindex.Pack, error) {
	var draft *pageindex.Draft
	defer func() { draft.Close() }()
	blob, err := p.upload(ctx, func(w io.Writer) (err error) {
		// This function runs again if the upload restarts, so first undo the previous attempt.
		draft.Close()
		p.meter.add(Progress{Done: -pack.Pages * pageSize})
		pack.Pages = 0
		draft, err = p.index.Draft()
		if err != nil {
			return err
		}
		codec, err := frame.Begin(w, p.key)
		if err != nil {
			return err
		}
		table, written := frame.Table{Salt: codec.Salt}, int64(frame.SaltSize)
		err = pipeline.Run(ctx, depth, jobs(codec), func(f packed) error {
			defer frame.Recycle(f.stored)
			if _, err := w.Write(f.stored); err != nil {
				return err
			}
			if err := draft.Add(f.storedPages); err != nil {
				return err
			}
			p.meter.add(Progress{Done: int64(len(f.storedPages)) * pageSize})
			pack.Pages += int64(len(f.storedPages))
			table.Entries, written = append(table.Entries, f.entry), written+int64(len(f.stored))
			if written >= size || written+frame.MaxTableBytes(int64(len(table.Entries))) >= p.limits.MaxBytes {
				return errFull
			}
			return nil
		})
		if err != nil && !errors.Is(err, errFull) {
			return err
		}
		pack.Table, err = p.writeTable(w, table)
		return err
	})
	if err != nil {
		return pack, err
	}
	pack.Blob = blob
	return pack, draft.KeepAsPack(pack)
}

func (p *push) writeTable(w io.Writer, table frame.Table) (written pageindex.Table, err error) {
	encoded, err := table.Encode(p.key)
	if err != nil {
		return written, err
	}
	written.Digest, written.Size, err = v1.SHA256(io.TeeReader(bytes.NewReader(encoded), w))
	return written, err
}

func (p *push) encode(codec frame.Codec, n uint64, data []byte) packed {
	stored := codec.Encode(n, data)
	return packed{stored, p.index.Describe(data, len(stored)), codec.Describe(frame.Body(stored))}
}

// pack reads the given pages and encodes them as frame n. It fails if a page of a snapshot no longer
// matches the index.
func (p *push) pack(codec frame.Codec, n uint64, pages []pageindex.Page) (packed, error) {
	data := frame.Buffer()[:len(pages)*pageSize]
	defer frame.Recycle(data)
	for start, end := 0, 1; start < len(pages); start, end = end, end+1 {
		at := pages[start].At
		for end < len(pages) && pages[end].At == pages[end-1].At+1 && pages[end].At.File() == at.File() {
			end++
		}
		run := data[start*pageSize : end*pageSize]
		err := pageindex.ReadPages(p.files[at.File()], run, at.Offset())
		if err == nil && p.capture != nil {
			err = p.capture.readUnfrozen(at.File(), run, at.Offset())
		}
		if err != nil {
			return packed{}, err
		}
	}
	f := p.encode(codec, n, data)
	for n, page := range pages {
		switch {
		case f.storedPages[n].Address == page.Address:
		case p.capture == nil:
			return packed{}, p.differs(p.index, page)
		default:
			// The index lists the pack by what it holds, so the next push can still use it.
			p.overtaken.Store(true)
		}
	}
	return f, nil
}

// capped is a buffer that fails a write which would exceed room.
type capped struct {
	data []byte
	room int
}

func (c *capped) Write(p []byte) (int, error) {
	if len(c.data)+len(p) > c.room {
		return 0, errFull
	}
	c.data = append(c.data, p...)
	return len(p), nil
}

// sendMaps reuses the last whole map and uploads an amendment to it, if that is small. Otherwise it
// uploads a new whole map.
func (p *push) sendMaps(ctx context.Context) (maps []pageindex.Blob, err error) {
	var amendment capped
	err = p.index.Base(func(base pageindex.Base, whole []byte) error {
		amendment.room = min(maxAmendment, len(whole)/2)
		old := pagemap.NewReader(bytes.NewReader(whole), base.Runs)
		runs, err := pagemap.Write(&amendment, pagemap.Diff(old, p.layout.Runs()))
		if errors.Join(err, old.Err) != nil || base.Runs+runs > maxRuns(int64(len(p.pages))) {
			return pageindex.ErrAbsent
		}
		held, err := p.holds(ctx, base.Blob)
		maps = []pageindex.Blob{base.Blob}
		if err == nil && !held {
			return pageindex.ErrAbsent
		}
		return err
	})
	if errors.Is(err, pageindex.ErrAbsent) {
		base, err := p.sendWholeMap(ctx)
		return []pageindex.Blob{base}, err
	} else if err != nil || len(amendment.data) == 0 {
		return maps, err
	}
	blob, err := p.sendOnce(ctx, pageindex.Amendment, amendment.data, func(w io.Writer) error {
		return frame.Write(w, p.key, bytes.NewReader(amendment.data))
	})
	return append(maps, blob), err
}

func (p *push) sendWholeMap(ctx context.Context) (pageindex.Blob, error) {
	draft, err := p.index.Draft()
	if err != nil {
		return pageindex.Blob{}, err
	}
	defer draft.Close()
	var base pageindex.Base
	base.Runs, err = pagemap.Write(draft, p.layout.Runs())
	if err != nil {
		return base.Blob, err
	}
	base.Blob, err = p.upload(ctx, func(w io.Writer) error {
		whole, err := draft.Written()
		if err != nil {
			return err
		}
		return frame.Write(w, p.key, whole)
	})
	if err != nil {
		return base.Blob, err
	}
	return base.Blob, draft.KeepAsBase(base)
}

func (p *push) sendConfig(ctx context.Context, c config) (pageindex.Blob, error) {
	plain, stored, err := c.seal(p.key)
	if err != nil {
		return pageindex.Blob{}, err
	}
	return p.sendOnce(ctx, pageindex.Config, plain, writeAll(stored))
}

// sendOnce uploads a small blob, unless an earlier attempt has sent the same content.
func (p *push) sendOnce(ctx context.Context, kind pageindex.Note, content []byte, write func(io.Writer) error) (pageindex.Blob, error) {
	if blob, sent := p.index.Recall(kind, content); sent {
		if held, err := p.holds(ctx, blob); held || err != nil {
			return blob, err
		}
	}
	blob, err := p.upload(ctx, write)
	if err != nil {
		return blob, err
	}
	return blob, p.index.Remember(kind, content, blob)
}
