package machine_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
)

var errBroken = errors.New("broken for now")

func TestEveryHypervisorErrorIsRetriedAndLeavesNoMark(t *testing.T) {
	for _, method := range []string{"Save", "Pause", "Stop", "Adopt", "Restore", "Resume"} {
		t.Run(method, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				id := n.run("a")
				want, state := lifecycle.Hibernate, lifecycle.Hibernating
				if method == "Restore" || method == "Resume" {
					n.hibernate("a")
					want, state = lifecycle.Run, lifecycle.Creating
				}
				n.host.Fail(method, errBroken)
				n.restart()
				n.Set(pod("a", want))
				n.await("a", state, errBroken.Error())
				n.stays("a", state, 10*time.Minute)
				n.host.Fail(method, nil)
				n.hibernate("a")
				n.resume("a", id)
			})
		})
	}
}

func TestAFailedSaveResumesTheGuest(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		status, _ := n.Status("a")
		// Nothing can be written where a directory is in the way.
		obstacle := filepath.Join(n.config.Dir, status.ID, "record.json.tmp", "full")
		testenv.Must(n, os.MkdirAll(obstacle, 0o700))
		n.Set(pod("a", lifecycle.Hibernate))
		synctest.Wait()
		n.await("a", lifecycle.Hibernating, "retrying after")
		if running, _ := n.host.Guest(n.macs[status.ID]); running != id {
			n.Fatal("the guest is frozen")
		}
		if _, err := os.Stat(n.data(status, "snapshot.json")); err == nil {
			n.Fatal("a running guest's files pass for a snapshot")
		}
		n.await("a", lifecycle.Hibernated, "")
		n.resume("a", id)
	})
}

func TestAGuestThatKeepsPausingIsShownAndNotSpunOn(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.host.Fail("Run", errBroken)
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Creating, "keeps pausing")
		n.stays("a", lifecycle.Creating, time.Minute) // The clock would stand still under a busy loop.
		n.host.Fail("Run", nil)
		n.run("a")
	})
}

func TestASilentHypervisorIsLeftAlone(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		n.host.Fail("State", errBroken)
		time.Sleep(time.Hour)
		n.host.Fail("State", nil)
		n.resume("a", id)
	})
}

func TestARestartChangesNothingUntilTheClusterIsHeard(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		n.restart()
		time.Sleep(time.Hour)
		if status, known := n.Status("a"); !known || !status.Withheld || len(n.host.Dirs()) != 1 {
			n.Fatalf("%+v", status)
		}
		n.Set(pod("a", lifecycle.Run))
		n.until("a", "ready", func(s machine.Status, _ bool) bool {
			if !s.Withheld && s.State != lifecycle.Ready {
				n.Fatalf("a healthy guest was doubted: %+v", s)
			}
			return !s.Withheld
		})
		n.resume("a", id)
		n.wantEvents("AddressConfirmed")
	})
}

func TestACrashKeepsTheDiskAndBacksOff(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a")
		status, _ := n.Status("a")
		testenv.Must(n, os.WriteFile(n.data(status, "disk"), []byte("work"), 0o600))
		var took time.Duration
		for range 6 {
			began := time.Now()
			n.killVM()
			n.await("a", lifecycle.Creating, "ended unexpectedly")
			status, took = n.await("a", lifecycle.Ready, ""), time.Since(began)
		}
		if disk, _ := os.ReadFile(n.data(status, "disk")); string(disk) != "work" || status.Restarts() != 6 || took < 20*time.Second {
			n.Errorf("disk %q, %d restarts, the last after %s", disk, status.Restarts(), took)
		}
		n.wantMetric("torpor_failures_total", "VMExited", 6)

		testenv.Must(n, os.Remove(n.data(status, "disk")))
		n.killVM()
		n.await("a", lifecycle.Failed, "disk is gone")
	})
}

func TestACrashIsFinalUnderRestartPolicyNever(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a", func(in *spec.Intent) { in.Spec.Restart = guest.Never })
		n.killVM()
		if status := n.await("a", lifecycle.Failed, "exit code 137"); !status.Finished {
			n.Errorf("%+v", status)
		}
		n.stays("a", lifecycle.Failed, time.Minute)
		n.leave("a", lifecycle.Delete)
		n.awaitEmpty()
	})
}

func TestAnEvictionAfterACrashKeepsTheDisk(t *testing.T) {
	onFakeClock(t, func(n *node) {
		never := func(in *spec.Intent) { in.Spec.Restart = guest.Never }
		n.run("a", never)
		status, _ := n.Status("a")
		n.stop()
		n.killVM()
		n.restart()
		n.Set(pod("a", lifecycle.Keep, never))
		n.until("a", "saved and gone", func(s machine.Status, _ bool) bool { return s.Gone })
		if _, err := os.Stat(n.data(status, "snapshot.json")); err != nil {
			n.Error(err)
		}
	})
}

// restartMidWake leaves a saved machine's record as it is between a restore and its resume.
func (n *node) restartMidWake(status machine.Status) {
	n.stop()
	path := filepath.Join(n.config.Dir, status.ID, "record.json")
	text := strings.Replace(string(testenv.Value(os.ReadFile(path))(n)), `"saved"`, `"live"`, 1)
	testenv.Must(n, os.WriteFile(path, []byte(text), 0o600))
	n.restart()
}

func TestAHypervisorThatDiesBeforeItsGuestRanCostsNoMemory(t *testing.T) {
	onFakeClock(t, func(n *node) {
		id := n.run("a")
		n.restartMidWake(n.hibernate("a"))
		n.resume("a", id)
	})
}

func TestFailedLiftsWithItsCause(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.imageErr = fmt.Errorf("%w: wrong architecture", image.ErrUnusable)
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Failed, "wrong architecture")
		n.change(func() { n.imageErr = nil })
		id := n.run("a")

		status := n.hibernate("a")
		n.host.Fail("CanRestore", fmt.Errorf("%w: another processor", vm.ErrIncompatible))
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Failed, "another processor")
		n.stays("a", lifecycle.Failed, 5*time.Minute)
		n.wantMetric("torpor_failures_total", "IncompatibleSnapshot", 1)
		n.hibernate("a")
		n.host.Fail("CanRestore", nil)

		memory := n.data(status, "memory")
		testenv.Must(n, os.Rename(memory, memory+".away"))
		n.Set(pod("a", lifecycle.Run))
		n.await("a", lifecycle.Failed, "memory is missing")
		testenv.Must(n, os.Rename(memory+".away", memory))
		n.resume("a", id)
	})
}

func TestARefusalBlocksOnlyAVMThatNeverRan(t *testing.T) {
	onFakeClock(t, func(n *node) {
		refused := func(in *spec.Intent) { in.Spec.Refusal = "no good" }
		n.Set(pod("a", lifecycle.Run, refused, func(in *spec.Intent) { in.Spec.Name = "../x" }))
		n.await("a", lifecycle.Failed, "no good")
		n.awaitEmpty()
		id := n.run("a")
		n.hibernate("a")
		if n.run("a", refused) != id {
			n.Error("the guest lost its memory")
		}
	})
}

func TestRandomIntentsFaultsAndRestartsLoseNothing(t *testing.T) {
	methods := []string{"Save", "Pause", "Stop", "Adopt", "Restore", "Resume", "State", "DialAgent"}
	for seed := range uint64(25) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				random, id, want := rand.New(rand.NewPCG(seed, 0)), n.run("a"), lifecycle.Run
				for range 40 {
					switch method := methods[random.IntN(len(methods))]; random.IntN(6) {
					case 0:
						n.host.Fail(method, errBroken)
					case 1, 2:
						n.host.Fail(method, nil)
					case 3:
						n.restart()
					default:
						want = lifecycle.Run + lifecycle.Want(random.IntN(2))
					}
					n.Set(pod("a", want))
					time.Sleep(time.Duration(random.IntN(3)) * time.Second)
					if status, _ := n.Status("a"); status.State == lifecycle.Failed {
						n.Fatalf("%+v", status)
					}
				}
				for _, method := range methods {
					n.host.Fail(method, nil)
				}
				n.resume("a", id)
				n.leave("a", lifecycle.Delete)
				n.awaitEmpty()
			})
		})
	}
}
