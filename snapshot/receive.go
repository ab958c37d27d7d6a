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
	"github.com/torpor/torpor/snapshot/internal/ledger"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// blobReader is the part of a registry that decoding needs.
type blobReader interface {
	Read(ctx context.Context, digest v1.Hash, size int64, read func(io.Reader) error, blames func(error) bool) error
}

// pull decodes one artifact. Without files and a ledger, it only checks it.
//
// Each piece is written to the first page that holds it as its pack arrives, and
// is then copied from there to any other.
type pull struct {
	blobs    blobReader
	origin   string
	requests int
	stored   Stored
	meter    *meter
	files    files
	book     *ledger.Ledger

	amendment []byte
	// starts has the position of each pack's first piece in home, and then its length.
	starts []int64
	// home has the first page of each piece, plus one.
	home []uint64
}

func isMalformed(err error) bool {
	return errors.Is(err, frame.ErrMalformed) || errors.Is(err, pagemap.ErrMalformed) || errors.Is(err, ErrUnreadable)
}

func (p *pull) read(ctx context.Context, b ledger.Blob, read func(io.Reader) error) error {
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
		p.starts = append(p.starts, p.starts[n]+pack.Pieces)
	}
	var arrived []ledger.Pack
	if p.book != nil {
		var free func()
		if p.home, free, err = scratch.Array[uint64](p.book.Scratch(), p.starts[len(p.stored.packs)]); err != nil {
			return err
		}
		defer free()
		if arrived, err = p.book.Packs(); err != nil {
			return err
		}
	}
	if err := p.fetchMaps(ctx); err != nil {
		return err
	}

	// One pack's failure does not end those under way, which the next attempt can use.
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
	if err := fetching.Wait(); err != nil || p.book == nil {
		return err
	}
	return p.book.Base(func(_ ledger.Base, whole []byte) error { return p.copyRepeats(ctx, bytes.NewReader(whole)) })
}

// fetchMaps checks the whole index before any pack is asked for.
func (p *pull) fetchMaps(ctx context.Context) (err error) {
	maps := p.stored.layers[:len(p.stored.layers)-len(p.stored.packs)]
	readMap := func(b ledger.Blob, use func(io.Reader) error) error {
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
			if p.amendment, err = io.ReadAll(io.LimitReader(data, maxAmendment+1)); len(p.amendment) > maxAmendment {
				return fmt.Errorf("%w: an amendment may have %d KiB", pagemap.ErrMalformed, maxAmendment>>10)
			}
			return err
		})
	}
	if err != nil {
		return err
	}
	var draft *ledger.Draft
	if p.book != nil {
		if draft, err = p.book.Draft(); err != nil {
			return err
		}
		defer draft.Close()
	}

	base := ledger.Base{Blob: maps[0]}
	err = readMap(maps[0], func(data io.Reader) error {
		if draft != nil {
			data = io.TeeReader(data, draft)
		}
		w := p.walk(data)
		for at, piece := range w.pages(ctx) {
			if p.home != nil && p.home[piece] == 0 {
				p.home[piece] = uint64(at) + 1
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

// walk is one pass over the index.
type walk struct {
	*pull
	base, changes *pagemap.Reader
	err           error
}

func (p *pull) walk(base io.Reader) *walk {
	most := maxRuns(p.stored.DataBytes / pageSize)
	return &walk{pull: p, base: pagemap.NewReader(base, most), changes: pagemap.NewReader(bytes.NewReader(p.amendment), most)}
}

// pages yields each page that is not zero, with its piece's position in home.
func (w *walk) pages(ctx context.Context) iter.Seq2[pagemap.Place, int64] {
	return func(yield func(pagemap.Place, int64) bool) {
		left, packs := w.stored.DataBytes/pageSize, w.stored.packs
		refuse := func(cause string) {
			w.err = cmp.Or(w.base.Err, w.changes.Err, fmt.Errorf("%w: %s", pagemap.ErrMalformed, cause))
		}
		for run := range pagemap.Amend(w.base, w.changes) {
			if w.err = ctx.Err(); w.err != nil {
				return
			}
			if last := run.End() - 1; last.File() != run.At.File() || last.File() >= len(w.stored.Files) || last.Offset() >= w.stored.Files[last.File()].Size {
				refuse("a run is out of bounds of its file")
				return
			}
			if left -= int64(run.Count); left < 0 {
				refuse("it has more pages than its description says")
				return
			}
			for at, piece := run.At, run.Piece; at < run.End(); {
				n, found := packs.Find(piece)
				if !found {
					refuse(fmt.Sprintf("piece %d is in no pack", piece))
					return
				}
				for ; at < run.End() && piece < packs[n].End(); at, piece = at+1, piece+1 {
					if !yield(at, w.starts[n]+int64(piece-packs[n].First)) {
						return
					}
				}
			}
		}
		if w.err = cmp.Or(w.base.Err, w.changes.Err); left > 0 {
			refuse("it has fewer pages than its description says")
		}
	}
}

func (p *pull) fetchPack(ctx context.Context, pack ledger.Pack, start int64) (err error) {
	var table *ledger.Draft
	if p.book != nil {
		if table, err = p.book.Draft(); err != nil {
			return err
		}
		defer table.Close()
	}
	err = p.read(ctx, pack.Blob, func(blob io.Reader) error {
		codec, err := frame.Open(blob, p.stored.key)
		if err != nil {
			return err
		}
		frames := func(yield func(pipeline.Job[[]ledger.Piece]) bool) {
			for n := int64(0); ; n++ {
				count := min(pack.Pieces-n*framePieces, framePieces)
				stored, err := frame.Next(blob)
				switch ended := errors.Is(err, io.EOF); {
				case ended && count <= 0:
					return
				case ended, err == nil && count <= 0:
					err = fmt.Errorf("%w: it does not hold %d pieces", frame.ErrMalformed, pack.Pieces)
				}
				if err != nil {
					yield(pipeline.Failed[[]ledger.Piece](err))
					return
				}
				if !yield(func() ([]ledger.Piece, error) { return p.unpack(codec, n, stored, start+n*framePieces, count) }) {
					return
				}
			}
		}
		return pipeline.Run(ctx, depth(min(len(p.stored.packs), p.requests)), frames, func(pieces []ledger.Piece) error {
			if table == nil {
				return nil
			}
			return table.Add(pieces)
		})
	})
	if err != nil || table == nil {
		return err
	}
	return table.KeepAsPack(pack)
}

// unpack writes frame n, whose pieces begin at start in home.
func (p *pull) unpack(codec frame.Codec, n int64, stored []byte, start, count int64) ([]ledger.Piece, error) {
	size := len(stored)
	data, err := codec.Decode(uint64(n), stored)
	if err != nil {
		return nil, err
	}
	defer frame.Recycle(data)
	if int64(len(data)) != count*pageSize {
		return nil, fmt.Errorf("%w: frame %d has %d bytes for %d pieces", frame.ErrMalformed, n, len(data), count)
	}
	if p.book == nil {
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
	return p.book.Describe(data, size), nil
}

// write leaves out the padding of a file's last page.
func (p *pull) write(at pagemap.Place, pages []byte) error {
	f, size := p.files[at.File()], min(int64(len(pages)), p.stored.Files[at.File()].Size-at.Offset())
	_, err := f.WriteAt(pages[:size], at.Offset())
	if size >= frame.MaxData/4 {
		// The disk works while the rest arrives. Any failure shows in the final sync.
		_ = unix.SyncFileRange(int(f.Fd()), at.Offset(), size, unix.SYNC_FILE_RANGE_WRITE)
	}
	return err
}

// copyRepeats fills the pages whose piece went to an earlier one.
func (p *pull) copyRepeats(ctx context.Context, base io.Reader) error {
	var from, to pagemap.Place
	buffer, count := frame.Buffer(), pagemap.Place(0)
	defer frame.Recycle(buffer)
	flush := func() error {
		pages := buffer[:count*pageSize]
		if count = 0; len(pages) == 0 {
			return nil
		}
		if err := ledger.ReadPages(p.files[from.File()], pages, from.Offset()); err != nil {
			return err
		}
		return p.write(to, pages)
	}
	w := p.walk(base)
	for at, piece := range w.pages(ctx) {
		home := pagemap.Place(p.home[piece] - 1)
		if home == at {
			continue
		}
		if count == 0 || count == framePieces || at != to+count || home != from+count || at.File() != to.File() || home.File() != from.File() {
			if err := flush(); err != nil {
				return err
			}
			from, to = home, at
		}
		count++
	}
	return errors.Join(w.err, flush())
}
