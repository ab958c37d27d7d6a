package sparse_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/test/testenv"
)

func TestCopyKeepsContent(t *testing.T) {
	from, to := filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to")
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		want := make([]byte, random.IntN(3*sparse.MaxRun)+1)
		testenv.Must(t, sparse.Create(from, int64(len(want)), func(f *os.File) (err error) {
			for n := random.IntN(6); n > 0 && err == nil; n-- {
				at := random.IntN(len(want))
				run := bytes.Repeat([]byte{byte(random.IntN(2))}, random.IntN(len(want)-at+1))
				copy(want[at:], run)
				_, err = f.WriteAt(run, int64(at))
			}
			return err
		}))
		testenv.Must(t, sparse.Copy(t.Context(), to, from))
		if !bytes.Equal(testenv.Value(os.ReadFile(to))(t), want) {
			t.Fatalf("seed %d: the copy differs", seed)
		}
	}
}

func TestCopyKeepsHoles(t *testing.T) {
	from, to := filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to")
	testenv.Must(t, sparse.Create(from, 1<<40, func(f *os.File) error {
		_, err := f.WriteAt([]byte("far"), 1<<39)
		return err
	}))
	testenv.Must(t, sparse.Copy(t.Context(), to, from))
	var stat syscall.Stat_t
	testenv.Must(t, syscall.Stat(to, &stat))
	if stat.Size != 1<<40 || stat.Blocks*512 > 1<<20 {
		t.Errorf("%d bytes in %d blocks", stat.Size, stat.Blocks)
	}
}
