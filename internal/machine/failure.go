package machine

import (
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// failure is an error with its reason.
type failure struct {
	reason lifecycle.Reason
	error
}

func (f failure) Unwrap() error { return f.error }

// because gives err a reason, unless it is nil or has one.
func because(reason lifecycle.Reason, err error) error {
	if _, has := errors.AsType[failure](err); err == nil || has {
		return err
	}
	return failure{reason, err}
}

// reasonOf blames the node's disk for an error that names no reason.
func reasonOf(err error) lifecycle.Reason {
	f, _ := errors.AsType[failure](because(lifecycle.Storage, err))
	return f.reason
}

// noteRefusal remembers a failed claim that no quick retry makes good.
func (w *worker) noteRefusal(pod Pod, err error) {
	var refused refusal
	if err != nil && (reasonOf(err).Permanent() || reasonOf(err) == lifecycle.StateElsewhere) {
		refused = refusal{lifecycle.Problem{Step: lifecycle.Claim, Reason: reasonOf(err), Message: err.Error()}, time.Now()}
	}
	w.locked(func() { w.find(pod.UID).refusal = refused })
}

// maxStepRestarts is how often in a row a step may start over at once.
const maxStepRestarts = 8

// conclude records how a task ended. Nothing is ever given up: a permanent
// failure is only tried less often.
func (w *worker) conclude(t task, err error) {
	// Losing a race for a Lease is routine. Only a step that keeps starting over has failed.
	if (errors.Is(err, errLookAgain) || errors.Is(err, ErrLeaseChanged)) && w.restarts < maxStepRestarts {
		w.restarts++
		return
	}
	w.restarts = 0
	w.count(t, err)
	if t.step == lifecycle.Claim {
		w.noteRefusal(t.Pod, err)
	}
	if err == nil && w.resumed {
		err = because(lifecycle.Hypervisor, errors.New("the hypervisor keeps pausing the guest; is the node's disk full?"))
	}
	if err == nil {
		w.resumed = t.step == lifecycle.Resume
		if w.problem.Step == t.step {
			w.locked(func() { w.problem = lifecycle.Problem{} })
		}
		return
	}
	if errors.Is(err, syscall.ENOSPC) {
		if signal(w.diskFull); w.record.asleep() {
			_ = os.Remove(w.path(headroomFile)) // That makes room for the next attempt, if it is there.
		}
	}
	reason, delay := reasonOf(err), retryDelay.Delay(w.attempts)
	if reason.Permanent() {
		delay = lookAgain
	}
	w.attempts++
	w.fail(t.Pod, lifecycle.Problem{Step: t.step, Reason: reason, Message: err.Error()}, delay)
}

// fail shows a problem, and holds its step back for a while.
func (w *worker) fail(pod Pod, problem lifecycle.Problem, delay time.Duration) {
	fresh := problem.Step != w.problem.Step || problem.Reason != w.problem.Reason
	if fresh {
		w.tell(pod, true, string(problem.Reason), "%s", problem.Message)
	}
	if fresh || !problem.Reason.Permanent() {
		w.Metrics.Failed(string(problem.Reason))
	}
	w.locked(func() {
		w.problem, w.troubled, w.retryAt = problem, pod, time.Now().Add(delay)
		// What was asked meanwhile has not been tried yet.
		if next := w.plan(); next.step == w.doing.step && !next.same(w.doing) {
			w.retryAt = time.Time{}
		}
	})
}
