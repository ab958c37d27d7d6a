package machine_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

func wakesOn(schedule spec.Schedule) func(*spec.Intent) {
	return func(in *spec.Intent) { in.Spec.WakeSchedule = schedule }
}

func TestAGuestsOwnTermsKeepItAwake(t *testing.T) {
	for _, c := range []struct {
		terms  guest.SleepTerms
		events []string
	}{{guest.SleepTerms{Held: true}, nil}, {guest.SleepTerms{Problem: "not a time"}, []string{"InvalidWakeTime"}}} {
		onFakeClock(t, func(n *node) {
			n.host.SetSleepTerms(c.terms)
			n.sleeper()
			n.wantAfter(time.Hour, false)
			n.wantEvents(append([]string{"AddressConfirmed"}, c.events...)...)
			n.wantMetric("torpor_sleep_saved_memory_bytes", "", 0)
			n.host.SetSleepTerms(guest.SleepTerms{})
			n.wantAfter(idleFor+time.Minute, true)
			n.wantMetric("torpor_sleep_saved_memory_bytes", "", spec.MinMemory)
		})
	}
}

func TestAFullOSGuestStaysAwakeWhileItsAgentRestarts(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.boot = image.Kernel })
		n.host.SetSleepTerms(guest.SleepTerms{Held: true})
		n.sleeper()
		n.wantAfter(time.Minute, false)
		n.host.Fail("DialAgent", errBroken)
		n.host.HangUp()
		n.wantAfter(3*idleFor, false)
		n.host.Fail("DialAgent", nil)
		n.host.SetSleepTerms(guest.SleepTerms{})
		n.wantAfter(idleFor+time.Minute, true)
	})
}

func TestAnOlderAgentKeepsNoGuestAwake(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.host.Fail("Version", errBroken)
		n.sleeper()
		n.wantAfter(idleFor+time.Minute, true)
	})
}

func TestATimeThatComesWhileTheGuestIsAwakeKeepsItSo(t *testing.T) {
	for name, arrange := range map[string]func(*node) spec.Schedule{
		"its own time": func(n *node) spec.Schedule {
			n.host.SetSleepTerms(guest.SleepTerms{WakeAt: time.Now().Add(9 * time.Minute)})
			return ""
		},
		"a schedule": func(*node) spec.Schedule { return "9 0 * * *" },
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				n.run("a", wakesOn(arrange(n)), func(in *spec.Intent) { in.Spec.SleepAfter = 10 * time.Minute })
				n.wantAfter(18*time.Minute, false)
				n.wantAfter(5*time.Minute, true)
			})
		})
	}
}

// The fake clock starts at midnight UTC.
func TestAGuestIsWokenOnTimeThroughARestartAndWithoutTheCluster(t *testing.T) {
	for name, arrange := range map[string]func(n *node) spec.Schedule{
		"its own time": func(n *node) spec.Schedule {
			n.host.SetSleepTerms(guest.SleepTerms{WakeAt: time.Now().Add(3 * time.Hour)})
			return "0 4 * * *"
		},
		"a schedule":           func(*node) spec.Schedule { return "0 3 * * *" },
		"a schedule in a zone": func(*node) spec.Schedule { return "CRON_TZ=Asia/Tokyo 0 12 * * *" },
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(n *node) {
				due := time.Now().Add(3 * time.Hour)
				memory, id := n.sleeper(wakesOn(arrange(n)))
				n.wantAfter(time.Hour, true)
				n.restart()
				running := func() (runs bool) {
					n.change(func() { _, runs = n.host.Guest(n.macs[id]) })
					return runs
				}
				if time.Sleep(time.Until(due) - time.Second); running() {
					n.Fatal("it wakes early")
				}
				if time.Sleep(2 * time.Second); !running() {
					n.Fatal("it wakes late")
				}
				n.Set(pod("a", lifecycle.Run, sleepy))
				n.wantAwakeWith(memory, id)
				n.wantAfter(idleFor+time.Minute, true)
			})
		})
	}
}

func TestAScheduleCanChangeInSleepAndATimeThatWasMissedStillWakes(t *testing.T) {
	onFakeClock(t, func(n *node) {
		memory, id := n.sleeper(wakesOn("0 2 * * *"))
		n.wantAfter(time.Hour, true)
		n.Set(pod("a", lifecycle.Run, sleepy, wakesOn("30 0,3 * * *")))
		n.wantAfter(2*time.Hour, true)
		n.wantEvents("AddressConfirmed", "Asleep")
		n.stop()
		time.Sleep(time.Hour)
		testenv.Must(n, n.start())
		n.Set(pod("a", lifecycle.Run, sleepy, wakesOn("30 0,3 * * *")))
		n.wantAwakeWith(memory, id)
	})
}

func TestTheLongestIdleGuestSleepsSoThatAnotherCanWake(t *testing.T) {
	var host *node
	var room atomic.Int64
	room.Store(4)
	patient := func(in *spec.Intent) { in.Spec.SleepAfter = 24 * time.Hour }
	onFakeClock(t, func(n *node) {
		host = n
		want := func(asleep ...string) {
			n.Helper()
			time.Sleep(2 * time.Second)
			for _, uid := range []string{"a", "never", "old", "young"} {
				if s, _ := n.Status(uid); s.State != lifecycle.Ready || s.Sleep.Asleep != slices.Contains(asleep, uid) {
					n.Fatalf("want %q asleep, and %s is %+v", asleep, uid, s)
				}
			}
		}
		idOf := func(uid string) string { s, _ := n.Status(uid); return s.ID }
		memory, id := n.sleeper()
		time.Sleep(time.Hour)
		for _, name := range []string{"never", "old", "young"} {
			n.run(name, named(name), map[bool]func(*spec.Intent){true: named(name), false: patient}[name == "never"])
			time.Sleep(time.Minute)
		}
		room.Store(3)
		n.fakeTaps.Send(id)
		want("old")
		n.wantAwakeWith(memory, id)
		n.wantMetric("torpor_failures_total", string(lifecycle.HostMemory), 0)

		// The guest that has been idle for longest gets a packet, which its worker has not seen yet.
		time.Sleep(time.Minute)
		n.fakeTaps.Send(idOf("young"))
		n.fakeTaps.Send(idOf("old"))
		want("a")

		time.Sleep(time.Minute)
		n.host.SetSleepTerms(guest.SleepTerms{Held: true})
		n.fakeTaps.Send(id)
		want("a")
		n.await("a", lifecycle.Creating, "to spare")
		n.host.SetSleepTerms(guest.SleepTerms{})
		n.await("a", lifecycle.Ready, "")
	}, func(c *machine.Config) {
		c.FreeMemory = func() (int64, error) { return (room.Load() - int64(len(host.host.Dirs()))) * 600 << 20, nil }
	})
}

func TestAGuestThatHoldsMoreThanExpectedMakesRoomWithAllOfIt(t *testing.T) {
	var host *node
	onFakeClock(t, func(n *node) {
		host = n
		n.run("large", named("large"), func(in *spec.Intent) { in.Spec.SleepAfter = 24 * time.Hour })
		n.host.Grow(4 << 30)
		time.Sleep(time.Hour)
		n.run("a", func(in *spec.Intent) { in.Spec.Size.MemoryBytes = 3 << 30 })
		if s, _ := n.Status("large"); !s.Sleep.Asleep {
			t.Errorf("the idle guest is %+v", s)
		}
	}, func(c *machine.Config) {
		c.FreeMemory = func() (int64, error) { return (5 - 4*int64(len(host.host.Dirs()))) << 30, nil }
	})
}
