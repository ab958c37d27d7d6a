package machine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// liveGuest implements checkpoint.Guest for a VM that runs or sleeps.
type liveGuest struct {
	w *worker
	// onWorker has the worker's goroutine run a function.
	onWorker func(context.Context, func() error) error
}

// callDirectly is onWorker for the worker's own goroutine.
func callDirectly(_ context.Context, do func() error) error { return do() }

func (g liveGuest) Backlog(ctx context.Context) (bytes int64, hasBaseline bool, err error) {
	err = g.onWorker(ctx, func() error {
		bytes, hasBaseline = g.w.backlog(ctx)
		return nil
	})
	return bytes, hasBaseline, err
}

func (g liveGuest) Capture(ctx context.Context, freeze bool) (captured checkpoint.Captured, err error) {
	err = g.onWorker(ctx, func() (err error) {
		if g.w.record().Asleep() {
			captured, err = g.w.captureSleeper(ctx)
		} else {
			captured, err = g.w.capture(ctx, freeze)
		}
		return err
	})
	return captured, err
}

// backlog also has the guest write its caches and its memory, which shortens its next pause.
func (w *worker) backlog(ctx context.Context) (bytes int64, hasBaseline bool) {
	r := w.record()
	if r.Asleep() {
		return 0, true
	}
	if m := w.run.monitor; m != nil && m.AgentConnected() {
		m.Flush(ctx, guest.Flush{})
	}
	w.writeMemory(ctx)
	changes := w.changes()
	// An upload ahead of the pause does not shorten that for a file whose changes are not tracked.
	measure := func(dir string, changed map[string]sparse.Set) {
		more, has := snapshot.Backlog(dir, slices.Collect(maps.Keys(changed)), changed)
		bytes, hasBaseline = bytes+more, hasBaseline && has
	}
	hasBaseline = true
	measure(w.dir().Data(), changedFiles(r.Machine, changes))
	for n, disk := range r.Machine.Disks {
		if dir, _, stored := w.node.volumes.Files(r.ID, disk); stored {
			measure(dir, changedVolume(r.Machine, changes, n))
		}
	}
	return bytes, hasBaseline
}

// changedVolume is changedFiles for the volume of the machine's disk with the given index.
func changedVolume(machine state.Machine, changes vm.Changes, index int) map[string]sparse.Set {
	if change := changes.Disk(len(ownDisks(machine)) + index); change.Known {
		return map[string]sparse.Set{state.DiskFile: change.Extents}
	}
	return nil
}

// capture pauses the guest, notes what it has changed, and copies that if freeze is true.
func (w *worker) capture(ctx context.Context, freeze bool) (c checkpoint.Captured, err error) {
	frozen := w.dir().Frozen()
	if w.run.instance == nil || w.record().Stage != lifecycle.Live {
		return c, lifecycle.ErrStartOver
	}
	if err := errors.Join(os.RemoveAll(frozen), os.Mkdir(frozen, 0o700)); err != nil {
		return c, err
	}
	paused, err := w.whilePaused(ctx, func(pausing context.Context) (err error) {
		var deviceState []string
		if freeze {
			deviceState, err = w.run.instance.Save(pausing, frozen)
		} else {
			err = w.run.instance.Pause(pausing)
		}
		if err != nil {
			return lifecycle.Because(lifecycle.Hypervisor, err)
		}
		changes, r := w.changes(), w.run.monitor.Status().Apply(w.record())
		c, err = w.beginCapture(ctx, r, func(dir string, disk int) (*snapshot.Capture, error) {
			if disk < 0 {
				return snapshot.BeginCapture(dir, r.Machine.Files(), changedFiles(r.Machine, changes))
			}
			return snapshot.BeginCapture(dir, []string{state.DiskFile}, changedVolume(r.Machine, changes, disk))
		})
		if tracker, can := w.run.instance.(vm.Tracker); can && err == nil {
			_ = tracker.ForgetChanges() // Otherwise the next capture only copies more.
		}
		if err != nil || !freeze {
			return err
		}
		return freezeAll(ctx, c, frozen, deviceState)
	})
	w.checkpoints.longestPause = max(w.checkpoints.longestPause, paused)
	return c, err
}

func freezeAll(ctx context.Context, c checkpoint.Captured, frozen string, deviceState []string) error {
	copying, ctx := errgroup.WithContext(ctx)
	copying.Go(func() error { return c.VM.Freeze(ctx, frozen, deviceState) })
	for n, volume := range c.Volumes {
		if volume.Capture != nil {
			dir := filepath.Join(frozen, fmt.Sprint("volume-", n))
			copying.Go(func() error { return errors.Join(os.Mkdir(dir, 0o700), volume.Freeze(ctx, dir, nil)) })
		}
	}
	return copying.Wait()
}

func (w *worker) captureSleeper(ctx context.Context) (checkpoint.Captured, error) {
	saved, _, err := w.dir().OpenSnapshot(w.record())
	if err != nil {
		return checkpoint.Captured{}, err
	}
	c, err := w.beginCapture(ctx, w.record(), func(dir string, disk int) (*snapshot.Capture, error) {
		if disk < 0 {
			return snapshot.CaptureAtRest(dir, saved.Names())
		}
		return snapshot.CaptureAtRest(dir, []string{state.DiskFile})
	})
	c.Time = saved.Created
	return c, err
}

// beginCapture calls begin for the VM's own files with the index -1, and for each stored volume with that of its disk.
func (w *worker) beginCapture(ctx context.Context, r state.Record, begin func(dir string, disk int) (*snapshot.Capture, error)) (c checkpoint.Captured, err error) {
	c = checkpoint.Captured{Record: r, Time: time.Now(), Volumes: make([]checkpoint.CapturedVolume, len(r.Machine.Disks))}
	if c.Record.Machine.Disks, err = w.node.volumes.Look(ctx, r.ID, r.Machine.Disks); err != nil {
		return c, err
	}
	c.VM, err = begin(w.dir().Data(), -1)
	for n, disk := range r.Machine.Disks {
		if err != nil || !disk.Checkpointed() {
			continue
		}
		dir, machine, stored := w.node.volumes.Files(r.ID, disk)
		if !stored {
			return c, lifecycle.Because(lifecycle.VolumeUnavailable, fmt.Errorf("the claim %s is not attached", disk.Claim))
		}
		c.Volumes[n].Machine = machine
		c.Volumes[n].Capture, err = begin(dir, n)
	}
	return c, err
}

// whilePaused calls do, which pauses the guest, and then lets that run on. It returns how long all of that took.
func (w *worker) whilePaused(ctx context.Context, do func(context.Context) error) (time.Duration, error) {
	if w.run.monitor != nil {
		w.run.monitor.StopProbes()
	}
	w.closeGate(nil)
	began := time.Now()
	pausing, cancel := context.WithTimeout(context.WithoutCancel(ctx), lifecycle.StepTimeout)
	defer cancel()
	// A hypervisor that is left in the middle of a save may not resume at once.
	defer context.AfterFunc(ctx, func() { wait.For(pausing, lifecycle.QueryTimeout); cancel() })()
	err := do(pausing)
	resuming, stop := context.WithTimeout(context.WithoutCancel(ctx), lifecycle.QueryTimeout)
	defer stop()
	_ = w.run.gate.Resume(resuming, w.run.instance, w.run.monitor) // The next pass finds a guest that is still paused.
	return time.Since(began), err
}

// mostLeftForMove is how much of its changes a leaving guest may still have when it is saved.
const mostLeftForMove = 16 << 20

// precopy sends the bulk of a leaving guest while that still runs. Its failure only leaves more for the step Push.
func (w *worker) precopy(ctx context.Context, in spec.Intent) error {
	began := time.Now()
	var done snapshot.Progress
	err := w.mover.PrepareToPush(ctx, in)
	if err == nil {
		done, err = w.mover.Run(in, func(remote *snapshot.Remote) error {
			return checkpoint.Precopy(ctx, remote, liveGuest{w, callDirectly}, mostLeftForMove)
		})
	}
	w.node.Metrics.Transferred("push", done.Moved)
	w.run.precopied = ctx.Err() == nil
	if err == nil {
		// The save then finds little to sync.
		_ = errors.Join(durable.Sync(w.dir().File(state.MemoryFile)), durable.Sync(w.dir().File(state.DiskFile)))
	}
	if err == nil && done.Moved > 0 {
		w.events.Normal(in.Pod, "Precopied", "the registry has most of the VM after %s, during which the guest ran on", time.Since(began).Round(time.Millisecond))
	}
	return nil
}
