// Package layout gives each page of a snapshot a piece: one that a registry
// already has if there is one, and one piece for all pages that are alike.
package layout

import (
	"encoding/binary"
	"iter"
	"math/bits"
	"slices"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/ledger"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/repack"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

const (
	unplaced = 0
	// likeRow marks a page that repeats an earlier one, whose row is in the other bits.
	likeRow = 1 << 63
)

// Layout is one snapshot's.
type Layout struct {
	// Unplaced counts the different pages that have no piece yet.
	Unplaced int64

	pages []ledger.Page
	// piece has an entry for each page.
	piece []uint64
	// slots is a hash table of the first row with each address, plus one.
	slots []uint32
	free  [2]func()
}

// New starts with every page unplaced. There must be fewer than 2^31.
func New(scratchDir string, pages []ledger.Page) (l *Layout, err error) {
	l = &Layout{pages: pages}
	if l.piece, l.free[0], err = scratch.Array[uint64](scratchDir, int64(len(pages))); err != nil {
		return nil, err
	}
	if l.slots, l.free[1], err = scratch.Array[uint32](scratchDir, int64(len(pages))*2+1); err != nil {
		l.free[0]()
		return nil, err
	}
	for row := range pages {
		if slot := l.find(pages[row].Address); *slot == 0 {
			*slot = uint32(row + 1)
			l.Unplaced++
		} else {
			l.piece[row] = likeRow | uint64(*slot-1)
		}
	}
	return l, nil
}

// Close frees the layout.
func (l *Layout) Close() {
	l.free[0]()
	l.free[1]()
}

// find returns the address's slot, or the empty one where it belongs.
func (l *Layout) find(address ledger.Address) *uint32 {
	n, _ := bits.Mul64(binary.LittleEndian.Uint64(address[:]), uint64(len(l.slots)))
	for l.slots[n] != 0 && l.pages[l.slots[n]-1].Address != address {
		if n++; n == uint64(len(l.slots)) {
			n = 0
		}
	}
	return &l.slots[n]
}

// Offer uses a pack's pieces for the pages that lack one, and says how much of it that took.
func (l *Layout) Offer(pack ledger.Pack, pieces []ledger.Piece) repack.Usage {
	usage := repack.Usage{Bytes: pack.Size, LiveBytes: frame.SaltSize, Pieces: pack.Pieces}
	// Most pieces follow each other as their pages do, which spares the lookup.
	row := 0
	for n := range pieces {
		if row >= len(l.pages) || l.pages[row].Address != pieces[n].Address || l.piece[row]&likeRow != 0 {
			slot := *l.find(pieces[n].Address)
			if slot == 0 {
				row++
				continue
			}
			row = int(slot - 1)
		}
		if l.piece[row] == unplaced {
			l.piece[row] = pack.First + uint64(n)
			l.Unplaced--
			usage.LivePieces++
			usage.LiveBytes += int64(pieces[n].Cost)
		}
		row++
	}
	return usage
}

// Repeats counts, by a pack's first piece, the pages that repeat one of its pieces.
func (l *Layout) Repeats(packs []ledger.Pack) map[uint64]int64 {
	index, repeats := NewPacks(packs), map[uint64]int64{}
	for _, piece := range l.piece {
		if piece&likeRow == 0 {
			continue
		}
		if n, in := index.Find(l.piece[piece&^likeRow]); in {
			repeats[index[n].First]++
		}
	}
	return repeats
}

// Withdraw leaves the pages that use the given packs unplaced.
func (l *Layout) Withdraw(packs []ledger.Pack) {
	if len(packs) == 0 {
		return
	}
	index := NewPacks(packs)
	for row, piece := range l.piece {
		if _, in := index.Find(piece); in {
			l.piece[row] = unplaced
			l.Unplaced++
		}
	}
}

// Stream is consecutive pieces that are still to be sent.
type Stream struct {
	Next, End uint64
	row       int
}

// Place gives every unplaced page a number that none of the taken packs has, and
// shares them out among at most so many streams.
func (l *Layout) Place(taken []ledger.Pack, streams int) (shares []Stream) {
	next, count := NewPacks(taken).gap(uint64(l.Unplaced)), uint64(l.Unplaced)
	each, end := (count+uint64(streams)-1)/uint64(streams), next+count
	for row := 0; next < end; row++ {
		if l.piece[row] != unplaced {
			continue
		}
		if len(shares) == 0 || next == shares[len(shares)-1].End {
			shares = append(shares, Stream{next, min(next+each, end), row})
		}
		l.piece[row] = next
		next++
	}
	l.Unplaced = 0
	return shares
}

// Take returns the pages of a stream's next pieces, and the rest of the stream.
func (l *Layout) Take(s Stream, most int) (pages []ledger.Page, rest Stream) {
	pages = make([]ledger.Page, 0, most)
	for ; len(pages) < most && s.Next < s.End; s.row++ {
		if l.piece[s.row] == s.Next {
			pages = append(pages, l.pages[s.row])
			s.Next++
		}
	}
	return pages, s
}

// Runs is the snapshot's map, once every page is placed.
func (l *Layout) Runs() iter.Seq[pagemap.Run] {
	return pagemap.Join(func(yield func(pagemap.Run) bool) {
		for row, piece := range l.piece {
			if piece&likeRow != 0 {
				piece = l.piece[piece&^likeRow]
			}
			if !yield(pagemap.Run{At: l.pages[row].At, Count: 1, Piece: piece}) {
				return
			}
		}
	})
}

// Packs is sorted by piece.
type Packs []ledger.Pack

// NewPacks sorts a copy of packs.
func NewPacks(packs []ledger.Pack) Packs {
	return slices.SortedFunc(slices.Values(packs), func(a, b ledger.Pack) int { return int(int64(a.First - b.First)) })
}

// Find returns the position of the pack that has the piece, if one does.
func (p Packs) Find(piece uint64) (int, bool) {
	low, high := 0, len(p)
	for low < high {
		if middle := (low + high) / 2; p[middle].End() <= piece {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low, low < len(p) && p[low].First <= piece
}

// gap returns the lowest number from which so many are free.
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
