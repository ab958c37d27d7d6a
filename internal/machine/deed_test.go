package machine_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/testenv"
)

// These are the cases in which something durable is lost, which the simulation leaves out.

// oneDeed is that of the only VM name. No pod is ever in the way.
type oneDeed struct {
	mu     sync.Mutex
	deed   machine.Deed
	writes int
}

func (o *oneDeed) Occupied(context.Context, machine.Pod) (bool, error) { return false, nil }

func (o *oneDeed) Read(context.Context, string, string) (machine.Deed, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.deed, nil
}

func (o *oneDeed) Swap(_ context.Context, _, _ string, old, next machine.Deed) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if old != o.deed {
		return errors.New("the deed has changed")
	}
	o.writes++
	if o.deed, o.deed.Version = next, fmt.Sprint(o.writes); next.Machine == "" {
		o.deed = machine.Deed{}
	}
	return nil
}

func (o *oneDeed) await(t *testing.T, node, uid string) (d machine.Deed) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if d, _ = o.Read(t.Context(), "", ""); d.Node != node || d.Pod.UID != uid {
			return fmt.Errorf("the deed is %+v", d)
		}
		return nil
	})
	return d
}

func twoDeeded(t *testing.T) (deeds *oneDeed, registry *testenv.Registry, one, two *node) {
	t.Parallel()
	deeds, registry = new(oneDeed), testenv.NewRegistry(t)
	named := func(name string) *node {
		return newNode(t, withRegistry(t, registry), func(c *machine.Config) { c.Node, c.Deeds, c.ReviewEvery = name, deeds, 50*time.Millisecond })
	}
	return deeds, registry, named("one"), named("two")
}

func older(in *machine.Intent) { in.Spec.Loss = machine.RestoreOlder }

func TestLostDeedsComeBackWithTheVMThatRuns(t *testing.T) {
	deeds, _, one, two := twoDeeded(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Keep)
	one.stop()
	two.resume("b", memory)
	two.stop()
	testenv.Must(t, deeds.Swap(t.Context(), "", "", deeds.await(t, "two", "b"), machine.Deed{}))

	// The node that has kept an ancestor is back first.
	testenv.Must(t, one.start())
	one.Sweep(nil)
	deeds.await(t, "one", "a")
	testenv.Must(t, two.start())
	two.resume("b", memory)
	held := deeds.await(t, "two", "b")
	one.awaitEmpty()

	testenv.Must(t, deeds.Swap(t.Context(), "", "", held, machine.Deed{}))
	two.restart()
	two.resume("b", memory)
	deeds.await(t, "two", "b")
}

func TestASnapshotThatWasRunPastNeedsAWordOnceTheNewestIsLost(t *testing.T) {
	deeds, registry, one, two := twoDeeded(t)
	memory := one.run("a")
	one.hibernate("a")
	one.resume("a", memory)
	registry.Break(testenv.Status(503))
	one.Set(pod("a", lifecycle.Hibernate))
	status := one.await("a", lifecycle.Hibernating, "503")
	testenv.Must(t, os.Remove(one.data(status, "snapshot.json")))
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
	deeds.await(t, "", "")
}

func TestARegistryThatGoesBackInTimeRollsNoVMBack(t *testing.T) {
	for _, want := range []lifecycle.Want{lifecycle.Hibernate, lifecycle.Keep} {
		t.Run(fmt.Sprint(want), func(t *testing.T) {
			_, _, one, _ := twoDeeded(t)
			memory, tag := one.run("a"), one.config.Remote.Reference("desk")
			first := one.hibernate("a").Snapshot
			one.resume("a", memory)
			testenv.Must(t, os.WriteFile(one.disk("a"), []byte("newer"), 0o600))
			one.hibernate("a")
			if want == lifecycle.Keep {
				one.leave("a", want)
			}
			testenv.Must(t, crane.Tag(first, "hibernate"))
			if want == lifecycle.Keep {
				one.resume("b", memory)
				one.wantDisk("b", []byte("newer"))
				return
			}
			testenv.Eventually(t, func() error {
				if digest, err := crane.Digest(tag); err != nil || tag+"@"+digest == first {
					return errors.Join(errors.New("the tag names the older snapshot"), err)
				}
				return nil
			})
		})
	}
}

func TestASuccessorThatHibernatesHasTheName(t *testing.T) {
	deeds, _, one, two := twoDeeded(t)
	memory := one.run("a")
	one.leave("a", lifecycle.Keep)
	two.hibernate("b")
	deeds.await(t, "one", "b")
	testenv.Value(one.Remove(t.Context(), "desk", true))(t)
	one.awaitEmpty()
	testenv.Value(one.config.Remote.Lookup(t.Context(), "desk", ""))(t)
	two.resume("b", memory)
}

func TestAReturningNodeRevivesNoVMThatWasDeletedElsewhere(t *testing.T) {
	_, _, one, two := twoDeeded(t)
	memory := one.run("a")
	status := one.hibernate("a")
	one.leave("a", lifecycle.Keep)
	one.stop()
	testenv.Must(t, os.RemoveAll(filepath.Dir(one.data(status, "disk"))))
	two.resume("b", memory)
	two.leave("b", lifecycle.Delete)
	two.awaitEmpty()

	testenv.Must(t, one.start())
	one.Sweep(nil)
	one.awaitEmpty()
	if one.run("c") == memory {
		t.Error("the deleted VM is back")
	}
}
