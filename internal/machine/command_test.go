package machine_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
)

func graceOf(grace time.Duration) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Spec.Grace = grace }
}

func TestADeletedGuestGetsItsGraceAndNoMore(t *testing.T) {
	for name, c := range map[string]struct {
		deaf      bool
		meanwhile func(*node)
		takes     time.Duration
	}{
		"it ends by itself":     {meanwhile: func(*node) {}},
		"it ignores the signal": {deaf: true, meanwhile: func(*node) {}, takes: 63 * time.Second},
		"a forced delete follows": {deaf: true, takes: 10 * time.Second, meanwhile: func(n *node) {
			time.Sleep(10 * time.Second)
			n.Set(pod("a", lifecycle.Delete))
		}},
		"the daemon restarts": {deaf: true, takes: 73 * time.Second, meanwhile: func(n *node) {
			time.Sleep(10 * time.Second)
			n.restart()
			n.Set(pod("a", lifecycle.Delete, graceOf(time.Minute)))
		}},
	} {
		onFakeClock(t, func(n *node) {
			n.run("a")
			if c.deaf {
				n.host.Fail("Terminate", errors.New("ignored"))
			}
			began := time.Now()
			n.Set(pod("a", lifecycle.Delete, graceOf(time.Minute)))
			synctest.Wait()
			if status, _ := n.Status("a"); c.deaf && (!status.Running || !status.Address.IsValid() || status.State == lifecycle.Ready) {
				n.Errorf("%s: meanwhile the pod is %+v", name, status)
			}
			c.meanwhile(n)
			n.awaitEmpty()
			if took := time.Since(began); took < c.takes || took > c.takes+time.Second {
				n.Errorf("%s: it took %s, want %s", name, took, c.takes)
			}
		})
	}
}

func TestAGuestThatFailsItsProbeAndHangsIsEndedWhole(t *testing.T) {
	onFakeClock(t, func(n *node) {
		// The fake's agent takes no program, so each of these fails.
		live := &probe.Probe{Check: probe.Check{Args: []string{"check"}}, InitialDelay: 10 * time.Second, Period: time.Second, Timeout: time.Second, Failures: 1, Grace: 5 * time.Second}
		probed := func(in *spec.Intent) { in.Spec.Probes.Liveness = live }
		boot := n.run("a", probed)
		n.until("a", "restarted", func(s machine.Status, _ bool) bool { return s.Restarts() == 1 })
		if n.run("a", probed) != boot {
			n.Error("a guest that restarted its command lost its memory")
		}
		n.host.Fail("Terminate", errors.New("it hangs"))
		began := time.Now()
		n.await("a", lifecycle.Creating, "ended for failing its probe")
		if took := time.Since(began); took < 44*time.Second || took > 46*time.Second {
			n.Errorf("it was ended after %s", took)
		}
	})
}

func TestNoVMBootsUntilWhatItsPodNamesExists(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.supplyErr = errors.New("the Secret does not exist") })
		n.Set(pod("a", lifecycle.Run))
		if status := n.await("a", lifecycle.Creating, "the Secret does not exist"); status.Reason != lifecycle.MissingConfig || status.Used {
			n.Errorf("%+v", status)
		}
		n.change(func() { n.supplyErr = nil })
		n.run("a")
	})
}

func TestReadyWaitsForSuppliesOnlyIfTheGuestsAreStale(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.token = time.Now().Add(time.Hour) })
		n.run("a")
		n.change(func() { n.supplyErr = errors.New("the API server is away") })
		n.restart()
		n.run("a")

		time.Sleep(2 * time.Hour)
		n.restart()
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Creating, "the API server is away")
		n.change(func() { n.supplyErr, n.token = nil, time.Now().Add(time.Hour) })
		n.await("a", lifecycle.Ready, "")
	})
}

func TestASystemIsReadyWithoutAnAgentAndAdmitsItsClock(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.boot = image.Kernel
		n.host.Fail("Agent", errors.New("there is none"))
		boot := n.run("a")
		wake := func() (machine.Status, time.Duration) {
			n.hibernate("a")
			began := time.Now()
			n.resume("a", boot)
			status, _ := n.Status("a")
			return status, time.Since(began)
		}
		if status, took := wake(); status.Unsynced == "" || took > time.Second {
			n.Errorf("without an agent, after %s: %+v", took, status)
		}
		n.host.Fail("Agent", nil)
		n.until("a", "sure of its clock", func(s machine.Status, _ bool) bool { return s.Unsynced == "" })
		if status, _ := wake(); status.Unsynced != "" {
			n.Errorf("with one: %+v", status)
		}
		n.host.Fail("Agent", errors.New("it was stopped"))
		if status, took := wake(); status.Unsynced == "" || took < 15*time.Second || took > 16*time.Second {
			n.Errorf("with one that has gone, after %s: %+v", took, status)
		}
	})
}

func TestASystemsLastWordsSayHowItEnded(t *testing.T) {
	for words, want := range map[string]string{
		"[ 9.1] reboot: Power down\r\n":        "true 0 0",
		"[ 9.1] reboot: Restarting system\r\n": "false 0 1",
		"Kernel panic\r\n":                     "true 137 0",
	} {
		onFakeClock(t, func(n *node) {
			n.boot = image.Kernel
			n.run("a", func(in *spec.Intent) { in.Spec.Restart = guest.Never })
			status, _ := n.Status("a")
			testenv.Must(n, os.WriteFile(filepath.Join(n.config.Dir, status.ID, "run", "console.log"), []byte(words), 0o600))
			n.killVM()
			status = n.until("a", "ended or restarted", func(s machine.Status, _ bool) bool { return s.Finished || s.Restarts() > 0 })
			if got := fmt.Sprint(status.Finished, status.ExitCode, status.Restarts()); got != want {
				n.Errorf("%q gives %s, want %s", words, got, want)
			}
		})
	}
}

func TestASystemIsRefusedWhatItCannotBeGiven(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.boot = image.Firmware
		n.Set(pod("a", lifecycle.Run, func(in *spec.Intent) { in.Spec.NeedsAgent = []string{"workingDir"} }))
		n.await("a", lifecycle.Failed, "cannot apply workingDir")
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Failed, "--fake-firmware")
		if len(n.host.Dirs()) > 0 {
			n.Error("a VM was started")
		}
	})
}

func TestAddressesReturnWhenTheirOwnersAreGone(t *testing.T) {
	onFakeClock(t, func(n *node) {
		named := func(name string) func(*spec.Intent) {
			return func(in *spec.Intent) { in.Pod.Name, in.Spec.Name = name, name }
		}
		testenv.Value(n.Pool.Reserve("moved away", net.HardwareAddr{2, 0, 0, 0, 0, 9}, netip.Addr{}))(n)
		n.restart()
		// The subnet has five.
		for _, name := range []string{"a", "b", "c", "d", "e"} {
			n.run(name, named(name))
		}
		n.Set(pod("f", lifecycle.Run, named("f")))
		n.await("f", lifecycle.Creating, dhcp.ErrExhausted.Error())

		evicted, _ := n.Status("a")
		n.Set(pod("a", lifecycle.Keep, named("a")))
		if got := n.await("f", lifecycle.Ready, ""); got.Address != evicted.Address {
			n.Errorf("it got %s, and %s came free", got.Address, evicted.Address)
		}
	})
}

func TestASystemThatFailsItsProbeHasFailedHoweverItIsInterrupted(t *testing.T) {
	live := &probe.Probe{Check: probe.Check{Args: []string{"true"}}, Period: time.Second, Timeout: time.Second, Failures: 1, Grace: time.Minute}
	probed := func(in *spec.Intent) { in.Spec.Probes.Liveness, in.Spec.Restart = live, guest.Never }
	powerOff := func(n *node, id string) {
		testenv.Must(n, os.WriteFile(filepath.Join(n.config.Dir, id, "run", "console.log"), []byte("[ 9.1] reboot: Power down\r\n"), 0o600))
		n.killVM()
	}
	for name, meanwhile := range map[string]func(n *node, id string){
		"it shuts down while the daemon is away": func(n *node, id string) {
			n.stop()
			powerOff(n, id)
			testenv.Must(n, n.start())
		},
		"it shuts down after a hibernation": func(n *node, id string) {
			n.hibernate("a")
			n.Set(pod("a", lifecycle.Run, probed))
			time.Sleep(time.Second)
			powerOff(n, id)
		},
		"it ignores the power button, and the daemon restarts": func(n *node, _ string) { n.restart() },
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				n.boot = image.Kernel
				n.run("a", probed)
				n.host.Fail("True", errors.New("broken"))
				id := n.await("a", lifecycle.Creating, "the liveness probe failed").ID
				synctest.Wait()
				n.host.Fail("True", nil)
				meanwhile(n, id)
				n.Set(pod("a", lifecycle.Run, probed))
				if status := n.until("a", "ended", func(s machine.Status, _ bool) bool { return s.Finished }); status.ExitCode != lifecycle.Killed {
					n.Errorf("its exit code is %d", status.ExitCode)
				}
			})
		})
	}
}
