package sparse

import (
	"cmp"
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
