package gc

import (
	"errors"
	"log/slog"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// hibernated returns the store of a VM whose only copy is on the node.
func hibernated(t *testing.T) *state.Store {
	store := &state.Store{Root: state.Root(t.TempDir()), Log: slog.New(slog.DiscardHandler)}
	testenv.Must(t, os.CopyFS(string(store.Root), os.DirFS("../testdata/v2")))
	store.Replace(testenv.Value(store.Root.Dir("system").ReadRecord())(t), state.Files{})
	store.Inspect()
	return store
}

func TestACopyMayGoOnlyWhileTheRegistryHasItWhole(t *testing.T) {
	store, registry := hibernated(t), testenv.NewRegistry(t)
	remote := testenv.Value(snapshot.OpenRemote(registry.Address+"/snapshots", snapshot.Options{}))(t)
	mayGo := func() (Permit, error) {
		return CopyOf(store.Dir(), store.Record()).MayGo(t.Context(), remote, Grounds{})
	}
	if _, err := mayGo(); !errors.Is(err, ErrMayBeOnlyCopy) {
		t.Errorf("before the push: %v", err)
	}

	r := store.Record()
	r.SetPushed(remote, testenv.Value(remote.Push(t.Context(), r.Repository(), store.Dir().Data(), r.Lineage()))(t))
	testenv.Must(t, store.Save(r))
	permit := testenv.Value(mayGo())(t)
	if !permit.Covers(r, store.Files()) {
		t.Error("the permit does not cover the copy that it was given for")
	}

	woken := r
	woken.Stage = lifecycle.Live
	if permit.Covers(woken, store.Files()) {
		t.Error("the permit covers a guest that has run on since")
	}

	// A command disowns the registry's copy between the check and the discard.
	testenv.Must(t, CopyOf(store.Dir(), r).Resend(t.Context()))
	store.Inspect()
	if err := permit.Discard(store); !errors.Is(err, ErrMayBeOnlyCopy) || store.Record().Stage != lifecycle.Saved {
		t.Errorf("an outdated permit has left the VM %s: %v", store.Record().Stage, err)
	}

	testenv.Must(t, os.Remove(store.Dir().File(state.DisownedMarker)))
	testenv.Must(t, os.Truncate(registry.Largest(), 1))
	if _, err := mayGo(); !errors.Is(err, ErrMayBeOnlyCopy) {
		t.Errorf("with a damaged blob: %v", err)
	}
}

func TestAnOnlyCopyGoesOnlyIfItIsGivenUp(t *testing.T) {
	store := hibernated(t)
	if err := (Permit{}).Discard(store); !errors.Is(err, ErrMayBeOnlyCopy) {
		t.Errorf("without a permit: %v", err)
	}
	permit := testenv.Value(CopyOf(store.Dir(), store.Record()).MayGo(t.Context(), nil, Grounds{GivenUp: true}))(t)
	testenv.Must(t, permit.Discard(store))
	if r := store.Record(); r.Stage != lifecycle.Discarded || !r.Retire {
		t.Errorf("%+v", r)
	}
}

func TestTrimDropsTheOldestCopiesThatMayGoUntilTheRestFit(t *testing.T) {
	var dropped string
	copies := []Copy{{Name: "only", Bytes: 5}, {Name: "a", Bytes: 3}, {Name: "b", Bytes: 3}, {Name: "c", Bytes: 3}}
	taken := Trim(copies, 8, func(c Copy) bool {
		if c.Name != "only" {
			dropped += c.Name
		}
		return c.Name != "only"
	})
	if taken != 8 || dropped != "ab" {
		t.Errorf("%q were dropped, which leaves %d bytes", dropped, taken)
	}
}

func TestChecksOfManyTagsAreSpreadOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		schedule, last := Schedule{Period: time.Minute}, time.Now()
		for n := range 256 {
			next := schedule.nextTagCheck()
			if gap := next.Sub(last); gap < 3*time.Second || n == 0 && gap != time.Minute {
				t.Fatalf("check %d comes %s after the one before", n, gap)
			}
			last = next
		}
	})
}
