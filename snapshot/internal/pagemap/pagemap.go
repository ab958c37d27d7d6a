// Package pagemap encodes which stored page each page of a snapshot holds.
//
// A map is a stream of runs in ascending order, and is never held in memory. Pages that it omits are
// zero. A second map can amend the first, so a small change to a large snapshot needs only a small
// map.
package pagemap

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
)

const (
	// PageSize is the size of a page in bytes.
	PageSize = 4096
	// Limit is above every place and every stored page's number, so the sum of two cannot overflow.
	Limit = 1 << 48
	// Zero is the stored page number with which an amendment clears pages.
	Zero = 0

	pageBits = 32
	// unmapped stands for the stored page number of pages that a map omits.
	unmapped = math.MaxUint64
)

// ErrMalformed marks a map that breaks the format.
var ErrMalformed = errors.New("malformed map")

// Place identifies one page of one file.
type Place uint64

// At returns the place that holds the given byte of the numbered file.
func At(file int, offset int64) Place { return Place(file)<<pageBits + Place(offset/PageSize) }

// File returns the number of the place's file.
func (p Place) File() int { return int(p >> pageBits) }

// Offset returns the place's byte offset in its file.
func (p Place) Offset() int64 { return int64(p&(1<<pageBits-1)) * PageSize }

// Run is a range of consecutive pages that hold consecutive stored pages, starting with Number. If
// Number is Zero, all of them are zero.
type Run struct {
	At            Place
	Count, Number uint64
}

// End returns the place after the run.
func (r Run) End() Place { return r.At + Place(r.Count) }

// from returns the rest of the run from a place within it or at its end.
func (r Run) from(at Place) Run {
	skipped := uint64(at - r.At)
	if r.Number != Zero && r.Number != unmapped {
		r.Number += skipped
	}
	return Run{at, r.Count - skipped, r.Number}
}

// Join merges runs that continue each other.
func Join(runs iter.Seq[Run]) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		var open Run
		for run := range runs {
			if next := open.from(open.End()); open.Count > 0 && next.At == run.At && next.Number == run.Number && run.At.File() == open.At.File() {
				open.Count += run.Count
				continue
			}
			if open.Count > 0 && !yield(open) {
				return
			}
			open = run
		}
		if open.Count > 0 {
			yield(open)
		}
	}
}

// Write encodes each run as three varints: the gap since the previous run, its count, and the
// difference between its Number and the one that would continue the previous run.
func Write(w io.Writer, runs iter.Seq[Run]) (count int64, err error) {
	var next Run
	var buffer []byte
	for run := range runs {
		buffer = binary.AppendUvarint(buffer[:0], uint64(run.At-next.At))
		buffer = binary.AppendUvarint(buffer, run.Count)
		buffer = binary.AppendVarint(buffer, int64(run.Number-next.Number))
		if _, err := w.Write(buffer); err != nil {
			return count, err
		}
		next = run.from(run.End())
		count++
	}
	return count, nil
}

// Reader decodes a map. After an error it yields no more runs.
type Reader struct {
	// Count is how many runs it has read.
	Count int64
	Err   error

	from *bufio.Reader
	most int64
	next Run
}

// NewReader returns a Reader that fails on a map with more than most runs.
func NewReader(r io.Reader, most int64) *Reader { return &Reader{from: bufio.NewReader(r), most: most} }

// read returns the next run. At the end of the map or after an error, it returns a run at Limit.
func (r *Reader) read() Run {
	end := Run{At: Limit, Number: unmapped}
	if r.Err != nil {
		return end
	}
	encoded, err := r.from.Peek(3 * binary.MaxVarintLen64)
	if err != nil && !errors.Is(err, io.EOF) {
		r.Err = err
	}
	if r.Err != nil || len(encoded) == 0 {
		return end
	}
	gap, a := binary.Uvarint(encoded)
	count, b := binary.Uvarint(encoded[max(a, 0):])
	step, c := binary.Varint(encoded[max(a, 0)+max(b, 0):])
	run := Run{r.next.At + Place(gap), count, r.next.Number + uint64(step)}
	r.Count++
	switch {
	case min(a, b, c) <= 0 || count == 0 || max(gap, count, run.Number) >= Limit || max(uint64(run.End()), run.Number+count) >= Limit:
		r.Err = fmt.Errorf("%w: run %d is empty, cut short or out of range", ErrMalformed, r.Count)
	case r.Count > r.most:
		r.Err = fmt.Errorf("%w: it has more than %d runs, which is too many for its pages", ErrMalformed, r.most)
	default:
		// Discard cannot fail, because Peek has buffered these bytes.
		_, _ = r.from.Discard(a + b + c)
		r.next = run.from(run.End())
		return run
	}
	return end
}

// All yields the runs that are left.
func (r *Reader) All() iter.Seq[Run] {
	return func(yield func(Run) bool) {
		for run := r.read(); run.At < Limit && yield(run); {
			run = r.read()
		}
	}
}

// beside walks two maps together. For each range that either maps, it yields the run in other and the
// stored page number in base. A map that omits the range gives unmapped.
func beside(base *Reader, other iter.Seq[Run]) iter.Seq2[Run, uint64] {
	return func(yield func(Run, uint64) bool) {
		under := base.read()
		// cover yields all ranges up to the end of run.
		cover := func(run Run) bool {
			for under.At < run.At || run.Count > 0 {
				var part Run
				old := under.Number
				switch {
				case under.At < run.At:
					part = Run{under.At, min(under.Count, uint64(run.At-under.At)), unmapped}
				case under.At > run.At:
					part, old = Run{run.At, min(run.Count, uint64(under.At-run.At)), run.Number}, unmapped
				default:
					part = Run{run.At, min(run.Count, under.Count), run.Number}
				}
				if !yield(part, old) {
					return false
				}
				if part.At == run.At {
					run = run.from(part.End())
				}
				if part.At == under.At {
					under = under.from(part.End())
					if under.Count == 0 {
						under = base.read()
					}
				}
			}
			return true
		}
		for run := range other {
			if !cover(run) {
				return
			}
		}
		cover(Run{At: Limit})
	}
}

// Diff returns the amendment that turns base into want.
func Diff(base *Reader, want iter.Seq[Run]) iter.Seq[Run] {
	return Join(func(yield func(Run) bool) {
		for run, old := range beside(base, want) {
			if run.Number == old {
				continue
			}
			if run.Number == unmapped {
				run.Number = Zero
			}
			if !yield(run) {
				return
			}
		}
	})
}

// Amend applies amendment to base, and returns the runs of non-zero pages.
func Amend(base, amendment *Reader) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		for run, old := range beside(base, amendment.All()) {
			if run.Number == unmapped {
				run.Number = old
			}
			if run.Number != Zero && !yield(run) {
				return
			}
		}
	}
}
