// Package repack decides which packs a snapshot stops using, so that it stays within the format's
// limits however often it is pushed. The pages that it still needs from those packs are uploaded
// again.
package repack

import (
	"cmp"
	"fmt"
	"slices"
)

const (
	// A pull should download at most 1.5 times the bytes that are in use. Those are only estimated, so
	// repacking starts at the ratio tolerated. It continues down to the ratio restored, so that it is
	// not needed again at once.
	tolerated, restored = 1.3, 1.2
	// foldBytes is how much a push may upload again in order to merge tiny packs.
	foldBytes = 192 << 10
	// runBytes is the cost charged for each page that merging moves. It keeps the resulting change to
	// the map far below an amendment's limit.
	runBytes = 32
	// maxStreams is how many packs are sent at once.
	maxStreams = 8
)

// Limits are the artifact format's limits on packs.
type Limits struct {
	Packs int
	// A pack is ended at a size between MinBytes and MaxBytes.
	MinBytes, MaxBytes int64
	// StreamPages is the least number of pages that justifies a parallel upload.
	StreamPages int64
}

// Usage is how much of a pack a snapshot needs.
type Usage struct {
	Bytes, Pages         int64
	LiveBytes, LivePages int64
	// Repeats counts the duplicate pages that also refer to the pack.
	Repeats int64
}

// MaxStoredPages returns how many stored pages a snapshot with the given number of pages may have. It
// keeps the work of a pull proportional to what the pull writes.
func MaxStoredPages(pages int64) int64 { return 4*pages + 1<<16 }

// PackBytes returns the pack size for a snapshot of the given size. It is small enough that an
// interruption wastes little, and large enough that there are few packs.
func (l Limits) PackBytes(total int64) int64 {
	return min(max(total/int64(l.Packs/3), l.MinBytes), l.MaxBytes)
}

// Streams returns how many parallel uploads to use for the given number of pages. They are limited
// because each ends with a partly filled pack.
func (l Limits) Streams(storedPages int64) int {
	return int(min(max(storedPages/l.StreamPages, 1), maxStreams))
}

// FirstPack returns the size of the first pack of stream n, which has the given bytes to send. The
// sizes are staggered, so that long streams do not all wait for the registry to commit a pack at the
// same time.
func FirstPack(size, bytes int64, n, streams int) int64 {
	if bytes < 2*size {
		return size
	}
	return size * int64(n+1) / int64(streams)
}

// Sum adds up the usage of several packs.
func Sum(packs []Usage) (sum Usage) {
	for _, p := range packs {
		sum.Bytes += p.Bytes
		sum.Pages += p.Pages
		sum.LiveBytes += p.LiveBytes
		sum.LivePages += p.LivePages
		sum.Repeats += p.Repeats
	}
	return sum
}

// choice tracks which packs are kept and which are given up, by their positions in packs.
type choice struct {
	packs       []Usage
	kept, given []int
	// now is the total usage once the live pages of the given-up packs have been uploaded again. moved
	// is the usage of those packs.
	now, moved Usage
}

func choose(packs []Usage) *choice {
	c := &choice{packs: packs, now: Sum(packs)}
	for n := range packs {
		c.kept = append(c.kept, n)
	}
	return c
}

// giveUp gives up packs in ascending order of rank, for as long as wanted returns true.
func (c *choice) giveUp(rank func(Usage) float64, wanted func(next Usage) bool) {
	slices.SortStableFunc(c.kept, func(a, b int) int { return cmp.Compare(rank(c.packs[a]), rank(c.packs[b])) })
	for len(c.kept) > 0 && wanted(c.packs[c.kept[0]]) {
		p := c.packs[c.kept[0]]
		c.given = append(c.given, c.kept[0])
		c.kept = c.kept[1:]
		c.now.Bytes -= p.Bytes - p.LiveBytes
		c.now.Pages -= p.Pages - p.LivePages
		c.moved = Sum([]Usage{c.moved, p})
	}
}

// Fold returns the positions of packs that are cheap to merge into a pack which is being uploaded
// anyway.
func Fold(packs []Usage) []int {
	c := choose(packs)
	// Each page that moves to another pack also adds to the map.
	cost := func(p Usage) float64 { return float64(p.LiveBytes + runBytes*(p.LivePages+p.Repeats)) }
	c.giveUp(cost, func(next Usage) bool { return cost(c.moved)+cost(next) <= foldBytes })
	return c.given
}

// Plan returns the positions of the packs to give up, and how many streams may upload their pages. It
// returns no packs once the snapshot is within its limits.
func (l Limits) Plan(packs []Usage) (given []int, streams int, err error) {
	c := choose(packs)
	live, size := c.now.LiveBytes, l.PackBytes(c.now.LiveBytes)
	if most := int64(l.Packs) * l.MaxBytes / 8 * 7; live > most {
		return nil, 0, fmt.Errorf("it takes %d GiB even when compressed, and a snapshot may take %d GiB", live>>30, most>>30)
	}
	if float64(c.now.Bytes) > tolerated*float64(live) {
		c.giveUp(func(p Usage) float64 { return float64(p.LiveBytes) / float64(p.Bytes) },
			func(Usage) bool { return float64(c.now.Bytes) > restored*float64(live) })
	}
	if c.now.Pages > MaxStoredPages(c.now.LivePages) {
		c.giveUp(func(p Usage) float64 { return float64(p.LivePages) / float64(p.Pages) },
			func(Usage) bool { return c.now.Pages > 2*c.now.LivePages })
	}

	count := func() int { return len(c.kept) + int((c.moved.LiveBytes+c.moved.LiveBytes/16+size-1)/size) }
	// When there are too many packs, also merge those of a similar size. That leaves room for many
	// cheap pushes before the next merge.
	var peers int64
	c.giveUp(func(p Usage) float64 { return float64(p.LiveBytes) }, func(next Usage) bool {
		if count() > l.Packs {
			peers = min(2*next.LiveBytes, size/2)
			return true
		}
		return count() > l.Packs*2/3 && next.LiveBytes <= peers
	})
	return c.given, max(1, min(l.Streams(c.moved.LivePages), (l.Packs-count())/4)), nil
}
