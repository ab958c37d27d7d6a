package machine_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/test/testenv"
)

const idleFor = 5 * time.Minute

func sleepy(in *spec.Intent) { in.Spec.SleepAfter = idleFor }

func childOfDesk(in *spec.Intent) {
	in.Pod.Name, in.Spec.Name, in.Spec.From.Parent = "child", "child", "desk"
}

func running(command ...string) *probe.Probe {
	return &probe.Probe{Check: probe.Check{Args: command}, Period: 10 * time.Second, Timeout: 9 * time.Second, Successes: 1, Failures: 3, Grace: time.Minute}
}

func readyIf(command ...string) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Spec.Probes.Readiness = running(command...) }
}

// sleeper runs the pod a, and returns its memory and its machine's id.
func (n *node) sleeper(edits ...func(*spec.Intent)) (memory, id string) {
	n.Helper()
	memory = n.run("a", append(edits, sleepy)...)
	status, _ := n.Status("a")
	return memory, status.ID
}

// wantAfter lets time pass, and checks that the pod a is then ready, and whether it sleeps.
func (n *node) wantAfter(wait time.Duration, asleep bool) machine.Status {
	n.Helper()
	time.Sleep(wait)
	synctest.Wait()
	status, _ := n.Status("a")
	if status.State != lifecycle.Ready || !status.Address.IsValid() || status.Sleep.Asleep != asleep || status.Snapshot != "" {
		n.Fatalf("after %s, want asleep %t: %+v", wait, asleep, status)
	}
	return status
}

func (n *node) wantAwakeWith(memory, id string) {
	n.Helper()
	n.wantAfter(time.Second, false)
	n.change(func() {
		if has, _ := n.host.Guest(n.macs[id]); has != memory {
			n.Errorf("the guest has the memory %q, want %s", has, memory)
		}
	})
}

func TestAGuestSleepsOnlyOnceNothingHasNeededItForItsTime(t *testing.T) {
	every := func(period time.Duration, do func()) {
		for range time.Hour / period {
			time.Sleep(period)
			do()
		}
	}
	for name, keepAwake := range map[string]func(n *node, id string){
		"traffic": func(n *node, id string) { every(idleFor-time.Second, func() { n.fakeTaps.Send(id) }) },
		"work":    func(n *node, _ string) { every(time.Minute, func() { n.host.Work(7 * time.Second) }) },
		"a session": func(n *node, _ string) {
			_, leave, err := n.Enter(n.Context(), "a")
			testenv.Must(n, err)
			time.Sleep(time.Hour)
			leave()
		},
		"a connection, through a restart": func(n *node, id string) {
			_, end := n.fakeTaps.Connect(id)
			time.Sleep(time.Hour)
			n.restart()
			n.run("a", sleepy)
			time.Sleep(time.Hour)
			end()
			n.fakeTaps.Send(id)
		},
		"not being ready": func(n *node, _ string) {
			n.change(func() { n.mute = true })
			time.Sleep(time.Hour)
			n.change(func() { n.mute = false })
			n.await("a", lifecycle.Ready, "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				_, id := n.sleeper()
				keepAwake(n, id)
				n.wantAfter(idleFor-time.Minute, false)
				n.wantMetric("torpor_sleeps_total", "slept", 0)
				// This is within an idle guest's share.
				n.host.Work(time.Second)
				n.wantAfter(2*time.Minute, true)
				if len(n.host.Dirs()) > 0 {
					n.Error("its hypervisor is left")
				}
			})
		})
	}
}

func TestAConnectionThatEndedUnseenKeepsNoGuestAwake(t *testing.T) {
	onFakeClock(t, func(n *node) {
		_, id := n.sleeper()
		_, end := n.fakeTaps.Connect(id)
		n.wantAfter(time.Hour, false)
		n.stop()
		end()
		testenv.Must(n, n.start())
		n.run("a", sleepy)
		n.wantAfter(idleFor+time.Minute, true)
	})
}

func TestAFloodWakesAGuestOnceAndItsPodNeverLooksDifferent(t *testing.T) {
	for _, boot := range []image.Boot{"", image.Kernel} {
		onFakeClock(t, func(n *node) {
			n.change(func() { n.boot = boot })
			memory, id := n.sleeper()
			before := n.wantAfter(0, false)
			wantSame := func(now machine.Status) {
				now.Sleep, now.Steady = before.Sleep, before.Steady
				if !reflect.DeepEqual(now, before) {
					n.Fatalf("the pod was %+v\nand is %+v", before, now)
				}
			}
			wantSame(n.wantAfter(time.Hour, true))
			n.wantMetric("torpor_vms_asleep", "", 1)
			for range 1000 {
				n.fakeTaps.Send(id)
				status, _ := n.Status("a")
				wantSame(status)
			}
			n.wantAwakeWith(memory, id)
			wantSame(n.wantAfter(0, false))
			n.wantEvents("AddressConfirmed", "Asleep", "Roused")
			n.wantMetric("torpor_wake_duration_seconds", "sleep", 1)
			n.wantMetric("cocoon_vk_wake_total", "ok", 0)
		})
	}
}

func TestAPacketAtAnyStepOfFallingAsleepFindsItsGuest(t *testing.T) {
	for step, slept := range map[string]float64{"holds the port": 0, "pads the queue": 0, "shuts the port": 1} {
		onFakeClock(t, func(n *node) {
			var id atomic.Pointer[string]
			sent := make(chan struct{})
			n.fakeTaps.Step = func(what string) error {
				if what == step {
					n.fakeTaps.Send(*id.Load())
					close(sent)
				}
				return nil
			}
			memory, own := n.sleeper()
			id.Store(&own)
			<-sent
			n.wantAwakeWith(memory, own)
			n.wantMetric("torpor_sleeps_total", "slept", slept)
			n.wantMetric("torpor_sleeps_total", "needed", 1-slept)
		})
	}
}

func TestAProbeThatFailsOnceAfterASleepIsOnlyOneFailure(t *testing.T) {
	onFakeClock(t, func(n *node) {
		_, id := n.sleeper(readyIf("true"))
		n.wantAfter(time.Hour, true)
		n.host.Fail("True", errors.New("not today"))
		n.fakeTaps.Send(id)
		n.wantAfter(19*time.Second, false)
		n.await("a", lifecycle.Creating, "readiness probe failed")
	})
}

func TestAGuestWithShortWakesStillGetsEachProbesVerdict(t *testing.T) {
	for name, c := range map[string]struct {
		set     func(*probe.Probe) probe.Set
		verdict string
	}{
		"readiness": {func(p *probe.Probe) probe.Set { return probe.Set{Readiness: p} }, "the readiness probe failed"},
		"liveness":  {func(p *probe.Probe) probe.Set { return probe.Set{Liveness: p} }, "stopped, because the liveness probe failed"},
		"liveness with a delay": {func(p *probe.Probe) probe.Set {
			p.InitialDelay = time.Minute
			return probe.Set{Liveness: p}
		}, "stopped, because the liveness probe failed"},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				edit := func(in *spec.Intent) { in.Spec.Probes, in.Spec.SleepAfter = c.set(running("true")), 2*time.Second }
				n.run("a", edit)
				id := n.wantAfter(2*time.Minute, true).ID
				n.host.Fail("True", errors.New("broken"))
				n.host.Fail("Terminate", errors.New("ignored"))
				n.fakeTaps.Send(id)
				n.await("a", lifecycle.Creating, c.verdict)
				n.wantMetric("torpor_sleeps_total", "slept", 1)
			})
		})
	}
}

func TestAnAccountSaysOnlyWhatHoldsOfSleep(t *testing.T) {
	onFakeClock(t, func(n *node) {
		want := func(line string) {
			n.Helper()
			synctest.Wait()
			var got string
			for _, e := range testenv.Value(n.Explain("a"))(n).Evidence {
				if e.Label == "Sleep" {
					got = e.Text
				}
			}
			if got != line {
				n.Errorf("%q, want %q", got, line)
			}
		}
		_, id := n.sleeper()
		want(fmt.Sprint("asleep, and the node answers for ", n.wantAfter(time.Hour, true).Address))
		n.fakeTaps.Send(id)
		n.host.Fail("True", errors.New("broken"))
		n.Set(pod("a", lifecycle.Run, sleepy, func(in *spec.Intent) {
			in.Spec.Probes.Liveness = running("true")
			in.Spec.Probes.Liveness.Failures = 1000
		}))
		n.wantAfter(time.Hour, false)
		want("awake, until it has been idle for 5m0s; last kept so by a probe that has not passed")
		n.host.Fail("True", nil)
		n.wantAfter(time.Minute, true)

		n.Set(pod("a", lifecycle.Run))
		n.wantAfter(time.Second, false)
		want("")
		n.Set(pod("a", lifecycle.Run, sleepy))
		want("awake, until it has been idle for 5m0s")
		n.Set(pod("a", lifecycle.Hibernate, sleepy))
		n.await("a", lifecycle.Hibernated, "")
		want("")
	})
}

func TestASlowProbeHidesNoWork(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.sleeper(readyIf("sleep", "5"))
		for range time.Hour / time.Second {
			time.Sleep(time.Second)
			n.host.Work(300 * time.Millisecond)
		}
		n.wantAfter(0, false)
		n.wantAfter(idleFor+time.Minute, true)
	})
}

func TestAGuestThatWokeBeforeTheClusterWasHeardStaysReady(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.token = time.Now().Add(time.Hour / 2) })
		_, id := n.sleeper(readyIf("sleep", "5"))
		n.wantAfter(time.Hour, true)
		n.restart()
		synctest.Wait()
		n.fakeTaps.Send(id)
		time.Sleep(time.Hour)
		n.Set(pod("a", lifecycle.Run, sleepy, readyIf("sleep", "5")))
		for range 20 {
			n.wantAfter(time.Second, false)
		}
	})
}

func TestASleeperThatIsCalledAndCannotWakeIsStillForked(t *testing.T) {
	for _, step := range []string{"holds the port", "hands over the tap"} {
		onFakeClock(t, func(n *node) {
			memory, _ := n.sleeper()
			n.wantAfter(time.Hour, true)
			n.stop()
			n.fakeTaps.Step = func(what string) error { return map[string]error{step: syscall.EIO}[what] }
			testenv.Must(n, n.start())
			n.Set(pod("a", lifecycle.Run, sleepy))
			refused := make(chan error)
			go func() {
				_, _, err := n.Enter(n.Context(), "a")
				refused <- err
			}()
			n.await("a", lifecycle.Creating, syscall.EIO.Error())
			if n.run("b", childOfDesk) != memory {
				n.Error("the child lacks its parent's memory")
			}
			testenv.Refused(n, <-refused, syscall.EIO.Error())
		})
	}
}

func TestAWakeFromSleepWaitsVisiblyForMemory(t *testing.T) {
	var free atomic.Int64
	onFakeClock(t, func(n *node) {
		memory, id := n.sleeper()
		n.wantAfter(time.Hour, true)
		n.run("b", named("other"))
		n.fakeTaps.Send(id)
		if s := n.wantAfter(5*time.Second, true).Sleep; s.Reason != lifecycle.HostMemory || !strings.Contains(s.Message, "has 0 B to spare") {
			n.Errorf("%+v", s)
		}
		_, _, err := n.Enter(n.Context(), "a")
		testenv.Refused(n, err, "sleeps, and has not woken", "0 B to spare")
		if status := n.await("a", lifecycle.Creating, "0 B to spare"); !status.Sleep.Asleep || !status.Address.IsValid() || len(n.host.Dirs()) != 1 {
			n.Errorf("%+v", status)
		}
		free.Store(1 << 30)
		time.Sleep(15 * time.Second)
		n.wantAwakeWith(memory, id)
	}, func(c *machine.Config) { c.FreeMemory = func() (int64, error) { return free.Load(), nil } })
}

func TestAGuestThatCannotBeSavedStaysReadyAndSleepsLater(t *testing.T) {
	for _, method := range []string{"ShareTap", "Pause", "Save"} {
		onFakeClock(t, func(n *node) {
			memory, id := n.sleeper()
			n.host.Fail(method, syscall.EIO)
			time.Sleep(time.Hour)
			n.wantAwakeWith(memory, id)
			n.wantEvents("AddressConfirmed", "HypervisorError")
			n.host.Fail(method, nil)
			n.wantAfter(time.Minute, true)
		})
	}
}

func TestASlowSaveThatNoOneWaitsForChangesNothing(t *testing.T) {
	onFakeClock(t, func(n *node) {
		paused := make(chan struct{})
		n.fakeTaps.Step = func(what string) error {
			if what == "pads the queue" {
				close(paused)
				time.Sleep(90 * time.Second)
			}
			return nil
		}
		n.sleeper()
		<-paused
		for range 89 {
			n.wantAfter(time.Second, false)
		}
		n.wantAfter(2*time.Second, true)
	})
}

func TestAPodIsNotReadyWhileItsWakeHangs(t *testing.T) {
	for _, step := range []string{"pads the queue", "hands over the tap"} {
		onFakeClock(t, func(n *node) {
			hangs, goOn := make(chan struct{}), make(chan struct{})
			n.fakeTaps.Step = func(what string) error {
				if what == step {
					close(hangs)
					<-goOn
				}
				return nil
			}
			memory, id := n.sleeper()
			time.Sleep(idleFor + time.Minute)
			n.fakeTaps.Send(id)
			<-hangs
			time.Sleep(14 * time.Second)
			before := n.changes.Load()
			time.Sleep(2 * time.Second)
			if status, _ := n.Status("a"); status.State != lifecycle.Creating || !strings.Contains(status.Message, "sleep") || n.changes.Load() == before {
				n.Errorf("while it %s, the pod is %+v, or no one was told", step, status)
			}
			close(goOn)
			n.wantAwakeWith(memory, id)
		})
	}
}

func TestNewsOfItsPodNeverRobsADeletedSleeperOfItsSignal(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.sleeper()
		n.wantAfter(time.Hour, true)
		n.host.Fail("Terminate", errors.New("ignored"))
		deleted := pod("a", lifecycle.Delete, sleepy, graceOf(time.Minute))
		n.meddle.Store(new(func() { n.Set(deleted) }))
		n.Set(deleted)
		time.Sleep(time.Minute)
		if len(n.host.Dirs()) != 1 {
			n.Error("the guest has not had its grace period")
		}
	})
}

func TestATokenThatExpiresInSleepIsNoReasonToBeUnreadyOrStayAwake(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.token = time.Now().Add(time.Hour) })
		_, id := n.sleeper()
		n.wantAfter(2*time.Hour, true)
		n.change(func() { n.supplyErr = errors.New("the cluster is away") })
		n.fakeTaps.Send(id)
		n.wantAfter(time.Minute, false)
		n.wantAfter(idleFor+time.Minute, true)
	})
}

func TestAFullDiskKeepsAGuestFromSleepingAndNeverFromWaking(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory, id := n.sleeper()
		empty := fillDisk(t, n.config.Dir)
		n.wantAfter(time.Hour, false)
		n.wantEvents("AddressConfirmed", "StorageError")
		empty()
		n.wantAfter(time.Minute, true)
		fillDisk(t, n.config.Dir)
		n.fakeTaps.Send(id)
		n.wantAwakeWith(memory, id)
	}, onSmallDisk(t, 128*mib))
}

func TestAPodThatAsksForLongerIsHeardWhileASaveFails(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.sleeper()
		n.host.Fail("Save", syscall.EIO)
		n.wantAfter(time.Hour, false)
		n.Set(pod("a", lifecycle.Run, func(in *spec.Intent) { in.Spec.SleepAfter = 3 * time.Hour }))
		synctest.Wait()
		n.host.Fail("Save", nil)
		n.wantAfter(time.Hour, false)
		n.wantAfter(2*time.Hour, true)
	})
}

// cutOff is a cluster that does not answer.
type cutOff struct{ ownership.Cluster }

func (cutOff) ReadLease(ctx context.Context, _, _ string) (ownership.Lease, error) {
	<-ctx.Done()
	return ownership.Lease{}, ctx.Err()
}

func TestAWakeFromSleepNeverWaitsForTheCluster(t *testing.T) {
	for _, heard := range []bool{false, true} {
		onFakeClock(t, func(n *node) {
			memory, id := n.sleeper()
			n.wantAfter(time.Hour, true)
			n.config.Cluster = cutOff{n.cluster}
			n.restart()
			if heard {
				n.Set(pod("a", lifecycle.Run, sleepy))
			}
			// A look at its Lease is under way.
			time.Sleep(n.config.ReviewEvery)
			n.fakeTaps.Send(id)
			synctest.Wait()
			n.change(func() {
				if has, _ := n.host.Guest(n.macs[id]); has != memory {
					n.Errorf("the guest has the memory %q", has)
				}
			})
		}, func(c *machine.Config) { c.ReviewEvery = 10 * time.Second })
	}
}

func TestAGuestIsAwakeToRenewALentAddress(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.fakeTaps.ExpireLeasesAt(time.Now().Add(time.Hour))
		n.sleeper()
		n.wantAfter(10*time.Minute, true)
		n.restart()
		n.Set(pod("a", lifecycle.Run, sleepy))
		n.wantAfter(13*time.Minute, true)
		n.wantAfter(time.Minute+time.Second, false)
		n.wantAfter(20*time.Minute, false)
		n.fakeTaps.ExpireLeasesAt(time.Now().Add(time.Hour))
		n.wantAfter(time.Minute, true)
	})
}

func TestAnAddressIsNotKeptBeyondItsLease(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.fakeTaps.ExpireLeasesAt(time.Now().Add(time.Hour))
		n.sleeper()
		n.wantAfter(10*time.Minute, true)
		n.host.Fail("Restore", errors.New("broken"))
		time.Sleep(51 * time.Minute)
		n.until("a", "without its address and its tap", func(s machine.Status, _ bool) (holds bool) {
			n.change(func() { holds = s.State == lifecycle.Creating && !s.Address.IsValid() && len(n.taps) == 0 })
			return holds
		})
	})
}

func TestEveryWishIsHeardInSleep(t *testing.T) {
	for name, wish := range map[string]func(n *node, memory, id string){
		"to stay awake": func(n *node, memory, id string) {
			n.Set(pod("a", lifecycle.Run))
			n.wantAwakeWith(memory, id)
			if n.wantAfter(time.Hour, false).Sleep.Allowed || n.fakeTaps.Listeners() > 0 {
				n.Error("it is still watched")
			}
		},
		"to hibernate": func(n *node, memory, id string) {
			n.hibernate("a")
			if n.fakeTaps.Send(id) || len(n.taps) > 0 {
				n.Error("its port is still held")
			}
			n.resume("a", memory)
		},
		"to be kept": func(n *node, memory, _ string) {
			n.leave("a", lifecycle.Keep)
			n.resume("b", memory)
		},
		"to be deleted at once": func(n *node, _, _ string) {
			n.leave("a", lifecycle.Delete)
			n.awaitEmpty()
			n.wantEvents("AddressConfirmed", "Asleep")
		},
		"to be deleted with grace": func(n *node, _, _ string) {
			n.Set(pod("a", lifecycle.Delete, sleepy, graceOf(time.Minute)))
			n.awaitEmpty()
			n.wantEvents("AddressConfirmed", "Asleep", "Roused")
		},
		"to be deleted though it cannot wake": func(n *node, _, _ string) {
			n.host.Fail("Restore", errors.New("broken"))
			n.Set(pod("a", lifecycle.Delete, sleepy, graceOf(time.Hour)))
			n.awaitEmpty()
		},
		"to be removed on the node": func(n *node, _, id string) {
			testenv.Value(n.Remove(n.Context(), "a", true))(n)
			if n.fakeTaps.Send(id) || len(n.taps) > 0 {
				n.Error("its port is still held")
			}
		},
		"to be forked": func(n *node, memory, _ string) {
			if n.run("b", childOfDesk) != memory {
				n.Error("the child lacks its parent's memory")
			}
			n.wantAfter(time.Minute, true)
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				memory, id := n.sleeper()
				n.wantAfter(time.Hour, true)
				wish(n, memory, id)
			})
		})
	}
}

func TestASleepingVMIsNoCopyToDropAndItsLossIsSaid(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory, _ := n.sleeper()
		status := n.wantAfter(time.Hour, true)
		testenv.Refused(n, testenv.Value(gc.Copies(state.Root(n.config.Dir)))(n)[0].Drop(n.Context(), nil), "not hibernated")
		path := n.data(status, "memory")
		testenv.Must(n, os.Rename(path, path+".away"))
		n.await("a", lifecycle.Failed, "memory is missing")
		testenv.Must(n, os.Rename(path+".away", path))
		n.resume("a", memory)
	})
}

func TestALeaseThatWasRenewedWhileFallingAsleepWakesNoGuestByItsOldTime(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.fakeTaps.ExpireLeasesAt(time.Now().Add(time.Hour))
		n.fakeTaps.Step = func(what string) error {
			if what == "holds the port" {
				n.fakeTaps.ExpireLeasesAt(time.Now().Add(24 * time.Hour))
			}
			return nil
		}
		n.sleeper()
		n.wantAfter(9*time.Hour, true)
		n.wantEvents("AddressConfirmed", "Asleep")
	})
}

func TestTheTimeLimitOfOneWakeDoesNotCountAgainstTheNextSleep(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.fakeTaps.Step = func(what string) error {
			if what == "hands over the tap" || what == "pads the queue" {
				time.Sleep(10 * time.Second)
			}
			return nil
		}
		n.run("a", func(in *spec.Intent) { in.Spec.SleepAfter = time.Second })
		id := n.wantAfter(time.Minute, true).ID
		n.fakeTaps.Send(id)
		for range time.Minute / time.Second {
			time.Sleep(time.Second)
			if status, _ := n.Status("a"); status.State != lifecycle.Ready {
				n.Fatalf("%+v", status)
			}
		}
		n.wantMetric("torpor_sleeps_total", "slept", 2)
	})
}
