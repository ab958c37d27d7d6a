package snapshot

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/ledger"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
	"github.com/torpor/torpor/snapshot/internal/repack"
)

func (p *push) upload(ctx context.Context, write func(io.Writer) error) (b ledger.Blob, err error) {
	moved := tally(func(n int64) { p.meter.add(Progress{Moved: n}) })
	b.Key = p.key.ID
	b.Digest, b.Size, err = p.session.Upload(ctx, func(w io.Writer) error { return write(io.MultiWriter(w, moved)) })
	return b, err
}

// depth is how many frames each of so many streams works on.
func depth(streams int) int { return max(2, 2*pipeline.Workers()/streams) }

// sendPacks sends every unplaced page, of which so many have changed. Packs go
// straight to the registry, so a push needs no room on the disk for them.
func (p *push) sendPacks(ctx context.Context, phase Phase, streams int, changed int64) error {
	if p.layout.Unplaced == 0 {
		return nil
	}
	p.meter.begin(phase, p.layout.Unplaced*pageSize)
	size := p.limits.PackBytes(repack.Sum(p.usage()).LiveBytes + p.layout.Unplaced*pageSize)
	// One stream's failure does not end the others, whose packs the next attempt can use.
	var sending errgroup.Group
	sending.SetLimit(p.requests)
	var mu sync.Mutex
	for n, stream := range p.layout.Place(p.taken, streams) {
		sending.Go(func() error {
			first := repack.FirstPack(size, int64(stream.End-stream.Next)*pageSize, n, streams)
			for limit := first; stream.Next < stream.End; limit = size {
				pack, rest, err := p.sendPack(ctx, stream, limit, depth(streams))
				if err != nil {
					return err
				}
				stream = rest
				mu.Lock()
				p.taken = append(p.taken, pack)
				p.used = append(p.used, usedPack{pack, repack.Usage{Bytes: pack.Size, LiveBytes: pack.Size, Pieces: pack.Pieces, LivePieces: pack.Pieces}})
				p.meter.add(Progress{Changed: min(changed, pack.Pieces) * pageSize})
				changed = max(0, changed-pack.Pieces)
				mu.Unlock()
			}
			return nil
		})
	}
	return sending.Wait()
}

// packed is a frame that is ready to send.
type packed struct {
	stored []byte
	pieces []ledger.Piece
	rest   layout.Stream
}

var errFull = errors.New("full")

// sendPack sends the start of a stream, until the pack has the given size.
func (p *push) sendPack(ctx context.Context, stream layout.Stream, size int64, depth int) (pack ledger.Pack, rest layout.Stream, err error) {
	var table *ledger.Draft
	defer func() { table.Close() }()
	rest = stream
	pack.Blob, err = p.upload(ctx, func(w io.Writer) (err error) {
		table.Close()
		p.meter.add(Progress{Done: -int64(rest.Next-stream.Next) * pageSize})
		rest = stream
		if table, err = p.book.Draft(); err != nil {
			return err
		}
		codec, err := frame.Begin(w, p.key)
		if err != nil {
			return err
		}
		frames := func(yield func(pipeline.Job[packed]) bool) {
			for n, left := uint64(0), stream; left.Next < left.End; n++ {
				pages, after := p.layout.Take(left, framePieces)
				if left = after; !yield(func() (packed, error) { return p.pack(codec, n, pages, after) }) {
					return
				}
			}
		}
		written := int64(frame.SaltSize)
		err = pipeline.Run(ctx, depth, frames, func(f packed) error {
			defer frame.Recycle(f.stored)
			if _, err := w.Write(f.stored); err != nil {
				return err
			}
			if err := table.Add(f.pieces); err != nil {
				return err
			}
			p.meter.add(Progress{Done: int64(len(f.pieces)) * pageSize})
			if rest, written = f.rest, written+int64(len(f.stored)); written >= size {
				return errFull
			}
			return nil
		})
		if errors.Is(err, errFull) {
			return nil
		}
		return err
	})
	if err != nil {
		return pack, rest, err
	}
	pack.First, pack.Pieces = stream.Next, int64(rest.Next-stream.Next)
	return pack, rest, table.KeepAsPack(pack)
}

// pack makes frame n of the given pages, which must still be as they were indexed.
func (p *push) pack(codec frame.Codec, n uint64, pages []ledger.Page, rest layout.Stream) (packed, error) {
	data := frame.Buffer()[:len(pages)*pageSize]
	defer frame.Recycle(data)
	for start, end := 0, 1; start < len(pages); start, end = end, end+1 {
		at := pages[start].At
		for end < len(pages) && pages[end].At == pages[end-1].At+1 && pages[end].At.File() == at.File() {
			end++
		}
		if err := ledger.ReadPages(p.files[at.File()], data[start*pageSize:end*pageSize], at.Offset()); err != nil {
			return packed{}, err
		}
	}
	f := packed{stored: codec.Encode(n, data), rest: rest}
	f.pieces = p.book.Describe(data, len(f.stored))
	for n, page := range pages {
		if f.pieces[n].Address != page.Address {
			return packed{}, p.differs(p.book, page)
		}
	}
	return f, nil
}

// capped refuses to grow beyond its room.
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

// sendMaps amends the last whole map while that is cheap, and otherwise sends a new one.
func (p *push) sendMaps(ctx context.Context) (maps []ledger.Blob, err error) {
	var amendment capped
	err = p.book.Base(func(base ledger.Base, whole []byte) error {
		amendment.room = min(maxAmendment, len(whole)/2)
		old := pagemap.NewReader(bytes.NewReader(whole), base.Runs)
		runs, err := pagemap.Write(&amendment, pagemap.Diff(old, p.layout.Runs()))
		if errors.Join(err, old.Err) != nil || base.Runs+runs > maxRuns(int64(len(p.pages))) {
			return ledger.ErrAbsent
		}
		held, err := p.holds(ctx, base.Blob)
		if maps = []ledger.Blob{base.Blob}; err == nil && !held {
			return ledger.ErrAbsent
		}
		return err
	})
	if errors.Is(err, ledger.ErrAbsent) {
		base, err := p.sendBase(ctx)
		return []ledger.Blob{base}, err
	} else if err != nil || len(amendment.data) == 0 {
		return maps, err
	}
	blob, err := p.sendOnce(ctx, ledger.Amendment, amendment.data, func(w io.Writer) error {
		return frame.Write(w, p.key, bytes.NewReader(amendment.data))
	})
	return append(maps, blob), err
}

func (p *push) sendBase(ctx context.Context) (ledger.Blob, error) {
	draft, err := p.book.Draft()
	if err != nil {
		return ledger.Blob{}, err
	}
	defer draft.Close()
	var base ledger.Base
	if base.Runs, err = pagemap.Write(draft, p.layout.Runs()); err != nil {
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

func (p *push) sendConfig(ctx context.Context, c config) (ledger.Blob, error) {
	plain, err := json.Marshal(c)
	if err != nil {
		return ledger.Blob{}, err
	}
	stored, err := c.seal(plain, p.key)
	if err != nil {
		return ledger.Blob{}, err
	}
	return p.sendOnce(ctx, ledger.Config, plain, func(w io.Writer) error {
		_, err := w.Write(stored)
		return err
	})
}

// sendOnce uploads a small blob, unless an earlier attempt has sent the same content.
func (p *push) sendOnce(ctx context.Context, kind ledger.Note, content []byte, write func(io.Writer) error) (ledger.Blob, error) {
	if blob, sent := p.book.Recall(kind, content); sent {
		if held, err := p.holds(ctx, blob); held || err != nil {
			return blob, err
		}
	}
	blob, err := p.upload(ctx, write)
	if err != nil {
		return blob, err
	}
	return blob, p.book.Remember(kind, content, blob)
}
