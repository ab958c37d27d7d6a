package snapshot

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/test/testenv"
)

var capturedFiles = []string{"memory", "empty", "disk"}

// capture pauses the guest after the given changes. It returns the capture, and a guest that stays as this one is now.
func (g *guest) capture(memory sparse.Set, freeze bool) (*Capture, *guest) {
	c := testenv.Value(BeginCapture(g.dir, capturedFiles, map[string]sparse.Set{"memory": memory, "disk": nil, "empty": nil}))(g)
	if freeze {
		testenv.Must(g, c.Freeze(g.Context(), g.TempDir(), nil))
	}
	return c, &guest{T: g.T, memory: bytes.Clone(g.memory), disk: bytes.Clone(g.disk)}
}

func (r *rig) pushCapture(tag string, c *Capture) (done Progress, err error) {
	remote := r.At(tag).With(func(p Progress) { done = p }, nil)
	_, err = remote.PushCapture(r.Context(), "desk", c, Label{ID: NewID(), Writer: "me", Created: time.Now(), Machine: json.RawMessage("{}")})
	return done, err
}

func (r *rig) wantTagged(vm, tag string, g *guest) {
	r.Helper()
	at := *r
	at.Remote = r.At(tag)
	at.wantStored(vm, g)
}

func TestACaptureIsOneInstantWhateverTheGuestDoesDuringItsPush(t *testing.T) {
	r, g := newRig(t), newGuest(t, 1, 4*mib)
	r.useKeys(key(1))
	r.hibernate(g)
	var moments []*guest
	changed := g.run()
	for round := range 8 {
		c, moment := g.capture(changed, true)
		changed, moments = g.write(), append(moments, moment)
		done, err := r.pushCapture(fmt.Sprint("at-", round), c)
		if err != nil || done.Read > mib/2 {
			t.Fatalf("round %d has read %d bytes: %v", round, done.Read, err)
		}
	}
	g.commit(changed)
	if read := r.wantPush(g); read > mib/2 {
		t.Errorf("the hibernation afterwards has read %d bytes", read)
	}

	for round := range 4 {
		testenv.Must(t, r.At(fmt.Sprint("at-", 2*round)).Remove(t.Context(), "desk"))
	}
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	r.server.CollectGarbage()
	for round := range 4 {
		r.wantTagged("desk", fmt.Sprint("at-", 2*round+1), moments[2*round+1])
	}
}

func TestACaptureThatTheGuestHasOvertakenGetsNoTag(t *testing.T) {
	r, g := newRig(t), newGuest(t, 2, 2*mib)
	r.hibernate(g)
	// The registry then needs pages that the pause does not copy.
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	r.server.CollectGarbage()
	c, _ := g.capture(g.run(), true)
	g.scramble(g.memory[:mib])
	testenv.Must(t, os.WriteFile(g.path("memory"), g.memory, 0o600))
	if _, err := r.pushCapture("early", c); !errors.Is(err, ErrOvertaken) {
		t.Fatal(err)
	}
	if _, err := r.At("early").Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
		t.Error(err)
	}

	c, moment := g.capture(sparse.Set{{End: mib}}, true)
	g.write()
	done, err := r.pushCapture("later", c)
	if err != nil || done.Moved > 3*mib/2 {
		t.Errorf("the next capture sends %d bytes: %v", done.Moved, err)
	}
	r.wantTagged("desk", "later", moment)
}

func TestAPrecopyMovesNoTagAndLeavesLittleForTheSave(t *testing.T) {
	r, g := newRig(t), newGuest(t, 3, 4*mib).save("me")
	g.run()
	if _, hasBaseline := Backlog(g.dir, capturedFiles, nil); hasBaseline {
		t.Error("a guest that was never pushed has a baseline")
	}
	c, _ := g.capture(nil, false)
	changed := g.write()
	testenv.Must(t, r.Precopy(t.Context(), "desk", c))
	if _, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
		t.Error(err)
	}
	seen := r.watch(nil)
	g.commit(changed.Union(g.write()))
	if read := r.wantPush(g); read > mib/2 || seen.bytes() > mib/2 {
		t.Errorf("the save has read %d bytes, and sent %d", read, seen.bytes())
	}
}

func TestADerivedSnapshotSendsNoPagesAndOutlastsItsSource(t *testing.T) {
	r, g := newRig(t), newGuest(t, 4, 2*mib)
	r.useKeys(key(1))
	source, _ := r.hibernate(g)
	seen := r.watch(nil)
	label := Label{ID: NewID(), Writer: "other", Created: time.Now(), Machine: json.RawMessage(`{"another":"machine"}`)}
	derived := testenv.Value(r.Derive(t.Context(), "desk", source, "copy", label, Lineage{Writer: "other"}))(t)
	if seen.bytes() > 32<<10 || derived.ID != label.ID || !bytes.Equal(derived.Machine, label.Machine) || bytes.Contains(seen.received.Bytes(), []byte("another")) {
		t.Errorf("%d bytes were sent for %+v", seen.bytes(), derived.Snapshot)
	}
	if _, err := r.Derive(t.Context(), "desk", source, "copy", label, Lineage{Writer: "a third"}); !errors.Is(err, ErrConflict) {
		t.Errorf("another VM's tag is replaced: %v", err)
	}
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	r.server.CollectGarbage()
	r.wantStored("copy", g)
}

func TestTheSameSnapshotUnderTwoTagsHasTwoManifests(t *testing.T) {
	r := newRig(t)
	source, _ := r.hibernate(newGuest(t, 5, mib))
	label := Label{ID: source.ID, Writer: source.Writer, Created: source.Created, Machine: source.Machine}
	digests := map[string]bool{source.Digest: true}
	for _, tag := range []string{"one", "two"} {
		digests[testenv.Value(r.At(tag).Derive(t.Context(), "desk", source, "desk", label, Lineage{Any: true}))(t).Digest] = true
	}
	if len(digests) != 3 {
		t.Error(digests)
	}
}
