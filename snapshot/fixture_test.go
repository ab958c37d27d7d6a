package snapshot

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/test/testenv"
)

// publishFixture uploads every file in dir, and tags its manifest.
func (r *rig) publishFixture(dir string) {
	r.publish(func(s *registry.Session) (manifest v1.Manifest) {
		for _, path := range testenv.Value(filepath.Glob(filepath.Join(dir, "*")))(r) {
			r.upload(s, testenv.Value(os.ReadFile(path))(r))
		}
		testenv.Must(r, json.Unmarshal(testenv.Value(os.ReadFile(filepath.Join(dir, "manifest.json")))(r), &manifest))
		return manifest
	})
}

func (r *rig) wantMemory(want []byte) {
	r.Helper()
	dir := filepath.Join(r.TempDir(), "pulled")
	testenv.Must(r, r.pull("desk", dir))
	if !bytes.Equal(testenv.Value(os.ReadFile(filepath.Join(dir, "memory")))(r), want) {
		r.Fatal("the memory differs")
	}
}

// The artifacts have two maps and a duplicate page. Their file has a hole, and ends within a page.
func TestVersion2ArtifactsAndTheirPageIndexOpen(t *testing.T) {
	r := newRig(t)
	want := testenv.Value(os.ReadFile("testdata/v2/node/memory"))(t)
	r.useKeys(key(1))
	r.publishFixture("testdata/v2/encrypted")
	r.wantMemory(want)
	r.keys = nil
	r.publishFixture("testdata/v2/plain")
	r.wantMemory(want)

	g := &guest{T: t, dir: t.TempDir()}
	testenv.Must(t, os.CopyFS(g.dir, os.DirFS("testdata/v2/node")))
	compared := testenv.Value(Verify(t.Context(), g.dir, nil))(t)
	if stored, done, err := r.try(g); err != nil || !compared || done.Changed > 0 || stored.Layers != 3 {
		t.Errorf("%v; compared: %t; %+v; %d layers", err, compared, done, stored.Layers)
	}
}

// fixtureGuest has the content of the fixtures of version 3. Its disk is a base file, and too large to be fetched first.
func fixtureGuest(t *testing.T) *guest {
	g := &guest{T: t, dir: t.TempDir(), disk: make([]byte, smallFile+pageSize)}
	for n := range 2 * framePages {
		g.disk[n*pageSize], g.disk[n*pageSize+1] = 1, byte(n)
	}
	g.memory = bytes.Clone(g.disk[:5*pageSize])
	return g
}

func TestAVersion3ArtifactAndAnUnfinishedPullOfItOpen(t *testing.T) {
	r, g := newRig(t), fixtureGuest(t)
	r.useKeys(key(1))
	r.publishFixture("testdata/v3/encrypted")
	r.wantStored("desk", g)
	r.lazily(g).wantRange(0, pageSize)

	// The guest has overwritten the first page of its disk, and then the host has restarted.
	testenv.Must(t, os.CopyFS(g.dir, os.DirFS("testdata/v3/pulling")))
	copy(g.disk, bytes.Repeat([]byte("w"), pageSize))
	if StatusOfPull(g.dir).Absent == 0 {
		t.Fatal("the fixture lacks no page")
	}
	testenv.Must(t, r.Complete(t.Context(), g.dir))
	for name, want := range g.files() {
		if !bytes.Equal(testenv.Value(os.ReadFile(g.path(name)))(t), want) {
			t.Errorf("the %s differs", name)
		}
	}
}
