package machine_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

const mib = 1 << 20

// work gives a running guest a disk of noise.
func (n *node) work(uid string, size int) (disk []byte) {
	status, _ := n.Status(uid)
	disk = make([]byte, size)
	_, _ = rand.Read(disk)
	testenv.Must(n, os.WriteFile(n.data(status, "disk"), disk, 0o600))
	return disk
}

func (n *node) wantDisk(uid string, want []byte) {
	n.Helper()
	if status, _ := n.Status(uid); !bytes.Equal(testenv.Value(os.ReadFile(n.data(status, "disk")))(n), want) {
		n.Error("the disk differs")
	}
}

func (n *node) awaitEvent(reason string) {
	n.Helper()
	testenv.Eventually(n, func() (err error) {
		n.change(func() {
			if !slices.Contains(n.events, reason) {
				err = fmt.Errorf("%s is not among %q", reason, n.events)
			}
		})
		return err
	})
}

// kept lists the VMs whose snapshot is on the node.
func (n *node) kept() (names string) {
	for _, c := range testenv.Value(gc.Copies(state.Root(n.config.Dir)))(n) {
		if c.Absence == nil {
			names += c.Name
		}
	}
	return names
}

func (n *node) awaitKept(want string) {
	n.Helper()
	testenv.Eventually(n, func() error {
		if got := n.kept(); got != want {
			return fmt.Errorf("the node has the copies %q, want %q", got, want)
		}
		return nil
	})
}

func TestMetricsTellLogicalChangedAndTransferredBytes(t *testing.T) {
	_, one, two := twoNodes(t)
	id := one.run("a")
	disk := one.work("a", 2*mib)
	status := one.hibernate("a")
	one.resume("a", id)
	copy(disk[mib:], "changed")
	testenv.Must(t, os.WriteFile(one.data(status, "disk"), disk, 0o600))
	one.leave("a", lifecycle.Release)
	two.resume("b", id)
	two.wantDisk("b", disk)

	// Beside the disk, a page each of memory, device state, kernel and initramfs, in two pairs.
	one.wantMetric("torpor_snapshot_logical_bytes_total", "push", 2*(2*mib+4*4096))
	one.wantMetric("torpor_snapshot_changed_bytes_total", "", 2*mib+2*4096+2*4096)
	one.wantMetric("torpor_hibernate_duration_seconds", "", 2)
	two.wantMetric("torpor_snapshot_logical_bytes_total", "pull", 2*mib+4*4096)
	for _, moved := range []float64{one.metric("torpor_snapshot_bytes_total", "push"), two.metric("torpor_snapshot_bytes_total", "pull")} {
		if moved < 2*mib || moved > 2*mib+32<<10 {
			t.Errorf("%v bytes were transferred", moved)
		}
	}
}

func TestALongTransferShowsItsProgress(t *testing.T) {
	server, one, two := twoNodes(t)
	id := one.run("a")
	one.work("a", mib)
	release := make(chan struct{})
	hold := func(method string, passing int32) {
		var seen atomic.Int32
		server.Break(func(_ http.ResponseWriter, r *http.Request) bool {
			if r.Method == method && strings.Contains(r.URL.Path, "/blobs/") && seen.Add(1) == passing+1 {
				<-release
			}
			return false
		})
	}
	hold(http.MethodPut, 0)
	one.Set(pod("a", lifecycle.Release))
	one.await("a", lifecycle.Hibernating, "sending new pages, 100% of 1.0 MiB")
	release <- struct{}{}
	one.awaitEmpty()

	hold(http.MethodGet, 3)
	two.Set(pod("b", lifecycle.Run))
	two.await("b", lifecycle.Creating, "receiving, 0% of 1.0 MiB")
	release <- struct{}{}
	two.resume("b", id)
}

func TestAPushFinishesAfterARestartWithoutItsPod(t *testing.T) {
	server, one, two := twoNodes(t)
	var uploads atomic.Int32
	var broken atomic.Bool
	server.Break(func(w http.ResponseWriter, r *http.Request) bool {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		if user, _, _ := r.BasicAuth(); user != "team/login" {
			return testenv.Status(http.StatusUnauthorized)(w, r)
		}
		w.Header().Del("WWW-Authenticate")
		if r.Method == http.MethodPatch {
			uploads.Add(1)
		}
		return broken.Load() && r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/manifests/") && testenv.Status(http.StatusBadGateway)(w, r)
	})
	withSecrets := func(in *spec.Intent) { in.Spec.PullSecrets = []string{"other", "login"} }
	for _, n := range []*node{one, two} {
		n.config.PullSecret = func(namespace, name string) authn.Keychain {
			return registry.Logins{server.Address: {Username: namespace + "/" + name, Password: "any"}}
		}
		n.restart()
	}
	id := one.run("a", withSecrets)
	disk := one.work("a", mib)
	broken.Store(true)
	one.Set(pod("a", lifecycle.Hibernate, withSecrets))
	one.await("a", lifecycle.Hibernating, "502")
	one.restart()
	sent := uploads.Load()
	broken.Store(false)
	one.Sweep(nil)
	one.until("a", "pushed", func(s machine.Status, _ bool) bool { return s.Snapshot != "" })
	if two.run("b", withSecrets) != id || uploads.Load() != sent {
		t.Errorf("the guest lost its memory, or %d blobs were sent again", uploads.Load()-sent)
	}
	two.wantDisk("b", disk)
}

func TestAnOlderSnapshotNeverPassesForTheNewest(t *testing.T) {
	server, one, _ := twoNodes(t)
	id := one.run("a")
	older := one.hibernate("a")
	one.resume("a", id)
	if newer := one.hibernate("a"); newer.Snapshot == older.Snapshot {
		t.Error("two hibernations have one digest")
	}
	one.resume("a", id)
	server.Break(testenv.Status(http.StatusBadGateway))
	one.Set(pod("a", lifecycle.Hibernate))
	memory := one.data(one.await("a", lifecycle.Hibernating, "502"), "memory")
	one.stop()
	testenv.Must(t, os.Rename(memory, memory+".away"))
	server.Break(nil)
	one.restart()
	one.Set(pod("a", lifecycle.Run))
	one.await("a", lifecycle.Failed, "put either copy back")
	testenv.Must(t, os.Rename(memory+".away", memory))
	one.hibernate("a")
	one.resume("a", id)
}

func TestAnIncompatibleSnapshotIsRefusedBeforeItIsFetched(t *testing.T) {
	_, one, two := twoNodes(t)
	id := one.run("a")
	one.leave("a", lifecycle.Release)
	two.host.Fail("CanRestore", fmt.Errorf("%w: it lacks avx512f", vm.ErrIncompatible))
	two.Set(pod("b", lifecycle.Run))
	two.await("b", lifecycle.Failed, "it lacks avx512f")
	two.wantMetric("torpor_snapshot_bytes_total", "pull", 0)
	two.leave("b", lifecycle.Delete)
	one.resume("c", id)
}

func TestTheLocalCopyStaysUntilEveryBlobIsSeen(t *testing.T) {
	server, one, two := twoNodes(t)
	id := one.run("a")
	disk := one.work("a", mib)
	one.hibernate("a")
	testenv.Must(t, os.Remove(server.Largest()))
	one.leave("a", lifecycle.Release)
	two.resume("b", id)
	two.wantDisk("b", disk)
}

func TestADamagedLocalCopyGivesWayToTheRegistrys(t *testing.T) {
	_, one, _ := twoNodes(t)
	id := one.run("a")
	disk := one.work("a", mib)
	testenv.Flip(t, one.data(one.hibernate("a"), "disk"), 5000)
	one.resume("a", id)
	one.wantDisk("a", disk)
	one.awaitEvent("LocalCopyDamaged")
}

func TestADamagedOnlyCopyIsNotWokenUntilItIsPutRight(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		for _, repair := range []func(disk string){
			func(disk string) { testenv.Flip(n, disk, 1) },
			func(disk string) { testenv.Must(n, os.RemoveAll(filepath.Join(filepath.Dir(disk), ".pieces"))) },
		} {
			disk := n.data(n.hibernate("a"), "disk")
			testenv.Flip(n, disk, 1)
			n.Set(pod("a", lifecycle.Run))
			n.await("a", lifecycle.Failed, "disk differs from what was saved")
			n.stays("a", lifecycle.Failed, time.Minute)
			repair(disk)
			n.resume("a", id)
		}
	})
}

func TestTheBudgetDropsTheOldestSpareAndNeverAnOnlyCopy(t *testing.T) {
	server, one, _ := twoNodes(t)
	one.config.Budget = 5 * mib / 2
	one.restart()
	ids, disks := map[string]string{}, map[string][]byte{}
	for _, name := range []string{"a", "b", "c", "d"} {
		ids[name] = one.run(name, named(name))
		disks[name] = one.work(name, mib)
	}
	hibernate := func(name string, state lifecycle.State, says string) {
		one.Set(pod(name, lifecycle.Hibernate, named(name)))
		one.await(name, state, says)
	}
	hibernate("a", lifecycle.Hibernated, "")
	testenv.Must(t, one.config.Remote.Remove(t.Context(), "a")) // That makes the oldest an only copy.
	hibernate("b", lifecycle.Hibernated, "")
	hibernate("c", lifecycle.Hibernated, "")
	one.awaitKept("ac")
	one.awaitEvent("LocalCopyDropped")

	server.Break(testenv.Status(http.StatusBadGateway))
	hibernate("d", lifecycle.Hibernating, "502")
	one.config.Budget = 0
	one.restart()
	testenv.Eventually(t, func() error {
		if only, spare := one.metric("torpor_snapshot_store_bytes", "only"), one.metric("torpor_snapshot_store_bytes", "spare"); only < mib || spare < 2*mib {
			return fmt.Errorf("%v bytes of only copies, and %v of spare ones", only, spare)
		}
		return nil
	})
	one.awaitKept("acd")
	server.Break(nil)
	for name, id := range ids {
		if one.run(name, named(name)) != id {
			t.Errorf("%s lost its memory", name)
		}
		one.wantDisk(name, disks[name])
	}
}

func TestASpareIsDroppedOnlyForACopyThatReadsWhole(t *testing.T) {
	server, one, _ := twoNodes(t)
	id := one.run("a")
	disk := one.work("a", mib)
	one.hibernate("a")
	one.resume("a", id)
	testenv.Flip(t, server.Largest(), 5000) // The next push reuses this blob unread.
	one.config.Budget = 0
	one.restart()
	one.hibernate("a")
	one.awaitEvent("RegistryCopyDamaged")
	one.awaitEvent("LocalCopyDropped")
	one.resume("a", id)
	one.wantDisk("a", disk)
}

func onSmallDisk(t *testing.T, size int64) func(*machine.Config) {
	disk := testenv.SmallDisk(t, size)
	return func(c *machine.Config) {
		c.Dir, c.Boot.Kernel = filepath.Join(disk, "vms"), filepath.Join(disk, "kernel")
		c.Boot.Initramfs = c.Boot.Kernel
		testenv.Must(t, os.WriteFile(c.Boot.Kernel, []byte("kernel"), 0o600))
	}
}

// fillDisk takes all the room that is left.
func fillDisk(t *testing.T, dir string) (empty func()) {
	f := testenv.Value(os.CreateTemp(dir, "filler"))(t)
	defer f.Close()
	for chunk := make([]byte, mib); len(chunk) > 0; {
		if _, err := f.Write(chunk); err != nil {
			chunk = chunk[:len(chunk)/16]
		}
	}
	return func() { testenv.Must(t, os.Remove(f.Name())) }
}

func TestAFullDiskStopsNeitherAHibernationNorADeletion(t *testing.T) {
	t.Parallel()
	n := newNode(t, withRegistry(t, testenv.NewRegistry(t)), onSmallDisk(t, 128*mib))
	disk := filepath.Dir(n.config.Dir)
	id := n.run("a")
	n.run("b", named("b"))
	work := n.work("a", mib)

	// The room that was set aside takes the save.
	fillDisk(t, disk)
	n.hibernate("a")
	fillDisk(t, disk)
	n.Set(pod("b", lifecycle.Delete, named("b")))
	n.until("b", "gone", func(_ machine.Status, known bool) bool { return !known })
	n.resume("a", id)

	// Without that room the guest is not paused, and the save follows once there is some.
	status, _ := n.Status("a")
	testenv.Must(t, os.RemoveAll(n.data(status, "../headroom")))
	empty := fillDisk(t, disk)
	n.Set(pod("a", lifecycle.Hibernate))
	n.await("a", lifecycle.Hibernating, "no space left")
	if running, _ := n.host.Guest(n.macs[status.ID]); running != id {
		t.Fatal("the guest is frozen")
	}
	empty()
	n.hibernate("a")

	// A spare copy gives way to a VM that needs the room, whatever the budget.
	empty = fillDisk(t, disk)
	n.Set(pod("c", lifecycle.Run, named("c")))
	n.awaitKept("")
	empty()
	n.Set(pod("c", lifecycle.Delete, named("c")))
	n.resume("a", id)
	n.wantDisk("a", work)
}

func TestAnotherProcessCanRemoveOrResendASnapshot(t *testing.T) {
	server, one, two := twoNodes(t)
	theCopy := func() gc.Copy { return testenv.Value(gc.Copies(state.Root(one.config.Dir)))(t)[0] }
	id := one.run("a")
	disk := one.work("a", mib)
	one.hibernate("a")
	stale := theCopy()
	one.resume("a", id)
	testenv.Refused(t, stale.Drop(t.Context(), one.config.Remote), "has woken")

	one.hibernate("a")
	testenv.Flip(t, server.Largest(), 5000)
	testenv.Must(t, theCopy().Resend(t.Context()))
	one.restart() // Saves the wait for its next look.
	one.leave("a", lifecycle.Keep)
	two.resume("b", id)
	two.wantDisk("b", disk)

	testenv.Refused(t, theCopy().Discard(t.Context(), func() error { return errBroken }), errBroken.Error())
	one.awaitKept("desk")
	testenv.Must(t, theCopy().Discard(t.Context(), func() error { return one.config.Remote.Remove(t.Context(), "desk") }))
	one.restart()
	one.Sweep(nil)
	one.awaitEmpty()
	if _, err := one.config.Remote.Lookup(t.Context(), "desk", ""); !errors.Is(err, snapshot.ErrAbsent) {
		t.Error(err)
	}
}

func TestASnapshotThatCouldNeverFitIsRefusedAndCostsNoSpareCopy(t *testing.T) {
	server, one, _ := twoNodes(t)
	small := newNode(t, withRegistry(t, server), onSmallDisk(t, 48*mib))
	small.run("spare", named("spare"))
	small.Set(pod("spare", lifecycle.Hibernate, named("spare")))
	small.await("spare", lifecycle.Hibernated, "")

	one.run("a")
	status, _ := one.Status("a")
	testenv.Must(t, os.WriteFile(one.data(status, "disk"), bytes.Repeat([]byte{1}, spec.MinDisk), 0o600))
	one.leave("a", lifecycle.Release)
	small.Set(pod("b", lifecycle.Run))
	small.await("b", lifecycle.Creating, "would not fit even without")
	small.leave("b", lifecycle.Delete)
	small.awaitKept("spare")

	one.run("c")
	status, _ = one.Status("c")
	testenv.Must(t, os.Truncate(one.data(status, "disk"), spec.MinDisk+1))
	one.leave("c", lifecycle.Release)
	small.Set(pod("d", lifecycle.Run))
	small.await("d", lifecycle.Failed, "that of such a machine at most")
}
