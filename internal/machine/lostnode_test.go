package machine_test

import (
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

// declareLost does what an administrator and Kubernetes do to a node that has the pod a.
func (n *node) declareLost() {
	n.cluster.DeletePod(pod("a", lifecycle.Run).Pod)
	n.cluster.SetOutOfService(n.config.Node, true)
}

// moveTagAs puts another snapshot under the VM's tag, of which the Lease knows nothing. Its time is that long from now.
func (n *node) moveTagAs(writer string, later time.Duration) {
	remote := n.config.Remote
	before := testenv.Value(remote.Lookup(n.Context(), "desk", ""))(n)
	label := snapshot.Label{ID: snapshot.NewID(), Writer: writer, Created: time.Now().Add(later), Machine: before.Machine}
	testenv.Value(remote.Derive(n.Context(), "desk", before, "desk", label, snapshot.Lineage{Writer: writer}))(n)
}

func TestAfterALostNodeACheckpointFromBeforeANewImageGetsThatImageAgain(t *testing.T) {
	registry := withMemoryRegistry(t)
	onFakeClock(t, func(lost *node) {
		hourly, upgraded := scheduled(time.Hour, 2), func(in *spec.Intent) { in.Spec.Image = "desktop:2" }
		memory := lost.run("a", hourly)
		lost.wantTaken(61*time.Minute, 1, 1)
		lost.run("a", hourly, upgraded)
		lost.stop()
		lost.declareLost()

		n := newNode(lost.T, registry)
		if n.run("b", hourly, upgraded) != memory {
			n.Error("the guest has lost its memory")
		}
		n.until("b", "upgraded", func(s machine.Status, _ bool) bool { return s.Container(guest.Main).Root.Reference == "desktop:2" })
	}, registry)
}

func TestAPodDoesWithoutANodeThatWasLostDuringARollback(t *testing.T) {
	registry := withMemoryRegistry(t)
	onFakeClock(t, func(lost *node) {
		memory := lost.run("a")
		id := lost.hibernate("a").ID
		lost.awaitAnnounced()
		lost.stop()
		// The rollback has moved the tag, and the Lease still names the snapshot before.
		lost.moveTagAs(id, time.Second)
		lost.cluster.DeletePod(pod("a", lifecycle.Run).Pod)

		n, daily := newNode(lost.T, registry), scheduled(24*time.Hour, 7)
		n.Set(pod("b", lifecycle.Run, daily))
		n.await("b", lifecycle.Creating, "the pod waits for it")
		lost.cluster.SetOutOfService(lost.config.Node, true)
		if n.run("b", daily) != memory {
			n.Error("the guest has lost its memory")
		}
		n.awaitEvent("NodeLost")
	}, registry)
}

// A hibernated VM stands in for the volume, since both have the same kind of Lease and tag.
func TestAPushedVolumeIsTakenFromALostNodeOnlyIfItsTagIsAheadOfItsLease(t *testing.T) {
	for later, taken := range map[time.Duration]bool{0: false, -time.Hour: false, time.Second: true} {
		onFakeClock(t, func(n *node) {
			n.run("a")
			id := n.hibernate("a").ID
			n.awaitAnnounced()
			n.stop()
			if later != 0 {
				n.moveTagAs(id, later)
			}
			owner := ownership.Owner{
				Name: spec.Name{Namespace: "team", VM: "desk"}, Cluster: n.cluster, Remote: func(spec.Intent) *snapshot.Remote { return n.config.Remote },
				Events: events.NewRecorder("desk", slog.New(slog.DiscardHandler), func(spec.Pod, events.Event) {}),
			}
			read := func() ownership.Slot {
				return testenv.Value(ownership.ReadVolume(n.Context(), n.cluster, owner.Name))(n)
			}
			before, tagged := read(), ownership.LookUpTag(n.Context(), n.config.Remote, "desk")
			testenv.Must(n, owner.GoBack(n.Context(), pod("b", lifecycle.Run), before, tagged))
			want := before.Snapshot
			if taken {
				want = tagged.ID
			}
			if after := read(); after.Released != taken || after.Snapshot != want {
				n.Errorf("with a tag that is %s later, the entry is %+v", later, after.Entry)
			}
		}, withMemoryRegistry(t))
	}
}

func TestAPushThatIsUnderWayWhenItsNodeIsDeclaredLostMovesNoTag(t *testing.T) {
	var uploads atomic.Pointer[chan struct{}]
	registry := withMemoryRegistry(t, func(r *http.Request) {
		if open := uploads.Load(); open != nil && strings.Contains(r.URL.Path, "/blobs/uploads/") {
			<-*open
		}
	})
	onFakeClock(t, func(lost *node) {
		tagged := func() string { return testenv.Value(lost.config.Remote.Lookup(t.Context(), "desk", ""))(lost).ID }
		memory := lost.run("a")
		lost.hibernate("a")
		lost.resume("a", memory)
		before, open := tagged(), make(chan struct{})
		uploads.Store(&open)
		lost.Set(pod("a", lifecycle.Hibernate))
		lost.await("a", lifecycle.Hibernating, "pushing")
		synctest.Wait()
		lost.declareLost()

		n := newNode(lost.T, registry)
		n.Set(pod("b", lifecycle.Hibernate, scheduled(time.Hour, 2)))
		n.awaitEvent("NodeLost")
		n.stop()
		close(open)
		lost.awaitEvent("Superseded")
		if after := tagged(); after != before {
			n.Errorf("the tag has gone from %s to %s", before, after)
		}
	}, registry)
}

func TestALateTagOfALostNodeHoldsNoPodUp(t *testing.T) {
	registry := withMemoryRegistry(t)
	onFakeClock(t, func(lost *node) {
		memory := lost.run("a")
		id := lost.hibernate("a").ID
		lost.resume("a", memory)
		lost.stop()
		lost.killVM()
		lost.declareLost()

		second := newNode(lost.T, registry)
		second.Set(pod("b", lifecycle.Hibernate, scheduled(time.Hour, 2)))
		second.awaitEvent("NodeLost")
		second.stop()
		second.cluster.DeletePod(pod("b", lifecycle.Run).Pod)

		lost.moveTagAs(id, time.Second)
		testenv.Must(lost, lost.start())
		lost.Sweep(nil)
		lost.awaitEvent("Superseded")
		time.Sleep(5 * lost.config.ReviewEvery) // The node tidies its Leases.

		third := newNode(lost.T, registry)
		if third.run("c") != memory {
			third.Error("the guest has lost its memory")
		}
		third.awaitEvent("TagOverruled")
	}, registry, reviewing)
}
