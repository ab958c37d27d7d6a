package machine_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
)

// from is a pod of its own name that starts from a source.
func from(source spec.Source) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Pod.Name, in.Spec.Name, in.Spec.From = in.Pod.UID, in.Pod.UID, source }
}

var ofDesk = from(spec.Source{Parent: "desk"})

func (n *node) count(reason string) (count int) {
	n.change(func() {
		for _, event := range n.events {
			if event == reason {
				count++
			}
		}
	})
	return count
}

func (n *node) disk(uid string) string {
	status, _ := n.Status(uid)
	return n.data(status, "disk")
}

func (n *node) shelved() []string {
	return testenv.Value(filepath.Glob(filepath.Join(n.config.Dir, "../templates/*")))(n)
}

func TestABurstOfChildrenCostsOnePauseAndNoneMissesAWrite(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("parent")
		for child := range 3 {
			n.Set(pod(fmt.Sprint("child", child), lifecycle.Run, ofDesk))
			time.Sleep(time.Duration(1+4*child) * 50 * time.Millisecond)
		}
		for child := range 3 {
			if n.run(fmt.Sprint("child", child), ofDesk) != id {
				n.Error("a child lacks its parent's memory")
			}
		}
		if n.count("Copied") != 1 {
			n.Errorf("the parent was paused %d times", n.count("Copied"))
		}

		testenv.Must(n, os.WriteFile(n.disk("parent"), []byte("later"), 0o600))
		n.run("late", ofDesk)
		n.wantDisk("late", []byte("later"))
		n.wantDisk("child0", []byte("desktop:1"))
		time.Sleep(time.Minute)
		if len(n.shelved()) > 0 {
			n.Errorf("the copies stay: %q", n.shelved())
		}
		n.wantMetric("cocoon_vk_postclone_total", "linux", 0) // The failures come first.
		n.wantMetric("cocoon_vk_vm_table_size", "team", 5)

		// Each hibernates into a file of its own.
		n.restart()
		for _, child := range []string{"child0", "child1"} {
			n.Set(pod(child, lifecycle.Hibernate, ofDesk))
			n.await(child, lifecycle.Hibernated, "")
			if n.run(child, ofDesk) != id {
				n.Error("a child lost its memory")
			}
		}
	})
}

func TestACopyThatFailsIsTheChildsProblem(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("parent")
		n.host.Fail("Save", errBroken)
		n.Set(pod("child", lifecycle.Run, ofDesk))
		n.await("child", lifecycle.Creating, errBroken.Error())
		n.resume("parent", id)
		n.host.Fail("Save", nil)
		n.host.Fail("Restore", errBroken)
		time.Sleep(time.Minute)
		pauses := n.count("Copied")
		time.Sleep(time.Hour)
		if n.count("Copied") != pauses {
			n.Error("each retry of the child pauses its parent")
		}

		n.restart()
		n.host.Fail("Restore", nil)
		n.host.Fail("Agent", errBroken)
		n.Set(pod("child", lifecycle.Run, ofDesk))
		n.await("child", lifecycle.Creating, "neither ready nor hibernated")
		n.host.Fail("Agent", nil)
		n.resume("parent", id)
		if n.run("child", ofDesk) != id {
			n.Error("the child lacks its parent's memory")
		}
		n.leave("parent", lifecycle.Delete)
		n.Set(pod("child", lifecycle.Delete, ofDesk))
		n.awaitEmpty()
	})
}

// silentOnDesk is a cluster that cannot read the Lease of the VM desk while silent is true.
type silentOnDesk struct {
	ownership.Cluster
	silent *atomic.Bool
}

func (c silentOnDesk) ReadLease(ctx context.Context, namespace, name string) (ownership.Lease, error) {
	if name == "desk" && c.silent.Load() {
		return ownership.Lease{}, errBroken
	}
	return c.Cluster.ReadLease(ctx, namespace, name)
}

func TestNoForkIsMadeFromAnOutdatedCopyOfItsParent(t *testing.T) {
	registry := withMemoryRegistry(t)
	var silent atomic.Bool
	onFakeClock(t, func(one *node) {
		one.run("a")
		one.leave("a", lifecycle.Keep)
		two := newNode(one.T, registry)
		two.run("b")

		silent.Store(true)
		one.Set(pod("child", lifecycle.Run, ofDesk))
		one.await("child", lifecycle.Creating, errBroken.Error())
		two.leave("b", lifecycle.Delete)
		silent.Store(false)
		one.await("child", lifecycle.Creating, "this node's copy of it is outdated")
		one.stays("child", lifecycle.Creating, time.Minute)

		// The name has a VM again.
		if memory := one.run("c"); one.run("child", ofDesk) != memory {
			one.Error("the child lacks its parent's memory")
		}
	}, registry, func(c *machine.Config) { c.Cluster = silentOnDesk{c.Cluster, &silent} })
}

func TestNoTemplateIsMadeFromAnOutdatedCopy(t *testing.T) {
	registry := withMemoryRegistry(t)
	var silent atomic.Bool
	onFakeClock(t, func(one *node) {
		publish := func() error {
			return one.Template(one.Context(), "desk", machine.Publication{}, func(string) error { return nil })
		}
		one.run("a")
		silent.Store(true)
		testenv.Must(one, publish())
		silent.Store(false)
		one.leave("a", lifecycle.Keep)
		testenv.Must(one, publish())

		newNode(one.T, registry).run("b")
		testenv.Refused(one, publish(), "this node's copy of it is outdated")
		silent.Store(true)
		testenv.Refused(one, publish(), errBroken.Error())
	}, registry, func(c *machine.Config) { c.Cluster = silentOnDesk{c.Cluster, &silent} })
}

func TestAForkFromTheRegistryThatNeverRanGoesWithItsPodUnlessItHibernated(t *testing.T) {
	for name, wants := range map[string][]lifecycle.Want{
		"deleted":           {lifecycle.Run},
		"made hibernated":   {lifecycle.Hibernate, lifecycle.Run},
		"hibernated before": {lifecycle.Run, lifecycle.Hibernate, lifecycle.Run},
	} {
		t.Run(name, func(t *testing.T) {
			registry := withMemoryRegistry(t)
			onFakeClock(t, func(one *node) {
				one.run("parent")
				one.hibernate("parent")
				two := newNode(one.T, registry)
				two.host.Fail("Restore", errBroken)
				for _, want := range wants {
					two.Set(pod("child", want, ofDesk))
					if want == lifecycle.Run {
						two.await("child", lifecycle.Creating, errBroken.Error())
					} else {
						two.await("child", lifecycle.Hibernated, "")
						synctest.Wait()
					}
				}
				two.restart()
				two.leave("child", lifecycle.Delete, ofDesk)
				two.awaitEmpty()

				_, err := two.config.Remote.Lookup(two.Context(), "child", "")
				lease := testenv.Value(two.cluster.ReadLease(two.Context(), "team", "child"))(two)
				kept := slices.Contains(wants, lifecycle.Hibernate)
				if errors.Is(err, snapshot.ErrAbsent) == kept || len(lease.Entries) > 0 != kept {
					two.Errorf("the tag gives %v, and the Lease is %+v", err, lease)
				}
			}, registry)
		})
	}
}

func TestACopyIsNotReadyUntilItHasItsOwnIdentity(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("parent")
		n.hibernate("parent")
		n.host.Fail("Agent", errBroken)
		n.Set(pod("child", lifecycle.Run, ofDesk))
		time.Sleep(time.Hour)
		n.restart()
		n.Set(pod("child", lifecycle.Run, ofDesk))
		n.await("child", lifecycle.Creating, "its own identity")
		n.host.Fail("Agent", nil)
		n.await("child", lifecycle.Ready, "")
	})
}

func TestASystemWithoutAnAgentLendsOnlyItsDisk(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.boot = image.Kernel })
		n.host.Fail("Agent", errors.New("there is none"))
		id := n.run("parent")
		testenv.Must(n, os.WriteFile(n.disk("parent"), []byte("written"), 0o600))
		if n.run("child", ofDesk, func(in *spec.Intent) { in.Spec.Size.CPUs = 2 }) == id || n.count("DiskOnly") != 1 {
			n.Error("the child has its parent's memory, or does not say that it has not")
		}
		n.wantDisk("child", []byte("written"))
	})
}

func (n *node) export(to string) {
	n.Helper()
	testenv.Must(n, n.Template(n.Context(), "desk", machine.Publication{}, func(dir string) error { return os.CopyFS(to, os.DirFS(dir)) }))
}

func TestACloneFromADirectoryStaysWithinWhatIsAllowed(t *testing.T) {
	allowed, outside := t.TempDir(), t.TempDir()
	onFakeClock(t, func(n *node) {
		id := n.run("source")
		n.export(filepath.Join(outside, "base"))
		spoil := func(name, file string, with func(path string) error) {
			n.export(filepath.Join(allowed, name))
			path := filepath.Join(allowed, name, file)
			testenv.Must(n, errors.Join(os.RemoveAll(path), with(path)))
		}
		spoil("linked", "disk", func(path string) error { return os.Symlink(filepath.Join(outside, "base", "disk"), path) })
		spoil("piped", "disk", func(path string) error { return syscall.Mkfifo(path, 0o600) })
		spoil("short", "disk", func(path string) error { return os.WriteFile(path, nil, 0o600) })
		spoil("theirs", "memory-ranges", func(path string) error { return os.WriteFile(path, nil, 0o600) })
		testenv.Must(n, os.Symlink(filepath.Join(outside, "base"), filepath.Join(allowed, "away")))
		testenv.Must(n, os.CopyFS(filepath.Join(allowed, "private"), os.DirFS(n.data(n.hibernate("source"), ""))))

		for dir, says := range map[string]string{
			outside + "/base": "--clone-dirs", allowed + "-too/base": "--clone-dirs", allowed + "/away": "escapes", allowed + "/linked": "escapes", allowed + "/absent": "no such file",
			allowed + "/piped": "not a plain file", allowed + "/short": "0 bytes instead", allowed + "/theirs": "vk-cocoon's format", allowed + "/private": "another namespace's",
		} {
			n.Set(pod("clone", lifecycle.Run, from(spec.Source{Dir: dir}), inOtherNamespace))
			n.until("clone", "refused with "+says, func(s machine.Status, _ bool) bool { return strings.Contains(s.Message, says) && !s.Live })
		}
		n.export(filepath.Join(allowed, "base"))
		if n.run("clone", from(spec.Source{Dir: allowed + "/base"}), inOtherNamespace) != id {
			n.Error("the clone lacks the template's memory")
		}
		n.wantMetric("cocoon_vk_clone_from_dir_total", "ok", 1)
	}, func(c *machine.Config) { c.CloneDirs = []string{allowed} })
}

func TestAStoredTemplateAndAStoredCopyOpen(t *testing.T) {
	fixtures := testenv.Value(filepath.Abs("testdata"))(t)
	onFakeClock(t, func(n *node) {
		if n.run("clone", from(spec.Source{Dir: filepath.Join(fixtures, "template-v2")}), inOtherNamespace) != "FICDMKAM4YDZD4BZVOAJMO6X5C" {
			n.Error("the clone lacks the template's memory")
		}
		n.Set(pod("uid-of-child", lifecycle.Run))
		if status := n.await("uid-of-child", lifecycle.Ready, ""); status.Restarts() != 0 || n.metric("cocoon_vk_vm_table_size", "team") != 1 {
			n.Errorf("%+v", status)
		}
	}, func(c *machine.Config) {
		c.CloneDirs = []string{fixtures}
		testenv.Must(t, os.CopyFS(c.Dir, os.DirFS("testdata/v2-copy")))
	})
}

func (n *node) publish(name string) {
	n.Helper()
	testenv.Must(n, n.Template(n.Context(), "desk", machine.Publication{}, func(dir string) error {
		_, err := n.config.Remote.At(snapshot.LatestTag).Push(n.Context(), name, dir, snapshot.Lineage{})
		return err
	}))
}

func TestATemplateIsPulledOnceUnlessThatIsForced(t *testing.T) {
	registry, one, two := twoNodes(t)
	testenv.Refused(t, one.Template(t.Context(), "desk", machine.Publication{}, nil), "has no such VM")
	id := one.run("source")
	one.publish("base")
	clones := []string{"a", "b", "c"}
	for _, uid := range clones {
		two.Set(pod(uid, lifecycle.Run, from(spec.Source{Template: "base"})))
	}
	for _, uid := range clones {
		two.await(uid, lifecycle.Ready, "")
	}
	two.wantMetric("cocoon_vk_snapshot_pull_total", "ok", 1)
	if two.run("forced", from(spec.Source{Template: "base", Refetch: true})) != id {
		t.Error("the clone lacks the template's memory")
	}
	two.wantMetric("cocoon_vk_snapshot_pull_total", "ok", 2)

	// The node's copy is no leave to read it.
	registry.Break(func(w http.ResponseWriter, r *http.Request) bool {
		return strings.Contains(r.URL.Path, "/base/") && testenv.Status(http.StatusForbidden)(w, r)
	})
	two.Set(pod("denied", lifecycle.Run, from(spec.Source{Template: "base"})))
	two.await("denied", lifecycle.Creating, "403")

	foreign := testenv.PushCocoonSnapshot(t, one.config.Remote.At("v1").Reference("theirs"))
	for template, says := range map[string]string{"theirs:v1": "vk-cocoon's format", "https://example.com/disk.qcow2": "needs the mode run"} {
		two.Set(pod("denied", lifecycle.Run, from(spec.Source{Template: template})))
		two.await("denied", lifecycle.Failed, says)
	}
	foreign.WantUnchanged()
	if left := slices.DeleteFunc(one.shelved(), func(path string) bool { return !strings.Contains(path, "scratch") }); len(left) > 1 {
		t.Errorf("publishing left %q", left)
	}
}

func TestACloneThatIsCutShortLeavesNoWayToOthersFiles(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("parent")
		n.host.Fail("Restore", errBroken)
		n.Set(pod("child", lifecycle.Run, ofDesk))
		n.await("child", lifecycle.Creating, errBroken.Error())
		n.change(func() { n.boot = image.Kernel })
		n.run("child", from(spec.Source{}))
		if kernel, _ := os.ReadFile(n.config.Boot.Kernel); string(kernel) != "kernel" {
			n.Errorf("the node's kernel is now %q", kernel)
		}
	})
}

func TestChildrenThatCannotStartHoldNoCopies(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("parent")
		n.Set(pod("refused", lifecycle.Run, ofDesk, withOtherImage))
		n.await("refused", lifecycle.Failed, "must name too")
		n.run("child", ofDesk)
		time.Sleep(time.Minute)
		if len(n.shelved()) > 0 || n.count("Copied") != 1 {
			n.Errorf("after %d pauses, %q stay", n.count("Copied"), n.shelved())
		}
		n.run("stranger", inOtherNamespace)
		testenv.Refused(n, n.Template(n.Context(), "desk", machine.Publication{}, nil), "fits several")
		testenv.Must(n, n.Template(n.Context(), "others/desk", machine.Publication{}, func(string) error { return nil }))
	})
}
