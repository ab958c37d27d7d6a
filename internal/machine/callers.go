package machine

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// visitPatience is how long a session waits for a guest that cannot be woken.
const visitPatience = time.Minute

const aSession = "an exec, attach or port-forward"

// callers are those who need a guest awake. The manager's lock guards them.
type callers struct {
	// caller is the first since the guest began to fall asleep.
	caller string
	// visitors counts open sessions, and visited means that one has ended since the last look.
	visitors int
	visited  bool
	// stalled is since when it has been out of their reach, and overdue announces that it has been for too long.
	stalled time.Time
	overdue *time.Timer
}

func (c callers) called() bool { return c.caller != "" || c.visitors > 0 }

// cause names what has woken a guest.
func (c callers) cause(want lifecycle.Want) string {
	return cmp.Or(when(want == lifecycle.Delete, "its pod's deletion"), c.caller, when(c.visitors > 0 || c.visited, aSession), "its pod, which no longer lets it sleep")
}

// call may come from any goroutine, and any number of times for one wake.
func (w *worker) call(by string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.caller == "" {
		w.caller = by
		w.stir()
	}
}

// stir has a machine that sleeps drop whatever else it does. It needs the lock.
func (w *worker) stir() {
	if !w.record.asleep() {
		if w.doing.step == lifecycle.Doze {
			w.stall(true)
		}
		return
	}
	if signal(w.wake); w.stopIdling != nil {
		w.stopIdling()
	}
}

// stall needs the lock. It counts from outside the worker, whose step may hang.
func (w *worker) stall(stalled bool) {
	switch {
	case stalled && w.stalled.IsZero():
		w.stalled, w.overdue = time.Now(), time.AfterFunc(settleTime, func() { w.locked(w.announce) })
	case !stalled && !w.stalled.IsZero():
		w.stalled = time.Time{}
		w.overdue.Stop()
	}
}

// idleUntil is for work that gives way to a new wish, or to a caller. It needs the lock.
func (w *worker) idleUntil(stop context.CancelFunc) {
	if w.stopIdling = stop; w.record.asleep() && w.called() && w.problem.Step == lifecycle.Idle {
		stop()
	}
}

// visit returns once the pod's guest is neither asleep, nor on its way in or out of that.
func (m *Manager) visit(ctx context.Context, uid string) (leave func(), err error) {
	m.mu.Lock()
	w := m.byPod[uid]
	if w == nil || w.record.Pod.UID != uid {
		m.mu.Unlock()
		return func() {}, nil
	}
	w.visitors++
	w.stir()
	m.mu.Unlock()
	leave = func() { w.locked(func() { w.visitors, w.visited = w.visitors-1, true }) }

	ctx, cancel := context.WithTimeout(ctx, visitPatience)
	defer cancel()
	var problem lifecycle.Problem
	err = echoPoll.Until(ctx, func() (bool, error) {
		m.mu.Lock()
		defer m.mu.Unlock()
		pod := w.find(uid)
		if pod == nil {
			return true, nil
		}
		f := w.facts(pod)
		problem = f.Problem
		return !f.Asleep && f.Doing != lifecycle.Doze && (!f.Roused || f.Answered() || pod.Want == lifecycle.Unknown) || problem.Reason.Permanent(), nil
	})
	if err != nil {
		leave()
		return nil, fmt.Errorf("the pod's VM sleeps, and has not woken: %s", lifecycle.Clean(cmp.Or(problem.Message, err.Error())))
	}
	return leave, nil
}
