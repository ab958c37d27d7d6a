package podlog

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

func read(t *testing.T, dir string, run int, q Query) string {
	var text strings.Builder
	testenv.Must(t, Read(t.Context(), dir, run, q, &text))
	return text.String()
}

func add(t *testing.T, w *Writer, run int, text string) {
	testenv.Must(t, w.Append(t.Context(), run, w.Offset(), time.Now(), []byte(text)))
}

func TestVersion1LogsAreRead(t *testing.T) {
	const dir = "testdata/v1"
	for want, q := range map[string]Query{
		"first\nsecond\n": {},
		"second\n":        {Tail: new(int64(1))},
		"":                {Tail: new(int64(0))},
		"first\nse":       {Tail: new(int64(9)), MaxBytes: 8},
		"2026-01-02T03:04:06.000000000Z second\n": {Timestamps: true, Since: time.Date(2026, 1, 2, 3, 4, 6, 0, time.UTC)},
	} {
		if got := read(t, dir, 4, q); got != want {
			t.Errorf("%+v gives %q, want %q", q, got, want)
		}
	}
	if same, other := Resume(dir, "boot").Offset(), Resume(dir, "another boot").Offset(); same != 13 || other != 0 {
		t.Errorf("its source resumes at %d, and another at %d", same, other)
	}

	newer := t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(newer, "1-run-0.log"), []byte("torpor-log 2 x\n"), 0o600))
	if err := Read(t.Context(), newer, 0, Query{}, &bytes.Buffer{}); !errors.Is(err, durable.ErrNewer) {
		t.Errorf("a newer log: %v", err)
	}
}

func TestAnyOutputComesBackOnceThroughRestarts(t *testing.T) {
	for seed := range uint64(20) {
		random, dir := rand.New(rand.NewPCG(seed, 0)), filepath.Join(t.TempDir(), "logs")
		source := make([]byte, 100_000)
		for n := range source {
			source[n] = "\n\r \x00\xffFP1abc"[random.IntN(11)]
		}
		for w := Resume(dir, "boot"); w.Offset() < uint64(len(source)); {
			// A source sends whole chunks, some of which the log has in part.
			from := max(int(w.Offset())-random.IntN(50), 0)
			testenv.Must(t, w.Append(t.Context(), 0, uint64(from), time.Unix(random.Int64N(1<<40), 0), source[from:min(from+random.IntN(MaxText), len(source))]))
			if all := segments(dir); random.IntN(3) == 0 && len(all) > 0 {
				torn := testenv.Value(os.OpenFile(all[len(all)-1].path(dir), os.O_WRONLY|os.O_APPEND, 0))(t)
				testenv.Value(torn.WriteString("2026-01-02T03:04:05.000000006Z 7 F torn"[:random.IntN(2)*39]))(t)
				testenv.Must(t, torn.Close())
				w = Resume(dir, "boot")
				if len(all) == segmentsPerRun {
					break
				}
			}
		}
		if got := read(t, dir, 0, Query{}); got != string(source[:Resume(dir, "boot").Offset()]) || got == "" {
			t.Errorf("seed %d: %d bytes came back, and differ", seed, len(got))
		}
		if got := read(t, dir, 0, Query{Since: time.Now().Add(time.Second)}); got != "" {
			t.Errorf("seed %d: lines are stamped in the future", seed)
		}
	}
}

func TestSpaceAndRateAreBoundedAndAFollowerKeepsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, line := t.TempDir(), strings.Repeat("x", MaxText-1)+"\n"
		var over atomic.Bool
		followed := make(chan string)
		go func() { followed <- read(t, dir, 0, Query{Follow: func() bool { return !over.Load() }}) }()
		w, began := Resume(dir, "boot"), time.Now()
		for range 2000 {
			add(t, w, 0, line)
		}
		over.Store(true)
		if got, kept := len(<-followed), len(read(t, dir, 0, Query{})); got != 2000*MaxText || kept > segmentsPerRun*segmentSize || kept < segmentSize || time.Since(began) < 3*time.Second {
			t.Errorf("after %s, a follower has %d bytes, and %d are kept", time.Since(began), got, kept)
		}
		for run := range 100 {
			add(t, w, run+1, fmt.Sprintln(run+1))
		}
		if len(segments(dir)) != 2 || read(t, dir, 99, Query{}) != "99\n" {
			t.Errorf("kept: %v", segments(dir))
		}
	})
}

func TestWhatIsMissingIsSaid(t *testing.T) {
	dir := testenv.SmallDisk(t, 1<<20)
	w := Resume(dir, "boot")
	testenv.Must(t, w.Append(t.Context(), 0, 5, time.Now(), []byte("one\n")))
	_ = os.WriteFile(filepath.Join(dir, "filler"), make([]byte, 1<<20), 0o600)
	add(t, w, 0, strings.Repeat("x", 9999)+"\n")
	testenv.Must(t, os.Remove(filepath.Join(dir, "filler")))
	add(t, w, 0, "two\n")
	if got := read(t, dir, 0, Query{}); got != "torpor: 5 bytes of output are missing here\none\ntorpor: 10000 bytes of output are missing here\ntwo\n" {
		t.Errorf("%q", got)
	}
}
