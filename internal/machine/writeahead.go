package machine

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/vm"
)

// A running guest's memory is written to its file ahead of a save, whose pause would otherwise be long. This goes by the size
// of that memory and not by its changes, so that a guest which keeps rewriting the same pages costs the disk nothing.

const (
	// leastGrowth is how much more memory a guest must use before that is written.
	leastGrowth = 256 << 20
	// A guest that has grown by noticeableGrowth within the last resync period is looked at every growthPeriod.
	noticeableGrowth = 32 << 20
	growthPeriod     = 2 * time.Second
)

// growth follows how much memory a hypervisor has of its own.
type growth struct {
	// written is its size when it was last written to the file, and noticed its size at noticedAt.
	written, noticed int64
	noticedAt        time.Time
}

// planWriteAhead reports whether the guest's memory is to be written now, and how soon to look again.
func (w *worker) planWriteAhead() (due bool, rest time.Duration) {
	machine, settled := w.record().Machine, w.seen.presence == lifecycle.Running && w.history.launch.kind == noLaunch
	if w.run.monitor == nil || !settled || machine.Memory.Shared || machine.Size.MemoryBytes <= leastGrowth {
		return false, lifecycle.ResyncPeriod
	}
	usage, err := w.run.monitor.Guest().Usage()
	if err != nil {
		return false, lifecycle.ResyncPeriod
	}
	g, rest := &w.run.growth, lifecycle.ResyncPeriod
	if usage.OwnBytes-g.noticed >= noticeableGrowth {
		g.noticed, g.noticedAt = usage.OwnBytes, time.Now()
	}
	if time.Since(g.noticedAt) < lifecycle.ResyncPeriod {
		rest = growthPeriod
	}
	return w.checkpoints.job == nil && usage.OwnBytes-g.written >= max(leastGrowth, g.written/4), rest
}

func (w *worker) writeMemory(ctx context.Context) {
	if w.run.monitor == nil || w.seen.presence != lifecycle.Running {
		return
	}
	usage, _ := w.run.monitor.Guest().Usage()
	w.run.growth.written = usage.OwnBytes
	if tracker, can := w.run.instance.(vm.Tracker); can {
		_ = tracker.WriteMemory(ctx) // The save meets the same error.
	}
}
