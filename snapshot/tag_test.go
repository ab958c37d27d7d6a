package snapshot

import (
	"errors"
	"net/http"
	"slices"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/torpor/torpor/test/testenv"
)

func TestOnlyADescendantReplacesOrRetiresATag(t *testing.T) {
	r := newRig(t)
	theirs, ours := newGuest(t, 1, mib).save("them"), newGuest(t, 2, mib).save("me")
	parent := testenv.Value(r.Push(t.Context(), "desk", theirs.dir, Lineage{Writer: "them"}))(t)
	seen := r.watch(nil)
	if _, _, err := r.try(ours); !errors.Is(err, ErrConflict) || seen.bytes() > 0 {
		t.Fatal(err, seen.bytes())
	}
	testenv.Must(t, r.Retire(t.Context(), "desk", mine))
	r.wantStored("desk", theirs)
	testenv.Value(r.Push(t.Context(), "desk", ours.dir, Lineage{Writer: "me", Parent: parent.ID}))(t)
	r.wantStored("desk", ours)
}

func TestRetireWorksWhateverTheRegistryDeletes(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	for _, refused := range []string{"nothing", "/manifests/hibernate", "/manifests/"} {
		r.hibernate(g)
		r.server.Break(when(http.MethodDelete, refused, testenv.Status(http.StatusMethodNotAllowed)))
		for range 2 {
			testenv.Must(t, r.Retire(t.Context(), "desk", mine))
		}
		if _, err := r.Lookup(t.Context(), "desk", ""); !errors.Is(err, ErrAbsent) {
			t.Errorf("where deleting %s is refused: %v", refused, err)
		}
	}
}

func TestRemoveTakesAnyTagAndLeavesABackup(t *testing.T) {
	r := newRig(t)
	g := newGuest(t, 1, mib)
	r.useKeys(key(1))
	r.hibernate(g)
	testenv.Must(t, crane.Tag(r.Reference("desk"), "backup"))
	if names := testenv.Value(r.Names(t.Context()))(t); !slices.Equal(names, []string{"desk"}) {
		t.Errorf("the names are %q", names)
	}

	r.useKeys(key(2))
	testenv.Must(t, r.Remove(t.Context(), "desk"))
	if err := r.Remove(t.Context(), "desk"); !errors.Is(err, ErrAbsent) {
		t.Error(err)
	}
	r.server.CollectGarbage()
	testenv.Must(t, crane.Tag(r.prefix+"/desk:backup", HibernateTag))
	r.useKeys(key(1))
	r.wantStored("desk", g)
}

func TestOpenRemoteNamesWhatIsWrong(t *testing.T) {
	for prefix, says := range map[string]string{
		"https://r.example/vms": "scheme", "registry/vms": "dot or a port", "r.example/VMs": "lower-case", "r.example/../x": "lower-case", "r .example": "not host",
	} {
		_, err := OpenRemote(prefix, Options{})
		testenv.Refused(t, err, says)
	}
}
