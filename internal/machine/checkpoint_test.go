package machine_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func scheduled(every time.Duration, keep int) func(*spec.Intent) {
	return func(in *spec.Intent) {
		in.Spec.CheckpointEvery, in.Spec.KeepCheckpoints, in.Spec.Created = every, keep, time.Now()
	}
}

// withMemoryRegistry is a registry that works on a fake clock. Hooks see each request first.
func withMemoryRegistry(t *testing.T, hooks ...func(*http.Request)) func(*machine.Config) {
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	serve := func(w http.ResponseWriter, r *http.Request) {
		for _, hook := range hooks {
			hook(r)
		}
		store.ServeHTTP(w, r)
	}
	remote := testenv.Value(snapshot.OpenRemote("registry.test/vms", snapshot.Options{Transport: inProcess{http.HandlerFunc(serve)}}))(t)
	// The codecs' channels would otherwise belong to the first fake clock.
	dir := t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "disk"), []byte("disk"), 0o600))
	testenv.Value(snapshot.Commit(dir, "writer", []byte("{}"), []string{"disk"}))(t)
	testenv.Must(t, remote.Pull(t.Context(), "warm", testenv.Value(remote.Push(t.Context(), "warm", dir, snapshot.Lineage{}))(t), filepath.Join(t.TempDir(), "pulled")))
	return func(c *machine.Config) { c.Remote = remote }
}

type inProcess struct{ http.Handler }

func (p inProcess) RoundTrip(r *http.Request) (*http.Response, error) {
	r, answer := r.Clone(r.Context()), httptest.NewRecorder()
	if r.Body == nil {
		r.Body = http.NoBody
	}
	defer r.Body.Close()
	p.ServeHTTP(answer, r)
	response := answer.Result()
	response.Request = r
	return response, nil
}

// wantTaken lets time pass, and checks how many checkpoints have been taken in all, and how many of those are kept.
func (n *node) wantTaken(after time.Duration, all, kept int) {
	n.Helper()
	time.Sleep(after)
	synctest.Wait()
	if left, deleted := n.catalog.All(), n.catalog.Deleted(); len(left) != kept || len(left)+len(deleted) != all {
		n.Fatalf("%d are kept and %d deleted, want %d of %d: %+v", len(left), len(deleted), kept, all, left)
	}
}

func TestAScheduleSkipsAVMThatHasNotRunAndKeepsNamedCheckpoints(t *testing.T) {
	onFakeClock(t, func(n *node) {
		hourly := scheduled(time.Hour, 2)
		testenv.Value(n.catalog.Ask(t.Context(), spec.Pod{}, checkpoint.Checkpoint{Namespace: "team", Name: "named", Pod: "desk"}))(n)
		memory := n.run("a", hourly)
		n.wantTaken(59*time.Minute, 1, 1)
		n.wantTaken(2*time.Minute, 2, 2)
		n.restart()
		n.Set(pod("a", lifecycle.Run, hourly))
		n.wantTaken(58*time.Minute, 2, 2)
		n.wantTaken(2*time.Hour+5*time.Minute, 5, 3)

		// The first checkpoint of a sleep, or of a hibernation, has what the guest did before that.
		n.Set(pod("a", lifecycle.Run, hourly, sleepy))
		n.wantTaken(10*time.Hour, 6, 3)
		n.wantAfter(0, true)
		n.Set(pod("a", lifecycle.Run, hourly))
		n.wantTaken(time.Minute, 7, 3)
		n.Set(pod("a", lifecycle.Hibernate, hourly))
		n.wantTaken(10*time.Hour, 8, 3)
		if all := n.catalog.All(); all[0].Name != "named" || !all[0].Taken() {
			t.Errorf("%+v", all)
		}
		n.resume("a", memory)

		// A new VM of the name keeps the last checkpoint of the earlier one.
		last := n.catalog.All()[2]
		n.leave("a", lifecycle.Delete)
		n.run("b", scheduled(time.Hour, 2))
		n.wantTaken(4*time.Hour+time.Minute, 12, 4)
		if kept := n.catalog.All()[1]; kept.UID != last.UID {
			t.Errorf("%+v is kept, and not %+v", kept, last)
		}
	}, withMemoryRegistry(t))
}

func TestWithoutARegistryACheckpointAndARollbackAreRefused(t *testing.T) {
	onFakeClock(t, func(n *node) {
		testenv.Value(n.catalog.Ask(t.Context(), spec.Pod{}, checkpoint.Checkpoint{Namespace: "team", Name: "named", Pod: "desk"}))(n)
		memory := n.run("a")
		n.Set(pod("a", lifecycle.Run, func(in *spec.Intent) { in.Spec.Rollback = spec.Rollback{Request: "named", Checkpoint: "named"} }))
		status := n.until("a", "refused", func(s machine.Status, _ bool) bool { return s.Rollback.Done })
		if c := n.catalog.All()[0]; !c.Refused || !strings.Contains(c.Message, "--oci-registry") || !status.Rollback.Refused {
			t.Errorf("%+v and %+v", c, status.Rollback)
		}
		n.resume("a", memory)
	})
}

func TestACheckpointWaitsForTheBootAndOneForAForkUntilThePodIsReady(t *testing.T) {
	onFakeClock(t, func(n *node) {
		wantTaken := func(want ...string) {
			n.Helper()
			time.Sleep(20 * time.Second)
			var taken []string
			for _, c := range n.catalog.All() {
				if c.Taken() {
					taken = append(taken, c.Name)
				}
			}
			if !slices.Equal(taken, want) {
				n.Fatalf("%q are taken, want %q", taken, want)
			}
		}
		testenv.Value(n.catalog.Ask(t.Context(), spec.Pod{}, checkpoint.Checkpoint{Namespace: "team", Name: "fork", Pod: "desk", Kind: checkpoint.ForFork}))(n)
		testenv.Value(n.catalog.Ask(t.Context(), spec.Pod{}, checkpoint.Checkpoint{Namespace: "team", Name: "named", Pod: "desk"}))(n)
		n.host.Fail("Agent", errBroken)
		n.host.Fail("True", errBroken)
		n.Set(pod("a", lifecycle.Run, readyIf("true")))
		wantTaken()
		n.host.Fail("Agent", nil)
		wantTaken("named")
		n.host.Fail("True", nil)
		wantTaken("fork", "named")
	}, withMemoryRegistry(t))
}
