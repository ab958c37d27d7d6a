// Package layout assigns a stored page to each page of a snapshot. It reuses a stored page that the
// registry already has if it can, and stores identical pages only once.
package layout

import (
	"iter"
	"slices"
	"sort"

	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

const (
	unplaced = 0
	// likeRow marks a page that is a duplicate of an earlier one. The other bits hold that page's row,
	// which is its position in Layout.pages.
	likeRow = 1 << 63
)

// Layout is the assignment for one snapshot.
type Layout struct {
	// Unplaced counts the distinct pages that have no stored page yet.
	Unplaced int64

	pages []pageindex.Page
	// number holds, for each page, the number of its stored page, unplaced, or a likeRow reference.
	number     []uint64
	scratchDir string
	free       func()
}

// New returns a layout for Reuse to begin with. There must be fewer than 2^31 pages.
func New(scratchDir string, pages []pageindex.Page) (l *Layout, err error) {
	l = &Layout{pages: pages, scratchDir: scratchDir}
	l.number, l.free, err = scratch.Array[uint64](scratchDir, int64(len(pages)))
	return l, err
}

// Close frees the layout.
func (l *Layout) Close() { l.free() }

// Stream is a range of consecutive stored pages that have yet to be uploaded.
type Stream struct {
	Next, End uint64
	row       int
}

// Range is a range of places.
type Range struct{ First, End pagemap.Place }

// rowsIn yields the rows of the pages in the ranges, which are in ascending order.
func (l *Layout) rowsIn(ranges []Range) iter.Seq[int] {
	return func(yield func(int) bool) {
		row := 0
		for _, r := range ranges {
			row += sort.Search(len(l.pages)-row, func(n int) bool { return l.pages[row+n].At >= r.First })
			for ; row < len(l.pages) && l.pages[row].At < r.End; row++ {
				if !yield(row) {
					return
				}
			}
		}
	}
}

// NumbersIn yields the stored page number of each page in the ranges. Every page must have been placed.
func (l *Layout) NumbersIn(ranges []Range) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for row := range l.rowsIn(ranges) {
			if !yield(l.numberOf(row)) {
				return
			}
		}
	}
}

func (l *Layout) numberOf(row int) uint64 {
	number := l.number[row]
	for number&likeRow != 0 {
		number = l.number[number&^likeRow]
	}
	return number
}

// A stream of only the hot pages is worth a pack if there are at least so many of them, and so many others.
const minHot, minCold = 8, 1024

// Place gives every unplaced page a number that is in none of the taken packs, and divides those pages
// among at most the given number of streams. Pages in the hot ranges get one more, so that few frames have them all.
func (l *Layout) Place(taken []pageindex.Pack, streams int, hot []Range) (shares []Stream) {
	next := NewPacks(taken).gap(uint64(l.Unplaced))
	end := next + uint64(l.Unplaced)
	place := func(rows iter.Seq[int], each uint64) {
		var open *Stream
		for row := range rows {
			if l.number[row] != unplaced {
				continue
			}
			if open == nil || open.End-open.Next == each {
				shares = append(shares, Stream{next, next, row})
				open = &shares[len(shares)-1]
			}
			l.number[row] = next
			next++
			open.End = next
		}
	}
	cold := l.Unplaced
	for row := range l.rowsIn(hot) {
		if l.number[row] == unplaced {
			cold--
		}
	}
	if l.Unplaced-cold >= minHot && cold >= minCold {
		place(l.rowsIn(hot), end)
	}
	place(l.rowsIn([]Range{{End: pagemap.Limit}}), (end-next+uint64(streams)-1)/uint64(streams))
	l.Unplaced = 0
	return shares
}

// Take returns up to most pages from the start of a stream, and the rest of the stream.
func (l *Layout) Take(s Stream, most int) (pages []pageindex.Page, rest Stream) {
	pages = make([]pageindex.Page, 0, most)
	for ; len(pages) < most && s.Next < s.End; s.row++ {
		if l.number[s.row] == s.Next {
			pages = append(pages, l.pages[s.row])
			s.Next++
		}
	}
	return pages, s
}

// After returns the stream without the given number of its first pages.
func (l *Layout) After(s Stream, pages int64) Stream {
	for end := s.Next + uint64(pages); s.Next < end; s.row++ {
		if l.number[s.row] == s.Next {
			s.Next++
		}
	}
	return s
}

// Runs returns the snapshot's page map. Every page must have been placed.
func (l *Layout) Runs() iter.Seq[pagemap.Run] {
	return func(yield func(pagemap.Run) bool) {
		for row := 0; row < len(l.pages); {
			run := pagemap.Run{At: l.pages[row].At, Count: 1, Number: l.numberOf(row)}
			for row++; row < len(l.pages) && l.pages[row].At == run.End() && l.numberOf(row) == run.Number+run.Count && run.End().File() == run.At.File(); row++ {
				run.Count++
			}
			if !yield(run) {
				return
			}
		}
	}
}

// Packs is a list of packs, sorted by their first stored page.
type Packs []pageindex.Pack

// NewPacks sorts a copy of packs.
func NewPacks(packs []pageindex.Pack) Packs {
	return slices.SortedFunc(slices.Values(packs), func(a, b pageindex.Pack) int { return int(int64(a.First - b.First)) })
}

// Find returns the position of the pack that holds the numbered stored page, if there is one.
func (p Packs) Find(number uint64) (int, bool) {
	n := sort.Search(len(p), func(n int) bool { return p[n].End() > number })
	return n, n < len(p) && p[n].First <= number
}

// gap returns the start of the lowest range of count numbers that no pack uses.
func (p Packs) gap(count uint64) uint64 {
	first := uint64(pagemap.Zero + 1)
	for _, pack := range p {
		if first+count <= pack.First {
			break
		}
		first = max(first, pack.End())
	}
	return first
}
