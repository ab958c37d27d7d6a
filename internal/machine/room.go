package machine

import (
	"context"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// A VM that finds too little memory to start has idle guests put to sleep before their time, one after another.

const (
	// leastIdle keeps two guests that are both in use from taking turns.
	leastIdle = 5 * time.Second
	// roomTimeout is how long one guest's sleep is awaited.
	roomTimeout = 30 * time.Second
)

// roomMaker finds memory for one attempt to start a VM.
type roomMaker struct {
	workers *directory
	asked   []*worker
}

// makeRoom asks the guest that has been idle for longest to sleep, and waits for the outcome. It reports false if
// those that are left to ask could not free so many bytes.
func (m *roomMaker) makeRoom(ctx context.Context, bytes int64) bool {
	var longest *worker
	var since time.Time
	for _, w := range m.workers.all() {
		v := w.mailbox.view()
		if !v.couldSleepEarly() || slices.Contains(m.asked, w) {
			continue
		}
		bytes -= v.freedBySleep()
		if longest == nil || v.idle.Since.Before(since) {
			longest, since = w, v.idle.Since
		}
	}
	if longest == nil || bytes > 0 {
		return false
	}
	m.asked = append(m.asked, longest)
	longest.mailbox.wantRoom(true)
	defer longest.mailbox.wantRoom(false)
	waiting, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	_ = wakePoll.Until(waiting, func() (bool, error) { // The caller looks at the memory again in any case.
		v := longest.mailbox.view()
		return !v.roomWanted || v.seen.presence == lifecycle.Absent || v.attempt.problem.Reason != "", nil
	})
	return ctx.Err() == nil
}

func (v *view) couldSleepEarly() bool {
	pod := v.owningPod()
	if pod == nil || pod.Want != lifecycle.Run || v.idle.Since.IsZero() || time.Since(v.idle.Since) < min(leastIdle, pod.Spec.SleepAfter) {
		return false
	}
	f := v.facts(pod)
	return f.MaySleep && f.Healthy() && !v.sleepBlocked(pod)
}

// freedBySleep allows for a fork or a clone that has written more than is expected of one.
func (v *view) freedBySleep() int64 {
	expected := expectedMemory(v.record.Machine)
	if v.run.monitor == nil {
		return expected
	}
	usage, _ := v.run.monitor.Guest().Usage() // After an error it is zero.
	return max(expected, usage.OwnBytes)
}

// wantRoom has the guest sleep if it has been idle for leastIdle. The worker withdraws that if it has not.
func (b *mailbox) wantRoom(wanted bool) {
	b.update(func() { b.inbox.roomWanted = wanted })
	b.wake.Notify()
}
