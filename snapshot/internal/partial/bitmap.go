package partial

import (
	"math/bits"
	"sync/atomic"
)

// bitmap has a bit for each non-zero page of the snapshot, in the order of their places.
type bitmap []uint64

func bitmapBytes(pages int64) int64 { return (pages/64 + 1) * 8 }

func (b bitmap) has(n uint32) bool { return atomic.LoadUint64(&b[n/64])&(1<<(n%64)) != 0 }

func (b bitmap) hasAll(first, end uint32) bool {
	for n := first; n < end; n++ {
		if !b.has(n) {
			return false
		}
	}
	return true
}

func (b bitmap) set(first, end uint32) {
	for n := first; n < end; n++ {
		atomic.OrUint64(&b[n/64], 1<<(n%64))
	}
}

func (b bitmap) count() (n int64) {
	for at := range b {
		n += int64(bits.OnesCount64(atomic.LoadUint64(&b[at])))
	}
	return n
}
