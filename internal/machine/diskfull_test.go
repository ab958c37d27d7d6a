package machine_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/vm"
)

// stallingDriver has guests that stop at a full disk as QEMU's do.
type stallingDriver struct {
	vm.Driver
	// full is the state of the disk, and stalled that of the guest.
	full, stalled *atomic.Bool
}

type stallingGuest struct {
	vm.Instance
	stallingDriver
}

func (d stallingDriver) Boot(ctx context.Context, spec vm.Spec) (vm.Instance, error) {
	instance, err := d.Driver.Boot(ctx, spec)
	return stallingGuest{instance, d}, err
}

func (d stallingDriver) Adopt(ctx context.Context, dir string) (vm.Instance, error) {
	instance, err := d.Driver.Adopt(ctx, dir)
	return stallingGuest{instance, d}, err
}

func (g stallingGuest) WaitsForDisk(context.Context) bool { return g.stalled.Load() }

func (g stallingGuest) State(ctx context.Context) (vm.State, error) {
	if g.stalled.Load() {
		return vm.Paused, nil
	}
	return g.Instance.State(ctx)
}

func (g stallingGuest) Resume(ctx context.Context) error {
	if g.full.Load() {
		return vm.ErrDiskFull
	}
	g.stalled.Store(false)
	return g.Instance.Resume(ctx)
}

func withStallingGuests(full, stalled *atomic.Bool) func(*machine.Config) {
	return func(c *machine.Config) {
		driver := stallingDriver{c.Driver(""), full, stalled}
		c.Driver = func(string) vm.Driver { return driver }
	}
}

func TestAGuestThatWaitsForTheDiskIsNotKilledByItsProbe(t *testing.T) {
	var full, stalled atomic.Bool
	onFakeClock(t, func(n *node) {
		live := &probe.Probe{Check: probe.Check{Args: []string{"true"}}, Period: time.Second, Timeout: time.Second, Successes: 1, Failures: 1, Grace: time.Second}
		probed := func(in *spec.Intent) { in.Spec.Probes.Liveness = live }
		boot := n.run("a", probed)

		full.Store(true)
		stalled.Store(true)
		n.host.Fail("True", errBroken)
		if status := n.await("a", lifecycle.Creating, "waits for room on the node's disk"); status.Reason != lifecycle.Storage {
			n.Errorf("the reason is %s", status.Reason)
		}
		time.Sleep(time.Hour)

		n.host.Fail("True", nil)
		full.Store(false)
		if n.run("a", probed) != boot || n.count("Killing") > 0 {
			n.Error("the guest was killed while it waited")
		}
		// The probe counts again.
		n.host.Fail("True", errBroken)
		n.awaitEvent("Killing")
	}, withStallingGuests(&full, &stalled))
}

func TestAGuestThatWaitsForTheDiskGoesOnWithoutTheCluster(t *testing.T) {
	var full, stalled atomic.Bool
	onFakeClock(t, func(n *node) {
		n.run("a")
		full.Store(true)
		stalled.Store(true)
		n.restart()
		time.Sleep(time.Minute)
		full.Store(false)
		time.Sleep(time.Minute)
		if stalled.Load() {
			n.Error("the guest still waits")
		}
	}, withStallingGuests(&full, &stalled))
}
