package machine

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/vm"
)

const (
	// settleTime is how long a guest that was taken back may take to answer
	// before its pod stops being Ready. One that was still waiting gets
	// waitingSettleTime before it counts as late.
	settleTime        = 15 * time.Second
	waitingSettleTime = 2 * time.Second
	graceCheck        = 500 * time.Millisecond
)

// watch attends to one guest for as long as it runs at one address. The fields
// before chores do not change, and any goroutine may use them.
type watch struct {
	ctx      context.Context
	cancel   context.CancelFunc
	began    time.Time
	instance vm.Instance
	link     guest.Link
	nic      vm.NIC
	address  netip.Addr
	system   bool
	// doubtful means that another server leases the address, and may have done so unseen.
	doubtful bool
	console  string
	// resumed takes the gate of a guest that has been paused, to be opened once its clock is set.
	resumed chan *packetGate
	// workload is the latest that the pod gives the command.
	workload atomic.Pointer[guest.Workload]

	chores  map[string]chore
	workers sync.WaitGroup
	// backedOff keeps a guest from raising events at will.
	backedOff bool
	// checked is when the tap last was.
	checked    time.Time
	complained sync.Once
	// probing counts the time of its probes, from any goroutine.
	probing stopwatch
}

// chore is a goroutine that works for as long as what it was started for holds.
type chore struct {
	key  string
	stop func()
}

// keep has work done under the given name, anew for each key, and not at all for the empty one.
func (t *watch) keep(name, key string, work func(context.Context)) {
	if old := t.chores[name]; old.key == key {
		return
	} else if old.stop != nil {
		old.stop()
	}
	if delete(t.chores, name); key == "" {
		return
	}
	ctx, cancel := context.WithCancel(t.ctx)
	done := make(chan struct{})
	t.chores[name] = chore{key, func() { cancel(); <-done }}
	t.workers.Go(func() {
		defer close(done)
		work(ctx)
	})
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

func keyIf(holds bool, parts ...string) string {
	if !holds {
		return ""
	}
	return fmt.Sprint(parts)
}

// ensureWatch starts over when the guest has been given another address.
func (w *worker) ensureWatch(ctx context.Context, in Intent) error {
	var now heard
	if w.locked(func() { now = w.heard }); w.watch != nil && (!now.asked || now.address.Address == w.watch.address) {
		return nil
	}
	w.unwatch()
	// A guest that was taken back may have lost its lease, or the node its subnet.
	nic, address, err := w.connect(w.record, in.Spec)
	if err != nil {
		return err
	}
	r, lent := w.record, w.Network.Lent(w.record.card())
	if address != r.Machine.Address {
		// A guest that has just been heard getting its lease needs no prompt.
		if r.Machine.moveTo(address); lent && address.IsValid() && now.asked {
			r.Machine.Memory.Moved = false
		}
		if !lent || r.Wait.Since.IsZero() {
			r.Wait.Since = time.Now()
		}
		w.note(r)
	}

	t := &watch{
		began: time.Now(), checked: time.Now(), instance: w.instance, nic: nic, address: address, system: r.Machine.Config.System(),
		doubtful: lent && (w.settling || r.Machine.Memory.Restored),
		console:  w.path(runDir, consoleFile), chores: map[string]chore{}, resumed: make(chan *packetGate, 1),
	}
	if in.Want == lifecycle.Unknown {
		t.checked = time.Time{} // The tap may have been lost while no daemon ran, so the first look is not put off.
	}
	t.ctx, t.cancel = context.WithCancel(ctx)
	w.locked(func() {
		if w.watch = t; w.roused && w.settling {
			w.heard.probed = r.Machine.Memory.Started // It passed its probes when it fell asleep.
		}
	})
	t.workers.Go(func() {
		w.Network.Watch(t.ctx, r.card(), func(e netwatch.Evidence) {
			w.hearOf(func(h *heard) { h.address, h.asked = e, e.Address.IsValid() || e.Problem == "" })
		})
	})
	setup := guest.Setup{Booted: w.launch.restored && (!t.system || r.Machine.Memory.Agent), Pod: r.Pod.UID, Address: address, Lent: lent}
	if r.Machine.Memory.Unnamed {
		setup.Identity = guest.Identity{Pod: in.Pod.UID, MAC: r.Machine.MAC, Hostname: in.Spec.Advice.Hostname, MachineID: r.Machine.MachineID}
	}
	if w.launch.restored && !w.launch.slept && in.Spec.MustRestore && w.Remote != nil {
		t.workers.Go(func() { w.helpUntag(t.ctx, in, r) })
	}
	t.workers.Go(t.keepClock)
	t.link.OnTime = w.gate.open
	t.workers.Go(func() {
		t.link.Follow(t.ctx, t.instance.DialAgent, setup, func(s guest.Status) {
			w.hearOf(func(h *heard) { h.take(s) })
		})
	})
	return nil
}

// unwatch forgets what was heard, because it says nothing of the guest's next run.
func (w *worker) unwatch() {
	if w.watch != nil {
		w.watch.cancel()
		w.watch.workers.Wait()
	}
	w.locked(func() { w.record, w.watch, w.heard = w.current(), nil, heard{} })
}
