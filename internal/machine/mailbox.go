package machine

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
)

// inbox is what the outside asks of a worker.
type inbox struct {
	// pods are those that ask for the worker's name, in their order of arrival.
	pods    []claimant
	demand  demand
	removal removal
	// retryNow ends the back-off of a step that has failed.
	retryNow bool
	// runToEnd is the launch time of a hypervisor whose memory the host needs.
	runToEnd time.Time
	// roomWanted is true while another VM waits for this one to fall asleep.
	roomWanted bool
}

// claimant is a pod that asks for a worker's name.
type claimant struct {
	spec.Intent
	// since is when the pod's want last changed, or its VM last stopped being as wanted.
	// asked is when its generation last changed.
	since, asked time.Time
	refusal      refusal
	shown        shown
	// givenUp is true once the pod is known to leave because its controller has ended.
	givenUp bool
}

// refusal is why a pod could not claim its name. While it is recent, other work under that name goes first.
type refusal struct {
	lifecycle.Problem
	at time.Time
}

// demand is whatever needs a sleeping guest awake.
type demand struct {
	// first is the first cause since the guest began to fall asleep, such as a packet.
	first string
	// sessions counts the open sessions. hadSession is true if one has ended since the idle detector last looked.
	sessions   int
	hadSession bool
	// unmetSince is since when the guest has been needed and out of reach.
	unmetSince time.Time
}

func (d demand) pending() bool { return d.first != "" || d.sessions > 0 }

// mailbox is all of a worker that other goroutines touch: its inbox, and what it last published.
type mailbox struct {
	node   *node
	name   spec.Name
	events *events.Recorder
	// wake has the worker look at its VM and its inbox again.
	wake wait.Signal

	mu        sync.Mutex
	inbox     inbox
	published vmState
	// progress says how far the step under way has come, and interrupt cancels that step.
	progress  string
	interrupt context.CancelFunc
	// resting is true while the worker's goroutine waits. closed is true once the worker is retired.
	resting, closed bool
	// overdue tells the observer that the demand has been unmet for too long, even if the worker's step hangs.
	overdue *time.Timer
}

// view returns a copy of everything, from which facts and statuses follow.
func (b *mailbox) view() *view {
	b.mu.Lock()
	defer b.mu.Unlock()
	v := b.current()
	v.pods = slices.Clone(v.pods)
	return &v
}

// current is view for a caller that holds the lock, and does not keep the result beyond that. It makes no garbage.
func (b *mailbox) current() view {
	return view{node: b.node, name: b.name, vmState: b.published, inbox: b.inbox, progress: b.progress, guest: b.published.run.guestStatus()}
}

// update changes the inbox or the published state under the lock.
func (b *mailbox) update(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
}

// The directory calls the following methods, under its own lock.

func (b *mailbox) add(pod claimant) {
	b.update(func() { b.inbox.pods = append(b.inbox.pods, pod) })
	b.wake.Notify()
}

func (b *mailbox) take(uid string) (pod claimant, found bool) {
	taken := b.takeIf(func(pod claimant) bool { return pod.Pod.UID == uid })
	if len(taken) == 0 {
		return pod, false
	}
	return taken[0], true
}

func (b *mailbox) takeMisplaced() []claimant {
	return b.takeIf(func(pod claimant) bool { return pod.misplaced(b.name, b.published.record.Pod) })
}

func (b *mailbox) takeIf(chosen func(claimant) bool) (taken []claimant) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inbox.pods = slices.DeleteFunc(b.inbox.pods, func(pod claimant) bool {
		if chosen(pod) {
			taken = append(taken, pod)
		}
		return chosen(pod)
	})
	return taken
}

// misplaced reports whether the pod has no more business with the worker of the name, whose VM belongs to owner.
func (c claimant) misplaced(name spec.Name, owner spec.Pod) bool {
	return c.Pod.UID != owner.UID && c.Want != lifecycle.Unknown && (c.Want.Leaving() || c.Spec.Name != name.VM)
}

func (b *mailbox) closeIfEmpty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.inbox.pods) == 0 {
		b.close()
	}
	return b.closed
}

// closeIfResting retires a worker that is not using its VM, and returns its last view.
func (b *mailbox) closeIfResting() (last *view, closed bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.resting || b.inbox.removal.done != nil {
		return last, false
	}
	last = new(b.current())
	b.close()
	b.wake.Notify()
	return last, true
}

// close needs the lock. A VM that has gone anyway counts as removed.
func (b *mailbox) close() {
	if b.inbox.removal.done != nil {
		b.inbox.removal.done <- nil
	}
	b.inbox, b.closed = inbox{}, true
}

// put gives a pod its latest intent, and interrupts a step that has become pointless. A new pod is added.
func (b *mailbox) put(in spec.Intent) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inbox.find(in.Pod.UID) == nil {
		b.inbox.pods = append(b.inbox.pods, claimant{Intent: spec.Intent{Pod: in.Pod}})
	}
	b.hear(in)
}

// putIfUnknown is put for a pod of which nothing has been heard yet.
func (b *mailbox) putIfUnknown(in spec.Intent) (put bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	put = b.inbox.find(in.Pod.UID).Want == lifecycle.Unknown
	if put {
		b.hear(in)
	}
	return put
}

// hear needs the lock.
func (b *mailbox) hear(in spec.Intent) {
	pod := b.inbox.find(in.Pod.UID)
	if pod.givenUp && in.Want.Leaving() {
		in.Want = lifecycle.Delete
	}
	newWant := in.Want != pod.Want
	if newWant {
		pod.since = time.Now()
	}
	if newWant || !reflect.DeepEqual(in.Spec, pod.Spec) {
		pod.refusal = refusal{}
		b.inbox.retryNow = true
		b.wake.Notify()
	}
	if !slices.Equal(in.Checkpoints, pod.Checkpoints) {
		b.wake.Notify()
	}
	if in.Generation != pod.Generation {
		pod.asked = time.Now()
	}
	pod.Intent = in
	if v := b.current(); v.overtaken(in.Pod, newWant) {
		b.interrupt()
	}
}

// Any goroutine may call the following methods.

// needGuest says why a guest that sleeps, or is falling asleep, is needed. It may be called many times for one wake.
func (b *mailbox) needGuest(by string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.inbox.demand.first == "" {
		b.inbox.demand.first = by
		b.noteDemand()
	}
}

// openSession keeps the guest awake until the session is closed.
func (b *mailbox) openSession() (closeSession func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inbox.demand.sessions++
	b.noteDemand()
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.inbox.demand.sessions--
		b.inbox.demand.hadSession = true
	}
}

// noteDemand has a sleeping VM drop any background step. It needs the lock.
func (b *mailbox) noteDemand() {
	switch doing := b.published.attempt.doing.step; {
	case b.published.record.Asleep():
		b.wake.Notify()
		if doing.Background() {
			b.interrupt()
		}
	case doing == lifecycle.FallAsleep:
		b.setUnmet(true)
	}
}

// setUnmet starts or stops the clock of a demand that is not met. It needs the lock.
func (b *mailbox) setUnmet(unmet bool) {
	if b.overdue != nil && !unmet {
		b.overdue.Stop()
		b.overdue, b.inbox.demand.unmetSince = nil, time.Time{}
	}
	if b.overdue == nil && unmet {
		b.inbox.demand.unmetSince = time.Now()
		b.overdue = time.AfterFunc(lifecycle.SettleTime, func() { b.update(b.notify) })
	}
}

// noteDisk has the worker of a running guest look at it, and resume it at once if the disk has room again.
func (b *mailbox) noteDisk(full bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.published.record.Stage != lifecycle.Live {
		return
	}
	if !full && b.published.attempt.problem.Step == lifecycle.Resume {
		b.inbox.retryNow = true
	}
	b.wake.Notify()
}

// endRun has the guest saved, if its hypervisor is still the one that was launched then. The zero time withdraws that.
func (b *mailbox) endRun(launched time.Time) {
	b.update(func() {
		if b.inbox.runToEnd = launched; !launched.IsZero() && b.published.attempt.doing.step == lifecycle.Precopy {
			b.interrupt()
		}
	})
	b.wake.Notify()
}

// showProgress adds to the pod's message how far the step under way has come.
func (b *mailbox) showProgress(text string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	changed := text != b.progress
	b.progress = text
	if changed && text != "" {
		b.notify()
	}
}

// readStatus returns the status of one of the mailbox's pods.
func (b *mailbox) readStatus(uid string) Status {
	b.mu.Lock()
	defer b.mu.Unlock()
	v, pod := b.current(), b.inbox.find(uid)
	status := v.status(pod)
	pod.shown.remember(status)
	pod.shown.misread = pod.shown.misread || !status.equal(pod.shown.notified)
	return status
}

// notify tells the observer of each pod whose status has changed, and adds new states to the timeline. It needs the lock.
func (b *mailbox) notify() {
	v := b.current()
	for n := range b.inbox.pods {
		pod := &b.inbox.pods[n]
		now, was := v.status(pod), pod.shown.notified
		if !now.equal(was) || pod.shown.misread {
			b.node.observer.Changed(pod.Pod)
		}
		pod.shown.remember(now)
		pod.shown.notified, pod.shown.misread = now, false
		if !now.Withheld && (was.Withheld || now.State != was.State || now.Reason != was.Reason) {
			pod.shown.enter(now.State, was.State)
			b.events.Mark(cmp.Or(string(now.State), string(now.Reason)), now.Message)
		}
	}
}

// The worker calls the following methods.

func (b *mailbox) setRefusal(uid string, r refusal) {
	b.update(func() { b.inbox.find(uid).refusal = r })
}

// restartClock records that the pod's VM has just stopped being as wanted.
func (b *mailbox) restartClock(uid string) { b.update(func() { b.inbox.find(uid).since = time.Now() }) }

// takeHadSession reports whether a session is open, or has ended since the last call.
func (b *mailbox) takeHadSession() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	had := b.inbox.demand.sessions > 0 || b.inbox.demand.hadSession
	b.inbox.demand.hadSession = false
	return had
}

// setResting returns false if the worker has been retired.
func (b *mailbox) setResting(resting bool) (needed bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.resting = resting
	return !b.closed
}

// find returns nil if there is no such pod.
func (in inbox) find(uid string) *claimant {
	if n := slices.IndexFunc(in.pods, func(c claimant) bool { return c.Pod.UID == uid }); n >= 0 {
		return &in.pods[n]
	}
	return nil
}
