package machine

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/vm"
)

// The drivers keep a full disk from their guests. This file has the node notice a
// guest that waits, keep its probes from killing it, and let it go on.
const (
	// diskCheckInterval is how often the node looks at its free space.
	diskCheckInterval = 2 * time.Second
	// nearlyFull is the free space below which a guest may be waiting.
	nearlyFull = 32 << 20
)

// watchDisk has the workers of running guests look at them while the disk is
// nearly full, and once more when it no longer is.
func (m *Manager) watchDisk(ctx context.Context) {
	for wasFull := false; ctx.Err() == nil; pause(ctx, backoff.UntilNext(diskCheckInterval)) {
		_, free, err := sparse.Space(m.Dir)
		full := err == nil && free < nearlyFull
		if full || wasFull {
			m.wakeRunning(!full)
		}
		wasFull = full
	}
}

// wakeRunning also ends the back-off of a guest that could not be resumed, if there is room now.
func (m *Manager) wakeRunning(room bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, w := range m.byName {
		if w.record.Stage != lifecycle.Live {
			continue
		}
		if room && w.problem.Step == lifecycle.Resume {
			w.retryAt = time.Time{}
		}
		signal(w.wake)
	}
}

func waitsForDisk(ctx context.Context, instance vm.Instance) bool {
	ctx, cancel := context.WithTimeout(ctx, stateTimeout)
	defer cancel()
	waiter, can := instance.(vm.DiskWaiter)
	return can && waiter.WaitsForDisk(ctx)
}

// stopProbes holds until the guest is seen running again, when they start anew.
func (w *worker) stopProbes() {
	if w.watch != nil {
		w.watch.keep("probe", "", nil)
	}
}

// runProbes is set.Watch, but a probe that fails while the guest waits for the
// node's disk does not count. That can be before the worker has stopped the probes.
func (t *watch) runProbes(ctx context.Context, set probe.Set, run probe.Run) (failed *probe.Probe, why string) {
	for {
		failed, why = set.Watch(ctx, run)
		if failed == nil || !waitsForDisk(ctx, t.instance) && ctx.Err() == nil {
			return failed, why
		}
		pause(ctx, diskCheckInterval)
		if ctx.Err() != nil {
			return nil, ""
		}
	}
}

// resumeWithoutCluster lets a guest that has waited for the disk go on although
// the node has not heard from the API server yet. It was running when the disk filled.
func (w *worker) resumeWithoutCluster(ctx context.Context, in Intent) {
	if in.Want == lifecycle.Unknown && w.record.Stage == lifecycle.Live && w.presence == lifecycle.Paused && waitsForDisk(ctx, w.instance) {
		_ = w.runOn(ctx) // The next pass tries again.
	}
}
