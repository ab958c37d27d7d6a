package machine

import (
	"context"
	"errors"
	"reflect"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

// steps has the method for each step that a pod may require. A new step is a row here, and one in lifecycle.Required.
var steps = map[lifecycle.Step]func(*worker, context.Context, spec.Intent) error{
	lifecycle.Adopt:              (*worker).adopt,
	lifecycle.Claim:              (*worker).claim,
	lifecycle.CheckController:    (*worker).checkController,
	lifecycle.SetAside:           (*worker).setAside,
	lifecycle.Build:              (*worker).build,
	lifecycle.Clone:              (*worker).clone,
	lifecycle.Boot:               (*worker).boot,
	lifecycle.Resume:             (*worker).resume,
	lifecycle.Save:               (*worker).saveOrGiveUp,
	lifecycle.Inspect:            (*worker).inspect,
	lifecycle.Index:              (*worker).index,
	lifecycle.Push:               (*worker).push,
	lifecycle.Announce:           (*worker).announceSnapshot,
	lifecycle.Confirm:            (*worker).confirm,
	lifecycle.Verify:             (*worker).verify,
	lifecycle.Archive:            (*worker).archive,
	lifecycle.Pull:               (*worker).pull,
	lifecycle.Fetch:              (*worker).fetch,
	lifecycle.Restore:            (*worker).restore,
	lifecycle.FallAsleep:         (*worker).fallAsleep,
	lifecycle.HoldTap:            (*worker).holdTap,
	lifecycle.WakeUp:             (*worker).wakeUp,
	lifecycle.ReleaseTap:         (*worker).endSleep,
	lifecycle.Attach:             (*worker).attach,
	lifecycle.Detach:             (*worker).detach,
	lifecycle.PushVolumes:        (*worker).pushVolumes,
	lifecycle.Grow:               (*worker).grow,
	lifecycle.BeginReboot:        (*worker).beginReboot,
	lifecycle.Reboot:             (*worker).reboot,
	lifecycle.DropMemory:         (*worker).bootFromDisks,
	lifecycle.Precopy:            (*worker).precopy,
	lifecycle.CheckRollbackFirst: (*worker).checkRollback,
	lifecycle.RollBack:           (*worker).rollBack,
	lifecycle.AdoptCheckpoint:    (*worker).adoptCheckpoint,
	lifecycle.RevertVolumes:      (*worker).revertVolumes,
	lifecycle.Stop:               (*worker).stop,
	lifecycle.Recover:            (*worker).recover,
	lifecycle.Finish:             (*worker).finish,
	lifecycle.Remove:             (*worker).remove,
	lifecycle.Discard:            (*worker).discard,
	lifecycle.Erase:              (*worker).erase,
}

// maxStartOvers is how often in a row a step may start over before that counts as a failure.
const maxStartOvers = 8

// task is a step on behalf of an intent.
type task struct {
	step lifecycle.Step
	spec.Intent
}

func (t task) same(other task) bool {
	return t.step == other.step && t.Pod == other.Pod && reflect.DeepEqual(t.Spec, other.Spec)
}

// attempt is the step under way, and how it has fared so far.
type attempt struct {
	doing task
	failure
	// earlier is the failure of the step before, until any step succeeds. So two that fail in turns are held back too.
	earlier failure
	// claim is the failure of the last claim. It outlasts other steps, because a failed claim may leave a blank VM, which is
	// built and discarded before the next claim.
	claim failure
	// startOvers counts those in a row.
	startOvers int
	// resumed is true if the last step let the guest run, and the guest has not been seen running since.
	resumed bool
	// forkDue is true if the next background step is a capture for the forks that wait.
	forkDue bool
	// writeDue is true if it is time for the background step WriteMemory.
	writeDue bool
	// checkpointWaits is true if the job that takes a checkpoint has a call for the worker.
	checkpointWaits bool
}

// failure is the last of the step that the pod problemOf requires. The step is held back until retryAt.
type failure struct {
	problem   lifecycle.Problem
	problemOf spec.Pod
	retryAt   time.Time
	// failures counts those in a row.
	failures int
}

func (f failure) isOf(t task) bool { return t.step == f.problem.Step && t.Pod == f.problemOf }

// prepare forgets the problem of any other task than the required one. It returns the step that is held back, if one is.
func (a *attempt) prepare(required task, retryNow bool) (postponed lifecycle.Step) {
	a.resumed = a.resumed && required.step == lifecycle.Resume
	switch {
	case a.isOf(required):
	case required.step == lifecycle.Idle:
		a.failure, a.earlier, a.claim = failure{}, failure{}, failure{}
	case a.claim.isOf(required):
		a.failure, a.earlier = a.claim, a.failure
	case a.earlier.isOf(required):
		a.failure, a.earlier = a.earlier, a.failure
	default:
		a.failure, a.earlier = failure{}, a.failure
	}
	if retryNow || a.problem.Step == lifecycle.Idle || !time.Now().Before(a.retryAt) {
		a.retryAt = time.Time{}
		return lifecycle.Idle
	}
	return required.step
}

// backOffLeft returns the longest that the worker may rest.
func (a *attempt) backOffLeft() time.Duration {
	if a.retryAt.IsZero() {
		return lifecycle.ResyncPeriod
	}
	return time.Until(a.retryAt)
}

func (w *worker) perform(ctx context.Context, t task) error {
	w.node.Log.Debug(string(t.step), "vm", w.name.VM)
	if !t.step.Interruptible() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, lifecycle.StepTimeout)
		defer cancel()
	}
	defer w.publish()
	return w.node.transfers.Run(ctx, t.step, t.Spec.Image, func() error { return steps[t.step](w, ctx, t.Intent) })
}

// conclude records how a task ended. No step is ever given up: a permanent failure is only retried less often.
func (w *worker) conclude(t task, err error) {
	a := &w.attempt
	// Losing a race for a Lease is routine. Only a step that keeps starting over has failed.
	if (errors.Is(err, lifecycle.ErrStartOver) || errors.Is(err, ownership.ErrLeaseChanged)) && a.startOvers < maxStartOvers {
		a.startOvers++
		return
	}
	a.startOvers = 0
	w.countStep(t, err)
	if t.step == lifecycle.Claim {
		w.mailbox.setRefusal(t.Pod.UID, refusalFor(err))
		a.claim = failure{}
	}
	if err == nil && a.resumed {
		err = lifecycle.Because(lifecycle.Hypervisor, errors.New("the hypervisor keeps pausing the guest; is the node's disk full?"))
	}
	if err == nil {
		a.resumed, a.earlier = t.step == lifecycle.Resume, failure{}
		if a.problem.Step == t.step {
			a.problem = lifecycle.Problem{}
		}
		return
	}

	if errors.Is(err, syscall.ENOSPC) {
		w.node.diskFull.Notify()
		if w.record().Asleep() {
			w.dir().FreeHeadroom()
		}
	}
	reason, delay := lifecycle.ReasonOf(err), lifecycle.RetryDelay.Delay(a.failures)
	if reason.Permanent() {
		delay = lifecycle.ResyncPeriod
	}
	a.failures++
	w.fail(t.Pod, lifecycle.Problem{Step: t.step, Reason: reason, Message: err.Error()}, delay)
	if t.step == lifecycle.Claim {
		a.claim = a.failure
	}
}

// refusalFor returns a refusal if a claim has failed for a reason that no quick retry cures.
func refusalFor(err error) refusal {
	if err == nil {
		return refusal{}
	}
	reason := lifecycle.ReasonOf(err)
	if !reason.Permanent() && reason != lifecycle.StateElsewhere {
		return refusal{}
	}
	return refusal{lifecycle.Problem{Step: lifecycle.Claim, Reason: reason, Message: err.Error()}, time.Now()}
}

// fail shows a problem on the pod, and holds the problem's step back for the delay.
func (w *worker) fail(pod spec.Pod, problem lifecycle.Problem, delay time.Duration) {
	a := &w.attempt
	fresh := problem.Step != a.problem.Step || problem.Reason != a.problem.Reason
	switch {
	case fresh && problem.Reason == lifecycle.StateDiscarded:
		w.events.Normal(pod, string(problem.Reason), "%s", problem.Message)
	case fresh:
		w.events.Warning(pod, string(problem.Reason), "%s", problem.Message)
		w.node.Metrics.Failed(string(problem.Reason))
	case !problem.Reason.Permanent():
		w.node.Metrics.Failed(string(problem.Reason))
	}
	a.problem, a.problemOf = problem, pod
	if wakes := problem.Step == lifecycle.Restore || problem.Step == lifecycle.WakeUp; wakes &&
		(problem.Reason == lifecycle.Incompatible || problem.Reason == lifecycle.Hypervisor || problem.Reason == lifecycle.VMExited) {
		w.history.unresumable = w.record().Snapshot.ID
	}
	a.retryAt = time.Now().Add(delay)

	b := w.mailbox
	b.update(func() {
		b.published = w.state()
		// The same step is retried at once only if the pod has meanwhile asked for something that has not been tried.
		v := b.current()
		next := v.required()
		b.inbox.retryNow = next.step == a.doing.step && !next.same(a.doing)
	})
}
