// Package repack decides which packs a snapshot gives up, so that it stays
// within its limits however often it is pushed. What they still hold is sent again.
package repack

import (
	"cmp"
	"fmt"
	"slices"
)

const (
	// A pull may fetch 1.5 times what is in use. What is in use is an estimate, so
	// repacking begins earlier, and goes on far enough not to recur at once.
	tolerated, restored = 1.3, 1.2
	// foldBytes is what a push may send again to do away with tiny packs.
	foldBytes = 192 << 10
	// runBytes keeps what that adds to a map far below what an amendment may hold.
	runBytes = 32
	// maxStreams is how many packs are sent at once.
	maxStreams = 8
)

// Limits are those of the format.
type Limits struct {
	Packs int
	// A pack is ended at a size between MinBytes and MaxBytes.
	MinBytes, MaxBytes int64
	// StreamPieces is how many pieces are worth an upload of their own.
	StreamPieces int64
}

// Usage is how much of a pack a snapshot needs.
type Usage struct {
	Bytes, Pieces         int64
	LiveBytes, LivePieces int64
	// Repeats counts the further pages that hold its pieces.
	Repeats int64
}

// MaxPieces is how many pieces may be stored for so many pages. It bounds the
// work of a pull by what the pull writes.
func MaxPieces(pages int64) int64 { return 4*pages + 1<<16 }

// PackBytes is the size of a pack in a snapshot of the given size: small enough
// that an interruption wastes little, and large enough that there are few.
func (l Limits) PackBytes(total int64) int64 {
	return min(max(total/int64(l.Packs/3), l.MinBytes), l.MaxBytes)
}

// Streams is how many uploads share the given pieces. Each ends with a pack that is not full.
func (l Limits) Streams(pieces int64) int { return int(min(max(pieces/l.StreamPieces, 1), maxStreams)) }

// FirstPack is the size of that of stream n, which has so many bytes to send. Long
// streams would otherwise all wait for the registry to store their packs at once.
func FirstPack(size, bytes int64, n, streams int) int64 {
	if bytes < 2*size {
		return size
	}
	return size * int64(n+1) / int64(streams)
}

// Sum adds up packs.
func Sum(packs []Usage) (sum Usage) {
	for _, p := range packs {
		sum = Usage{sum.Bytes + p.Bytes, sum.Pieces + p.Pieces, sum.LiveBytes + p.LiveBytes, sum.LivePieces + p.LivePieces, sum.Repeats + p.Repeats}
	}
	return sum
}

// choice is a set of packs being thinned out.
type choice struct {
	packs       []Usage
	kept, given []int
	// now counts what is given up as sent again, and moved counts only that.
	now, moved Usage
}

func choose(packs []Usage) *choice {
	c := &choice{packs: packs, now: Sum(packs)}
	for n := range packs {
		c.kept = append(c.kept, n)
	}
	return c
}

// giveUp takes packs from the lowest rank upwards, while wanted says so.
func (c *choice) giveUp(rank func(Usage) float64, wanted func(next Usage) bool) {
	slices.SortStableFunc(c.kept, func(a, b int) int { return cmp.Compare(rank(c.packs[a]), rank(c.packs[b])) })
	for len(c.kept) > 0 && wanted(c.packs[c.kept[0]]) {
		p := c.packs[c.kept[0]]
		c.kept, c.given = c.kept[1:], append(c.given, c.kept[0])
		c.now.Bytes -= p.Bytes - p.LiveBytes
		c.now.Pieces -= p.Pieces - p.LivePieces
		c.moved = Sum([]Usage{c.moved, p})
	}
}

// Fold returns the packs that are cheap to merge into one that is sent anyway.
func Fold(packs []Usage) []int {
	c := choose(packs)
	// Each page whose piece moves changes the map.
	cost := func(p Usage) float64 { return float64(p.LiveBytes + runBytes*(p.LivePieces+p.Repeats)) }
	c.giveUp(cost, func(next Usage) bool { return cost(c.moved)+cost(next) <= foldBytes })
	return c.given
}

// Plan returns the packs to give up, and how many streams may send their pieces.
// Once that is done, it returns none.
func (l Limits) Plan(packs []Usage) (given []int, streams int, err error) {
	c := choose(packs)
	live, size := c.now.LiveBytes, l.PackBytes(c.now.LiveBytes)
	if most := int64(l.Packs) * l.MaxBytes / 8 * 7; live > most {
		return nil, 0, fmt.Errorf("it takes %d GiB even when compressed, and a snapshot may take %d", live>>30, most>>30)
	}
	if float64(c.now.Bytes) > tolerated*float64(live) {
		c.giveUp(func(p Usage) float64 { return float64(p.LiveBytes) / float64(p.Bytes) },
			func(Usage) bool { return float64(c.now.Bytes) > restored*float64(live) })
	}
	if c.now.Pieces > MaxPieces(c.now.LivePieces) {
		c.giveUp(func(p Usage) float64 { return float64(p.LivePieces) / float64(p.Pieces) },
			func(Usage) bool { return c.now.Pieces > 2*c.now.LivePieces })
	}

	count := func() int { return len(c.kept) + int((c.moved.LiveBytes+c.moved.LiveBytes/16+size-1)/size) }
	// Merging all of a size at once leaves room for many cheap pushes.
	var peers int64
	c.giveUp(func(p Usage) float64 { return float64(p.LiveBytes) }, func(next Usage) bool {
		if count() > l.Packs {
			peers = min(2*next.LiveBytes, size/2)
			return true
		}
		return count() > l.Packs*2/3 && next.LiveBytes <= peers
	})
	return c.given, max(1, min(l.Streams(c.moved.LivePieces), (l.Packs-count())/4)), nil
}
