package machine_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// twoReviewing returns nodes that look at their Leases and tags all the time.
func twoReviewing(t *testing.T, options ...func(*machine.Config)) (registry *testenv.Registry, one, two *node) {
	t.Parallel()
	registry = testenv.NewRegistry(t)
	options = append(options, withRegistry(t, registry), func(c *machine.Config) { c.ReviewEvery = 50 * time.Millisecond })
	return registry, newNode(t, options...), newNode(t, options...)
}

func older(in *spec.Intent)        { in.Spec.Loss = spec.RestoreOlder }
func declaredLost(in *spec.Intent) { in.Spec.Loss = spec.DeclareLost }

// awaitHolder waits until the only Lease gives its name to the pod, on this node.
func (n *node) awaitHolder(uid string) {
	n.Helper()
	testenv.Eventually(n, func() error {
		leases := n.cluster.Leases()
		if len(leases) != 1 || leases[0].Entries[0].Node != n.config.Node || leases[0].Entries[0].Pod.UID != uid {
			return fmt.Errorf("the Leases are %+v", leases)
		}
		return nil
	})
}

func (n *node) awaitNoLease() {
	n.Helper()
	testenv.Eventually(n, func() error {
		if leases := n.cluster.Leases(); len(leases) > 0 {
			return fmt.Errorf("the Leases are %+v", leases)
		}
		return nil
	})
}

func (n *node) untag() { testenv.Must(n, n.config.Remote.Remove(n.Context(), "desk")) }

// loseRepository removes the tag and the manifest of the given snapshot.
func (n *node) loseRepository(snapshot string) {
	n.untag()
	testenv.Must(n, crane.Delete(strings.Replace(snapshot, ":hibernate@", "@", 1)))
}

// hibernateTwice returns the guest's memory and the references of both snapshots. The second has the disk "newer".
func (n *node) hibernateTwice(uid string) (memory, first, second string) {
	memory = n.run(uid)
	first = n.hibernate(uid).Snapshot
	n.resume(uid, memory)
	testenv.Must(n, os.WriteFile(n.disk(uid), []byte("newer"), 0o600))
	return memory, first, n.hibernate(uid).Snapshot
}

func TestLostLeasesComeBackWithTheVMThatRuns(t *testing.T) {
	_, one, two := twoReviewing(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Keep)
	one.stop()
	two.resume("b", memory)
	two.stop()
	one.cluster.LoseLeases()

	// The node that has kept an ancestor is back first.
	testenv.Must(t, one.start())
	one.Sweep(nil)
	one.awaitHolder("a")
	testenv.Must(t, two.start())
	two.resume("b", memory)
	two.awaitHolder("b")
	one.awaitEmpty()

	one.cluster.LoseLeases()
	two.restart()
	two.resume("b", memory)
	two.awaitHolder("b")
}

func TestOfTwoGuestsThatRunUnderOneNameNeitherOverwritesTheOther(t *testing.T) {
	_, one, two := twoNodes(t)
	first := one.run("a")
	one.cluster.LoseLeases()
	second := two.run("b")
	status := two.hibernate("b")
	one.Set(pod("a", lifecycle.Hibernate))
	one.await("a", lifecycle.Failed, "has the VM name")
	one.awaitEvent("Superseded")
	if !strings.Contains(one.kept(), "desk__lost-") || first == second {
		t.Errorf("the node keeps %q", one.kept())
	}
	testenv.Must(t, os.RemoveAll(two.data(status, "")))
	two.resume("b", second)
}

func TestASnapshotThatWasRunPastNeedsAWordOnceTheNewestIsLost(t *testing.T) {
	registry, one, two := twoReviewing(t)
	memory := one.run("a")
	one.hibernate("a")
	one.resume("a", memory)
	registry.Break(testenv.Status(503))
	one.Set(pod("a", lifecycle.Hibernate))
	testenv.Must(t, os.RemoveAll(one.data(one.await("a", lifecycle.Hibernating, "503"), "")))
	registry.Break(nil)
	one.await("a", lifecycle.Failed, "replace the pod")
	one.leave("a", lifecycle.Delete)
	one.awaitEmpty()

	two.Set(pod("b", lifecycle.Run))
	two.await("b", lifecycle.Creating, "desk is lost; the pod waits")
	if two.run("b", older) != memory {
		t.Error("the older snapshot was not restored")
	}
	two.leave("b", lifecycle.Delete)
	two.awaitNoLease()
}

func TestARegistryThatGoesBackInTimeRollsNoVMBack(t *testing.T) {
	for _, want := range []lifecycle.Want{lifecycle.Hibernate, lifecycle.Keep} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			_, one, _ := twoReviewing(t)
			memory, first, _ := one.hibernateTwice("a")
			if want == lifecycle.Keep {
				one.leave("a", want)
			}
			testenv.Must(t, crane.Tag(first, "hibernate"))
			tag := one.config.Remote.Reference("desk")
			testenv.Eventually(t, func() error {
				if digest, err := crane.Digest(tag); err != nil || tag+"@"+digest == first {
					return errors.Join(errors.New("the tag names the older snapshot"), err)
				}
				return nil
			})
			one.awaitEvent("SnapshotMissing")
			one.leave("a", lifecycle.Keep)
			one.resume("b", memory)
			one.wantDisk("b", []byte("newer"))
		})
	}
}

func TestTheClusterRemembersASnapshotThatNoNodeHas(t *testing.T) {
	_, one, two := twoNodes(t)
	memory, first, second := one.hibernateTwice("a")
	one.leave("a", lifecycle.Release)
	one.awaitEmpty()

	// While the registry has the newest manifest, the tag does not count.
	testenv.Must(t, crane.Tag(first, "hibernate"))
	if two.hibernate("b").Snapshot != second || two.count("TagOverruled") != 1 {
		t.Error("the tag was followed, or no one was told")
	}
	two.leave("b", lifecycle.Release)
	two.awaitEmpty()

	one.loseRepository(second)
	two.Set(pod("c", lifecycle.Run))
	two.await("c", lifecycle.Creating, "was only in the registry, which no longer has it")
	testenv.Must(t, crane.Tag(first, "hibernate"))
	two.await("c", lifecycle.Creating, "the older snapshot of")
	if two.run("c", older) != memory {
		t.Error("the older snapshot was not restored")
	}
	two.awaitEvent("StateGivenUp")
}

func TestAPodThatDeclaresADamagedSnapshotLostStartsBlank(t *testing.T) {
	registry, one, two := twoNodes(t)
	memory := one.run("a")
	one.work("a", mib)
	one.leave("a", lifecycle.Release)
	one.awaitEmpty()
	testenv.Flip(t, registry.Largest(), 5000)
	if two.run("b", declaredLost) == memory {
		t.Error("a damaged snapshot woke")
	}
	two.leave("b", lifecycle.Delete)
	two.awaitUntagged()
}

func TestAWakeSaysThatItHasOverruledTheTag(t *testing.T) {
	_, one, two := twoNodes(t)
	memory := one.run("a")
	first := one.hibernate("a").Snapshot
	one.leave("a", lifecycle.Release)
	two.resume("b", memory)
	two.leave("b", lifecycle.Release)
	one.resume("c", memory)
	testenv.Must(t, os.WriteFile(one.disk("c"), []byte("newer"), 0o600))
	one.hibernate("c")

	testenv.Must(t, crane.Tag(first, "hibernate"))
	one.resume("c", memory)
	one.wantDisk("c", []byte("newer"))
	one.awaitEvent("TagOverruled")
	// That snapshot is two moves old, and stands in the way of no push.
	one.hibernate("c")
}

func TestAPodHasTheNameBeforeItInheritsAnything(t *testing.T) {
	_, one, two := twoNodes(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Release)
	one.awaitEmpty()
	rival := func(in *spec.Intent) { in.Pod.Name = "rival" }
	one.Set(pod("b", lifecycle.Hibernate))
	two.Set(pod("c", lifecycle.Run, rival))
	var winner string
	testenv.Eventually(t, func() error {
		b, _ := one.Status("b")
		c, _ := two.Status("c")
		winner = map[bool]string{true: "b", false: "c"}[c.Reason == lifecycle.NameInUse]
		if (b.Reason == lifecycle.NameInUse) == (c.Reason == lifecycle.NameInUse) {
			return fmt.Errorf("one of them must be refused: %+v and %+v", b, c)
		}
		return nil
	})
	if one.count("Inherited")+two.count("Inherited") > 1 {
		t.Error("both have inherited")
	}
	if winner == "b" {
		one.resume("b", memory)
		one.leave("b", lifecycle.Delete)
		if two.run("c", rival) == memory {
			t.Error("the deleted VM is back")
		}
		return
	}
	two.leave("c", lifecycle.Keep, rival)
	if one.run("b") != memory {
		t.Error("the guest lost its memory")
	}
}

func TestAReplacementPodThatHibernatesHasTheName(t *testing.T) {
	_, one, two := twoReviewing(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Keep)
	two.hibernate("b")
	two.awaitHolder("b")
	testenv.Value(one.Remove(t.Context(), "desk", true))(t)
	one.awaitEmpty()
	testenv.Value(one.config.Remote.Lookup(t.Context(), "desk", ""))(t)
	two.resume("b", memory)
}

func TestAReturningNodeRevivesNoVMThatWasDeletedElsewhere(t *testing.T) {
	for name, givenUp := range map[string]bool{"continued": false, "given up": true} {
		t.Run(name, func(t *testing.T) {
			_, one, two := twoReviewing(t)
			memory := one.run("a")
			if !givenUp {
				one.leave("a", lifecycle.Keep)
			}
			one.stop()
			one.cluster.DeletePod(pod("a", lifecycle.Keep).Pod)
			if (two.run("b", declaredLost) == memory) == givenUp {
				t.Fatal("the second pod has the wrong guest")
			}
			two.leave("b", lifecycle.Delete)
			two.awaitEmpty()

			testenv.Must(t, one.start())
			one.Sweep(nil)
			if one.run("c") == memory {
				t.Error("the deleted VM is back")
			}
			one.leave("c", lifecycle.Delete)
			one.awaitNoLease()
			if givenUp != strings.Contains(one.kept(), "desk__lost-") {
				t.Errorf("the node keeps %q", one.kept())
			}
		})
	}
}

// lockstep holds each request that would move a tag until two have come.
func lockstep() testenv.Fault {
	var arrived atomic.Int32
	both := make(chan struct{})
	return func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPut || !strings.Contains(r.URL.Path, "/manifests/") {
			return false
		}
		if arrived.Add(1) == 2 {
			close(both)
		}
		select {
		case <-both:
		case <-r.Context().Done():
		}
		return false
	}
}

func TestTwoNamespacesThatPushOneNameAtOnceGetTwoTags(t *testing.T) {
	registry, one, two := twoNodes(t)
	ours, theirs := one.run("a"), two.run("b", inOtherNamespace)
	registry.Break(lockstep())
	one.Set(pod("a", lifecycle.Release))
	two.Set(pod("b", lifecycle.Release, inOtherNamespace))
	one.awaitEmpty()
	two.awaitEmpty()
	if two.run("c") != ours || one.run("d", inOtherNamespace) != theirs {
		t.Error("one VM has overwritten the other")
	}
}

func controlledBy(controller, uid string) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Spec.Controller, in.Spec.Owner = controller, uid }
}

func TestAPodContinuesTheVMOfTheSameTopLevelController(t *testing.T) {
	onFakeClock(t, func(n *node) {
		first := controlledBy("ReplicaSet/web-1", "1")
		memory := n.run("a", first)
		n.leave("a", lifecycle.Keep, first)

		// The record names the first ReplicaSet, as if that had had no Deployment then.
		for replicaSet, deployment := range map[string]string{"web-1": "web", "web-2": "web", "web-3": "web", "other-1": "other"} {
			n.cluster.AddController("team", "ReplicaSet/"+replicaSet, "Deployment/"+deployment)
		}
		for uid, replicaSet := range []string{"web-2", "web-3"} {
			of := controlledBy("ReplicaSet/"+replicaSet, "uid-of-ReplicaSet/"+replicaSet)
			if n.run(fmt.Sprint(uid), of) != memory {
				n.Fatal("the guest lost its memory")
			}
			n.leave(fmt.Sprint(uid), lifecycle.Keep, of)
		}
		n.Set(pod("stranger", lifecycle.Run, controlledBy("ReplicaSet/other-1", "uid-of-ReplicaSet/other-1")))
		n.await("stranger", lifecycle.Failed, `belongs to "Deployment/web"`)
	})
}

func TestOnlyACocoonSetTakesItsVMAlongWithItsTag(t *testing.T) {
	for _, want := range []lifecycle.Want{lifecycle.Keep, lifecycle.Release} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			_, one, two := twoReviewing(t)
			set := controlledBy("CocoonSet/seat", one.cluster.AddSet("team", "seat"))
			memory := one.run("a", set)
			one.leave("a", want, set)
			one.untag()
			if two.run("b", set) != memory {
				t.Fatal("a lost tag cost a VM whose set is still there")
			}
			two.leave("b", want, set)
			if want == lifecycle.Release {
				two.awaitEmpty()
			}
			two.cluster.DeleteSet("team", "seat")
			two.untag()
			two.awaitEmpty()
			two.awaitNoLease()
			two.awaitUntagged()
		})
	}
	t.Run("a new set at once", func(t *testing.T) {
		_, one, _ := twoNodes(t)
		for kind, continues := range map[string]bool{"CocoonSet": false, "StatefulSet": true} {
			first, second := controlledBy(kind+"/seat", "first"), controlledBy(kind+"/seat", "second")
			memory := one.run("a"+kind, first)
			one.leave("a"+kind, lifecycle.Keep, first)
			one.untag()
			if (one.run("b"+kind, second) == memory) != continues {
				t.Errorf("a new %s has the wrong guest", kind)
			}
			one.leave("b"+kind, lifecycle.Delete, second)
		}
	})
}

func TestADeletedSetGetsItsLastSnapshotAndNotItsTagBack(t *testing.T) {
	_, one, two := twoNodes(t)
	set := controlledBy("CocoonSet/seat", "deleted")
	memory := one.run("a", set)
	one.Set(pod("a", lifecycle.Hibernate, set))
	one.await("a", lifecycle.Hibernated, "")
	one.awaitAnnounced()
	one.untag()
	one.leave("a", lifecycle.Release, set, archived)
	one.awaitEmpty()
	one.awaitNoLease()
	one.awaitUntagged()
	if two.run("heir", from(spec.Source{Template: "desk"})) != memory {
		t.Error("the last snapshot is missing")
	}
}

func (n *node) awaitAnnounced() {
	n.Helper()
	testenv.Eventually(n, func() error {
		if n.cluster.Leases()[0].Entries[0].Snapshot == "" {
			return errors.New("the Lease names no snapshot")
		}
		return nil
	})
}

func TestANodeThatGoesBackInTimeRollsNoVMBack(t *testing.T) {
	for _, want := range []lifecycle.Want{lifecycle.Hibernate, lifecycle.Run} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			_, one, _ := twoReviewing(t)
			memory, backup := one.run("a"), filepath.Join(t.TempDir(), "vms")
			one.hibernate("a")
			one.stop()
			testenv.Must(t, errors.Join(os.CopyFS(backup, os.DirFS(one.config.Dir)), one.start()))
			one.resume("a", memory)
			testenv.Must(t, os.WriteFile(one.disk("a"), []byte("newer"), 0o600))
			one.hibernate("a")
			one.awaitAnnounced()
			one.stop()
			testenv.Must(t, errors.Join(os.RemoveAll(one.config.Dir), os.Rename(backup, one.config.Dir), one.start()))

			one.Set(pod("a", want))
			one.awaitEvent("Superseded")
			one.resume("a", memory)
			one.wantDisk("a", []byte("newer"))
		})
	}
}

func TestDiscardingTheRecordRemovesTheCopyOnEveryNode(t *testing.T) {
	_, one, two := twoReviewing(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Keep)
	two.hibernate("b")
	recorded := func() ownership.Recorded { return testenv.Value(ownership.AllRecorded(t.Context(), one.cluster))(t)[0] }
	testenv.Refused(t, recorded().CheckUnused(t.Context(), one.cluster), "team/desk", two.config.Node)
	two.leave("b", lifecycle.Keep)

	testenv.Eventually(t, func() error { return recorded().Discard(t.Context(), one.cluster) })
	one.awaitEmpty()
	one.awaitNoLease()
	if one.run("c") == memory {
		t.Error("the discarded VM is back")
	}
}
