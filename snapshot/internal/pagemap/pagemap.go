// Package pagemap says which piece each page of a snapshot holds.
//
// A map is a stream of runs in ascending order, and is never held in memory.
// A page that it leaves out is zero. A second map can amend a first, so a small
// change to a large snapshot has a small index.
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
	// PageSize is the size of a page and of a piece.
	PageSize = 4096
	// Limit is above every place and every piece's number, so no sum of two overflows.
	Limit = 1 << 48
	// Zero is the piece by which an amendment clears pages.
	Zero = 0

	pageBits = 32
	// unmapped is the piece of pages that a map leaves out.
	unmapped = math.MaxUint64
)

// ErrMalformed marks a map that breaks the format.
var ErrMalformed = errors.New("malformed map")

// Place is one page of one file.
type Place uint64

// At is the place that holds the given byte of the numbered file.
func At(file int, offset int64) Place { return Place(file)<<pageBits + Place(offset/PageSize) }

// File is the number of the place's file.
func (p Place) File() int { return int(p >> pageBits) }

// Offset is where in its file the place begins.
func (p Place) Offset() int64 { return int64(p&(1<<pageBits-1)) * PageSize }

// Run is consecutive pages that hold consecutive pieces, or are all Zero.
type Run struct {
	At           Place
	Count, Piece uint64
}

// End is the place after the run.
func (r Run) End() Place { return r.At + Place(r.Count) }

// from returns what is left of the run at a place within it, or at its end.
func (r Run) from(at Place) Run {
	skipped := uint64(at - r.At)
	if r.Piece != Zero && r.Piece != unmapped {
		r.Piece += skipped
	}
	return Run{at, r.Count - skipped, r.Piece}
}

// Join makes one run of those that continue each other.
func Join(runs iter.Seq[Run]) iter.Seq[Run] {
	return func(yield func(Run) bool) {
		var open Run
		for run := range runs {
			if next := open.from(open.End()); open.Count > 0 && next.At == run.At && next.Piece == run.Piece && run.At.File() == open.At.File() {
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

// Write encodes each run as three variable-length integers: the pages since the
// last run, its count, and how far its piece is from the one after the last run's.
func Write(w io.Writer, runs iter.Seq[Run]) (count int64, err error) {
	var next Run
	var buffer []byte
	for run := range runs {
		buffer = binary.AppendUvarint(buffer[:0], uint64(run.At-next.At))
		buffer = binary.AppendUvarint(buffer, run.Count)
		buffer = binary.AppendVarint(buffer, int64(run.Piece-next.Piece))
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

// NewReader refuses a map that has more than most runs.
func NewReader(r io.Reader, most int64) *Reader { return &Reader{from: bufio.NewReader(r), most: most} }

// read returns a run at Limit after the last.
func (r *Reader) read() Run {
	end := Run{At: Limit, Piece: unmapped}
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
	run := Run{r.next.At + Place(gap), count, r.next.Piece + uint64(step)}
	switch r.Count++; {
	case min(a, b, c) <= 0 || count == 0 || max(gap, count, run.Piece) >= Limit || max(uint64(run.End()), run.Piece+count) >= Limit:
		r.Err = fmt.Errorf("%w: run %d is empty, cut short or out of range", ErrMalformed, r.Count)
	case r.Count > r.most:
		r.Err = fmt.Errorf("%w: it has more than %d runs, which is too many for its pages", ErrMalformed, r.most)
	default:
		_, _ = r.from.Discard(a + b + c) // They are buffered.
		r.next = run.from(run.End())
		return run
	}
	return end
}

// beside yields each stretch that either map has, with its piece in both.
func beside(base *Reader, other iter.Seq[Run]) iter.Seq2[Run, uint64] {
	return func(yield func(Run, uint64) bool) {
		under := base.read()
		// cover deals with everything up to the end of run.
		cover := func(run Run) bool {
			for under.At < run.At || run.Count > 0 {
				var part Run
				old := under.Piece
				switch {
				case under.At < run.At:
					part = Run{under.At, min(under.Count, uint64(run.At-under.At)), unmapped}
				case under.At > run.At:
					part, old = Run{run.At, min(run.Count, uint64(under.At-run.At)), run.Piece}, unmapped
				default:
					part = Run{run.At, min(run.Count, under.Count), run.Piece}
				}
				if !yield(part, old) {
					return false
				}
				if part.At == run.At {
					run = run.from(part.End())
				}
				if part.At == under.At {
					if under = under.from(part.End()); under.Count == 0 {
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
			if run.Piece == old {
				continue
			}
			if run.Piece == unmapped {
				run.Piece = Zero
			}
			if !yield(run) {
				return
			}
		}
	})
}

// Amend returns the pages that are not zero once amendment is laid over base.
func Amend(base, amendment *Reader) iter.Seq[Run] {
	changes := func(yield func(Run) bool) {
		for run := amendment.read(); run.At < Limit && yield(run); {
			run = amendment.read()
		}
	}
	return func(yield func(Run) bool) {
		for run, old := range beside(base, changes) {
			if run.Piece == unmapped {
				run.Piece = old
			}
			if run.Piece != Zero && !yield(run) {
				return
			}
		}
	}
}
