package monitor

import (
	"context"
	"errors"

	"github.com/torpor/torpor/internal/guest"
)

// Flush has the guest write its caches to its disks. If it has no agent, or does not answer, they are as after a loss of power.
func (m *Monitor) Flush(ctx context.Context, how guest.Flush) {
	_ = m.link.Tell(ctx, guest.Call{Flush: &how})
}

// Grow has a container guest fill a disk that has grown.
func (m *Monitor) Grow(ctx context.Context, call guest.Grow) error {
	if m.Status().Agent.Version < guest.ContainersVersion {
		return errors.New("the device has grown, but the guest booted under an earlier release, whose agent grows no file system; that follows at the next boot")
	}
	return m.link.Tell(ctx, guest.Call{Grow: &call})
}
