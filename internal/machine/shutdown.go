package machine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/vm"
)

// maxSaves is how many guests SaveAll saves at once.
const maxSaves = 8

// SaveAll is called in place of Run when the host shuts down. It saves every
// running guest on the node and ends its hypervisor, and needs neither the cluster
// nor the registry. The next Run wakes those whose pods want them running.
//
// A guest that cannot be saved is left running, and holds up no other.
func (m *Manager) SaveAll(ctx context.Context) (saved int, err error) {
	m.node.observer = noObserver{}
	workers := slices.DeleteFunc(m.node.workers.all(), func(w *worker) bool { return w.record().Stage != lifecycle.Live })

	// All are paused first. On a full disk, one that ran on would take the room that another's save has set free.
	var pausing sync.WaitGroup
	for _, w := range workers {
		defer w.releaseInstance()
		pausing.Go(func() { w.pauseForShutdown(ctx) })
	}
	pausing.Wait()

	problems := make([]error, len(workers))
	var saving errgroup.Group
	saving.SetLimit(maxSaves)
	for n, w := range workers {
		saving.Go(func() error {
			problems[n] = w.saveForShutdown(ctx)
			return nil
		})
	}
	_ = saving.Wait() // Each problem is kept above.

	for n, w := range workers {
		// The other saves may have left more room than they took.
		if problems[n] != nil {
			problems[n] = w.saveForShutdown(ctx)
		}
		if problems[n] != nil {
			problems[n] = fmt.Errorf("save the VM of %s/%s: %w", w.record().Pod.Namespace, w.record().Pod.Name, problems[n])
		}
		if w.record().Stage == lifecycle.Saved {
			saved++
		} else if w.run.instance != nil {
			_ = w.runOn(ctx) // The failed save has been reported.
		}
	}
	return saved, errors.Join(problems...)
}

// pauseForShutdown ignores failures, since the save meets them again.
func (w *worker) pauseForShutdown(ctx context.Context) {
	query := func(ask func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
		defer cancel()
		return ask(ctx)
	}
	if err := query(w.findInstance); err != nil || w.run.instance == nil {
		return
	}
	var now vm.State
	if r := w.record(); len(r.Machine.Disks) > 0 && r.Machine.HasAgent() {
		_ = query(func(ctx context.Context) (err error) {
			now, err = w.run.instance.State(ctx)
			return err
		})
	}
	if now == vm.Running {
		monitor.FlushUnattended(ctx, w.run.instance, w.record().Pod.UID, guest.Flush{})
	}
	_ = query(w.run.instance.Pause)
}

// saveForShutdown may be repeated. It does nothing for a VM whose hypervisor has ended.
func (w *worker) saveForShutdown(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.StepTimeout)
	defer cancel()
	in := spec.Intent{Pod: w.record().Pod, Want: lifecycle.Run}
	if w.run.instance == nil {
		if err := w.findInstance(ctx); err != nil || w.run.instance == nil {
			return err
		}
	}
	if w.record().Stage == lifecycle.Live {
		if err := w.save(ctx, in); err != nil {
			return err
		}
	}
	return w.stop(ctx, in)
}

// noObserver drops what would go to the API server. Events are still logged.
type noObserver struct{}

func (noObserver) Changed(spec.Pod)             {}
func (noObserver) Event(spec.Pod, events.Event) {}
func (noObserver) Ended(spec.Pod, Status)       {}
func (noObserver) Removed(spec.Name)            {}
