package machine

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/vm"
)

// errNeeded ends an attempt to fall asleep.
var errNeeded = errors.New("the guest is needed")

// addSleep needs the lock.
func (w *worker) addSleep(f *lifecycle.Facts, pod *claimant) {
	r := w.record
	if f.MaySleep = pod.Spec.SleepAfter > 0 && w.Ports != nil; pod.Want == lifecycle.Unknown {
		f.MaySleep = r.Sleep.Allowed
	}
	f.Drowsy = f.MaySleep && w.heard.idle && w.visitors == 0
	f.Asleep, f.Held, f.Called = r.asleep(), w.shut, w.called() || !f.MaySleep
	f.Roused, f.Kept = w.roused && w.settling && r.Stage == lifecycle.Live, r.Machine.Address
	if f.Asleep && !r.Sleep.LeaseEnds.IsZero() && time.Now().After(r.Sleep.LeaseEnds) {
		f.Kept = netip.Addr{}
	}
	if !w.stalled.IsZero() && (f.Asleep || f.Doing == lifecycle.Doze) {
		f.Since, f.Overslept = w.stalled, time.Since(w.stalled) >= settleTime
	}
}

// doze saves an idle guest, unless it is needed first. The node takes its place on the port
// before it is paused, so that each packet either is seen here in time or waits in the tap.
func (w *worker) doze(ctx context.Context, in Intent) error {
	// What is set aside stays so, for the wake. On a disk that is nearly full, the guest stays awake.
	if err := sparse.Fits(w.path(), w.record.Machine.toSave()); err != nil {
		return err
	}
	// What is written now is not left for the pause. A failure shows there.
	_ = errors.Join(durable.Sync(w.path(dataDir, memoryFile)), durable.Sync(w.path(dataDir, diskFile)))
	// Packets that wait at the gate have not been seen yet.
	w.gate.await()
	if w.needed(in) {
		return nil
	}
	t := w.watch
	t.keep("probe", "", nil)
	tap, err := t.instance.(vm.TapSharer).ShareTap(t.nic.Tap)
	if err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	w.locked(func() { w.caller = "" })
	if err := w.takeHold(tap); err != nil {
		return err
	}

	if err = w.saveIdle(ctx, in); err != nil {
		defer w.letGoOfHold()
		if errors.Is(err, errNeeded) {
			w.Metrics.Dozed(false)
			err = nil
		}
		return errors.Join(err, w.runOn(ctx))
	}
	w.Metrics.Dozed(true)
	w.tell(in.Pod, false, "Asleep", "the guest has been idle for %s, and is saved on the node until it is needed", in.Spec.SleepAfter)
	return nil
}

func (w *worker) saveIdle(ctx context.Context, in Intent) error {
	if err := w.instance.Pause(ctx); err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	if err := w.hold.Pad(); err != nil {
		return because(lifecycle.Network, err)
	}
	if w.needed(in) {
		return errNeeded
	}
	r, err := w.capture(ctx)
	if err != nil {
		return err
	} else if w.needed(in) {
		return errNeeded // This hypervisor answers sooner than a new one.
	}
	// A renewal is not traffic, so one may have come since the guest was found idle.
	w.followLease()
	r.Snapshot.Asleep, r.Sleep = true, w.vigil.kept
	w.locked(func() { r.Sleep.Began = w.began() })
	return w.storeSaved(r)
}

func (w *worker) takeHold(tap *os.File) error {
	hold, err := w.Ports.Hold(w.record.card(), w.record.Machine.Address, tap, w.call)
	if err == nil {
		w.locked(func() { w.hold = hold })
	}
	return because(lifecycle.Network, err)
}

// holdPort follows the end of the hypervisor, or of an earlier daemon.
func (w *worker) holdPort(_ context.Context, in Intent) (err error) {
	if w.hold == nil {
		if _, _, err = w.connect(w.record, in.Spec); err == nil {
			err = w.takeHold(nil)
		}
	} else if err = because(lifecycle.Network, w.hold.Shut()); err != nil {
		w.letGoOfPort()
	}
	if err != nil {
		return err
	}
	// The connection that wakes the guest opens before the worker looks again.
	_ = w.ensureVigil(w.record.Machine.Address) // The guest's first pass tries again.
	w.locked(func() { w.shut = true })
	return nil
}

// tendSleeper mends the port of a machine that sleeps, and has it woken to get or renew
// an address. It returns how soon it has more to do.
func (w *worker) tendSleeper(in Intent) time.Duration {
	r := w.record
	if !w.shut {
		return lookAgain
	}
	switch port := w.Network.Check(r.card()); {
	case port.Missing, port.Idle:
		w.tell(in.Pod, true, "PortLost", "the sleeping guest's tap is gone; the node makes a new one")
		w.letGoOfPort()
		return 0
	case port.Altered:
		w.replug(in)
	}
	if address, ends := w.Ports.Lease(r.card()); !ends.IsZero() && time.Now().After(ends) {
		// The server may give the address to another. A new tap carries no answer for it.
		w.call(leaseDue)
		_ = w.unplug() // The next pass tries again.
		return time.Second
	} else if address != r.Machine.Address {
		w.call("a change of its address")
	} else if left := time.Until(r.Sleep.WakeBy); left > 0 {
		return min(left, lookAgain/2) // A longer rest could be drawn out.
	} else if !r.Sleep.WakeBy.IsZero() {
		w.call(leaseDue)
	}
	return lookAgain
}

// rouse needs nothing of the cluster. The name's Lease has said all along that the VM runs here.
func (w *worker) rouse(ctx context.Context, in Intent) error {
	if err := w.driver().CanRestore(w.record.Machine.Platform); err != nil {
		return unusable(err)
	}
	if in.Want == lifecycle.Unknown {
		in.Spec.MilliCPURequest, in.Spec.MilliCPULimit = w.record.Sleep.MilliCPURequest, w.record.Sleep.MilliCPULimit
	}
	w.launch = launch{began: time.Now(), restored: true, slept: true}
	if err := w.startOwn(ctx, in.Spec); err != nil {
		return errors.Join(err, w.hold.Shut())
	}
	if err := w.resume(ctx, in); err != nil {
		return err
	}
	var cause string
	w.locked(func() { cause = w.cause(in.Want); w.busyWith = cause })
	w.tell(in.Pod, false, "Roused", "the guest is woken by %s", cause)
	return nil
}

// unhold makes the snapshot of a sleep an ordinary one.
func (w *worker) unhold(_ context.Context, in Intent) error {
	r := w.record
	if r.Snapshot.Asleep = false; in.Want == lifecycle.Delete {
		r.Stage = lifecycle.Parting
	}
	// With the tap gone first, no later hypervisor finds one that a dead daemon has left shut.
	if err := errors.Join(w.unplug(), os.RemoveAll(w.path(headroomFile))); err != nil {
		return err
	}
	w.launch, w.paused = launch{}, time.Now()
	return w.store(r)
}

// letGoOfHold leaves the tap to the hypervisor, if there is one.
func (w *worker) letGoOfHold() {
	if hold := w.hold; hold != nil {
		w.locked(func() { w.hold, w.shut = nil, false })
		_ = hold.Close() // It fails only where the tap is gone.
	}
}

func (w *worker) letGoOfPort() {
	w.gate.open()
	w.letGoOfHold()
	w.endVigil()
}
