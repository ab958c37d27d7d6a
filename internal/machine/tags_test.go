package machine_test

import (
	"errors"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

func archived(in *spec.Intent)  { in.Spec.Archive = true }
func restoring(in *spec.Intent) { in.Spec.MustRestore = true }

func (n *node) awaitUntagged() {
	n.Helper()
	testenv.Eventually(n, func() error {
		if _, err := n.config.Remote.Lookup(n.Context(), "desk", ""); !errors.Is(err, snapshot.ErrAbsent) {
			return errors.Join(errors.New("the tag is still there"), err)
		}
		return nil
	})
}

func TestALastSnapshotOutlastsAnOutageItsPodAndTheDaemon(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	one.hibernate("a")
	one.resume("a", id)
	testenv.Must(t, os.WriteFile(one.disk("a"), []byte("last"), 0o600))
	registry.Break(testenv.Status(http.StatusBadGateway))
	one.Set(pod("a", lifecycle.Delete, archived))
	if status := one.await("a", lifecycle.Hibernating, "502"); status.Gone {
		t.Error("the pod may go")
	}
	one.restart()
	one.wantMetric("cocoon_vk_startup_resume_total", "delete", 1)
	one.Sweep(nil)
	registry.Break(nil)
	one.awaitEmpty()

	if two.run("heir", from(spec.Source{Template: "desk"})) != id || two.run("b") == id {
		t.Error("the last snapshot is missing, or a later pod of the name woke from it")
	}
	two.wantDisk("heir", []byte("last"))

	// Whoever cannot wait withdraws the policy.
	registry.Break(testenv.Status(http.StatusBadGateway))
	two.Set(pod("b", lifecycle.Delete, archived))
	two.await("b", lifecycle.Hibernating, "502")
	two.Set(pod("b", lifecycle.Delete))
	two.until("b", "given up", func(s machine.Status, _ bool) bool {
		return s.Reason == lifecycle.Registry && strings.Contains(s.Message, "removing")
	})
	registry.Break(nil)
	two.leave("b", lifecycle.Delete)
}

func TestALastSnapshotReplacesNoTemplateAndNothingOfOthers(t *testing.T) {
	_, one, two := twoNodes(t)
	published := one.run("a")
	one.publish("desk")
	one.leave("a", lifecycle.Delete)
	id := one.run("b", inOtherNamespace)
	one.leave("b", lifecycle.Delete, inOtherNamespace, archived)
	if two.run("first", from(spec.Source{Template: "desk"})) != published || two.run("second", from(spec.Source{Template: "desk__others"}), inOtherNamespace) != id {
		t.Error("the template was replaced, or the last snapshot is not beside it")
	}

	foreign, named := testenv.PushCocoonSnapshot(t, one.config.Remote.At(snapshot.LatestTag).Reference("old")), func(in *spec.Intent) { in.Spec.Name = "old" }
	one.run("c", named)
	one.leave("c", lifecycle.Delete, named, archived)
	foreign.WantUnchanged()
}

func TestASnapshotOfVKCocoonIsNeitherReplacedNorBootedOver(t *testing.T) {
	_, one, two := twoNodes(t)
	id := one.run("a")
	one.cluster.LoseLeases()
	foreign := testenv.PushCocoonSnapshot(t, one.config.Remote.Reference("desk"))
	for _, want := range []lifecycle.Want{lifecycle.Run, lifecycle.Hibernate} {
		two.Set(pod("b", want))
		two.await("b", lifecycle.Failed, "only a vk-cocoon node can resume")
	}
	two.leave("b", lifecycle.Delete)
	two.awaitEmpty()
	one.Set(pod("a", lifecycle.Hibernate))
	one.await("a", lifecycle.Hibernating, "vk-cocoon's format")
	one.resume("a", id)
	one.leave("a", lifecycle.Delete)
	foreign.WantUnchanged()
}

func TestNamespacesThatMeetOnlyInTheRegistryBothHibernate(t *testing.T) {
	_, one, two := twoNodes(t)
	ours, theirs := one.run("a"), two.run("b", inOtherNamespace)
	one.leave("a", lifecycle.Release)
	two.leave("b", lifecycle.Release, inOtherNamespace)
	if one.run("c", inOtherNamespace) != theirs || two.run("d") != ours || two.count("NameShared") != 1 {
		t.Error("a VM was lost or mistaken, or no one was told")
	}
	// Once the plain name is free, the other is still found.
	two.leave("d", lifecycle.Delete)
	one.leave("c", lifecycle.Release, inOtherNamespace)
	if two.run("e", inOtherNamespace) != theirs {
		t.Error("the VM was lost")
	}
}

func TestNoNamespaceCanOccupyAnothersOperatorName(t *testing.T) {
	_, one, two := twoNodes(t)
	named := func(in *spec.Intent) { in.Spec.Name = "vk-team-desk" }
	one.run("squatter", named, inOtherNamespace)
	one.leave("squatter", lifecycle.Release, named, inOtherNamespace)
	two.run("owner", named)
	two.Set(pod("owner", lifecycle.Hibernate, named))
	if at := two.await("owner", lifecycle.Hibernated, "").Snapshot; !strings.Contains(at, "/vk-team-desk:hibernate@") {
		t.Errorf("the snapshot is at %s", at)
	}
	testenv.Refused(t, spec.CheckName("vk-team-desk__team"), "only the node")
}

// keepingTags answers as Distribution 2.8 does, also for a tag that does not exist.
func keepingTags(w http.ResponseWriter, r *http.Request) bool {
	return r.Method == http.MethodDelete && !strings.Contains(r.URL.Path, "sha256:") && testenv.Status(http.StatusBadRequest)(w, r)
}

func TestARegistryThatKeepsTagsIsNamedAndHelped(t *testing.T) {
	registry, one, two := twoNodes(t)
	id := one.run("a")
	one.leave("a", lifecycle.Release)
	two.run("b", restoring)
	two.leave("b", lifecycle.Release)
	if two.count("RegistryKeepsTags") > 0 {
		t.Error("a registry that deletes by tag is said not to")
	}

	registry.Break(keepingTags)
	if one.run("c", restoring) != id {
		t.Error("the guest lost its memory")
	}
	one.awaitUntagged()
	if one.count("RegistryKeepsTags") != 1 {
		t.Error("no one was told")
	}
}

func TestOnlyThePolicyDestroyCostsAnOrphan(t *testing.T) {
	for policy, kept := range map[machine.OrphanPolicy]bool{machine.AlertOrphans: true, machine.KeepOrphans: true, machine.DestroyOrphans: false} {
		onFakeClock(t, func(n *node) {
			released := func(in *spec.Intent) { in.Pod.Name, in.Spec.Name = "released", "released" }
			orphan, hibernated := n.run("a"), n.run("b", released)
			n.leave("b", lifecycle.Keep, released)
			n.restart()
			n.Sweep(nil)
			time.Sleep(time.Minute)
			n.wantMetric("cocoon_vk_orphan_vm_total", "", 1)
			if (n.run("c") == orphan) != kept || n.run("d", released) != hibernated {
				n.Errorf("under %s, the wrong VMs are kept", policy)
			}
		}, func(c *machine.Config) { c.Orphans = policy })
	}
}

func TestADeletionDoesNotWaitForEverForItsLastSnapshot(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a")
		n.stop()
		n.config.Remote = testenv.Value(snapshot.OpenRemote("registry.invalid/unused", snapshot.Options{}))(n)
		testenv.Must(n, n.start())
		n.host.Fail("Save", errBroken)
		n.Set(pod("a", lifecycle.Delete, archived))
		n.await("a", lifecycle.Hibernating, errBroken.Error())
		n.awaitEmpty()
		if n.count("NotArchived") != 1 {
			n.Error("no one was told")
		}
	})
}

func TestGivingUpOneLastSnapshotDoesNotCostTheNextPodItsOwn(t *testing.T) {
	var full atomic.Bool
	onFakeClock(t, func(n *node) {
		memory := n.run("a")
		n.hibernate("a")
		n.stop()
		n.config.Remote = testenv.Value(snapshot.OpenRemote("127.0.0.1:1/unreachable", snapshot.Options{}))(n)
		testenv.Must(n, n.start())

		// The pod is deleted between the restore and the resume. Its guest is still its snapshot, which outlasts the deletion.
		deletePod := func() {
			n.meddle.Store(nil)
			full.Store(true)
			n.Set(pod("a", lifecycle.Delete, archived))
		}
		n.meddle.Store(&deletePod)
		n.Set(pod("a", lifecycle.Run))
		n.until("a", "without its last snapshot", func(machine.Status, bool) bool { return n.count("NotArchived") == 1 })
		full.Store(false)

		n.resume("b", memory)
		n.Set(pod("b", lifecycle.Delete, archived))
		n.await("b", lifecycle.Hibernating, string(lifecycle.Archive))
	}, func(c *machine.Config) {
		c.Reserve = func(path string, size int64) error {
			if full.Load() {
				return syscall.ENOSPC
			}
			return sparse.Reserve(path, size)
		}
	})
}

func TestALastSnapshotOutlastsTheDeletionOfItsTwinByDigest(t *testing.T) {
	registry, one, two := twoNodes(t)
	registry.Break(keepingTags)
	id := one.run("a")
	one.leave("a", lifecycle.Release, archived)
	testenv.Must(t, one.config.Remote.Remove(t.Context(), "desk"))
	if two.run("heir", from(spec.Source{Template: "desk"})) != id {
		t.Error("the clone lacks the last snapshot's memory")
	}
}
