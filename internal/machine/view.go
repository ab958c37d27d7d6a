package machine

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/idle"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

const (
	// refusalCounts is for how long a pod that could not claim its name lets other work go first.
	refusalCounts = 4 * lifecycle.ResyncPeriod
	// afterGrace gives an agent that keeps the grace period itself the time to say how the command ended.
	afterGrace = 3 * time.Second
)

// vmState is the copy of its state that a worker publishes.
type vmState struct {
	record state.Record
	files  state.Files
	pushed bool

	seen    observation
	attempt attempt
	run     run
	history
	// checkpointing is true while a checkpoint is being taken.
	checkpointing bool

	idle      idle.Status
	tap       idle.TapState
	ownership ownership.Status
	upkeep    gc.Status
}

// view is everything that is known of one VM name at one moment. Its methods gather the facts for package lifecycle.
type view struct {
	node *node
	name spec.Name
	vmState
	inbox
	progress string
	guest    monitor.Status
}

// owningPod returns the pod that has the VM, or nil if there is no VM.
func (v *view) owningPod() *claimant { return v.find(v.record.Pod.UID) }

// served returns the pod whose want is followed, which is the owner until a replacement may take over. It may be nil.
func (v *view) served() *claimant {
	if len(v.pods) == 1 && v.owningPod() != nil {
		return &v.pods[0]
	}
	candidates := make([]lifecycle.Candidate, len(v.pods))
	owner, ownerFacts := lifecycle.Nobody, lifecycle.Facts{}
	for n, pod := range v.pods {
		candidates[n] = lifecycle.Candidate{Want: pod.Want, Invalid: pod.Spec.Refusal != "", Refused: time.Since(pod.refusal.at) < refusalCounts}
		if pod.Pod.UID == v.record.Pod.UID {
			owner, ownerFacts = n, v.facts(&pod)
		}
	}
	if n := lifecycle.Served(candidates, owner, ownerFacts); n != lifecycle.Nobody {
		return &v.pods[n]
	}
	return nil
}

// required returns the step that the served pod needs next, whether or not that is waiting out a back-off.
func (v *view) required() task {
	pod := v.served()
	if pod == nil {
		return task{}
	}
	return task{lifecycle.Required(pod.Want, v.facts(pod)), pod.Intent}
}

// overtaken reports whether the step under way should be cancelled, now that the pod has a new intent.
func (v *view) overtaken(pod spec.Pod, newWant bool) bool {
	doing, next := v.attempt.doing, v.required()
	switch {
	case doing.step.Background():
		// A guest that is paused for a capture gives way only to its own pod.
		return newWant && (pod == v.record.Pod || v.run.monitor == nil)
	case doing.step == lifecycle.Idle, doing.same(next):
		return false
	case doing.step.Interruptible():
		return true
	default:
		// No step is worth finishing for a VM that is given up, except the wake that brings its command the stop signal.
		return next.step == lifecycle.Discard && (doing.step != lifecycle.WakeUp || v.record.Stage != lifecycle.Live)
	}
}

// settled reports whether every pod is in the right mailbox, and there is one.
func (v *view) settled() bool {
	return len(v.pods) > 0 && !slices.ContainsFunc(v.pods, func(pod claimant) bool { return pod.misplaced(v.name, v.record.Pod) })
}

func (v *view) forkable() bool {
	owner := v.owningPod()
	return owner != nil && lifecycle.Forkable(owner.Want, v.facts(owner))
}

// facts returns what is known of the VM from the point of view of one pod.
func (v *view) facts(pod *claimant) lifecycle.Facts {
	r := v.record
	f := gc.Known{Record: r, Files: v.files, Pushed: v.pushed, HasRegistry: v.node.Remote != nil, Ownership: v.ownership, Upkeep: v.upkeep}.Facts(pod.Want, v.node.schedule)
	f.VM, f.NoDisk, f.NoTap = v.seen.presence, v.seen.noDisk, v.run.noTap
	f.Owned = r.Pod.UID == pod.Pod.UID
	f.Obsolete = f.Obsolete || v.noLongerFits(pod)
	f.ControllerUnchecked = v.controllerUnchecked(pod)
	f.Copy = pod.Spec.From.Name() != ""
	f.Archive, f.ArchiveDone = v.node.archives(pod.Spec), v.archiveDone
	f.RemovalAsked, f.ForkDue, f.PastDeadline = v.removal.done != nil, v.attempt.forkDue, pod.Spec.PastDeadline()
	f.WriteDue, f.MemoryNeeded = v.attempt.writeDue, !v.runToEnd.IsZero() && v.runToEnd.Equal(r.Launched)
	f.SleepFacts, f.GuestFacts, f.VolumeFacts, f.ResizeFacts = v.sleepFacts(pod), v.guestFacts(pod), v.volumeFacts(pod), v.resizeFacts(pod)
	f.Demanded = f.Demanded || f.RebootDue
	f.CheckpointFacts = v.checkpointFacts(pod)
	// A replacement pod on this node needs nothing of the registry.
	f.PrecopyDue = !v.run.precopied && len(v.pods) == 1
	f.ExitCode, f.Interrupted, f.Cause, f.Removed = cmp.Or(r.PodExitCode, r.ExitCode), r.Interrupted, r.Cause, r.Removed
	f.Doing, f.Progress, f.Problem, f.Since = v.attempt.doing.step, v.progress, pod.refusal.Problem, pod.since
	if pod.Pod == v.attempt.problemOf {
		f.Problem = cmp.Or(v.attempt.problem, f.Problem)
	}
	if unmet := v.demand.unmetSince; !unmet.IsZero() && (f.Asleep || f.Doing == lifecycle.FallAsleep) {
		f.Since = unmet
		f.WakeOverdue = time.Since(unmet) >= lifecycle.SettleTime
	}
	return f
}

// noLongerFits reports whether a VM that has no state yet was made for an earlier version of its pod.
func (v *view) noLongerFits(pod *claimant) bool {
	r, wanted := v.record, pod.Spec
	if r.Pod.UID != pod.Pod.UID || r.Used() || r.Removed || pod.Want == lifecycle.Unknown {
		return false
	}
	mustNotBeBlank := wanted.MustRestore && wanted.Loss != spec.DeclareLost
	// A fork or clone has the size of its source.
	size := wanted.Size
	if r.Stage != lifecycle.Blank {
		size = wanted.SizeFor(r.Machine.Config)
	}
	otherSize := size != r.Machine.Size && r.Machine.MachineID == ""
	return wanted.Name != v.name.VM || wanted.Refusal != "" || wanted.Image != r.Machine.Image || wanted.Network != r.Network || mustNotBeBlank || otherSize
}

func (v *view) sleepFacts(pod *claimant) lifecycle.SleepFacts {
	r := v.record
	f := lifecycle.SleepFacts{
		MaySleep:     pod.Spec.SleepAfter > 0 && v.node.Taps != nil,
		Asleep:       r.Asleep(),
		TapHeld:      v.tap == idle.Held,
		JustWoken:    v.run.phase == justWoken && r.Stage == lifecycle.Live,
		SleepAddress: r.Machine.Address,
	}
	if pod.Want == lifecycle.Unknown {
		f.MaySleep = r.Sleep.Allowed
	}
	awaitsImage := f.MaySleep && pod.Want != lifecycle.Unknown && v.awaitsImage(pod.Spec)
	f.GuestIdle = f.MaySleep && v.idle.Idle && !v.sleepBlocked(pod)
	f.Demanded = v.demand.pending() || !f.MaySleep || awaitsImage
	if ends := r.Sleep.LeaseEnds; f.Asleep && !ends.IsZero() && time.Now().After(ends) {
		f.SleepAddress = netip.Addr{}
	}
	return f
}

// sleepBlocked reports whether the node itself needs a guest awake, however idle that is.
func (v *view) sleepBlocked(pod *claimant) bool {
	return v.demand.sessions > 0 || v.seen.pulls.unfinished || v.checkpointing || pod.Want != lifecycle.Unknown && v.awaitsImage(pod.Spec)
}

func (v *view) guestFacts(pod *claimant) lifecycle.GuestFacts {
	r := v.record
	f := v.guest.Facts(r, pod.Intent, v.run.phase == justWoken)
	f.Settling = v.run.phase.settling()
	f.Wait, f.Stall = r.Wait, v.seen.pulls.stall
	if deadline, has := v.node.addressDeadline(r, pod.Spec); has {
		f.Expired = !f.Settling && !v.seen.pulls.unfinished && !time.Now().Before(deadline)
	}

	var canBeAsked bool
	switch {
	case r.Asleep():
		// The pod does not wait for a guest that cannot be woken at once.
		canBeAsked = v.attempt.problem.Reason == ""
	case f.FullOS:
		// One that has never had an address may be too early in its boot to listen for the power button.
		canBeAsked = f.Settling || r.Wait.Since.IsZero() || f.Restored
	default:
		canBeAsked = f.Settling || v.guest.AgentAnswered()
	}
	grace := pod.Spec.Grace
	if grace > 0 && !f.FullOS {
		grace += afterGrace
	}
	asked := pod.since
	if pod.Spec.PastDeadline() && !pod.Want.Leaving() {
		asked = pod.Spec.Deadline
	}
	f.Grace = canBeAsked && time.Since(asked) < grace
	return f
}

// runBegan returns when the current run of the main container began.
func (v *view) runBegan() time.Time {
	switch {
	case !v.guest.Agent.Started.IsZero():
		return v.guest.Agent.Started
	case v.record.Asleep(), v.run.phase.afterSleep():
		return v.record.Sleep.Began
	default:
		return v.record.Launched
	}
}
