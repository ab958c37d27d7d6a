package snapshot

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/test/testenv"
)

// overhead is the most that a push of a small guest sends besides pages.
const overhead = 16 << 10

func TestAPushSendsOnlyContentThatIsNew(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 8*mib)
	copy(g.memory[9*mib:], g.memory[mib:3*mib])
	for _, c := range []struct {
		what   string
		change func()
		pages  int
	}{
		{"zeros and repeats", func() {}, 8 * mib / pageSize},
		{"nothing", func() {}, 0},
		{"scattered pages", func() { g.page(7)[1]++; g.page(900)[4095]++; g.page(4000)[0]++ }, 3},
		{"the disk", func() { g.scramble(g.disk[8*pageSize:][:5*pageSize]) }, 5},
		{"pages that moved", func() { copy(g.memory[12*mib:], g.memory[4*mib:7*mib]); clear(g.memory[4*mib : 7*mib]) }, 0},
		{"memory written to the disk", func() { copy(g.disk[mib/2:], g.memory[mib:]) }, 0},
	} {
		c.change()
		seen := r.watch(nil)
		_, done := r.hibernate(g)
		// A push may also merge the tiny packs of earlier pushes.
		if done.Changed != int64(c.pages*pageSize) || seen.bytes() > (c.pages+3)*pageSize+overhead || done.Moved != int64(seen.bytes()) {
			t.Errorf("%s: %d bytes arrived for %d new pages; reported: %+v", c.what, seen.bytes(), c.pages, done)
		}
		r.wantStored("desk", g)
		r.restart()
	}
}

func TestAnotherNodeAndAForkReuseWhatTheyPulled(t *testing.T) {
	r := newRig(t)
	parent := newGuest(t, 1, 4*mib)
	r.hibernate(parent)
	for _, vm := range []string{"child", "desk"} {
		g := newGuest(t, 1, 4*mib)
		g.dir = r.wantStored("desk", parent)
		g.scramble(g.page(3))
		seen := r.watch(nil)
		testenv.Value(r.Push(t.Context(), vm, g.save("me").dir, mine))(t)
		if mounts := seen.count(http.MethodPost, "mount="); seen.bytes() > pageSize+overhead || vm == "child" && mounts == 0 {
			t.Errorf("%s: %d bytes were sent, and %d blobs mounted", vm, seen.bytes(), mounts)
		}
		// The copies must not share storage.
		parent.wantIn(parent.dir)
		defer r.wantStored(vm, g)
	}
}

func TestAForkIsSentWholeWhereMountingIsRefused(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 2*mib)
	r.hibernate(g)
	r.server.Break(when(http.MethodPost, "from=", testenv.Status(http.StatusForbidden)))
	testenv.Value(r.Push(t.Context(), "child", g.dir, mine))(t)
	r.wantStored("child", g)
}

func TestASnapshotNeedsNoOtherTagAndCraneMovesIt(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 4*mib)
	for range 3 {
		g.scramble(g.memory[mib/2 : mib])
		r.hibernate(g)
	}
	g.scramble(g.page(9))
	testenv.Value(r.Push(t.Context(), "child", g.save("me").dir, mine))(t)
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	r.server.CollectGarbage()
	r.wantStored("child", g)

	from := r.Reference("child")
	r.server = testenv.NewRegistry(t)
	r.restart()
	testenv.Must(t, crane.Copy(from, r.Reference("moved")))
	r.wantStored("moved", g)
}

// dull fills a page with unique content that compresses to almost nothing.
func (g *guest) dull(page []byte) {
	clear(page)
	binary.BigEndian.PutUint64(page[64:], g.random.Uint64())
}

func TestLimitsHoldAfterAnyNumberOfCycles(t *testing.T) {
	for name, work := range map[string]func(g *guest, cycle int){
		"scattered": func(g *guest, _ int) {
			for range 100 {
				g.scramble(g.anyPage())
			}
		},
		"growing": func(g *guest, cycle int) { g.scramble(g.memory[4*mib+cycle*50*pageSize:][:50*pageSize]) },
		"shrinking": func(g *guest, _ int) {
			for range 200 {
				clear(g.anyPage())
			}
		},
		"noise among logs is freed": func(g *guest, cycle int) {
			for n := range len(g.memory) / pageSize {
				switch page := g.page(n); {
				case n%10 == 0 && cycle%4 == 0:
					g.scramble(page)
				case n%10 == 0 && cycle%4 == 2:
					g.scramble(page)
					copy(page, hex.EncodeToString(page))
				case n%10 == 0:
					clear(page)
				case cycle%2 == 0:
					for line := page; len(line) > 0; {
						line = line[copy(line, fmt.Sprintf("12:%02d INFO request served path=/api/v1/items/%d-%d status=200 agent=curl\n", n%60, cycle, n)):]
					}
				}
			}
		},
		"the costly pages die": func(g *guest, cycle int) {
			for n := cycle % 2; n < len(g.memory)/pageSize; n += 2 {
				g.dull(g.page(n))
				if cycle%8 == 0 {
					g.scramble(g.page(n))
					g.dull(g.page(n + 1))
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			g := newGuest(t, 1, 4*mib)
			for cycle := range 20 {
				work(g, cycle)
				stored, _ := r.hibernate(g)
				fresh := *g
				fresh.dir = t.TempDir()
				best := testenv.Value(r.Push(t.Context(), "fresh", fresh.save("me").dir, mine))(t)
				if float64(stored.Bytes) > 1.5*float64(best.Bytes) || len(stored.packs) > smallLimits.Packs {
					t.Fatalf("cycle %d: %d bytes in %d packs, where a fresh snapshot has %d", cycle, stored.Bytes, len(stored.packs), best.Bytes)
				}
				if cycle%4 == 3 { // The guest moves to another node.
					r.server.CollectGarbage()
					g.dir = r.wantStored("desk", g)
				}
			}
		})
	}
}

func TestASmallChangeToAFragmentedGuestHasASmallIndex(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 32*mib)
	clear(g.memory)
	for n := range len(g.memory) / pageSize {
		g.page(n)[0] = byte(g.random.IntN(256))
	}
	first, _ := r.hibernate(g)
	for range 3 {
		g.scramble(g.anyPage())
		clear(g.anyPage())
		stored, _ := r.hibernate(g)
		if maps := stored.layers[:2]; maps[0] != first.layers[0] || maps[0].Size < 16<<10 || maps[1].Size > 256 {
			t.Fatalf("the maps are %v", maps)
		}
		g.dir = r.wantStored("desk", g)
	}
}

func TestAHugeSparseDiskCostsOnlyItsData(t *testing.T) {
	r := newRig(t)
	dir, pulled := t.TempDir(), filepath.Join(t.TempDir(), "pulled")
	const size = 8 << 40
	testenv.Must(t, sparse.Create(filepath.Join(dir, "disk"), size, func(f *os.File) error {
		_, err := f.WriteAt([]byte("far"), size-3)
		return err
	}))
	testenv.Value(Commit(dir, "me", []byte("{}"), []string{"disk"}))(t)
	stored := testenv.Value(r.Push(t.Context(), "desk", dir, mine))(t)
	testenv.Must(t, r.pull("desk", pulled))
	f, end := testenv.Value(os.Open(filepath.Join(pulled, "disk")))(t), make([]byte, 3)
	defer f.Close()
	testenv.Value(f.ReadAt(end, size-3))(t)
	if string(end) != "far" || stored.DataBytes != pageSize || (files{f}).allocated() > mib {
		t.Errorf("it ends with %q, and has %d bytes of data", end, stored.DataBytes)
	}
}

func TestAnEmptySnapshotIsStillOne(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	r.hibernate(g)
	clear(g.memory)
	clear(g.disk)
	if stored, _ := r.hibernate(g); stored.Layers != 1 {
		t.Errorf("it has %d layers", stored.Layers)
	}
	r.wantStored("desk", g)
}

// A power cut can leave any file of the page index empty, short or wrong.
func TestATornPageIndexCostsOnlyALargerPush(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, 2*mib)
	for round := range 12 {
		r.hibernate(g)
		paths := testenv.Value(filepath.Glob(filepath.Join(g.dir, pageindex.Dir, "*")))(t)
		for _, path := range paths {
			switch size := testenv.Value(os.Stat(path))(t).Size(); g.random.IntN(len(paths)) {
			case 0:
				testenv.Must(t, os.Truncate(path, g.random.Int64N(size+1)/2))
			case 1, 2:
				testenv.Flip(t, path, g.random.Int64N(size))
			}
		}
		vm := fmt.Sprint("round", round)
		testenv.Value(r.Push(t.Context(), vm, g.dir, mine))(t)
		r.wantStored(vm, g)
		g.scramble(g.anyPage())
	}
}
