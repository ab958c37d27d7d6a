package machine

import (
	"context"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// lookAgain covers lost events, and lets a permanent failure lift.
	lookAgain = 15 * time.Second
	// stateTimeout is how long a hypervisor may take before it counts as silent.
	stateTimeout = 5 * time.Second
	// stepTimeout ends a step that waits for a hypervisor. It allows for a slow
	// disk, which the hypervisor flushes.
	stepTimeout = 10 * time.Minute
)

var retryDelay = backoff.Policy{First: 250 * time.Millisecond, Max: lookAgain}

// claimant is a pod that asks for the worker's name.
type claimant struct {
	Intent
	since, asked time.Time
	// report is the last that was made, and has held since steady.
	report lifecycle.Report
	steady time.Time
	// shown is the last status that was announced, and restless since when that has been neither ready nor hibernated.
	shown    Status
	restless time.Time
	// glimpsed means that someone has read another since, which may have passed.
	glimpsed bool
	refusal  refusal
}

// refusal is why a pod could not claim its name. While it is recent, other work under that name goes first.
type refusal struct {
	lifecycle.Problem
	at time.Time
}

func (r refusal) recent() bool { return time.Since(r.at) < 4*lookAgain }

// task is a step on behalf of an intent.
type task struct {
	step lifecycle.Step
	Intent
}

func (t task) same(other task) bool {
	return t.step == other.step && t.Pod == other.Pod && reflect.DeepEqual(t.Spec, other.Spec)
}

// worker serves one VM name.
type worker struct {
	*Manager
	vmName
	started bool
	wake    chan struct{}

	// Written under the manager's lock, from any goroutine.
	pods     []*claimant
	retryAt  time.Time
	heard    heard
	progress string
	secrets  map[secret]authn.Keychain
	timeline []Moment
	removal  removal
	callers

	// Written under the lock by the worker alone, which may read them without it.
	record   record
	presence lifecycle.Presence
	// localErr is why there is no local snapshot.
	localErr  error
	files     localFiles
	settling  bool
	watch     *watch
	doing     task
	interrupt context.CancelFunc
	// problem is that of the pod troubled, and of no namesake.
	problem   lifecycle.Problem
	troubled  Pod
	ownership ownership
	upkeep    upkeep
	// resting is true while the worker's goroutine waits, and so reads nothing.
	resting bool
	arrival arrival
	// noDisk and noPort say what a running guest has lost.
	noDisk, noPort bool
	// stopIdling is set while the machine is being copied or reviewed.
	stopIdling context.CancelFunc
	// hold has the port of a machine that sleeps, and shut means that it keeps noise out.
	hold network.Hold
	shut bool
	// roused means that the hypervisor was started to end a sleep.
	roused bool
	// busyWith is what last kept the guest awake.
	busyWith string

	// The worker's alone.
	instance vm.Instance
	vigil    *vigil
	gate     *packetGate
	// resumed means that the guest was let run, and has not been seen running since.
	resumed           bool
	attempts, crashes int
	launch            launch
	// restarts counts the steps in a row that ended early because something had changed.
	restarts int
	// failedLoans counts those in a row, and lendAgain is when the next may be tried.
	failedLoans int
	lendAgain   time.Time
	// paused is when the guest stopped for a hibernation that is still to be measured.
	paused time.Time
	// expired means that the current wait's deadline has been announced.
	expired bool
}

func (m *Manager) pathOf(r record, parts ...string) string {
	return filepath.Join(m.Dir, r.ID, filepath.Join(parts...))
}

func (w *worker) path(parts ...string) string { return w.pathOf(w.record, parts...) }

func (w *worker) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

// store makes r the record, on disk first.
func (w *worker) store(r record) error {
	r.Version = recordVersion
	w.Log.Debug("storing a record", "vm", w.name, "stage", r.Stage)
	if err := durable.Write(filepath.Join(w.Dir, r.ID, recordFile), r); err != nil {
		return because(lifecycle.Storage, err)
	}
	w.locked(func() { w.record = r })
	w.Log.Debug("stored a record", "vm", w.name)
	return nil
}

// note is store for what must take effect even on a full disk.
func (w *worker) note(r record) {
	if err := w.store(r); err != nil {
		w.Log.Warn("cannot store a VM's record", "vm", w.name, "error", err)
		w.locked(func() { w.record = r })
	}
}

func (w *worker) find(uid string) *claimant {
	if n := slices.IndexFunc(w.pods, func(c *claimant) bool { return c.Pod.UID == uid }); n >= 0 {
		return w.pods[n]
	}
	return nil
}

func (w *worker) drop(uid string) {
	w.pods = slices.DeleteFunc(w.pods, func(c *claimant) bool { return c.Pod.UID == uid })
	delete(w.byPod, uid)
}

// serving returns the pod whose want is followed: the machine's owner, until a
// successor may take over.
func (w *worker) serving() *claimant {
	owner := w.find(w.record.Pod.UID)
	if owner != nil && !lifecycle.Inheritable(owner.Want, w.facts(owner)) {
		return owner
	}
	var refused *claimant
	for _, pod := range w.pods {
		switch {
		case pod.Want.Leaving(), owner != nil && pod.Spec.Refusal != "":
		case !pod.refusal.recent():
			return pod
		case refused == nil:
			refused = pod
		}
	}
	if owner != nil && (refused == nil || lifecycle.Decide(owner.Want, w.facts(owner)) != lifecycle.Idle) {
		return owner
	}
	return refused
}

func (w *worker) plan() task {
	pod := w.serving()
	if pod == nil {
		return task{}
	}
	if w.removal.done != nil && w.presence != lifecycle.Unseen {
		return task{lifecycle.Remove, pod.Intent}
	}
	if w.outdated(pod) {
		return task{lifecycle.Decide(lifecycle.Delete, w.facts(pod)), pod.Intent}
	}
	return task{lifecycle.Decide(pod.Want, w.facts(pod)), pod.Intent}
}

// outdated reports whether a machine that has no state yet was made for an
// earlier version of its pod, which then starts over.
func (w *worker) outdated(pod *claimant) bool {
	r, spec := w.record, pod.Spec
	if r.Pod.UID != pod.Pod.UID || r.used() || pod.Want == lifecycle.Unknown || r.Removed {
		return false
	}
	return spec.Name != w.name || spec.MustRestore && spec.Loss != DeclareLost || spec.Refusal != "" || spec.Image != r.Machine.Image ||
		spec.Network != r.Network || spec.Size != r.Machine.Size && r.Machine.MachineID == ""
}

func (w *worker) run(ctx context.Context) {
	defer w.locked(func() { w.stall(false) })
	defer w.letGoOfPort()
	defer w.letGo()
	for ctx.Err() == nil {
		next, rest, needed := w.pass(ctx)
		if !needed {
			return
		} else if next.step == lifecycle.Idle {
			w.rest(ctx, min(rest, w.follow(ctx, next.Intent), w.lend(ctx), w.review(ctx, next.Intent)))
		}
	}
}

// pass looks, and takes the next step if there is one. No one removes a snapshot in between.
func (w *worker) pass(ctx context.Context) (next task, rest time.Duration, needed bool) {
	if w.record.Stage == lifecycle.Saved {
		// Whatever else keeps the directory from being locked shows in the step.
		if release, err := lockFiles(ctx, w.path()); err == nil {
			defer release()
		} else if ctx.Err() != nil {
			return next, 0, false
		}
	}
	w.observe(ctx)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if next, rest, needed = w.begin(cancel); next.step != lifecycle.Idle {
		if err := w.perform(ctx, next); err == nil || ctx.Err() == nil {
			w.conclude(next, err)
		}
	}
	return next, rest, needed
}

// begin chooses the next task. If that is to do nothing, rest says for how long.
func (w *worker) begin(interrupt context.CancelFunc) (next task, rest time.Duration, needed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, pod := range slices.Clone(w.pods) {
		if pod.Pod.UID == w.record.Pod.UID || pod.Want == lifecycle.Unknown {
			continue
		}
		if pod.Want.Leaving() {
			w.drop(pod.Pod.UID)
			w.observer.Changed(pod.Pod)
		} else if pod.Spec.Name != w.name {
			w.drop(pod.Pod.UID)
			w.assign(pod, pod.Spec.Name)
		}
	}
	if len(w.pods) == 0 {
		if delete(w.byName, w.vmName); w.removal.done != nil {
			w.removal.done <- nil
		}
		return task{}, 0, false
	}

	next, rest = w.plan(), lookAgain
	w.stall(w.record.asleep() && next.step != lifecycle.Idle)
	w.resumed = w.resumed && next.step == lifecycle.Resume
	if next.step != w.problem.Step || next.Pod != w.troubled {
		w.problem, w.attempts = lifecycle.Problem{}, 0
	} else if wait := time.Until(w.retryAt); next.step != lifecycle.Idle && wait > 0 {
		next.step, rest = lifecycle.Idle, wait
	}
	w.doing, w.interrupt = next, interrupt
	w.announce()
	return next, rest, true
}

func (w *worker) rest(ctx context.Context, rest time.Duration) {
	// A VM that is well is looked at less often, and together with the others, which costs less.
	if rest >= lookAgain && w.well() {
		rest = backoff.UntilNext(2 * lookAgain)
	}
	var exited <-chan struct{}
	if w.instance != nil {
		exited = w.instance.Done()
	}
	w.locked(func() { w.resting = true })
	defer w.locked(func() { w.resting = false })
	select {
	case <-ctx.Done():
	case <-w.wake:
	case <-exited:
	case <-time.After(rest):
	}
}

func (w *worker) well() (well bool) {
	w.locked(func() {
		pod := w.serving()
		well = pod != nil && pod.shown.State == lifecycle.Ready && w.upkeep.reviewAt.IsZero()
	})
	return well
}

func (w *worker) perform(ctx context.Context, t task) error {
	w.Log.Debug(string(t.step), "vm", w.name)
	if !t.step.Interruptible() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, stepTimeout)
		defer cancel()
	}
	return w.transfers.run(ctx, t, func() error { return steps[t.step](w, ctx, t.Intent) })
}

var steps = map[lifecycle.Step]func(*worker, context.Context, Intent) error{
	lifecycle.Adopt:    (*worker).adoptOrEnd,
	lifecycle.Claim:    (*worker).claim,
	lifecycle.Build:    (*worker).build,
	lifecycle.Clone:    (*worker).clone,
	lifecycle.Archive:  (*worker).archive,
	lifecycle.Boot:     (*worker).boot,
	lifecycle.Resume:   (*worker).resume,
	lifecycle.Recover:  (*worker).recover,
	lifecycle.Finish:   (*worker).finish,
	lifecycle.Save:     (*worker).saveOrGiveUp,
	lifecycle.Stop:     (*worker).stop,
	lifecycle.Inspect:  (*worker).inspect,
	lifecycle.Index:    (*worker).index,
	lifecycle.Push:     (*worker).push,
	lifecycle.Announce: (*worker).announceSnapshot,
	lifecycle.Confirm:  (*worker).confirm,
	lifecycle.Verify:   (*worker).verify,
	lifecycle.Pull:     (*worker).pull,
	lifecycle.Restore:  (*worker).restore,
	lifecycle.Doze:     (*worker).doze,
	lifecycle.Hold:     (*worker).holdPort,
	lifecycle.Rouse:    (*worker).rouse,
	lifecycle.Unhold:   (*worker).unhold,
	lifecycle.Remove:   (*worker).remove,
	lifecycle.Discard:  (*worker).discard,
	lifecycle.Erase:    (*worker).erase,
}
