package snapshot

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/test/testenv"
)

// node has its own conversion of an image, whose first block is unlike any other node's.
type node struct {
	*rig
	image []byte
	path  string
}

func (r *rig) nodeWith(image []byte, seed byte) node {
	n := node{r, bytes.Clone(image), filepath.Join(r.TempDir(), "image")}
	n.image[0] = seed
	testenv.Must(r, os.WriteFile(n.path, n.image, 0o600))
	return n
}

func (n node) remote(done *Progress) *Remote {
	return n.For(Caller{Progress: func(p Progress) { *done = p }, Bases: func(Snapshot) []Base { return []Base{{"the image", n.path}} }})
}

// firstPush pushes a new guest that has the image as its disk, and a part of it in its memory too.
func (n node) firstPush(name string, seed byte) (g *guest, done Progress) {
	g = newGuest(n.T, seed, 64<<10)
	g.disk, g.memory = bytes.Clone(n.image), append(bytes.Clone(n.image[mib:2*mib]), g.memory...)
	testenv.Value(n.remote(&done).Push(n.Context(), name, g.save("me").dir, mine))(n)
	return g, done
}

func TestAnImageIsSentOnceAndFetchedOnlyByNodesThatLackIt(t *testing.T) {
	r, image := newRig(t), make([]byte, 16*mib)
	r.useKeys(key(1))
	newGuest(t, 9, mib).scramble(image)
	here, there := r.nodeWith(image, 1), r.nodeWith(image, 2)
	const little = 16 * mib / 20
	if _, done := here.firstPush("first", 1); done.Moved < 16*mib {
		t.Fatalf("the first VM has sent %d bytes", done.Moved)
	}
	g, done := there.firstPush("second", 2)
	if done.Moved > little {
		t.Errorf("a VM on another node has sent %d bytes", done.Moved)
	}

	testenv.Must(t, r.Remove(t.Context(), "first"))
	r.server.CollectGarbage()
	if _, done := here.firstPush("third", 3); done.Moved > little {
		t.Errorf("a VM has sent %d bytes after the first had gone", done.Moved)
	}
	r.wantStored("second", g)
	stored := testenv.Value(r.Lookup(t.Context(), "second", ""))(t)
	for what, pull := range map[string]func(*Remote, string) error{
		"whole": func(remote *Remote, dir string) error { return remote.Pull(t.Context(), "second", stored, dir) },
		"lazy": func(remote *Remote, dir string) error {
			testenv.Must(t, remote.PullLazily(t.Context(), "second", stored, dir, Lazy{Pin: "waking", Paged: []string{"memory", "disk"}}))
			return remote.Complete(t.Context(), dir)
		},
	} {
		dir := filepath.Join(t.TempDir(), "pulled")
		testenv.Must(t, pull(r.nodeWith(image, 3).remote(&done), dir))
		if g.wantIn(dir); done.Moved > little {
			t.Errorf("a %s pull has fetched %d bytes", what, done.Moved)
		}
	}
	if names := testenv.Value(r.Names(t.Context()))(t); len(names) != 3 {
		t.Errorf("the registry lists the VMs %q", names)
	}
}

func TestAnImageThatTheRegistryHasLostOrDamagedIsSentAgain(t *testing.T) {
	r, image := newRig(t), make([]byte, 4*mib)
	newGuest(t, 9, mib).scramble(image)
	n := r.nodeWith(image, 1)
	n.firstPush("first", 1)
	testenv.Must(t, r.Remove(t.Context(), "first"))
	r.server.CollectGarbage()
	if left := r.server.Largest(); testenv.Value(os.Stat(left))(t).Size() > 16<<10 {
		t.Errorf("%s has outlived the only VM that had it", left)
	}
	g, done := n.firstPush("second", 2)
	r.wantStored("second", g)

	path := r.server.Largest()
	testenv.Must(t, os.WriteFile(path, make([]byte, testenv.Value(os.Stat(path))(t).Size()), 0o600))
	testenv.Must(t, Forget(g.dir))
	testenv.Value(n.remote(&done).Push(t.Context(), "second", g.dir, mine))(t)
	r.wantStored("second", g)
	g, _ = n.firstPush("third", 3)
	r.wantStored("third", g)
}
