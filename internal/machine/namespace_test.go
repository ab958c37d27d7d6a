package machine_test

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/testenv"
	"github.com/torpor/torpor/snapshot"
)

// forgetNamespaceUID makes the records what a release without namespace UIDs has stored.
func (n *node) forgetNamespaceUID() {
	for _, path := range testenv.Value(filepath.Glob(filepath.Join(n.config.Dir, "*", "record.json")))(n) {
		text := regexp.MustCompile(`"namespaceUid": "[^"]*",`).ReplaceAll(testenv.Value(os.ReadFile(path))(n), nil)
		testenv.Must(n, os.WriteFile(path, text, 0o600))
	}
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
			two.awaitAbsent(snapshot.HibernateTag, "desk")
		})
	}
}

func TestAnEarlierNamespacesOnlyCopyIsKeptAndCanBeHandedOver(t *testing.T) {
	for _, dated := range []bool{false, true} {
		onFakeClock(t, func(n *node) {
			earlier := n.run("a")
			n.leave("a", lifecycle.Keep)
			if n.stop(); dated {
				n.forgetNamespaceUID()
				n.cluster.LoseLeases()
			}
			time.Sleep(time.Second)
			namespace := n.cluster.RenewNamespace("team")
			testenv.Must(n, n.start())
			n.Sweep(nil)

			n.Set(pod("fork", lifecycle.Run, named("fork"), from(machine.Source{Parent: "desk"})))
			n.await("fork", lifecycle.Failed, "belongs to an earlier namespace")
			n.leave("fork", lifecycle.Delete, named("fork"))
			if n.run("b") == earlier {
				n.Fatal("the pod has the earlier tenant's memory")
			}
			n.restart()
			n.Sweep([]string{"b"})
			n.leave("b", lifecycle.Delete)
			time.Sleep(48 * time.Hour)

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
		n.forgetNamespaceUID()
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
	namespace, clone := one.cluster.RenewNamespace("team"), from(machine.Source{Template: "desk"})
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
		n.Set(pod("stale", lifecycle.Run, func(in *machine.Intent) { in.Spec.Created = time.Now().Add(-time.Second) }))
		n.await("stale", lifecycle.Creating, "has been deleted")
	})
}
