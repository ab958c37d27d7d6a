package machine

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/idle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/vm"
)

// A sleep is the steps FallAsleep, Stop and HoldTap. WakeUp ends it, or else ReleaseTap makes it a hibernation.

// errNeeded ends an attempt to fall asleep.
var errNeeded = errors.New("the guest is needed")

// sleeper is a hypervisor whose guest can be put to sleep.
type sleeper interface {
	vm.Meter
	vm.TapSharer
}

// detectIdle finds out whether a running guest has been idle for long enough, and returns when to look again.
func (w *worker) detectIdle(in spec.Intent) time.Duration {
	r, address := w.record(), w.run.monitor.Status().WatchedAddress
	_, canSleep := w.run.instance.(sleeper)
	if !canSleep || in.Spec.SleepAfter == 0 || w.node.Taps == nil || !address.IsValid() {
		w.idle.StayAwake("")
		w.idle.Stop()
		if r.Sleep.Allowed {
			r.Sleep = state.Sleep{Began: r.Sleep.Began}
			w.store.Note(r)
		}
		return lifecycle.ResyncPeriod
	}
	if err := w.idle.Follow(r, address); err != nil {
		w.idle.Active("a failure to follow its traffic: " + err.Error())
		return lifecycle.ResyncPeriod
	}
	wasIdle, after, forRoom := w.idle.Status().Idle, in.Spec.SleepAfter, w.view().roomWanted
	if forRoom {
		after = min(after, leastIdle)
	}
	rest := w.idle.Check(r, after, w.guestActivity(in))
	if forRoom && !w.idle.Status().Idle {
		w.mailbox.wantRoom(false)
	}
	if sleep, due := w.idle.Remember(r, in.Spec); due {
		r.Sleep = sleep
		w.store.Note(r)
	}
	if w.idle.Status().Idle != wasIdle {
		return 0
	}
	return rest
}

// guestActivity describes the running guest to the idle detector.
func (w *worker) guestActivity(in spec.Intent) idle.Guest {
	v, m := w.view(), w.run.monitor
	pod := v.find(in.Pod.UID)
	f := v.facts(pod)
	return idle.Guest{
		Run:          v.guest.Since,
		HadSession:   w.mailbox.takeHadSession(),
		Healthy:      f.Healthy() && !f.Settling && !f.WakeOverdue && pod.Want == lifecycle.Run && pod.Spec.SleepAfter == in.Spec.SleepAfter,
		ProbePending: v.guest.ProbePending(in.Spec),
		CPU: func() (used, waited time.Duration, err error) {
			usage, err := m.Guest().Usage()
			return usage.CPU - m.ProbeTime(), usage.Waited, err
		},
		MilliCPULimit: in.Spec.LowestMilliCPULimit,
	}
}

func (w *worker) guestNeeded(in spec.Intent) bool { return w.idle.Needed(w.guestActivity(in)) }

// planSleep returns the times at which the guest is to be woken, or false if its programs keep it awake.
func (w *worker) planSleep(ctx context.Context, wanted spec.VM) (plan state.Sleep, may bool) {
	idleSince := w.idle.Status().Since
	due := wanted.WakeSchedule.Next(idleSince)
	switch terms, err := w.run.monitor.SleepTerms(ctx); {
	case err != nil:
		w.idle.Active("an agent that does not answer")
	case terms.Held:
		w.idle.Active("a process that has /dev/torpor/awake open")
	case terms.Problem != "":
		w.idle.Active("a wake time that cannot be read: " + terms.Problem)
	case terms.Passed.After(idleSince), !due.IsZero() && due.Before(time.Now()):
		// A guest that happens to be awake at such a time stays so for at least as long as one that is woken.
		w.idle.Active("a time at which it was to be awake")
	default:
		return state.Sleep{Asked: terms.WakeAt, Due: due, Schedule: wanted.WakeSchedule}, true
	}
	return plan, false
}

// fallAsleep saves an idle guest, unless it is needed first. The node listens on the tap from
// before the pause, so that each packet either is seen here in time, or waits in the tap's queue.
func (w *worker) fallAsleep(ctx context.Context, in spec.Intent) error {
	if _, may := w.planSleep(ctx, in.Spec); !may {
		return nil
	}
	dir := w.dir()
	// The headroom stays set aside, for the wake. So on a disk that is nearly full, the guest stays awake.
	if err := sparse.Fits(string(dir), roomToSave(w.record().Machine)); err != nil {
		return err
	}
	// A sleep may become a hibernation without the guest running again.
	w.flush(ctx, guest.Flush{})
	// Whatever is written and synced now does not lengthen the pause. A failure shows again in the save.
	if tracker, can := w.run.instance.(vm.Tracker); can {
		_ = tracker.WriteMemory(ctx)
	}
	_ = errors.Join(durable.Sync(dir.File(state.MemoryFile)), durable.Sync(dir.File(state.DiskFile)))
	// Packets that wait at the gate have not been seen yet.
	w.run.gate.Wait()
	// The guest is asked again, since the syncs may have taken long.
	plan, may := w.planSleep(ctx, in.Spec)
	if !may || w.guestNeeded(in) {
		return nil
	}
	usage, _ := w.run.monitor.Guest().Usage() // This is only for a metric.
	plan.MemoryBytes = usage.MemoryBytes
	w.run.monitor.StopProbes()
	descriptor, err := w.run.instance.(vm.TapSharer).ShareTap(w.run.monitor.Tap())
	if err != nil {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	w.mailbox.update(func() { w.mailbox.inbox.demand.first = "" })
	if err := w.tap.Share(w.record(), descriptor); err != nil {
		return err
	}

	if err := w.saveIdleGuest(ctx, in, plan); err != nil {
		defer w.tap.Release()
		if errors.Is(err, errNeeded) {
			w.node.Metrics.SleepAttempted(false)
			err = nil
		}
		return errors.Join(err, w.runOn(ctx))
	}
	w.node.Metrics.SleepAttempted(true)
	why := "the guest has been idle for " + in.Spec.SleepAfter.String()
	if w.view().roomWanted {
		why = "another VM needs the memory of this idle guest"
	}
	until, _ := idle.Alarm(w.record().Sleep)
	w.events.Normal(in.Pod, "Asleep", "%s, so it is saved on the node until it is needed%s", why, textIf(!until.IsZero(), ", or until "+until.UTC().Format(time.RFC3339)))
	return nil
}

func (w *worker) saveIdleGuest(ctx context.Context, in spec.Intent, plan state.Sleep) error {
	if err := w.run.instance.Pause(ctx); err != nil {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	if err := w.tap.Pad(); err != nil {
		return err
	}
	if w.guestNeeded(in) {
		return errNeeded
	}
	r, err := w.writeSnapshot(ctx)
	if err != nil {
		return err
	}
	// Even now, this hypervisor would answer sooner than a new one.
	if w.guestNeeded(in) {
		return errNeeded
	}
	r.Snapshot.Asleep = true
	r.Sleep = w.idle.AtSleep(r, plan)
	r.Sleep.Began = w.view().runBegan()
	return w.store.AdvanceToSnapshot(r, lifecycle.Saved)
}

// holdTap takes the guest's place on its tap, after the end of the hypervisor or of an earlier daemon.
func (w *worker) holdTap(_ context.Context, in spec.Intent) error {
	r := w.record()
	if w.tap.State() == idle.Released {
		if _, _, err := w.connect(r, in.Spec); err != nil {
			return err
		}
		if err := w.tap.Share(r, nil); err != nil {
			return err
		}
	} else if err := w.tap.Filter(); err != nil {
		w.releaseTap()
		return err
	}
	// The connection that wakes the guest opens before the worker looks again, so the detector must follow it already.
	_ = w.idle.Follow(r, r.Machine.Address) // The first pass after the wake tries again.
	w.tap.MarkHeld()
	return nil
}

// attendSleeping repairs the tap of a sleeping VM, and has the guest woken for a new address, or when its
// time has come. It returns how soon it has more to do.
func (w *worker) attendSleeping(in spec.Intent) time.Duration {
	r := w.record()
	if w.tap.State() != idle.Held {
		return lifecycle.ResyncPeriod
	}
	switch tap := w.node.Network.Check(r.NIC()); {
	case tap.Missing, tap.Idle:
		w.events.Warning(in.Pod, "PortLost", "the sleeping guest's tap is gone; the node makes a new one")
		w.releaseTap()
		return 0
	case tap.Altered:
		w.replug(in)
	}
	if schedule := in.Spec.WakeSchedule; in.Want == lifecycle.Run && schedule != r.Sleep.Schedule {
		r.Sleep.Schedule, r.Sleep.Due = schedule, schedule.Next(time.Now())
		w.store.Note(r)
	}
	alarm, by := idle.Alarm(r.Sleep)
	switch address, leaseEnds := w.node.Taps.Lease(r.NIC()); {
	case !leaseEnds.IsZero() && time.Now().After(leaseEnds):
		// The DHCP server may give the address to another host, so the node must stop answering for it.
		w.mailbox.needGuest(idle.ByLease)
		_ = w.unplug() // The next pass tries again.
		return time.Second
	case address != r.Machine.Address:
		w.mailbox.needGuest("a change of its address")
	case alarm.IsZero(), time.Until(alarm) > 3*lifecycle.ResyncPeriod:
	case time.Now().Before(alarm):
		// A rest of a whole period may be drawn out beyond that.
		return min(time.Until(alarm), lifecycle.ResyncPeriod/2)
	default:
		w.mailbox.needGuest(by)
	}
	return lifecycle.ResyncPeriod
}

// wakeUp needs nothing of the API server, since the Lease has said all along that the VM runs here.
func (w *worker) wakeUp(ctx context.Context, in spec.Intent) error {
	if err := w.checkRestorable(); err != nil {
		return err
	}
	if stored := w.record().Sleep; in.Want == lifecycle.Unknown {
		in.Spec.MilliCPURequest, in.Spec.MilliCPULimit = stored.MilliCPURequest, stored.MilliCPULimit
	}
	w.history.launch = launch{sleepWake, time.Now()}
	if err := w.startOwnSnapshot(ctx, in.Spec); err != nil {
		return errors.Join(err, w.tap.Filter())
	}
	if err := w.resume(ctx, in); err != nil {
		return err
	}
	cause := w.view().demand.cause(in.Want)
	w.idle.StayAwake(cause)
	w.events.Normal(in.Pod, "Roused", "the guest is woken by %s", cause)
	return nil
}

// cause names what has woken a guest.
func (d demand) cause(want lifecycle.Want) string {
	switch {
	case want == lifecycle.Delete:
		return "its pod's deletion"
	case d.first != "":
		return d.first
	case d.sessions > 0, d.hadSession:
		return idle.BySession
	default:
		return "a change of its pod"
	}
}

// endSleep makes the snapshot of a sleep an ordinary one, without waking the guest.
func (w *worker) endSleep(_ context.Context, in spec.Intent) error {
	// The tap goes first, so that no later hypervisor finds one that a dead daemon has left filtered.
	if err := errors.Join(w.unplug(), os.RemoveAll(w.dir().Headroom())); err != nil {
		return err
	}
	w.history.launch, w.history.pausedAt = launch{}, time.Now()
	r := w.record()
	r.Snapshot.Asleep = false
	if in.Want == lifecycle.Delete {
		return w.store.Advance(r, lifecycle.Parting)
	}
	return w.store.Save(r)
}
