package machine_test

import (
	"errors"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func inOtherNamespace(in *spec.Intent) { in.Pod.Namespace = "others" }
func withOtherBackend(in *spec.Intent) { in.Spec.Backends = []string{"real"} }
func withOtherImage(in *spec.Intent)   { in.Spec.Image = "desktop:2" }

func TestOnlyADeliberateDeleteDiscards(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("evicted")
		n.Set(pod("evicted", lifecycle.Keep))
		n.resume("vanished", id)

		n.restart()
		n.Sweep(nil)
		time.Sleep(24 * time.Hour)
		n.wantMetric("torpor_vms", "unclaimed", 1)
		if len(n.host.Dirs()) != 0 {
			n.Error("a VM without a pod still runs")
		}
		if n.run("stranger", inOtherNamespace) == id {
			n.Error("another namespace got the VM")
		}
		n.Set(pod("stranger", lifecycle.Delete, inOtherNamespace))
		n.until("stranger", "forgotten", func(_ machine.Status, known bool) bool { return !known })
		for says, edit := range map[string]func(*spec.Intent){`"desktop:1"`: withOtherImage, `saved by "fake"`: withOtherBackend} {
			n.Set(pod("stranger", lifecycle.Run, edit))
			n.await("stranger", lifecycle.Failed, says)
			n.Set(pod("stranger", lifecycle.Delete, edit))
			n.until("stranger", "forgotten", func(_ machine.Status, known bool) bool { return !known })
		}
		n.resume("deleted", id)

		n.Set(pod("deleted", lifecycle.Delete))
		if n.run("new") == id {
			n.Error("a deleted VM came back")
		}
		n.leave("new", lifecycle.Delete)
		n.awaitEmpty()
	})
}

func TestTwoPodsCannotShareAName(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("first")
		n.Set(pod("second", lifecycle.Run, func(in *spec.Intent) { in.Pod.Name = "other" }))
		n.await("second", lifecycle.Failed, "another pod")
		n.Set(pod("same-name", lifecycle.Run))
		n.await("same-name", lifecycle.Creating, "earlier pod")
		n.leave("same-name", lifecycle.Delete)
		n.resume("first", id)

		n.leave("first", lifecycle.Delete)
		n.await("second", lifecycle.Ready, "")
	})
}

// held checks that a leaving pod stays for an error.
func (n *node) held(uid string, want lifecycle.Want, says string) {
	n.Helper()
	n.Set(pod(uid, want))
	if status := n.until(uid, "failing", func(s machine.Status, _ bool) bool { return strings.Contains(s.Message, says) }); status.Gone {
		n.Fatalf("the pod may go: %+v", status)
	}
}

func TestAPodStartsOverIfEditedBeforeItHasState(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("evicted")
		n.leave("evicted", lifecycle.Keep)
		n.change(func() { n.imageErr = errBroken })
		typo := func(in *spec.Intent) { in.Spec.Name = "dsek" }
		n.Set(pod("a", lifecycle.Run, typo))
		n.await("a", lifecycle.Creating, errBroken.Error())
		n.Set(pod("a", lifecycle.Run, typo, func(in *spec.Intent) { in.Spec.MustRestore = true }))
		n.await("a", lifecycle.Failed, "must start from a snapshot")
		n.Set(pod("a", lifecycle.Run, typo))
		n.await("a", lifecycle.Creating, errBroken.Error())
		n.resume("a", id)
		n.restart()
		n.leave("a", lifecycle.Delete)
		n.awaitEmpty()
	})
}

func TestANameCorrectedDuringTheLookupIsTheOneUsed(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	one.leave("a", lifecycle.Release)
	stalled := make(chan struct{}, 16)
	registry.Break(stall("/dsek/", stalled))
	two.Set(pod("b", lifecycle.Run, func(in *spec.Intent) { in.Spec.Name = "dsek" }))
	<-stalled
	two.resume("b", id)
}

// stall answers no request whose path has the given part.
func stall(part string, stalled chan<- struct{}) testenv.Fault {
	return func(_ http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, part) {
			return false
		}
		stalled <- struct{}{}
		<-r.Context().Done()
		return true
	}
}

func TestTheLocalCopyStaysUntilTheRegistryIsSeenToHaveIt(t *testing.T) {
	_, one, two := twoNodes(t)
	id := one.run("a")
	status := one.hibernate("a")
	testenv.Must(t, one.config.Remote.Retire(t.Context(), "desk", snapshot.Lineage{Writer: status.ID}))
	one.leave("a", lifecycle.Release)
	two.resume("b", id)
}

func TestAPodDeletedMidWakePushesItsNewestSnapshot(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	status := one.hibernate("a")
	one.resume("a", id)
	testenv.Must(t, os.WriteFile(one.data(status, "disk"), []byte("newer"), 0o600))
	registry.Break(testenv.Status(http.StatusBadGateway))
	one.Set(pod("a", lifecycle.Hibernate))
	one.restartMidWake(one.await("a", lifecycle.Hibernating, "502"))
	registry.Break(nil)
	one.leave("a", lifecycle.Delete)

	two.resume("b", id)
	status, _ = two.Status("b")
	if disk, _ := os.ReadFile(two.data(status, "disk")); string(disk) != "newer" {
		t.Errorf("the guest was rolled back to the disk %q", disk)
	}
}

func TestAnUnreadSnapshotIsNotALostOne(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	registry.Break(testenv.Status(http.StatusBadGateway))
	one.Set(pod("a", lifecycle.Hibernate))
	path := one.data(one.await("a", lifecycle.Hibernating, "502"), "memory")
	// A link to itself gives an error that proves nothing.
	testenv.Must(t, errors.Join(os.Rename(path, path+".away"), os.Symlink(path, path)))
	one.await("a", lifecycle.Hibernating, "symbolic links")
	one.Set(pod("a", lifecycle.Run))
	one.await("a", lifecycle.Creating, "symbolic links")
	one.held("a", lifecycle.Release, "symbolic links")
	testenv.Must(t, os.Rename(path+".away", path))
	registry.Break(nil)
	one.leave("a", lifecycle.Release)
	two.resume("b", id)
}

func twoNodes(t *testing.T) (registry *testenv.Registry, one, two *node) {
	t.Parallel()
	registry = testenv.NewRegistry(t)
	return registry, newNode(t, withRegistry(t, registry)), newNode(t, withRegistry(t, registry))
}

func TestAReturningNodeTakesTheNewerState(t *testing.T) {
	_, one, two := twoNodes(t)
	id := one.run("a")
	one.leave("a", lifecycle.Keep)
	two.resume("b", id)
	status, _ := two.Status("b")
	testenv.Must(t, os.WriteFile(two.data(status, "disk"), []byte("newer"), 0o600))
	two.leave("b", lifecycle.Release)
	two.awaitEmpty()

	one.resume("c", id)
	status, _ = one.Status("c")
	if disk, _ := os.ReadFile(one.data(status, "disk")); string(disk) != "newer" {
		t.Errorf("the guest was rolled back to the disk %q", disk)
	}
}

func TestADeletedVMDoesNotComeBackFromItsOldSnapshot(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	one.hibernate("a")
	one.resume("a", id)
	registry.Break(testenv.Status(http.StatusBadGateway))
	one.held("a", lifecycle.Delete, "502")
	one.restart()
	registry.Break(nil)
	one.leave("a", lifecycle.Delete)
	if two.run("b") == id {
		t.Error("the guest was rolled back")
	}
}

func TestARegistryErrorIsNotAnAbsentSnapshot(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	one.leave("a", lifecycle.Release)
	registry.Break(func(w http.ResponseWriter, r *http.Request) bool {
		return r.URL.Path != "/v2/" && testenv.Status(http.StatusNotFound)(w, r)
	})
	two.Set(pod("b", lifecycle.Run))
	two.await("b", lifecycle.Creating, "404")
	two.awaitEmpty()
	// If this pod stayed, its next attempt would race with the pods below for the name.
	two.leave("b", lifecycle.Delete)
	registry.Break(nil)

	// Neither a stranger nor a pod that never woke the VM harms its snapshot.
	if one.run("stranger", inOtherNamespace) == id {
		t.Error("another namespace got the VM")
	}
	one.Set(pod("stranger", lifecycle.Delete, inOtherNamespace))
	one.hibernate("sleeper")
	one.leave("sleeper", lifecycle.Delete)
	two.resume("c", id)
}

func TestAPushHoldsItsPodAndGivesWayToAWake(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	stalled := make(chan struct{}, 16)
	registry.Break(stall("/blobs/", stalled))
	one.Set(pod("a", lifecycle.Hibernate))
	<-stalled
	one.resume("a", id)

	registry.Break(testenv.Status(http.StatusTooManyRequests))
	one.held("a", lifecycle.Release, "429")
	registry.Break(nil)
	one.leave("a", lifecycle.Release)
	two.resume("b", id)
}

func TestAPodNeverShowsTheFailureOfAnEarlierPodOfItsName(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.Set(pod("a", lifecycle.Run, restoring))
		n.await("a", lifecycle.Failed, "must start from a snapshot")
		n.stop() // The status is read before the worker has looked again.
		n.Set(pod("a", lifecycle.Keep))
		n.Set(pod("b", lifecycle.Run))
		if status, _ := n.Status("b"); status.State != lifecycle.Creating || strings.Contains(status.Message, "snapshot") {
			n.Errorf("%+v", status)
		}
	})
}
