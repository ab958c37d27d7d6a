package machine_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// ownedBy limits the state to the life of the CocoonSet box with the given UID.
func ownedBy(uid string) func(*spec.Intent) {
	return func(in *spec.Intent) {
		in.Spec.Owner, in.Spec.Controller = uid, "CocoonSet/box"
		in.Spec.Lifetime = spec.Lifetime{Controller: spec.Controller{APIVersion: "torpor.test/v1", Name: in.Spec.Controller, UID: uid}, EndReason: "Expired"}
	}
}

func reviewing(c *machine.Config) { c.ReviewEvery = time.Minute }

// wantState lets time pass, and checks whether the cluster and the registry have the VM.
func (n *node) wantState(after time.Duration, has bool) {
	n.Helper()
	time.Sleep(after)
	leases, tag := n.cluster.Leases(), ownership.LookUpTag(n.Context(), n.config.Remote, "desk")
	if (len(leases) > 0) != has || tag.Readable() != has {
		n.Fatalf("want state %t: the Leases are %+v, and the tag gives %v", has, leases, tag.Err)
	}
	if !has {
		n.awaitEmpty()
	}
}

func TestStateEndsWithItsController(t *testing.T) {
	ends := map[string]func(*node){
		"deleted":  func(n *node) { n.cluster.DeleteSet("team", "box") },
		"replaced": func(n *node) { n.cluster.AddSet("team", "box") },
		"expired":  func(n *node) { n.cluster.SetReason("team", "box", "Expired") },
	}
	for how, end := range ends {
		for when, test := range map[string]func(n *node, owned func(*spec.Intent)){
			"running": func(n *node, owned func(*spec.Intent)) {
				end(n)
				n.leave("a", lifecycle.Keep, owned)
				n.wantEvents("AddressConfirmed", "ControllerEnded")
				n.wantState(time.Second, false)
			},
			"hibernated": func(n *node, owned func(*spec.Intent)) {
				n.Set(pod("a", lifecycle.Hibernate, owned))
				n.await("a", lifecycle.Hibernated, "")
				end(n)
				n.wantState(time.Hour, true)
				n.leave("a", lifecycle.Keep, owned)
				n.wantState(time.Second, false)
			},
			"without a pod, through a restart": func(n *node, owned func(*spec.Intent)) {
				n.leave("a", lifecycle.Keep, owned)
				n.restart()
				n.Sweep(nil)
				n.wantState(time.Hour, true)
				n.wantMetric("torpor_vms", "suspended", 1)
				n.wantMetric("torpor_vms", "unclaimed", 0)
				end(n)
				n.wantState(2*time.Minute, false)
			},
			"only in the registry": func(n *node, owned func(*spec.Intent)) {
				n.leave("a", lifecycle.Release, owned)
				n.wantState(time.Hour, true)
				n.awaitEmpty()
				end(n)
				n.wantState(12*time.Minute, false)
			},
			"on a node that is gone": func(n *node, owned func(*spec.Intent)) {
				n.leave("a", lifecycle.Keep, owned)
				n.stop()
				end(n)
				other := newNode(n.T, func(c *machine.Config) { c.Remote = n.config.Remote })
				for range 2 {
					testenv.Must(n, other.manager.(*machine.Manager).CollectFor(n.Context(), n.cluster.Leases()[0], func(node string) bool { return node == n.config.Node }))
				}
				other.wantState(0, false)
				testenv.Must(n, n.start())
				n.Sweep(nil)
				n.wantState(2*time.Minute, false)
			},
		} {
			t.Run(how+" "+when, func(t *testing.T) {
				onFakeClock(t, func(n *node) {
					owned := ownedBy(n.cluster.AddSet("team", "box"))
					n.run("a", owned)
					test(n, owned)
				}, withMemoryRegistry(t), reviewing)
			})
		}
	}
}

func TestANewControllerOfTheSameNameNeverGetsTheOldOnesMemory(t *testing.T) {
	for _, elsewhere := range []bool{false, true} {
		for _, loseLeases := range []bool{false, true} {
			registry := withMemoryRegistry(t)
			onFakeClock(t, func(first *node) {
				old := ownedBy(first.cluster.AddSet("team", "box"))
				memory := first.run("a", old)
				first.leave("a", lifecycle.Keep, old)
				n := first
				if elsewhere {
					first.stop()
					n = newNode(first.T, registry, reviewing)
				}
				if loseLeases {
					n.cluster.LoseLeases()
				}
				renewed := ownedBy(n.cluster.AddSet("team", "box"))
				own := n.run("b", renewed)
				n.leave("b", lifecycle.Keep, renewed)
				// A pod of the old controller is late.
				n.Set(pod("c", lifecycle.Run, old))
				n.await("c", lifecycle.Failed, "belongs to")
				n.leave("c", lifecycle.Keep, old)
				if own == memory || n.run("d", renewed) != own {
					n.Error("the new controller has the old memory, or has lost its own")
				}
			}, registry, reviewing)
		}
	}
}

// unsure is a cluster that cannot say what has become of a controller.
type unsure struct{ ownership.Cluster }

func (unsure) LifetimeOver(context.Context, string, spec.Lifetime) (bool, error) {
	return false, errBroken
}

func TestAnErrorIsNotTheEndOfAController(t *testing.T) {
	onFakeClock(t, func(n *node) {
		owned := ownedBy(n.cluster.AddSet("team", "box"))
		memory := n.run("a", owned)
		n.wantEvents("ControllerUnknown", "AddressConfirmed")
		n.cluster.DeleteSet("team", "box")
		n.leave("a", lifecycle.Keep, owned)
		n.wantState(2*time.Hour, true)
		n.Set(pod("b", lifecycle.Run, ownedBy("another")))
		n.await("b", lifecycle.Creating, errBroken.Error())
		n.leave("b", lifecycle.Keep)
		if n.run("c", owned) != memory {
			n.Error("the guest has lost its memory")
		}
	}, withMemoryRegistry(t), reviewing, func(c *machine.Config) { c.Cluster = unsure{c.Cluster} })
}

func TestALifetimeFollowsEditsOfThePod(t *testing.T) {
	for _, limitedInTheEnd := range []bool{false, true} {
		onFakeClock(t, func(n *node) {
			before, after := ownedBy(n.cluster.AddSet("team", "box")), func(*spec.Intent) {}
			if limitedInTheEnd {
				before, after = after, before
			}
			n.run("a", before)
			n.cluster.DeleteSet("team", "box")
			n.leave("a", lifecycle.Keep, after)
			n.wantState(time.Hour, !limitedInTheEnd)
		}, withMemoryRegistry(t), reviewing)
	}
}

func TestARebuiltClusterHasEndedNoController(t *testing.T) {
	onFakeClock(t, func(n *node) {
		old := ownedBy(n.cluster.AddSet("team", "box"))
		memory := n.run("a", old)
		n.leave("a", lifecycle.Keep, old)
		n.stop()
		n.cluster.LoseLeases()
		n.cluster.RenewNamespace("kube-system")
		namespace, restored := n.cluster.RenewNamespace("team"), ownedBy(n.cluster.AddSet("team", "box"))
		testenv.Must(n, n.start())
		n.Sweep(nil)
		n.wantState(time.Hour, true)
		n.cluster.GrantHandOver(namespace, "")
		if n.run("b", restored) != memory {
			n.Error("the guest has lost its memory")
		}
		n.cluster.DeleteSet("team", "box")
		n.leave("b", lifecycle.Keep, restored)
		n.wantState(time.Hour, false)
	}, withMemoryRegistry(t), reviewing)
}

func TestAPodThatMustRestoreRescuesStateThatIsStillThere(t *testing.T) {
	for _, loseLeases := range []bool{false, true} {
		registry := withMemoryRegistry(t)
		onFakeClock(t, func(first *node) {
			old := ownedBy(first.cluster.AddSet("team", "box"))
			memory := first.run("a", old)
			first.leave("a", lifecycle.Keep, old)
			first.stop()
			n := newNode(first.T, registry, reviewing)
			if loseLeases {
				n.cluster.LoseLeases()
			}
			n.cluster.DeleteSet("team", "box")
			n.Set(pod("b", lifecycle.Run, ownedBy("ended-too"), restoring))
			n.await("b", lifecycle.Failed, "has ended")
			n.leave("b", lifecycle.Keep)
			if n.run("c", restoring) != memory {
				n.Error("the guest has lost its memory")
			}
			n.leave("c", lifecycle.Keep)
			n.wantState(time.Hour, true)
		}, registry, reviewing)
	}
}

// adopting is a cluster in which each pod's controller has the CocoonSet box above it, unless that UID is empty.
type adopting struct {
	ownership.Cluster
	uid *atomic.Value
}

func (a adopting) TopController(_ context.Context, _ string, own spec.Controller) (spec.Controller, error) {
	if uid := a.uid.Load().(string); uid != "" {
		own.Name, own.UID = "CocoonSet/box", uid
	}
	return own, nil
}

func TestALifetimeIsThatOfTheControllerWhichIsNowAtTheTop(t *testing.T) {
	for name, change := range map[string]func(*node) string{
		"adopted":                    func(n *node) string { return n.cluster.AddSet("team", "box") },
		"the one between is removed": func(*node) string { return "" },
	} {
		t.Run(name, func(t *testing.T) {
			var top atomic.Value
			onFakeClock(t, func(n *node) {
				top.Store(n.cluster.AddSet("team", "box"))
				n.run("a", ownedBy("between"))
				top.Store(change(n))
				n.leave("a", lifecycle.Keep, ownedBy("between"))
				n.wantState(time.Hour, true)
				n.cluster.DeleteSet("team", "box")
				n.wantState(time.Hour, false)
			}, withMemoryRegistry(t), reviewing, func(c *machine.Config) { c.Cluster = adopting{c.Cluster, &top} })
		})
	}
}

func TestAnAdoptionIsRecordedWhileTheGuestRuns(t *testing.T) {
	var top atomic.Value
	onFakeClock(t, func(n *node) {
		top.Store(n.cluster.AddSet("team", "box"))
		n.run("a", ownedBy("between"))
		top.Store(n.cluster.AddSet("team", "box"))
		time.Sleep(time.Hour)
		// The pod goes while the daemon is away.
		n.restart()
		n.Sweep(nil)
		n.wantState(time.Hour, true)
		n.cluster.DeleteSet("team", "box")
		n.wantState(time.Hour, false)
	}, withMemoryRegistry(t), reviewing, func(c *machine.Config) { c.Cluster = adopting{c.Cluster, &top} })
}
