package snapshot

import (
	"encoding/json"
	"os"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/test/testenv"
)

// run stands for a hypervisor that overwrites and discards a few ranges of the memory. It returns them.
func (g *guest) run() (changed sparse.Set) {
	testenv.Must(g, Unseal(g.dir))
	testenv.Must(g, Revoke(g.dir))
	return g.write()
}

// write is run for a hypervisor that has been started.
func (g *guest) write() (changed sparse.Set) {
	f := testenv.Value(os.OpenFile(g.path("memory"), os.O_WRONLY, 0))(g)
	defer f.Close()
	for range 1 + g.random.IntN(4) {
		start := g.random.IntN(len(g.memory))
		part := g.memory[start:min(start+1+g.random.IntN(3*pageSize), len(g.memory))]
		if clear(part); g.random.IntN(3) > 0 {
			g.scramble(part)
		}
		testenv.Value(f.WriteAt(part, int64(start)))(g)
		changed = changed.Union(sparse.Set{{Start: int64(start), End: int64(start + len(part))}})
	}
	return changed
}

// commit lists the files in another order than save does.
func (g *guest) commit(memory sparse.Set) {
	testenv.Must(g, Track(g.dir, map[string]sparse.Set{"memory": memory, "disk": nil}))
	testenv.Value(Commit(g.dir, "me", json.RawMessage("{}"), []string{"disk", "memory", "empty"}))(g)
}

// wantPush pushes the guest, compares its index with a full read, and returns how much the push has read.
func (r *rig) wantPush(g *guest) (read int64) {
	r.Helper()
	_, done, err := r.try(g)
	testenv.Must(r, err)
	if !testenv.Value(Verify(r.Context(), g.dir, nil))(r) {
		r.Fatal("the push has left no index")
	}
	r.wantStored("desk", g)
	return done.Read
}

func TestAPushReadsOnlyWhatWasTracked(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 4*mib)
	r.hibernate(g)
	for round := range 12 {
		if round%4 == 3 {
			g.dir = r.wantStored("desk", g)
		}
		// A guest that sleeps is saved several times between two pushes.
		for range 1 + round%3 {
			g.commit(g.run())
		}
		if read := r.wantPush(g); read > mib/2 {
			t.Errorf("round %d has read %d bytes", round, read)
		}
	}
}

func TestInDoubtAPushReadsEverything(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 2*mib)
	r.hibernate(g)
	later := time.Now()
	touch := func() {
		// The clock of a file system is coarser than this test is quick.
		later = later.Add(time.Second)
		testenv.Must(t, os.Chtimes(g.path("memory"), later, later))
	}
	for what, spoil := range map[string]func(){
		"a hypervisor has crashed": func() {
			g.run()
			g.commit(g.run())
		},
		"a guest has run on after its save, and crashed": func() {
			g.commit(g.run())
			g.scramble(g.page(9))
			testenv.Must(t, os.WriteFile(g.path("memory"), g.memory, 0o600))
			touch()
			g.commit(g.run())
		},
		"the file is not tracked": func() {
			g.run()
			testenv.Must(t, Track(g.dir, nil))
			g.commit(nil)
		},
		"someone has written to the saved file": func() {
			g.commit(g.run())
			g.scramble(g.page(9))
			testenv.Must(t, os.WriteFile(g.path("memory"), g.memory, 0o600))
			touch()
		},
		"the baseline is torn": func() {
			g.commit(g.run())
			testenv.Must(t, os.Truncate(g.path(".pieces/pages.stale"), 100))
		},
	} {
		spoil()
		if read := r.wantPush(g); read < 2*mib-mib/4 {
			t.Errorf("%s, and the push has read only %d bytes", what, read)
		}
	}
}
