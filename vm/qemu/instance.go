package qemu

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc"
)

// poll is the back-off for operations that take QEMU a few milliseconds.
var poll = backoff.Policy{First: 2 * time.Millisecond, Max: 20 * time.Millisecond}

const (
	// diskFullStatus is the run state of a guest that QEMU has paused at a failed write. QEMU retries
	// the write on "cont".
	diskFullStatus = "io-error"
	// roomToResume is the free disk space that such a guest needs before it is resumed.
	roomToResume = 16 << 20
)

type instance struct{ *vmproc.Process }

// talk runs fn on a fresh monitor connection. QEMU serves one at a time and
// queues the next, so concurrent calls need no lock.
func (i *instance) talk(ctx context.Context, fn func(*monitor) error) error {
	m, err := dialMonitor(ctx, filepath.Join(i.Dir, qmpSocket))
	if err == nil {
		defer m.close()
		err = fn(m)
	}
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("QEMU did not answer: %w", ctx.Err())
	}
	return err
}

func (i *instance) State(ctx context.Context) (vm.State, error) {
	i.Trim(vmproc.LogFile)
	i.KeepGuard(ctx)
	var now result
	err := i.talk(ctx, func(m *monitor) (err error) {
		now, err = m.call("query-status", nil)
		return err
	})
	if err != nil {
		return vm.Unknown, err
	}
	switch now.Status {
	case "running":
		return vm.Running, nil
	case "internal-error", "guest-panicked", "shutdown":
		return vm.Broken, nil
	default:
		return vm.Paused, nil
	}
}

func (i *instance) Pause(ctx context.Context) error {
	return i.talk(ctx, func(m *monitor) error { return m.run("stop", nil) })
}

func (i *instance) Resume(ctx context.Context) error {
	return i.talk(ctx, func(m *monitor) error {
		if err := abandonSave(ctx, m); err != nil {
			return err
		}
		now, err := m.call("query-status", nil)
		if err != nil {
			return err
		}
		// Without free space, the guest would appear to run and then pause again at once.
		if now.Status == diskFullStatus && !hasRoom(i.Dir) {
			return vm.ErrDiskFull
		}
		return m.run("cont", nil)
	})
}

// hasRoom leaves out the blocks that a file system reserves for root, which QEMU cannot use.
func hasRoom(dir string) bool {
	_, free, err := sparse.Space(dir)
	return (err != nil || free >= roomToResume) && sparse.CanAllocate(dir, roomToResume)
}

// WaitsForDisk implements vm.DiskWaiter.
func (i *instance) WaitsForDisk(ctx context.Context) (waits bool) {
	// If QEMU does not answer, the guest is not known to be waiting.
	_ = i.talk(ctx, func(m *monitor) error {
		now, err := m.call("query-status", nil)
		waits = now.Status == diskFullStatus
		return err
	})
	return waits
}

func (i *instance) PressPower(ctx context.Context) error {
	return i.talk(ctx, func(m *monitor) error { return m.run("system_powerdown", nil) })
}

func (i *instance) SetLink(ctx context.Context, up bool) error {
	return i.talk(ctx, func(m *monitor) error { return m.run("set_link", &parameters{Name: "net0", Up: &up}) })
}

// GrowDisk implements vm.Grower.
func (i *instance) GrowDisk(ctx context.Context, index int, bytes int64) error {
	return i.talk(ctx, func(m *monitor) error { return m.run("block_resize", &parameters{Device: diskID(index), Size: bytes}) })
}

func (i *instance) DialAgent(ctx context.Context) (net.Conn, error) {
	return unixsock.Dial(ctx, filepath.Join(i.Dir, agentSocket))
}
