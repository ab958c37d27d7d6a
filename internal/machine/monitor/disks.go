package monitor

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/vm"
)

// Flush has the guest write its caches to its disks. If it has no agent, or does not answer, they are as after a loss of power.
func (m *Monitor) Flush(ctx context.Context, how guest.Flush) {
	_ = m.link.Tell(ctx, guest.Call{Flush: &how})
}

// FlushUnattended is Flush for a running guest that has no monitor. It gives the agent SettleTime to answer.
func FlushUnattended(ctx context.Context, instance vm.Instance, pod string, how guest.Flush) {
	var link guest.Link
	var following sync.WaitGroup
	defer following.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	spoke := wait.NewSignal()
	following.Go(func() {
		link.Follow(ctx, instance.DialAgent, guest.Setup{Booted: true, Pod: pod}, func(guest.Status) { spoke.Notify() })
	})
	select {
	case <-spoke:
		_ = link.Tell(ctx, guest.Call{Flush: &how})
	case <-time.After(lifecycle.SettleTime):
	case <-ctx.Done():
	}
}

// Grow has a container guest fill a disk that has grown.
func (m *Monitor) Grow(ctx context.Context, call guest.Grow) error {
	if m.Status().Agent.Version < guest.ContainersVersion {
		return errors.New("the device has grown, but the guest booted under an earlier release, whose agent grows no file system; that follows at the next boot")
	}
	return m.link.Tell(ctx, guest.Call{Grow: &call})
}
