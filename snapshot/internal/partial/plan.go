package partial

import (
	"bufio"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// piece is a run of pages that come from one frame. It ends where the next begins in the bitmap.
type piece struct {
	at pagemap.Place
	// first is the bit of its first page.
	first uint32
	// slot is the position of its first stored page, if the frames of all packs were full and stood in a row.
	slot uint32
}

const storedPageBytes = int64(unsafe.Sizeof(pageindex.StoredPage{}))

// plan says which frame has each page, and which pages each frame has.
type plan struct {
	// pieces are in the order of their places, and end with one at pagemap.Limit.
	pieces []piece
	// firstFrames has the position of each pack's first frame in that row, and then the number of all frames.
	firstFrames []int
	// byFrame lists the positions of the pieces frame by frame, and starts says where each frame's begin in it.
	byFrame, starts []uint32
}

func (s Source) firstFrames() []int {
	firsts := []int{0}
	for n, pack := range s.Packs {
		firsts = append(firsts, firsts[n]+Frames(pack))
	}
	return firsts
}

func (s Source) addressBytes() int64 {
	return (int64(s.firstFrames()[len(s.Packs)])*FramePages + 1) * storedPageBytes
}

// These files belong to one artifact, so that another can be prepared beside them.
func (s Source) piecesFile() string    { return "pieces-" + strings.TrimPrefix(s.Config, "sha256:") }
func (s Source) addressesFile() string { return "addresses-" + strings.TrimPrefix(s.Config, "sha256:") }

// Begin gives dir the files of a snapshot, which lack every page. Runs is the source's page map, which
// must be valid unless it ends with an error.
func Begin(dir string, s Source, runs iter.Seq2[pagemap.Run, error]) error {
	if err := os.Mkdir(filepath.Join(dir, Dir), 0o700); err != nil {
		return err
	}
	for _, file := range s.Files {
		path := filepath.Join(dir, file.Name)
		if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, file.Size)); err != nil {
			return err
		}
	}
	// These get their blocks now, so that a full disk cannot keep a write from being noted.
	for _, name := range []string{liveFile, syncedFile} {
		if err := sparse.Reserve(path(dir, name), bitmapBytes(s.Pages)); err != nil {
			return err
		}
	}
	if err := noteBoot(dir); err != nil {
		return err
	}
	return Switch(dir, s, runs)
}

// Resumable reports whether dir has a part of the given artifact from this boot of the host.
func Resumable(dir, config string) bool {
	source, err := ReadSource(dir)
	return err == nil && source.Config == config && thisBoot(dir)
}

// Switch has the pages that are still absent come from another artifact of the same snapshot. A Copy that is open is not affected.
func Switch(dir string, s Source, runs iter.Seq2[pagemap.Run, error]) error {
	s.Version = version
	f, err := os.OpenFile(path(dir, s.piecesFile()), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	firsts, packs, out, next := s.firstFrames(), layout.Packs(s.Packs), bufio.NewWriter(f), make([]piece, 1)
	for run, err := range runs {
		if err != nil {
			return err
		}
		for run.Count > 0 {
			n, _ := packs.Find(run.Number)
			within := run.Number - packs[n].First
			count := min(run.Count, FramePages-within%FramePages, packs[n].End()-run.Number)
			next[0].at, next[0].slot = run.At, uint32(firsts[n]*FramePages)+uint32(within)
			_, _ = out.Write(scratch.Bytes(next)) // Flush reports any error.
			next[0].first += uint32(count)
			run = pagemap.Run{At: run.At + pagemap.Place(count), Count: run.Count - count, Number: run.Number + count}
		}
	}
	next[0].at = pagemap.Limit
	_, _ = out.Write(scratch.Bytes(next)) // So does it here.
	if err := errors.Join(out.Flush(), sparse.Reserve(path(dir, s.addressesFile()), s.addressBytes()), f.Sync()); err != nil {
		return err
	}
	return durable.Write(path(dir, sourceFile), s)
}

func (c *Copy) loadPlan() error {
	f, err := c.open(path(c.dir, c.piecesFile()))
	if err != nil {
		return err
	}
	data, err := c.mapped(f, unix.PROT_READ)
	if err != nil {
		return err
	}
	c.pieces, c.plan.firstFrames = scratch.As[piece](data), c.Source.firstFrames()
	count, frames := len(c.pieces)-1, c.plan.firstFrames[len(c.Packs)]
	if count < 0 || c.pieces[count].at != pagemap.Limit || int64(c.pieces[count].first) != c.Pages {
		return fmt.Errorf("%s is cut short", f.Name())
	}
	var free func()
	c.byFrame, free, err = scratch.Array[uint32](filepath.Join(c.dir, Dir), int64(count))
	if err != nil {
		return err
	}
	c.frees, c.starts = append(c.frees, free), make([]uint32, frames+2)
	for n, p := range c.pieces[:count] {
		if pages := c.pieces[n+1].first - p.first; int(p.slot/FramePages) >= frames || p.at.File() >= len(c.files) || pages > FramePages-p.slot%FramePages {
			return fmt.Errorf("%s is damaged", f.Name())
		}
		c.starts[p.slot/FramePages+2]++
	}
	// This is a counting sort, after which each frame's start has moved down by one.
	for n := 2; n < len(c.starts); n++ {
		c.starts[n] += c.starts[n-1]
	}
	for n, p := range c.pieces[:count] {
		start := &c.starts[p.slot/FramePages+1]
		c.byFrame[*start] = uint32(n)
		*start++
	}
	return nil
}

func (p plan) position(f Frame) int { return p.firstFrames[f.Pack] + f.N }

func (p plan) frameOf(slot uint32) Frame {
	position := int(slot / FramePages)
	pack, _ := slices.BinarySearch(p.firstFrames, position+1)
	return Frame{pack - 1, position - p.firstFrames[pack-1]}
}

// span is a piece, or a part of one, together with the bit after its last page.
type span struct {
	piece
	end uint32
}

func (p plan) span(n int) span { return span{p.pieces[n], p.pieces[n+1].first} }

// from returns the rest of the span from the page with the given bit.
func (s span) from(bit uint32) span {
	skipped := bit - s.first
	return span{piece{s.at + pagemap.Place(skipped), bit, s.slot + skipped}, s.end}
}

// spansOf yields the pages that a frame has.
func (p plan) spansOf(f Frame) iter.Seq[span] {
	return func(yield func(span) bool) {
		position := p.position(f)
		for _, n := range p.byFrame[p.starts[position]:p.starts[position+1]] {
			if !yield(p.span(int(n))) {
				return
			}
		}
	}
}

// spansIn yields the snapshot's non-zero pages that overlap a range of a file.
func (p plan) spansIn(file int, offset, length int64) iter.Seq[span] {
	const fileEnd = 16 << 40
	return func(yield func(span) bool) {
		if offset >= fileEnd || length <= 0 {
			return
		}
		first, end := pagemap.At(file, offset), pagemap.At(file, offset+min(length, fileEnd-offset)+pageSize-1)
		n := sort.Search(len(p.pieces), func(n int) bool { return p.pieces[n].at > first })
		for n = max(n-1, 0); p.pieces[n].at < end; n++ {
			s := p.span(n)
			s.end = s.first + uint32(min(pagemap.Place(s.end-s.first), end-s.at))
			if s.at+pagemap.Place(s.end-s.first) > first && !yield(s.from(s.first+uint32(max(first, s.at)-s.at))) {
				return
			}
		}
	}
}
