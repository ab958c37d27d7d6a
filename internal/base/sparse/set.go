package sparse

import (
	"cmp"
	"iter"
	"math"
	"math/bits"
	"os"
	"slices"
)

// joinBelow is the widest gap that a Set fills. That bounds its size, however scattered its extents are.
const joinBelow = 32 << 10

// Set is a list of extents in ascending order. It holds all that was added to it, and small gaps between that.
type Set []Extent

// Append adds an extent that does not start before any in the set.
func (s Set) Append(e Extent) Set {
	if last := len(s) - 1; last >= 0 && e.Start-s[last].End < joinBelow {
		s[last].End = max(s[last].End, e.End)
		return s
	}
	return append(s, e)
}

// Union returns a new set with the extents of both.
func (s Set) Union(other Set) (both Set) {
	all := slices.Concat(s, other)
	slices.SortFunc(all, func(a, b Extent) int { return cmp.Compare(a.Start, b.Start) })
	for _, e := range all {
		both = both.Append(e)
	}
	return both
}

// From returns the extents that end after the offset.
func (s Set) From(offset int64) Set {
	n, _ := slices.BinarySearchFunc(s, offset+1, func(e Extent, end int64) int { return cmp.Compare(e.End, end) })
	return s[n:]
}

// Has reports whether an extent holds the byte at the offset.
func (s Set) Has(offset int64) bool {
	rest := s.From(offset)
	return len(rest) > 0 && rest[0].Start <= offset
}

// ReadBitmap returns the blocks whose bits are set in a part of a file, which may be mostly holes. The lowest bit of a byte comes first.
func ReadBitmap(f *os.File, bitmap Extent, blockBytes int64) (set Set, err error) {
	buffer := make([]byte, pageSize)
	for used, err := range ExtentsIn(f, bitmap) {
		for at := used.Start; at < used.End && err == nil; at += pageSize {
			chunk := buffer[:min(used.End-at, pageSize)]
			_, err = f.ReadAt(chunk, at)
			for n, eight := range chunk {
				for ; eight != 0; eight &= eight - 1 {
					block := (at-bitmap.Start+int64(n))*8 + int64(bits.TrailingZeros8(eight))
					set = set.Append(Extent{Start: block * blockBytes, End: (block + 1) * blockBytes})
				}
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return set, nil
}

// Bytes returns the total length of the extents, as far as they lie below the given size.
func (s Set) Bytes(size int64) (total int64) {
	for _, e := range s {
		total += max(min(e.End, size)-e.Start, 0)
	}
	return total
}

const smallPart = 128 << 10

// DataIn yields the parts of a set that may hold data. Finding where a hole begins can take as long as the file is, so
// parts that are small are read whether or not they are holes.
func DataIn(f *os.File, set Set) iter.Seq2[Extent, error] {
	return func(yield func(Extent, error) bool) {
		var known Extent
		for _, part := range set {
			if part.End-part.Start <= smallPart || part.Start >= known.Start && part.End <= known.End {
				if !yield(part, nil) {
					return
				}
				continue
			}
			for data, err := range ExtentsIn(f, Extent{Start: part.Start, End: math.MaxInt64}) {
				known = data
				if err == nil && data.Start >= part.End {
					break
				}
				if !yield(Extent{Start: data.Start, End: min(data.End, part.End)}, err) {
					return
				}
				if data.End >= part.End {
					break
				}
			}
		}
	}
}
