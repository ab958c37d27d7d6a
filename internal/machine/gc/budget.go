package gc

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

const (
	// trimPeriod is how often the budget is applied without a prompt. That makes up for a registry that was down.
	trimPeriod = time.Minute
	// A cached template is removed when no VM has been made from it for this long.
	keepTemplates, keepTemplatesWhenFull = 7 * 24 * time.Hour, 10 * time.Minute
)

// Taken returns the space that the copies take.
func Taken(copies []Copy) (bytes int64) {
	for _, c := range copies {
		bytes += c.Bytes
	}
	return bytes
}

// Trim offers one copy after another to drop, while all together take more than the budget, and
// returns what they take then. Drop reports whether the copy is gone.
func Trim(copies []Copy, budget int64, drop func(Copy) bool) (taken int64) {
	taken = Taken(copies)
	for _, c := range copies {
		if taken > budget && c.Bytes > 0 && drop(c) {
			taken -= c.Bytes
		}
	}
	return taken
}

// CouldFit reports whether dropping spare copies might make room for so many bytes.
func CouldFit(root state.Root, bytes int64) bool {
	copies, _ := Copies(root) // A copy that cannot be listed is not dropped either.
	spare := slices.DeleteFunc(copies, func(c Copy) bool { return c.Pushed == "" })
	_, free, err := sparse.Space(string(root))
	return err != nil || bytes <= free+Taken(spare)
}

// Worker is what the budget needs of the worker that serves a copy.
type Worker struct {
	// Remote has the credentials of the VM's pod. It is nil unless the copy may be dropped in favour of the registry's.
	Remote *snapshot.Remote
	Events *events.Recorder
	// Wake has the worker look at the VM's files again.
	Wake wait.Signal
}

// Budget keeps the saved VMs of a node within a number of bytes. It drops spare copies, and never an only copy.
type Budget struct {
	Root      state.Root
	Bytes     int64
	Templates *templates.Cache
	// WorkerOf returns false if no worker serves the VM, because its record was damaged when the daemon started.
	WorkerOf func(state.Record) (Worker, bool)
	// Grown says that a copy may have grown or become spare, and DiskFull that a write has failed for lack of space.
	Grown, DiskFull wait.Signal
	Metrics         *metrics.Metrics
	Log             *slog.Logger
}

// Run applies the budget until ctx ends.
func (b Budget) Run(ctx context.Context) {
	var diskFull, wasOver bool
	for {
		taken := b.trim(ctx, diskFull)
		over := taken > b.Bytes
		if over && !wasOver {
			b.Log.Warn("saved VMs take more than their budget, and none of them is a spare copy", "bytes", taken, "budget", b.Bytes)
		}
		wasOver, diskFull = over, false
		select {
		case <-ctx.Done():
			return
		case <-b.DiskFull:
			diskFull = true
		case <-b.Grown:
		case <-time.After(trimPeriod):
		}
	}
}

// trim returns what the copies take afterwards. On a full disk it drops at least one, if it can.
func (b Budget) trim(ctx context.Context, diskFull bool) (taken int64) {
	copies, _ := Copies(b.Root) // A VM whose record cannot be read keeps its files.
	budget := b.Bytes
	b.Templates.Prune(keepTemplates)
	if diskFull {
		b.Templates.Prune(keepTemplatesWhenFull)
		budget = min(budget, Taken(copies)-1)
	}
	dropped := map[string]bool{}
	taken = Trim(copies, budget, func(c Copy) bool {
		dropped[c.Dir] = b.dropSpare(ctx, c)
		return dropped[c.Dir]
	})
	stored := metrics.Store{Budget: b.Bytes}
	for _, c := range copies {
		if c.Pushed == "" {
			stored.Only += c.Bytes
		} else if !dropped[c.Dir] {
			stored.Spare += c.Bytes
		}
	}
	b.Metrics.Stored(stored)
	return taken
}

func (b Budget) dropSpare(ctx context.Context, c Copy) bool {
	worker, served := b.WorkerOf(c.record)
	err := c.Drop(ctx, worker.Remote)
	switch {
	case !served:
	case err == nil:
		worker.Events.Normal(c.Pod, "LocalCopyDropped", "the node made room by dropping its copy of %s; a wake pulls %s", units.Bytes(c.Bytes), c.Pushed)
		worker.Wake.Notify()
	case errors.Is(err, snapshot.ErrDamaged) && c.Absence == nil:
		worker.Events.Warning(c.Pod, "RegistryCopyDamaged", "the node keeps its copy: %v", err)
		worker.Wake.Notify()
	default:
		b.Log.Debug("a local copy stays", "vm", c.Name, "reason", err)
	}
	return err == nil
}
