package snapshot

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/partial"
	"github.com/torpor/torpor/snapshot/internal/pipeline"
)

// Base is a file that many VMs have pages of, and that never changes, such as an image's disk or a kernel.
//
// Its content goes into packs of its own, which the snapshots of those VMs share. Each frame of such a pack is one aligned
// block of the file, and the pack's table has that block's hash. So a node can tell which frames it has already, even if
// its own file differs in some blocks.
type Base struct {
	// Key is the same on every node that has such a file.
	Key  string
	Path string
}

// id is the form of the key that artifacts have.
func (b Base) id() string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(b.Key))) }

// readBlock returns a block of a base file, padded with zeros. The caller recycles it.
func readBlock(f *os.File, block uint32) ([]byte, error) {
	data := frame.Buffer()[:frame.MaxData]
	return data, pageindex.ReadPages(f, data, int64(block)*frame.MaxData)
}

// matchBlock returns the data of an entry's frame if the base file has it, and otherwise nil.
func matchBlock(f *os.File, e frame.Entry) []byte {
	data, err := readBlock(f, e.Block)
	if err != nil || frame.SumOf(data) != e.Content {
		frame.Recycle(data)
		return nil
	}
	return data
}

func (d *download) hasBase(pack pageindex.Pack) bool {
	_, err := os.Stat(partial.BasePath(d.dir, pack.Base))
	return pack.Base != "" && err == nil
}

// copyFromBase installs those frames of a span that the node's own base file has.
func (d *download) copyFromBase(ctx context.Context, table frame.Table, s span, h hooks) error {
	pack := d.copy.Packs[s.pack()]
	if !d.hasBase(pack) {
		return nil
	}
	base, err := os.Open(partial.BasePath(d.dir, pack.Base))
	if err != nil {
		return nil // The frames are downloaded instead.
	}
	defer base.Close()
	for n := s.first(); n < s.end() && ctx.Err() == nil; n++ {
		f, entry := partial.Frame{Pack: s.pack(), N: n}, table.Entries[n]
		if !d.copy.Needs(f) {
			continue
		}
		if h.beforeRead != nil {
			h.beforeRead()
		}
		if data := matchBlock(base, entry); data != nil {
			err := d.install(f, data, int(entry.Size), h)
			frame.Recycle(data)
			if err != nil {
				return err
			}
			d.meter.add(Progress{Done: int64(entry.Size)})
		}
	}
	return ctx.Err()
}

// blocksOf lists the blocks of a file that are not all holes.
func blocksOf(f *os.File) (blocks []uint32, err error) {
	for extent, err := range sparse.Extents(f) {
		if err != nil {
			return nil, err
		}
		for block := uint32(extent.Start / frame.MaxData); int64(block)*frame.MaxData < extent.End; block++ {
			if len(blocks) == 0 || blocks[len(blocks)-1] != block {
				blocks = append(blocks, block)
			}
		}
	}
	return blocks, nil
}

// sendBase uploads a base file, and returns its packs.
func (p *push) sendBase(ctx context.Context, base Base, f *os.File) (packs []pageindex.Pack, err error) {
	blocks, err := blocksOf(f)
	if err != nil {
		return nil, err
	}
	size := p.limits.PackBytes(int64(len(p.pages)) * pageSize)
	p.meter.begin(Sending, int64(len(blocks))*frame.MaxData)
	for len(blocks) > 0 {
		pack := pageindex.Pack{First: p.nextNumber(), Base: base.id()}
		pack, err = p.sendPack(ctx, pack, size, depth(1), func(codec frame.Codec) iter.Seq[pipeline.Job[packed]] {
			return func(yield func(pipeline.Job[packed]) bool) {
				for n, block := range blocks {
					if !yield(func() (packed, error) { return p.packBlock(codec, uint64(n), f, block) }) {
						return
					}
				}
			}
		})
		if err != nil {
			return nil, err
		}
		blocks, packs, p.taken = blocks[partial.Frames(pack):], append(packs, pack), append(p.taken, pack)
	}
	return packs, nil
}

// nextNumber returns a stored page number above those of all known packs.
func (p *push) nextNumber() uint64 {
	next := uint64(1)
	for _, pack := range p.taken {
		next = max(next, pack.End())
	}
	return next
}

func (p *push) packBlock(codec frame.Codec, n uint64, f *os.File, block uint32) (packed, error) {
	data, err := readBlock(f, block)
	defer frame.Recycle(data)
	if err != nil {
		return packed{}, err
	}
	result := p.encode(codec, n, data)
	result.entry.Block, result.entry.Content = block, frame.SumOf(data)
	return result, nil
}

var errOtherBase = errors.New("the node's file has too little in common with the registry's")

// adoptBase tells the page index of a pack that another VM has pushed, as far as the base file has its frames.
// It returns how many those are.
func (p *push) adoptBase(ctx context.Context, pack pageindex.Pack, f *os.File) (_ pageindex.Pack, matched int, err error) {
	encoded, err := readTable(ctx, p.session, pack)
	if err != nil {
		return pack, 0, err
	}
	table, err := decodeTable(pack, p.key, encoded)
	if err != nil {
		return pack, 0, err
	}
	draft, err := p.index.Draft()
	if err != nil {
		return pack, 0, err
	}
	defer draft.Close()
	jobs := func(yield func(pipeline.Job[[]pageindex.StoredPage]) bool) {
		for _, entry := range table.Entries {
			describe := func() ([]pageindex.StoredPage, error) {
				data := matchBlock(f, entry)
				defer frame.Recycle(data)
				return p.index.Describe(data, int(entry.Size)), nil
			}
			if !yield(describe) {
				return
			}
		}
	}
	err = pipeline.Run(ctx, depth(1), jobs, func(pages []pageindex.StoredPage) error {
		if len(pages) == 0 {
			// No page has the zero address, so nothing comes to use this frame.
			return draft.Add(make([]pageindex.StoredPage, framePages))
		}
		matched++
		return draft.Add(pages)
	})
	if err != nil {
		return pack, 0, err
	}
	pack.First, pack.Key = p.nextNumber(), p.key.ID
	return pack, matched, draft.KeepAsPack(pack)
}

func writeAll(content []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.Copy(w, bytes.NewReader(content))
		return err
	}
}
