package machine

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// directory knows which worker serves each VM name and each pod, and moves pods between workers.
type directory struct {
	node  *node
	added wait.Signal

	// mu is taken before the lock of any mailbox. No I/O happens under it.
	mu     sync.RWMutex
	byName map[spec.Name]*worker
	byPod  map[string]*worker
	// unstarted are the workers whose goroutines run has yet to start.
	unstarted []*worker
}

func newDirectory(n *node) *directory {
	return &directory{node: n, added: wait.NewSignal(), byName: map[spec.Name]*worker{}, byPod: map[string]*worker{}}
}

// run starts the goroutine of each worker, and returns once ctx and all of those have ended.
func (d *directory) run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for {
		d.mu.Lock()
		for _, w := range d.unstarted {
			running.Go(func() { w.loop(ctx) })
		}
		d.unstarted = nil
		d.mu.Unlock()
		select {
		case <-d.added:
		case <-ctx.Done():
			return
		}
	}
}

// create makes a worker for the name. It needs the lock.
func (d *directory) create(name spec.Name) *worker {
	w := newWorker(d.node, name)
	d.byName[name] = w
	d.unstarted = append(d.unstarted, w)
	d.added.Notify()
	return w
}

// workerFor returns the name's worker, and creates one if there is none. It needs the lock.
func (d *directory) workerFor(name spec.Name) *worker {
	if w := d.byName[name]; w != nil {
		return w
	}
	return d.create(name)
}

// assign needs the lock.
func (d *directory) assign(pod claimant, w *worker) {
	d.byPod[pod.Pod.UID] = w
	w.mailbox.add(pod)
}

// deliver puts an intent in the mailbox of its pod's worker.
func (d *directory) deliver(in spec.Intent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	w := d.byPod[in.Pod.UID]
	if w == nil && in.Want.Leaving() {
		return
	}
	if w == nil {
		w = d.workerFor(spec.Name{Namespace: in.Pod.Namespace, VM: in.Spec.Name})
		d.byPod[in.Pod.UID] = w
	}
	w.mailbox.put(in)
}

// addStored gives a stored VM its worker, unless another VM has its name or its pod.
func (d *directory) addStored(r state.Record) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byName[r.ServedName()] != nil || d.byPod[r.Pod.UID] != nil {
		return false
	}
	w := d.create(r.ServedName())
	d.assign(claimant{Intent: spec.Intent{Pod: r.Pod}, since: time.Now()}, w)
	w.load(r)
	return true
}

// addRepaired gives a worker that has no VM one whose record has been repaired, unless its pod has another worker.
func (d *directory) addRepaired(w *worker, r state.Record) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch d.byPod[r.Pod.UID] {
	case nil:
		d.assign(keeperOf(r), w)
	case w:
		w.mailbox.setRefusal(r.Pod.UID, refusal{})
	default:
		return false
	}
	w.load(r)
	return true
}

// keeperOf stands in for the pod of a VM that no longer has one.
func keeperOf(r state.Record) claimant {
	return claimant{Intent: spec.Intent{Pod: r.Pod, Want: lifecycle.Keep}, since: time.Now()}
}

// sortPods forgets the worker's pods that have left without a VM, and passes on those that now ask for
// another name. If that leaves no pod, it retires the worker and returns false.
func (d *directory) sortPods(w *worker) (needed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, pod := range w.mailbox.takeMisplaced() {
		if pod.Want.Leaving() {
			delete(d.byPod, pod.Pod.UID)
			d.node.observer.Changed(pod.Pod)
		} else {
			d.assign(pod, d.workerFor(spec.Name{Namespace: pod.Pod.Namespace, VM: pod.Spec.Name}))
		}
	}
	if !w.mailbox.closeIfEmpty() {
		return true
	}
	if d.byName[w.name] == w {
		delete(d.byName, w.name)
	}
	return false
}

// handOff moves the worker's VM, with the given record, to a new worker. The VM's pod goes with it.
func (d *directory) handOff(w *worker, r state.Record) {
	d.mu.Lock()
	defer d.mu.Unlock()
	pod, found := w.mailbox.take(r.Pod.UID)
	if !found {
		pod = keeperOf(r)
	}
	next := d.create(r.ServedName())
	owned := w.owner.Status()
	owned.Verdict = ownership.NoVerdict
	next.switchTo(r, w.store.Files(), owned)
	d.assign(pod, next)
	w.forgetVM()
}

// takeOver gives a worker that has no VM the VM and the pod of another, which is retired.
// It returns false unless that other worker is resting.
func (d *directory) takeOver(w *worker, from spec.Name) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	other := d.byName[from]
	if other == nil {
		return false
	}
	last, closed := other.mailbox.closeIfResting()
	if !closed {
		return false
	}
	delete(d.byName, from)
	w.switchTo(last.record, last.files, last.ownership)
	for _, pod := range last.pods {
		d.assign(pod, w)
	}
	return true
}

// withPod calls do with the mailbox that has the pod, and reports whether one has. The pod does not move meanwhile.
func (d *directory) withPod(uid string, do func(*mailbox)) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	w := d.byPod[uid]
	if w != nil {
		do(w.mailbox)
	}
	return w != nil
}

// viewOf returns the view of the pod's worker, and the pod in it. That is nil if there is no such pod.
func (d *directory) viewOf(uid string) (v *view, pod *claimant) {
	v = &view{}
	d.withPod(uid, func(b *mailbox) { v = b.view() })
	return v, v.find(uid)
}

// views returns the view of every worker.
func (d *directory) views() (all []*view) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, w := range d.byName {
		all = append(all, w.mailbox.view())
	}
	return all
}

// withRecord returns the views of the workers whose records match. Unlike views, it copies nothing of the others,
// so every claim can afford it.
func (d *directory) withRecord(matches func(spec.Name, *state.Record) bool) (found []*view) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	for name, w := range d.byName {
		var matched bool
		if w.mailbox.update(func() { matched = matches(name, &w.mailbox.published.record) }); matched {
			found = append(found, w.mailbox.view())
		}
	}
	return found
}

// named returns nil if the name has no worker. Of another goroutine's worker, only the constant fields may be used.
func (d *directory) named(name spec.Name) *worker {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.byName[name]
}

func (d *directory) all() []*worker {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.Collect(maps.Values(d.byName))
}

// Parent implements fork.VMs.
func (d *directory) Parent(name spec.Name) (machine state.Machine, exists, forkable bool) {
	w := d.named(name)
	if w == nil {
		return machine, false, false
	}
	v := w.mailbox.view()
	// A guest does not answer while it is paused for a capture.
	beingCaptured := v.attempt.doing.step == lifecycle.CaptureForFork && v.run.monitor != nil
	return v.record.Machine, true, beingCaptured || v.forkable()
}

// PendingForks implements fork.VMs.
func (d *directory) PendingForks(parent spec.Name) (arrivals []time.Time) {
	for _, v := range d.views() {
		blank := v.record.Stage == lifecycle.None || v.record.Stage == lifecycle.Blank
		if v.name.Namespace != parent.Namespace || !blank || v.attempt.problem.Reason.Permanent() {
			continue
		}
		for _, pod := range v.pods {
			if pod.Spec.From.Parent == parent.VM && !pod.Want.Leaving() {
				arrivals = append(arrivals, pod.since)
			}
		}
	}
	return arrivals
}

// Wake implements fork.VMs.
func (d *directory) Wake(name spec.Name) {
	if w := d.named(name); w != nil {
		w.mailbox.wake.Notify()
	}
}
