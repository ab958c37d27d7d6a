package pagemap

import (
	"bytes"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

type model map[Place]uint64

func (m model) runs() iter.Seq[Run] {
	return Join(func(yield func(Run) bool) {
		for _, at := range slices.Sorted(maps.Keys(m)) {
			if !yield(Run{at, 1, m[at]}) {
				return
			}
		}
	})
}

func (m model) scramble(random *rand.Rand) {
	for range random.IntN(8) {
		// Start near the end of a file, because no run may cross into the next file.
		at, number, clears := At(random.IntN(2)+1, 0)-30+Place(random.IntN(60)), random.Uint64N(50)+1, random.IntN(3) == 0
		for n := range random.Uint64N(20) {
			m[at+Place(n)] = number + n
			if clears {
				delete(m, at+Place(n))
			}
		}
	}
}

func reread(runs iter.Seq[Run]) *Reader {
	var encoded bytes.Buffer
	count, _ := Write(&encoded, runs)
	return NewReader(&encoded, count)
}

func TestAnAmendmentHasOnlyTheChangesAndRestoresThem(t *testing.T) {
	for seed := range uint64(2000) {
		random, base := rand.New(rand.NewPCG(seed, 0)), model{}
		base.scramble(random)
		want, got := maps.Clone(base), model{}
		want.scramble(random)

		amendment := slices.Collect(Diff(reread(base.runs()), want.runs()))
		for _, run := range amendment {
			for at := run.At; at < run.End(); at++ {
				if base[at] == want[at] {
					t.Fatalf("seed %d: %v amends a page that is the same", seed, run)
				}
			}
		}
		for run := range Amend(reread(base.runs()), reread(slices.Values(amendment))) {
			if run.At.File() != (run.End() - 1).File() {
				t.Fatalf("seed %d: %v spans files", seed, run)
			}
			for n := range run.Count {
				got[run.At+Place(n)] = run.Number + n
			}
		}
		if !maps.Equal(got, want) {
			t.Fatalf("seed %d: got %v, want %v", seed, got, want)
		}
	}
}

func FuzzAnyMapsYieldAscendingRunsInRange(f *testing.F) {
	f.Add([]byte{1, 5, 2, 0, 1, 9}, []byte{2, 2, 0})
	f.Fuzz(func(t *testing.T, base, amendment []byte) {
		end := Place(0)
		for run := range Amend(NewReader(bytes.NewReader(base), 100), NewReader(bytes.NewReader(amendment), 100)) {
			if run.At < end || run.Count == 0 || run.End() >= Limit || run.Number == Zero || run.Number >= Limit {
				t.Fatalf("%v after %d", run, end)
			}
			end = run.End()
		}
	})
}
