package snapshot

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/snapshot/internal/partial"
	"github.com/torpor/torpor/test/testenv"
)

var paged = Lazy{Pin: "waking", Paged: []string{"memory"}}

func (r *rig) tryLazily(dir string) error {
	return r.PullLazily(r.Context(), "desk", testenv.Value(r.Lookup(r.Context(), "desk", ""))(r), dir, paged)
}

// lazily returns the guest as it is on a node that has pulled it lazily.
func (r *rig) lazily(g *guest) *guest {
	r.Helper()
	moved := *g
	moved.dir, moved.memory = filepath.Join(r.TempDir(), "pulled"), bytes.Clone(g.memory)
	testenv.Must(r, r.tryLazily(moved.dir))
	return &moved
}

func (r *rig) filler(g *guest) *Filler {
	f := testenv.Value(OpenFiller(r.Context(), g.dir, func() (*Remote, error) { return r.Remote, nil }))(r)
	r.Cleanup(f.Close)
	return f
}

func (g *guest) wantRange(offset, length int) {
	g.Helper()
	if !bytes.Equal(testenv.Value(os.ReadFile(g.path("memory")))(g)[offset:][:length], g.memory[offset:][:length]) {
		g.Fatalf("the %d bytes at %d differ", length, offset)
	}
}

// overwrite writes random data as a pager does.
func (g *guest) overwrite(f *Filler, offset, length int) {
	g.scramble(g.memory[offset:][:length])
	file := testenv.Value(os.OpenFile(g.path("memory"), os.O_WRONLY, 0))(g)
	defer file.Close()
	testenv.Must(g, f.Replace(g.Context(), f.File("memory"), int64(offset), int64(length), func() error {
		_, err := file.WriteAt(g.memory[offset:][:length], int64(offset))
		return err
	}))
}

func TestALazyPullFetchesTheWorkingSetInFewRequests(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 16*mib)
	r.useKeys(key(1))
	var hot sparse.Set
	for at := int64(mib); at < 16*mib; at += mib {
		hot = hot.Append(sparse.Extent{Start: at, End: at + pageSize})
	}
	testenv.Must(t, NoteWorkingSet(g.dir, "memory", hot))
	r.limits = formatLimits
	r.hibernate(g)

	seen := r.watch(nil)
	g = r.lazily(g)
	for _, e := range hot {
		g.wantRange(int(e.Start), pageSize)
	}
	if status := StatusOfPull(g.dir); seen.count("GET", "/blobs/") > 5 || status.Moved > 2*mib || status.Absent == 0 {
		t.Errorf("it has made the requests %q, and has the status %+v", seen.requests, status)
	}
	if _, seal, err := Inspect(g.dir); err != nil || seal != Partial {
		t.Errorf("the seal is %d: %v", seal, err)
	}
	if _, _, err := r.try(g); !errors.Is(err, ErrPartial) {
		t.Errorf("a push of files that lack pages: %v", err)
	}

	// cocoon-operator deletes the tag as soon as the pod runs.
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	r.server.CollectGarbage()
	testenv.Must(t, r.Complete(t.Context(), g.dir))
	g.wantIn(g.dir)
	if _, done, err := r.try(g); err != nil || done.Read > 0 || done.Changed > 0 {
		t.Errorf("the push after it: %+v, %v", done, err)
	}
	testenv.Must(t, r.Unpin(t.Context(), "desk", paged.Pin, testenv.Value(Open(g.dir))(t).ID))
	if _, err := r.At(paged.Pin).Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
		t.Errorf("the pin is still there: %v", err)
	}
	r.wantStored("desk", g)
}

func TestNoDownloadUndoesAWrite(t *testing.T) {
	r, original := newRig(t), newGuest(t, 1, 6*mib)
	for range 200 {
		copy(original.anyPage(), original.anyPage())
	}
	r.hibernate(original)
	for round := range 4 {
		g := r.lazily(original)
		testenv.Must(t, Unseal(g.dir))
		f, begin, ended := r.filler(g), make(chan struct{}), make(chan error)
		go func() { ended <- f.Run(t.Context(), begin) }()
		var changed sparse.Set
		for step := range 60 {
			if step == 20*round || step == 59 && round == 3 {
				close(begin)
			}
			offset := g.random.IntN(len(g.memory) - 40*pageSize)
			length := 1 + g.random.IntN(40*pageSize)
			if step%2 == 0 {
				g.overwrite(f, offset, length)
				changed = changed.Union(sparse.Set{{Start: int64(offset), End: int64(offset + length)}})
			} else {
				testenv.Must(t, f.Need(t.Context(), f.File("memory"), int64(offset), int64(length)))
				g.wantRange(offset, length)
			}
		}
		testenv.Must(t, <-ended)
		g.commit(changed)
		g.wantIn(g.dir)
		var read int64
		testenv.Must(t, Index(t.Context(), g.dir, func(p Progress) { read = p.Read }))
		if !testenv.Value(Verify(t.Context(), g.dir, nil))(t) || read > 5*mib {
			t.Errorf("round %d: the index has read %d bytes", round, read)
		}
	}
}

func TestAfterARestartOfTheHostOnlyWhatWasSyncedCounts(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 4*mib)
	r.hibernate(g)
	g = r.lazily(g)
	testenv.Must(t, Unseal(g.dir))
	f := r.filler(g)
	g.overwrite(f, 10*pageSize, 300*pageSize)
	testenv.Must(t, f.Sync())
	synced := testenv.Value(os.ReadFile(g.path("memory")))(t)
	testenv.Must(t, f.Need(t.Context(), f.File("memory"), 0, int64(len(g.memory))))

	testenv.Must(t, errors.Join(os.WriteFile(g.path("memory"), synced, 0o600), partial.Distrust(g.dir)))
	testenv.Must(t, r.Complete(t.Context(), g.dir))
	g.commit(sparse.Set{{Start: 10 * pageSize, End: 310 * pageSize}})
	r.wantPush(g)
}

func TestADamagedFrameNeverReachesTheFilesAndAnotherPushHeals(t *testing.T) {
	for _, keys := range []string{"unencrypted", key(1)} {
		t.Run(keys[:5], func(t *testing.T) {
			r, original := newRig(t), newGuest(t, 1, 4*mib)
			r.useKeys(keys)
			stored, _ := r.hibernate(original)
			g := r.lazily(original)
			path := r.server.Blob(stored.packs[1].Digest.String())
			blob := testenv.Value(os.ReadFile(path))(t)
			blob[1000]++
			testenv.Must(t, os.WriteFile(path, blob, 0o600))

			if err := r.Complete(t.Context(), g.dir); !errors.Is(err, ErrDamaged) {
				t.Fatal(err)
			}
			status, got := StatusOfPull(g.dir), testenv.Value(os.ReadFile(g.path("memory")))(t)
			for at := 0; at+pageSize <= len(got); at += pageSize {
				if page := got[at:][:pageSize]; !bytes.Equal(page, g.page(at/pageSize)) && !bytes.Equal(page, make([]byte, pageSize)) {
					t.Fatalf("the page at %d is wrong", at)
				}
			}
			if !status.Damaged || status.Absent == 0 || status.Absent > stored.packs[1].Pages {
				t.Errorf("the status is %+v", status)
			}

			testenv.Must(t, Forget(original.dir))
			testenv.Value(r.At(paged.Pin).Push(t.Context(), "desk", original.dir, mine))(t)
			testenv.Must(t, r.Complete(t.Context(), g.dir))
			g.wantIn(g.dir)
			r.wantPush(g)
		})
	}
}

func TestAFaultWaitsOutAnOutage(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 4*mib)
	r.hibernate(g)
	g = r.lazily(g)
	f, needed := r.filler(g), make(chan error)
	r.server.Break(testenv.Status(http.StatusServiceUnavailable))
	ctx, cancel := context.WithCancel(t.Context())
	ran := make(chan error)
	go func() { ran <- f.Run(ctx, nil) }()
	go func() { needed <- f.Need(ctx, f.File("memory"), 2*mib, pageSize) }()
	testenv.Eventually(t, func() error {
		if s := StatusOfPull(g.dir); s.WaitingSince.IsZero() || !strings.Contains(s.Problem, "503") {
			return errors.New("the status does not tell of the wait")
		}
		return nil
	})
	r.server.Break(nil)
	testenv.Must(t, <-needed)
	g.wantRange(2*mib, pageSize)
	cancel()
	if err := <-ran; err != nil && !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestWhatKeepsAPullFromBeingLazyIsNamed(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 2*mib)
	r.hibernate(g)
	for says, fault := range map[string]testenv.Fault{
		"does not serve parts": func(_ http.ResponseWriter, request *http.Request) bool {
			request.Header.Del("Range")
			return false
		},
		"no tag can protect": when("PUT", "manifests", testenv.Status(http.StatusForbidden)),
	} {
		r.server.Break(fault)
		dir := filepath.Join(t.TempDir(), "pulled")
		testenv.Refused(t, r.tryLazily(dir), ErrEager.Error(), says)
		testenv.Must(t, r.pull("desk", dir))
		g.wantIn(dir)
	}
	r.server.Break(nil)
	r.publishFixture("testdata/v2/plain")
	testenv.Refused(t, r.tryLazily(t.TempDir()), ErrEager.Error(), "earlier release")
}
