package layout

import (
	"encoding/binary"
	"iter"
	"math/bits"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/repack"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// minSlots keeps the hash table of a few pages nearly empty, so that looking up any other page ends at its first slot.
const minSlots = 1 << 16

// Offer is a pack that the registry has.
type Offer struct {
	pageindex.Pack
	Stored []pageindex.StoredPage
	// Usage is how much of it the snapshot uses. Reuse fills it in.
	Usage repack.Usage

	// live has a bit for each stored page that is used.
	live []uint64
}

func (o *Offer) use(n uint64) {
	if word, bit := &o.live[n/64], uint64(1)<<(n%64); *word&bit == 0 {
		*word |= bit
		o.Usage.LivePages++
		o.Usage.LiveBytes += int64(o.Stored[n].Cost)
	} else {
		o.Usage.Repeats++
	}
}

// Reuse assigns stored pages to the pages that match them. It first tries where an earlier map has had each page, which
// takes no hash table, and then the offers in their order.
func (l *Layout) Reuse(offers []*Offer, earlier iter.Seq[pagemap.Run]) error {
	var packs []pageindex.Pack
	byFirst := map[uint64]*Offer{}
	for _, o := range offers {
		o.Usage, o.live = repack.Usage{Bytes: o.Size, LiveBytes: frame.SaltSize + o.Table.Size, Pages: o.Pages}, make([]uint64, len(o.Stored)/64+1)
		packs, byFirst[o.First] = append(packs, o.Pack), o
	}
	sorted := NewPacks(packs)
	offerOf := func(number uint64) *Offer {
		if n, in := sorted.Find(number); in {
			return byFirst[sorted[n].First]
		}
		return nil
	}
	l.follow(earlier, offerOf)

	left, err := l.deduplicate()
	if err != nil {
		return err
	}
	defer left.free()
	for _, o := range offers {
		for n := 0; n < len(o.Stored) && l.Unplaced > 0; n++ {
			if row := *left.find(o.Stored[n].Address); row != 0 && l.number[row-1] == unplaced {
				l.number[row-1] = o.First + uint64(n)
				l.Unplaced--
				o.use(uint64(n))
			}
		}
	}
	for _, number := range l.number {
		if number&likeRow == 0 {
			continue
		}
		if o := offerOf(l.number[number&^likeRow]); o != nil {
			o.Usage.Repeats++
		}
	}
	return nil
}

// follow keeps each page where the map has it, if its content is still the same.
func (l *Layout) follow(runs iter.Seq[pagemap.Run], offerOf func(number uint64) *Offer) {
	row, o := 0, (*Offer)(nil)
	for run := range runs {
		for ; row < len(l.pages) && l.pages[row].At < run.End(); row++ {
			page := &l.pages[row]
			if page.At < run.At {
				continue
			}
			number := run.Number + uint64(page.At-run.At)
			if o == nil || number < o.First || number >= o.End() {
				o = offerOf(number)
			}
			if o != nil && o.Stored[number-o.First].Address == page.Address {
				l.number[row] = number
				o.use(number - o.First)
			}
		}
	}
}

// hashTable maps an address to the first row that has it, plus one.
type hashTable struct {
	pages []pageindex.Page
	slots []uint32
	free  func()
}

// find returns the address's slot, or the empty one where it belongs.
func (t hashTable) find(address pageindex.Address) *uint32 {
	n, _ := bits.Mul64(binary.LittleEndian.Uint64(address[:]), uint64(len(t.slots)))
	for t.slots[n] != 0 && t.pages[t.slots[n]-1].Address != address {
		n++
		if n == uint64(len(t.slots)) {
			n = 0
		}
	}
	return &t.slots[n]
}

// deduplicate leaves only one of the unplaced pages with each content unplaced, and returns a table of those.
func (l *Layout) deduplicate() (t hashTable, err error) {
	count := int64(0)
	for _, number := range l.number {
		if number == unplaced {
			count++
		}
	}
	t.pages = l.pages
	t.slots, t.free, err = scratch.Array[uint32](l.scratchDir, 2*count+minSlots)
	if err != nil {
		return t, err
	}
	l.Unplaced = 0
	for row, number := range l.number {
		if number != unplaced {
			continue
		}
		if slot := t.find(l.pages[row].Address); *slot == 0 {
			*slot = uint32(row + 1)
			l.Unplaced++
		} else {
			l.number[row] = likeRow | uint64(*slot-1)
		}
	}
	return t, nil
}

// Withdraw makes the pages that use the given packs unplaced again.
func (l *Layout) Withdraw(packs []pageindex.Pack) error {
	if len(packs) == 0 {
		return nil
	}
	index := NewPacks(packs)
	first, end := index[0].First, index[len(index)-1].End()
	for row, number := range l.number {
		if number < first || number >= end {
			continue
		}
		if _, in := index.Find(number); in {
			l.number[row] = unplaced
		}
	}
	left, err := l.deduplicate()
	if err == nil {
		left.free()
	}
	return err
}
