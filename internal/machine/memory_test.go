package machine_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
)

func TestAHostThatIsShortOfMemorySavesItsLargestGuestUntilThereIsRoom(t *testing.T) {
	var overcommitted atomic.Bool
	var host *node
	sized := func(bytes int64) func(*spec.Intent) {
		return func(in *spec.Intent) { in.Spec.Size.MemoryBytes = bytes }
	}
	onFakeClock(t, func(n *node) {
		host = n
		small, large := n.run("b", named("other"), sized(128<<20)), n.run("a", sized(192<<20))
		time.Sleep(time.Minute)
		overcommitted.Store(true)
		n.await("a", lifecycle.Creating, "0 B to spare")
		time.Sleep(time.Hour)
		if n.run("b", named("other"), sized(128<<20)) != small || len(n.host.Dirs()) != 1 {
			n.Errorf("the hypervisors in %q run", n.host.Dirs())
		}
		overcommitted.Store(false)
		time.Sleep(lifecycle.ResyncPeriod)
		if n.run("a", sized(192<<20)) != large {
			n.Error("the guest has lost its memory")
		}
	}, func(c *machine.Config) {
		c.SpareMemory = func() (int64, error) {
			if overcommitted.Load() && len(host.host.Dirs()) > 1 {
				return -1, nil
			}
			return 8 << 30, nil
		}
		c.FreeMemory = func() (int64, error) {
			if overcommitted.Load() {
				return 0, nil
			}
			return 8 << 30, nil
		}
	})
}

func TestAGuestThatGrowsDuringAShortageIsSavedAtOnceEvenIfItIsNew(t *testing.T) {
	var spare atomic.Int64
	spare.Store(1 << 20)
	onFakeClock(t, func(n *node) {
		bootID := n.run("a")
		spare.Store(-1)
		time.Sleep(time.Second)
		n.wantEvents("AddressConfirmed")
		n.host.Grow(65 << 20)
		time.Sleep(100 * time.Millisecond)
		n.wantEvents("AddressConfirmed", "InsufficientMemory", "Saved", "Woken", "AddressConfirmed")
		n.resume("a", bootID)
	}, func(c *machine.Config) { c.SpareMemory = func() (int64, error) { return spare.Load(), nil } })
}

func TestMemoryIsWrittenAheadSoonAfterItHasGrownAndOnlyThen(t *testing.T) {
	onFakeClock(t, func(n *node) {
		n.run("a", func(in *spec.Intent) { in.Spec.Size.MemoryBytes = 512 << 20 })
		for _, step := range []struct {
			grown  int64
			after  time.Duration
			writes int
		}{{0, 3 * time.Second, 1}, {200 << 20, 3 * time.Second, 1}, {100 << 20, 3 * time.Second, 2}, {0, time.Hour, 2}, {300 << 20, time.Minute, 3}} {
			n.host.Grow(step.grown)
			time.Sleep(step.after)
			if writes := n.host.MemoryWrites(); writes != step.writes {
				n.Fatalf("%d writes after the step %+v", writes, step)
			}
		}
	})
}
