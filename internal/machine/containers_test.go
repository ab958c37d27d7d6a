package machine_test

import (
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func withHelpers(in *spec.Intent) {
	in.Spec.Others = []spec.Container{{Name: "setup", Role: guest.Init, Image: "setup:1"}, {Name: "proxy", Image: "proxy:1"}, {Name: "exporter", Image: "exporter:1"}}
}

func sleepsWhenIdle(in *spec.Intent) { in.Spec.SleepAfter = 5 * time.Second }

func TestAnImageThatCannotBePulledHoldsUpOnlyItsContainer(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.missingImages = map[string]error{"proxy:1": errors.New("manifest unknown")} })
		n.Set(pod("a", lifecycle.Run, withHelpers))
		status := n.until("a", "backing off", func(s machine.Status, _ bool) bool { return s.Container("proxy").Reason == lifecycle.ImagePullBackOff })
		if !status.Container("exporter").Ready || !status.Container(guest.Main).Ready || !strings.Contains(status.Message, "the container proxy: manifest unknown") {
			n.Errorf("%+v", status)
		}
		n.change(func() { n.missingImages = nil })
		if proxy := n.await("a", lifecycle.Ready, "").Container("proxy"); proxy.Reason != "" || proxy.Root.Digest != "digest of proxy:1" {
			n.Errorf("%+v", proxy)
		}
	})
}

func TestAVMThatIsKeptAfterItsContainersWereToldToEndBootsAgain(t *testing.T) {
	for name, deaf := range map[string]bool{"they end": false, "they ignore the signal": true} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				memory := n.run("a", withHelpers)
				disk := n.work("a", 4096)
				n.host.Fail("Terminate", errors.New("it ignores the signal"))
				n.Set(pod("a", lifecycle.Delete, withHelpers, graceOf(time.Minute)))
				synctest.Wait()
				n.stop()
				if !deaf {
					n.host.Fail("Terminate", nil)
				}
				n.restart()
				n.Sweep(nil)

				n.Set(pod("b", lifecycle.Run, withHelpers))
				time.Sleep(5 * time.Minute)
				if n.run("b", withHelpers) == memory {
					n.Error("the pod has the guest that was told to end")
				}
				n.wantDisk("b", disk)
			})
		})
	}
}

func TestAnInitContainerStaysDoneWhileItsGuestIsSavedAndRunsAgainAfterACrash(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a", withHelpers)
		n.Set(pod("a", lifecycle.Hibernate, withHelpers))
		status := n.await("a", lifecycle.Hibernated, "")
		if setup, proxy := status.Container("setup"), status.Container("proxy"); !setup.Done || !setup.Released || proxy.Reason != "Hibernated" || !proxy.Began {
			n.Errorf("%+v", status.Containers)
		}
		n.run("a", withHelpers)
		n.killVM()
		status = n.until("a", "restarted", func(s machine.Status, _ bool) bool { return s.State == lifecycle.Ready && s.Restarts() > 0 })
		if proxy := status.Container("proxy"); status.Restarts() != 4 || proxy.LastCode != lifecycle.Killed || status.Container("setup").LastCode != 0 {
			n.Errorf("%+v", status.Containers)
		}
	})
}

func TestAnOldAgentIsNeverAskedAboutAnotherContainer(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.host.Fail("Version", errors.New("it is old"))
		n.Set(pod("a", lifecycle.Run, withHelpers))
		n.await("a", lifecycle.Creating, "the container setup: the guest booted under an earlier release")
		g, leave, err := n.Enter(n.Context(), "a")
		testenv.Must(n, err)
		defer leave()
		_, err = g.Exec(n.Context(), "proxy", guest.Exec{Args: []string{"true"}}, guest.Session{})
		testenv.Refused(n, err, "earlier release")
		if programs := n.host.Programs(); len(programs) > 0 {
			n.Errorf("the guest ran %q", programs)
		}
	})
}

func TestADeadlineEndsAPodInEveryStateAndKeepsAHibernatedVM(t *testing.T) {
	for name, before := range map[string]func(*node, func(*spec.Intent)){
		"running": func(n *node, edit func(*spec.Intent)) { n.run("a", edit) },
		"asleep": func(n *node, edit func(*spec.Intent)) {
			n.run("a", edit, sleepsWhenIdle)
			n.until("a", "asleep", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep })
		},
		"deaf": func(n *node, edit func(*spec.Intent)) {
			n.host.Fail("Terminate", errors.New("it ignores the signal"))
			n.run("a", edit)
		},
		"without an image": func(n *node, edit func(*spec.Intent)) {
			n.change(func() { n.imageErr = errors.New("manifest unknown") })
			n.Set(pod("a", lifecycle.Run, edit))
		},
		"hibernated": func(n *node, edit func(*spec.Intent)) {
			n.Set(pod("a", lifecycle.Hibernate, edit))
			n.await("a", lifecycle.Hibernated, "")
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				deadline := time.Now().Add(2 * time.Minute)
				before(n, func(in *spec.Intent) { in.Spec.Deadline, in.Spec.Grace = deadline, 10*time.Second })
				status := n.until("a", "finished", func(s machine.Status, _ bool) bool { return s.Finished && len(n.host.Dirs()) == 0 })
				if late := time.Since(deadline); status.Reason != lifecycle.DeadlineExceeded || status.ExitCode == 0 || late < 0 || late > 15*time.Second || name == "deaf" && late < 10*time.Second {
					n.Errorf("%s after the deadline: %+v", late, status)
				}
				if _, err := os.Stat(n.data(status, "memory")); name == "hibernated" && err != nil {
					n.Error(err)
				}
			})
		})
	}
}

func TestAVersion3RecordOpens(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.Set(pod("uid-of-desk", lifecycle.Hibernate, withHelpers))
		status := n.await("uid-of-desk", lifecycle.Hibernated, "")
		if proxy := status.Container("proxy"); !status.Container("setup").Done || proxy.Restarts != 3 || proxy.Last.Message != "gave up" || proxy.Root.Reference != "proxy:0" {
			n.Errorf("%+v", status.Containers)
		}
		if n.run("uid-of-desk", withHelpers) != "BOOT" {
			n.Error("the guest lost its memory")
		}
	}, func(c *machine.Config) { testenv.Must(t, os.CopyFS(c.Dir, os.DirFS("testdata/v3"))) })
}

func TestASleepingGuestIsWokenForAnEphemeralContainer(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a", sleepsWhenIdle)
		n.until("a", "asleep", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep })
		n.Set(pod("a", lifecycle.Run, sleepsWhenIdle, func(in *spec.Intent) {
			in.Spec.Others = []spec.Container{{Name: "debugger", Role: guest.Ephemeral, Image: "tools:1"}}
		}))
		n.until("a", "asleep with its debugger", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep && s.Container("debugger").Running })
	})
}

func TestAnEphemeralContainerWithoutAnImageDoesNotKeepItsGuestAwake(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.missingImages = map[string]error{"typo:1": errors.New("manifest unknown")} })
		n.Set(pod("a", lifecycle.Run, sleepsWhenIdle, func(in *spec.Intent) {
			in.Spec.Others = []spec.Container{{Name: "debugger", Role: guest.Ephemeral, Image: "typo:1"}}
		}))
		n.until("a", "asleep", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep })
		for range 10 {
			time.Sleep(time.Minute)
			if s, _ := n.Status("a"); !s.Sleep.Asleep || s.Container("debugger").Reason != lifecycle.ImagePullBackOff {
				n.Fatalf("%+v", s)
			}
		}
	})
}

func TestANewMainImageWakesItsGuestAndEitherImageContinuesTheVM(t *testing.T) {
	onFakeClock(t, func(n *node) {
		next := func(in *spec.Intent) { in.Spec.Image = "next:1" }
		hasRoot := func(want string) func(machine.Status, bool) bool {
			return func(s machine.Status, _ bool) bool {
				return s.State == lifecycle.Ready && s.Container(guest.Main).Root.Reference == want
			}
		}
		boot := n.run("a", sleepsWhenIdle)
		first := n.until("a", "asleep", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep }).Container(guest.Main).Root.Reference
		n.Set(pod("a", lifecycle.Run, sleepsWhenIdle, next))
		n.until("a", "updated", hasRoot("next:1"))
		n.until("a", "asleep again", func(s machine.Status, _ bool) bool { return s.Sleep.Asleep })
		n.restart()
		if time.Sleep(time.Minute); len(n.host.Dirs()) > 0 {
			n.Error("a restart of the daemon has woken the guest")
		}
		n.Set(pod("a", lifecycle.Run, sleepsWhenIdle, next))

		n.leave("a", lifecycle.Keep, next)
		n.restart()
		n.Sweep(nil)
		n.Set(pod("b", lifecycle.Run, func(in *spec.Intent) { in.Spec.Image = "third:1" }))
		n.await("b", lifecycle.Failed, `the image "next:1"`)
		n.Set(pod("b", lifecycle.Run, next))
		n.until("b", "continued", hasRoot("next:1"))
		if n.run("b") != boot {
			n.Error("the guest lost its memory")
		}
		n.until("b", "back on its disk", hasRoot(first))
	})
}
