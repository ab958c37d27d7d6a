package machine_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
)

func TestAWakeWaitsForMemoryAndCountsItsHypervisor(t *testing.T) {
	var free atomic.Int64
	onFakeClock(t, func(n *node) {
		// The first guest has no other to endanger.
		memory := n.run("a")
		n.hibernate("a")
		n.run("b", named("other"))

		free.Store(spec.MinMemory + 1<<20)
		n.Set(pod("a", lifecycle.Run))
		time.Sleep(time.Hour)
		if status := n.await("a", lifecycle.Creating, "the host has 129 MiB to spare"); status.Reason != lifecycle.HostMemory || len(n.host.Dirs()) != 1 {
			n.Errorf("%+v", status)
		}
		n.hibernate("a")
		free.Store(1 << 30)
		n.resume("a", memory)
	}, func(c *machine.Config) { c.FreeMemory = func() (int64, error) { return free.Load(), nil } })
}

func TestGuestsThatStartAtOnceAreNotPromisedTheSameMemory(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.change(func() { n.mute = true })
		for _, name := range []string{"a", "b", "c", "d"} {
			n.Set(pod(name, lifecycle.Run, named(name)))
		}
		time.Sleep(20 * time.Second)
		if len(n.host.Dirs()) != 2 {
			n.Errorf("%d guests run in room for two", len(n.host.Dirs()))
		}
	}, func(c *machine.Config) { c.FreeMemory = func() (int64, error) { return 1100 << 20, nil } })
}

func TestAGuestThatHasCrashedHoldsNoMemory(t *testing.T) {
	onFakeClock(t, func(n *node) {
		// A guest that has been woken is counted with all of its memory for a while.
		n.run("a")
		n.hibernate("a")
		n.run("a", func(in *spec.Intent) { in.Spec.Restart = guest.Never })
		n.killVM()
		n.await("a", lifecycle.Failed, "exit code 137")
		n.run("b", named("other"))
		if waits := n.count(string(lifecycle.HostMemory)); waits != 0 {
			n.Errorf("the only guest of the host has waited for memory %d times", waits)
		}
	}, func(c *machine.Config) { c.FreeMemory = func() (int64, error) { return 600 << 20, nil } })
}
