package machine_test

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/v1/empty"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// asReleased makes the node's records, and the cluster's Leases, what the oldest release has stored.
func (n *node) asReleased() {
	n.Helper()
	newer := regexp.MustCompile(`,\s*"(namespaceUid|reserved|saves)": ("[^"]*"|\w+)`)
	for _, path := range testenv.Value(filepath.Glob(filepath.Join(n.config.Dir, "*", "record.json")))(n) {
		text := testenv.Value(os.ReadFile(path))(n)
		older := newer.ReplaceAll(text, nil)
		if !bytes.Contains(text, []byte("namespaceUid")) || bytes.Contains(older, []byte("namespaceUid")) {
			n.Fatalf("the record has changed its form:\n%s", text)
		}
		testenv.Must(n, os.WriteFile(path, older, 0o600))
	}
	for _, lease := range n.cluster.Leases() {
		e := lease.Entries[0]
		lease.Entries, lease.Created = []ownership.Entry{{Node: e.Node, Machine: e.Machine, Pod: e.Pod, Owner: e.Owner, Snapshot: e.Snapshot}}, time.Now()
		testenv.Value(n.cluster.WriteLease(n.Context(), lease))(n)
	}
}

func TestAnOrphanWithNoNamespaceUIDIsNotDatedByItsSave(t *testing.T) {
	_, one, two := twoNodes(t)
	one.cluster.RenewNamespace("team")
	earlier := one.run("a")
	one.stop()
	one.asReleased()
	one.cluster.RenewNamespace("team")
	testenv.Must(t, one.start())
	one.Sweep(nil)
	one.until("a", "pushed", func(s machine.Status, _ bool) bool { return s.Gone })
	for _, uid := range []string{"b", "c"} {
		if two.run(uid) == earlier {
			t.Fatal("the pod has the earlier tenant's memory")
		}
		two.leave(uid, lifecycle.Delete)
		one.cluster.LoseLeases()
	}
}

func TestAMachineWithNoNamespaceUIDAndNoFilesStaysItsNamespaces(t *testing.T) {
	_, one, two := twoReviewing(t)
	one.cluster.RenewNamespace("team")
	memory := one.run("a")
	one.leave("a", lifecycle.Release)
	one.awaitEmpty()
	two.hibernate("b")
	two.stop()
	two.asReleased()
	testenv.Must(t, two.start())
	two.Sweep(nil)
	two.awaitEmpty()
	one.resume("c", memory)
	one.hibernate("c")
	if one.count("NameShared") > 0 || len(one.cluster.Leases()[0].Entries) != 1 {
		t.Errorf("the Lease is %+v", one.cluster.Leases())
	}
}

func TestANodeThatOnlyKeepsACopyLeavesALeaseOfVersion1ToOlderNodes(t *testing.T) {
	_, withRemote := inMemory(t)
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		n.leave("a", lifecycle.Keep)
		n.stop()
		n.asReleased()
		testenv.Must(n, n.start())
		n.Sweep(nil)
		time.Sleep(time.Hour)
		if n.cluster.Leases()[0].Created.IsZero() {
			n.Error("the Lease was rewritten")
		}
		n.resume("b", memory)
	}, withRemote, func(c *machine.Config) { c.ReviewEvery = time.Minute })
}

func TestAHandOverFindsAnOnlyCopyBehindAnothersKeptVM(t *testing.T) {
	onFakeClock(t, func(n *node) {
		first, earliest := n.cluster.RenewNamespace("team"), n.run("a")
		n.leave("a", lifecycle.Keep)
		n.cluster.RenewNamespace("team")
		n.run("b")
		n.leave("b", lifecycle.Keep)
		n.cluster.GrantHandOver(n.cluster.RenewNamespace("team"), first.UID)
		n.resume("c", earliest)
	})
}

func TestAPodThatGivesUpHandedStateBootsOnlyOnceTheLeaseSaysSo(t *testing.T) {
	registry := withMemoryRegistry(t)
	var refusing atomic.Bool
	onFakeClock(t, func(one *node) {
		memory := one.run("a")
		one.hibernate("a")
		one.resume("a", memory)
		one.stop()
		one.Sweep(nil)
		namespace := one.cluster.RenewNamespace("team")
		one.cluster.GrantHandOver(namespace, "")

		two := newNode(one.T, registry, func(c *machine.Config) { c.Cluster = readOnly{c.Cluster, &refusing} })
		refusing.Store(true)
		two.Set(pod("b", lifecycle.Run, declaredLost))
		// No time would pass if the claim were retried without a pause.
		time.Sleep(time.Minute)
		two.await("b", lifecycle.Creating, errBroken.Error())
		refusing.Store(false)
		two.await("b", lifecycle.Ready, "")
		if entries := two.cluster.Leases()[0].Entries; len(entries) != 1 || entries[0].NamespaceUID != namespace.UID || two.count("StateGivenUp") != 1 {
			two.Errorf("after %d warnings, the Lease has %+v", two.count("StateGivenUp"), entries)
		}
	}, registry)
}

func TestALaterNamespaceStartsBlankUntilItIsHandedTheState(t *testing.T) {
	for name, leave := range map[string]func(*node){
		"kept on the node": func(n *node) { n.leave("a", lifecycle.Keep) },
		"in the registry":  func(n *node) { n.leave("a", lifecycle.Release); n.awaitEmpty() },
		"in a rebuilt cluster": func(n *node) {
			n.leave("a", lifecycle.Release)
			n.awaitEmpty()
			n.cluster.LoseLeases()
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, one, two := twoNodes(t)
			earlier := one.run("a")
			tagged := one.hibernate("a").Snapshot
			leave(one)
			namespace := one.cluster.RenewNamespace("team")

			one.Set(pod("b", lifecycle.Run, restoring))
			one.await("b", lifecycle.Failed, "hand-over-"+namespace.UID)
			own := one.run("b")
			if own == earlier || one.count("EarlierNamespace") != 1 {
				t.Fatal("the pod has the earlier tenant's memory, or was not told")
			}
			one.leave("b", lifecycle.Release)
			two.resume("c", own)
			two.leave("c", lifecycle.Delete)
			tag := one.config.Remote.Reference("desk")
			if tag+"@"+testenv.Value(crane.Digest(tag))(t) != tagged {
				t.Error("the earlier state was touched")
			}

			one.cluster.GrantHandOver(namespace, "another namespace")
			if two.run("d") == earlier {
				t.Fatal("a hand-over of other state has counted")
			}
			two.leave("d", lifecycle.Delete)
			one.cluster.GrantHandOver(namespace, "")
			one.resume("e", earlier)
			one.leave("e", lifecycle.Release)
			two.resume("f", earlier)
			two.leave("f", lifecycle.Delete)
			two.awaitUntagged()
		})
	}
}

func TestAnEarlierNamespacesUnreadableTagHoldsUpNoLaterPod(t *testing.T) {
	_, one, two := twoNodes(t)
	earlier := one.run("a")
	one.leave("a", lifecycle.Keep)
	one.cluster.RenewNamespace("team")
	testenv.Must(t, crane.Push(empty.Image, one.config.Remote.Reference("desk")))
	if two.run("b") == earlier || two.count("EarlierNamespace") != 1 {
		t.Error("the pod has the earlier tenant's memory, or was not told")
	}
}

func TestAnEarlierNamespacesOnlyCopyIsKeptAndCanBeHandedOver(t *testing.T) {
	for _, dated := range []bool{false, true} {
		onFakeClock(t, func(n *node) {
			earlier := n.run("a")
			n.leave("a", lifecycle.Keep)
			n.stop()
			if dated {
				n.asReleased()
				n.cluster.LoseLeases()
			}
			time.Sleep(time.Second)
			namespace := n.cluster.RenewNamespace("team")
			testenv.Must(n, n.start())
			n.Sweep(nil)

			n.Set(pod("fork", lifecycle.Run, named("fork"), from(spec.Source{Parent: "desk"})))
			n.await("fork", lifecycle.Failed, "belongs to an earlier namespace")
			n.leave("fork", lifecycle.Delete, named("fork"))
			if n.run("b") == earlier {
				n.Fatal("the pod has the earlier tenant's memory")
			}
			n.restart()
			n.Sweep([]string{"b"})
			n.leave("b", lifecycle.Delete)
			time.Sleep(3 * time.Hour)

			n.cluster.GrantHandOver(namespace, "")
			n.resume("c", earlier)
			n.leave("c", lifecycle.Delete)
			n.awaitEmpty()
			n.awaitNoLease()
		}, func(c *machine.Config) { c.ReviewEvery, c.KeepUnclaimed = time.Hour, time.Hour })
	}
}

func TestStateWithNoNamespaceUIDBelongsToANamespaceThatIsOlder(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.cluster.RenewNamespace("team")
		memory := n.run("a")
		n.leave("a", lifecycle.Keep)
		n.stop()
		n.asReleased()
		n.cluster.LoseLeases()
		testenv.Must(n, n.start())
		n.Sweep(nil)
		n.resume("b", memory)
	})
}

func TestALaterNamespaceNeitherClonesNorReplacesALastSnapshot(t *testing.T) {
	_, one, _ := twoNodes(t)
	earlier := one.run("a")
	one.leave("a", lifecycle.Delete, archived)
	namespace, clone := one.cluster.RenewNamespace("team"), from(spec.Source{Template: "desk"})
	one.run("b")
	one.leave("b", lifecycle.Delete, archived)
	one.Set(pod("c", lifecycle.Run, clone))
	one.await("c", lifecycle.Failed, "belongs to an earlier namespace")
	one.leave("c", lifecycle.Delete)

	one.cluster.GrantHandOver(namespace, "")
	if one.run("d", clone) != earlier {
		t.Error("the earlier namespace's last snapshot was replaced")
	}
}

func TestAPodOfADeletedNamespaceGetsNothingOfTheNext(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.cluster.RenewNamespace("team")
		n.Set(pod("stale", lifecycle.Run, func(in *spec.Intent) { in.Spec.Created = time.Now().Add(-time.Second) }))
		n.await("stale", lifecycle.Creating, "has been deleted")
	})
}
