package snapshot

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/layout"
	"github.com/torpor/torpor/snapshot/internal/pagemap"
	"github.com/torpor/torpor/snapshot/internal/partial"
)

const (
	// maxPrefetch is how many frames a wake waits for at most, which is 256 MiB.
	maxPrefetch = 512
	// A file of up to smallFile bytes is needed whole, as the state of a guest's devices is.
	smallFile = 1 << 20
	// readAround is how much the kernel reads on either side of a page that a guest touches.
	readAround = 32 << 10
)

// span is a range of frames in one pack. Its JSON is an array of the pack's position, the first frame and the one after the last.
type span [3]int

func (s span) pack() int  { return s[0] }
func (s span) first() int { return s[1] }
func (s span) end() int   { return s[2] }

// spansOf joins frames that follow each other, into spans of up to most.
func spansOf(frames []partial.Frame, most int) (spans []span) {
	slices.SortFunc(frames, func(a, b partial.Frame) int { return cmp.Or(a.Pack-b.Pack, a.N-b.N) })
	for _, f := range slices.Compact(frames) {
		if last := len(spans) - 1; last >= 0 && spans[last].pack() == f.Pack && spans[last].end() == f.N && f.N-spans[last].first() < most {
			spans[last][2]++
		} else {
			spans = append(spans, span{f.Pack, f.N, f.N + 1})
		}
	}
	return spans
}

// hotRanges returns the places that a guest needs first, in ascending order.
func (p *push) hotRanges() (hot []layout.Range) {
	working := p.index.WorkingSet()
	for n, file := range p.Files {
		var extents sparse.Set
		if file.Size <= smallFile {
			extents = sparse.Set{{End: file.Size}}
		} else if file.Name == working.File {
			for _, e := range working.Extents {
				extents = extents.Append(sparse.Extent{Start: min(max(e.Start-readAround, 0), file.Size), End: min(e.End+readAround, file.Size)})
			}
		}
		for _, e := range extents {
			hot = append(hot, layout.Range{First: pagemap.At(n, e.Start), End: pagemap.At(n, e.End+pageSize-1)})
		}
	}
	return hot
}

// prefetchSpans returns the frames that have the most of the hot pages. Packs are in the order of the artifact.
func (p *push) prefetchSpans(packs layout.Packs) []span {
	counts := map[partial.Frame]int{}
	for number := range p.layout.NumbersIn(p.hot) {
		n, _ := packs.Find(number)
		counts[partial.Frame{Pack: n, N: int((number - packs[n].First) / framePages)}]++
	}
	frames := slices.SortedFunc(maps.Keys(counts), func(a, b partial.Frame) int { return cmp.Or(counts[b]-counts[a], a.Pack-b.Pack, a.N-b.N) })
	return spansOf(frames[:min(len(frames), maxPrefetch)], maxPrefetch)
}

func checkPrefetch(spans []span, packs layout.Packs) error {
	left := maxPrefetch
	for _, s := range spans {
		if s.pack() < 0 || s.pack() >= len(packs) || s.first() < 0 || s.first() >= s.end() || s.end() > partial.Frames(packs[s.pack()]) || s.end()-s.first() > left {
			return errors.New("the frames that it asks to be fetched first are too many, or in no pack")
		}
		left -= s.end() - s.first()
	}
	return nil
}
