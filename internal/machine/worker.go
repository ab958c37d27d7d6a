package machine

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/idle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// worker serves one VM name.
type worker struct {
	// These are constant, and safe for any goroutine.
	node        *node
	name        spec.Name
	mailbox     *mailbox
	events      *events.Recorder
	credentials *transfer.Credentials

	// The worker's goroutine alone uses the rest. Each part has a lifetime of its own.
	store       *state.Store     // The record is replaced when the worker gets another VM.
	owner       *ownership.Owner // What is known of the Lease is renewed each time that is read or written.
	upkeep      *gc.Upkeep       // The checks of a saved VM are reset when it gets another pod.
	mover       transfer.Mover   // It has no state of its own.
	history     history          // This is reset when the worker gets another VM.
	seen        observation      // This is renewed at each pass.
	attempt     attempt          // This is reset when another step is required, or another pod is served.
	run         run              // This is reset for each hypervisor.
	idle        idle.Detector    // This is reset when the VM's tap is removed.
	tap         idle.Tap         // The tap is held from the start of a sleep until the wake.
	checkpoints checkpoints      // Its job ends before any step that may change the VM's files.
	parent      fork.Parent      // The back-off of captures for forks is reset when one succeeds.
}

// observation is what the host said at the start of a pass.
type observation struct {
	presence lifecycle.Presence
	// noDisk is true if someone has removed the disk of a running guest.
	noDisk bool
	// volumes are those that the VM has, or that its guest has had.
	volumes []volumes.Status
	pulls   pulls
}

// history is what a worker remembers of its VM across hypervisors, and does not store.
type history struct {
	// crashes counts how often in a row the hypervisor has ended by itself.
	crashes int
	launch  launch
	// pausedAt is when the guest was paused for a hibernation that is still to be measured.
	pausedAt time.Time
	// archiveDone is true once the last snapshot of a deleted pod has been pushed, or given up.
	archiveDone bool
	rollback    rollback
	// controllerChecked is the leaving pod for which the step CheckController has been taken.
	controllerChecked spec.Pod
	// volumesChecked is the ID of a snapshot whose volumes need not go back to it, and unresumable that of one which has failed to wake.
	volumesChecked, unresumable string
}

func newWorker(n *node, name spec.Name) *worker {
	w := &worker{node: n, name: name, seen: observation{presence: lifecycle.Absent}}
	w.events = events.NewRecorder(name.VM, n.Log, func(pod spec.Pod, e events.Event) { n.observer.Event(pod, e) })
	w.mailbox = &mailbox{node: n, name: name, events: w.events, wake: wait.NewSignal(), interrupt: func() {}}
	w.credentials = &transfer.Credentials{Open: func(secret string) authn.Keychain { return n.PullSecret(name.Namespace, secret) }}
	w.store = &state.Store{Root: n.root, Remote: n.Remote, Log: n.Log, Hooks: n.Hooks, Changed: w.publish}
	w.owner = &ownership.Owner{
		Name: name, Node: n.Node, Cluster: n.Cluster, Store: w.store, Remote: w.remote, Events: w.events, Log: n.Log,
		HypervisorGone: func() bool { return w.seen.presence == lifecycle.Absent },
	}
	w.upkeep = &gc.Upkeep{Owner: w.owner, Schedule: n.schedule, Archive: w.archiveHibernated, Grown: n.grown, Metrics: n.Metrics}
	w.mover = transfer.Mover{Upkeep: w.upkeep, Keychains: w.keychains, Bases: func(s snapshot.Snapshot) []snapshot.Base { return n.basesOf(w.record().ID, s) }, Show: w.mailbox.showProgress}
	w.idle = idle.Detector{Taps: n.Taps, MilliCPU: n.IdleMilliCPU}
	w.tap = idle.Tap{Taps: n.Taps, Wake: w.mailbox.needGuest}
	w.parent = fork.Parent{Sources: n.forks, Name: name}
	w.publish()
	return w
}

// load gives the worker a stored VM, whose hypervisor is still to be looked for.
func (w *worker) load(r state.Record) {
	w.seen = observation{presence: lifecycle.Unseen}
	if r.Stage == lifecycle.Live {
		w.run.phase = justAdopted
	}
	w.store.Replace(r, state.Files{})
	w.events.Mark("Found", "the daemon has read the VM's record, and finds it "+string(r.Stage))
}

// switchTo gives the worker another VM, which has no hypervisor.
func (w *worker) switchTo(r state.Record, files state.Files, owned ownership.Status) {
	w.history, w.run, w.checkpoints = history{}, run{}, checkpoints{}
	w.owner.Replace(owned)
	w.upkeep.Reset()
	w.store.Replace(r, files)
}

func (w *worker) forgetVM() {
	w.switchTo(state.Record{}, state.Files{Err: snapshot.ErrAbsent}, ownership.Status{})
}

// loop observes, decides and acts, until ctx ends or the worker has no pod left.
func (w *worker) loop(ctx context.Context) {
	for needed := true; needed && ctx.Err() == nil; {
		var rest *time.Duration
		wait.Apart(func() { rest, needed = w.pass(ctx) })
		if rest != nil {
			needed = w.rest(ctx, *rest)
		}
	}
	w.stopCheckpoint()
	w.releaseInstance()
	w.releaseTap()
	w.mailbox.update(func() { w.mailbox.setUnmet(false) })
}

// pass takes one step, or else returns how long to rest at most. Needed is false if the worker is retired.
func (w *worker) pass(ctx context.Context) (rest *time.Duration, needed bool) {
	unlock := w.lockSavedFiles(ctx)
	defer unlock()
	if ctx.Err() != nil {
		return nil, false
	}
	w.observe(ctx)

	stepCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	next, settled := w.decide(cancel)
	w.noteSecrets(next.Intent)
	if !next.step.LeavesFiles() {
		w.stopCheckpoint()
	}
	switch {
	case !settled:
		return nil, w.node.workers.sortPods(w)
	case next.step == lifecycle.Idle:
		unlock()
		return new(w.planRest(min(w.attempt.backOffLeft(), w.attend(ctx, next.Intent), w.followPulls(next.Pod), w.planCheckpoint(ctx, next.Intent), w.planBackground()))), true
	case next.step == lifecycle.CaptureForFork:
		w.captureForFork(stepCtx)
	case next.step == lifecycle.Checkpoint:
		w.checkpoints.job.Serve(stepCtx)
	case next.step == lifecycle.CheckRollback:
		_ = w.checkRollback(stepCtx, next.Intent) // The pod's condition shows the error.
	case next.step == lifecycle.WriteMemory:
		w.writeMemory(stepCtx)
	case next.step.Background():
		unlock()
		// A check acts for the VM's owner, even if another pod waits for the name.
		w.upkeep.Check(stepCtx, next.step, w.view().owningPod().Intent)
	default:
		err := w.perform(stepCtx, next)
		// An interrupted step has not failed.
		if err == nil || stepCtx.Err() == nil {
			w.conclude(next, err)
		}
		// Packets wait for the monitor to set a woken guest's clock. The next pass would first ask the hypervisor, which is slow to answer just now.
		if err == nil && next.step == lifecycle.WakeUp {
			_ = w.ensureMonitor(ctx, next.Intent) // The next pass tries again.
		}
	}
	return nil, true
}

// lockSavedFiles keeps a command from removing a snapshot between the worker's look at it and its step.
func (w *worker) lockSavedFiles(ctx context.Context) (unlock func()) {
	if w.record().Stage == lifecycle.Saved {
		// Whatever keeps the directory from being locked shows in the step.
		if unlock, err := w.dir().Lock(ctx); err == nil {
			return sync.OnceFunc(unlock)
		}
	}
	return func() {}
}

// observe asks the host what the record cannot know.
func (w *worker) observe(ctx context.Context) {
	presence := w.seen.presence
	if w.run.instance != nil {
		presence = presenceOf(ctx, w.run.instance)
	}
	pulls := w.observePulls()
	if pulls.lost && presence != lifecycle.Absent {
		presence = lifecycle.Broken
	}
	switch presence {
	case lifecycle.Absent:
		w.releaseInstance()
		w.node.admission.release(w.record().ID)
	case lifecycle.Silent:
		w.node.Metrics.Unanswered()
	default:
	}
	w.store.Inspect()
	w.seen = observation{presence: presence, noDisk: w.diskGone(), volumes: w.node.volumes.Of(w.record()), pulls: pulls}
}

func presenceOf(ctx context.Context, instance vm.Instance) lifecycle.Presence {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
	defer cancel()
	said, _ := instance.State(ctx) // Without an answer, the state is unknown.
	select {
	case <-instance.Done():
		return lifecycle.Absent
	default:
	}
	switch said {
	case vm.Running:
		return lifecycle.Running
	case vm.Paused:
		return lifecycle.Paused
	case vm.Broken:
		return lifecycle.Broken
	default:
		return lifecycle.Silent
	}
}

// diskGone reports whether someone has removed the disk of a running guest. If the record went
// too, it is put back, so that no blank guest starts under the name.
func (w *worker) diskGone() bool {
	if w.record().Stage != lifecycle.Live {
		return false
	}
	if _, err := os.Stat(w.dir().Record()); errors.Is(err, os.ErrNotExist) {
		if err := os.MkdirAll(string(w.dir()), 0o700); err == nil {
			w.store.Note(w.record())
		}
	}
	_, err := os.Stat(w.dir().File(state.DiskFile))
	return errors.Is(err, os.ErrNotExist)
}

// decide chooses the next task and publishes it, under one lock. So every intent either counts in the
// choice, or finds the task under way and may interrupt it. If the pods are not settled, it chooses nothing.
func (w *worker) decide(interrupt context.CancelFunc) (next task, settled bool) {
	b := w.mailbox
	b.mu.Lock()
	defer b.mu.Unlock()
	// Whatever a pod has just asked for, such as the signal that stops its command, comes before a check.
	if b.inbox.retryNow {
		w.upkeep.Postpone()
	}
	b.published = w.state()
	v := b.current()
	if !v.settled() {
		return task{}, false
	}
	pod := v.served()
	facts := v.facts(pod)
	required := task{lifecycle.Required(pod.Want, facts), pod.Intent}
	facts.Postponed = w.attempt.prepare(required, b.inbox.retryNow)
	next = task{lifecycle.Decide(pod.Want, facts), pod.Intent}

	// Background work is planned anew before each rest, since any step may change what it rests on.
	w.attempt.doing, w.attempt.forkDue, w.attempt.writeDue, w.attempt.checkpointWaits = next, false, false, false
	w.upkeep.Postpone()
	if required.step != lifecycle.Discard {
		w.upkeep.RevokePermit()
	}
	// The VM's next deletion gets a last snapshot of its own.
	if !pod.Want.Leaving() && facts.Stage != lifecycle.Parting {
		w.history.archiveDone = false
	}
	b.published, b.interrupt, b.inbox.retryNow = w.state(), interrupt, false
	b.setUnmet(facts.Asleep && required.step != lifecycle.Idle)
	b.notify()
	return next, true
}

// planBackground marks the background steps that are due, and returns how long until the next one is.
func (w *worker) planBackground() time.Duration {
	v := w.view()
	var needs lifecycle.Checks
	if owner := v.owningPod(); owner != nil {
		needs = lifecycle.ChecksFor(owner.Want, v.facts(owner), v.ownership.Standing, v.ownership.MayRun(v.record))
		// No pod shows that a kept VM's controller has ended, nor that another Deployment has adopted a ReplicaSet.
		r := &v.record
		unseen := r.Lifetime.Limited() && (needs.Unclaimed || r.Used() && !r.Aside && r.Machine.Lifetime.UID != r.Owner)
		needs.Lease = needs.Lease || unseen || r.Used() && r.LifetimeChanged(owner.Intent)
	}
	rest := w.upkeep.Plan(needs)
	if left, wanted := w.parent.DueIn(); wanted && w.canBeCaptured() {
		w.attempt.forkDue = left == 0
		rest = min(rest, left)
	}
	if asked := v.owningPod(); asked != nil && v.rollbackPending(asked) && !v.rollback.accepted && !asked.Want.Leaving() {
		rest = min(rest, max(time.Until(v.rollback.retryAt), time.Second))
	}
	writeDue, untilWrite := w.planWriteAhead()
	w.attempt.writeDue, w.attempt.checkpointWaits = writeDue, w.checkpoints.job.HasCall()
	if w.attempt.writeDue || w.attempt.checkpointWaits {
		return 0
	}
	return min(rest, untilWrite)
}

// planRest returns how long the worker may rest, given how long its parts allow.
func (w *worker) planRest(longest time.Duration) time.Duration {
	v := w.view()
	// Healthy VMs are looked at less often, and all at the same moment, which costs less.
	if owner := v.owningPod(); longest >= lifecycle.ResyncPeriod && owner != nil && owner.Want == lifecycle.Run && !v.upkeep.LeaseCheckPlanned() {
		if f := v.facts(owner); f.Healthy() || f.Asleep && !f.WakeOverdue {
			longest = backoff.UntilNext(2 * lifecycle.ResyncPeriod)
		}
	}
	for _, pod := range v.pods {
		if left := time.Until(pod.Spec.Deadline); left > 0 {
			longest = min(longest, left)
		}
	}
	return longest
}

// rest waits until something happens, or for the given time. It returns false if the worker has been retired meanwhile.
func (w *worker) rest(ctx context.Context, longest time.Duration) (needed bool) {
	var exited <-chan struct{}
	if w.run.instance != nil {
		exited = w.run.instance.Done()
	}
	w.mailbox.setResting(true)
	select {
	case <-ctx.Done():
	case <-w.mailbox.wake:
	case <-exited:
	case <-time.After(longest):
	}
	return w.mailbox.setResting(false)
}

func (w *worker) state() vmState {
	return vmState{
		record: w.store.Record(), files: w.store.Files(), pushed: w.store.Pushed(),
		seen: w.seen, attempt: w.attempt, run: w.run, history: w.history, checkpointing: w.checkpoints.job != nil,
		idle: w.idle.Status(), tap: w.tap.State(), ownership: w.owner.Status(), upkeep: w.upkeep.Status(),
	}
}

// publish lets other goroutines see the worker's state as it is now. Each change of the record does so too.
func (w *worker) publish() { w.mailbox.update(func() { w.mailbox.published = w.state() }) }

// notify publishes, and tells the observer of every status that has changed.
func (w *worker) notify() {
	w.publish()
	w.mailbox.update(w.mailbox.notify)
}

// view publishes, and returns the result together with the inbox.
func (w *worker) view() *view {
	w.publish()
	return w.mailbox.view()
}

func (w *worker) record() state.Record { return w.store.Record() }

func (w *worker) dir() state.Dir { return w.store.Dir() }

// driver returns the driver of the hypervisor that last ran the VM.
func (w *worker) driver() vm.Driver { return w.node.Driver(w.record().Machine.Platform.Hypervisor) }

func (w *worker) keychains(in spec.Intent) []authn.Keychain {
	return w.credentials.Keychains(w.record().PullSecretsFor(in))
}

// remote returns the registry with the pod's credentials, or nil if the node has none.
func (w *worker) remote(in spec.Intent) *snapshot.Remote {
	if w.node.Remote == nil {
		return nil
	}
	return w.node.Remote.For(snapshot.Caller{Keychains: w.keychains(in)})
}
