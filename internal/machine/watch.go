package machine

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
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
	probing  stopwatch

	chores  map[string]chore
	workers sync.WaitGroup
	// backedOff keeps a guest from raising events at will.
	backedOff bool
	// checked is when the tap last was.
	checked    time.Time
	complained sync.Once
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

// launch is a start whose duration is still to be measured.
type launch struct {
	began                           time.Time
	restored, pulled, cloned, slept bool
}

// follow attends to a guest that is left to run. It returns how soon it has more to do.
func (w *worker) follow(ctx context.Context, in Intent) time.Duration {
	if (in.Want == lifecycle.Keep || in.Want == lifecycle.Release && w.record.Aside) && w.record.Stage == lifecycle.Saved {
		// Its pod may never have a successor. One that comes gets the same address if that is free.
		_ = w.Network.Release(w.record.ID) // The next pass tries again.
	}
	if r := w.record; r.Pod == in.Pod && in.Spec.Owner != "" && in.Spec.Owner != r.Owner {
		r.Owner, r.Machine.Controller = in.Spec.Owner, in.Spec.Controller // Another controller has adopted the pod.
		w.note(r)
	}
	if w.record.asleep() {
		return w.tendSleeper(in)
	} else if w.letGoOfHold(); w.instance == nil {
		return lookAgain
	}
	trimConsole(w.path(runDir, consoleFile))
	if in.Want == lifecycle.Unknown && w.roused && w.presence == lifecycle.Running {
		_ = w.ensureWatch(ctx, in) // It only sets the guest's clock, and the next pass tries again.
	}
	if in.Want != lifecycle.Run && in.Want != lifecycle.Delete || w.record.Stage != lifecycle.Live || w.presence == lifecycle.Paused {
		return lookAgain
	}
	defer w.locked(w.announce)
	if w.setAside(); in.Want == lifecycle.Run && !w.noPort && !w.noDisk && w.mendPort(in) {
		w.locked(func() { w.noPort, w.find(in.Pod.UID).since = true, time.Now() })
		return 0
	}
	if err := w.ensureWatch(ctx, in); err != nil {
		w.locked(func() { w.heard.address, w.settling = netwatch.Evidence{Problem: err.Error()}, false })
		return min(w.await(in), retryDelay.Max/4)
	}

	now := w.remember()
	rest := w.collect(now)
	w.terminate(in)
	w.supply(in, now)
	w.probe(in, now)
	if t, moved := w.watch, w.record.Machine.Memory.Moved; t.system {
		t.keep("prompt", keyIf(!now.address.Confirmed), func(ctx context.Context) { w.prompt(ctx, t, moved) })
	}

	settle := settleTime
	if !w.record.Wait.Since.IsZero() {
		settle = waitingSettleTime
	}
	var facts lifecycle.Facts
	w.locked(func() {
		facts = w.facts(&claimant{Intent: in})
		w.settling = w.settling && !facts.Answered() && time.Since(w.watch.began) < settle
	})
	if rest = min(rest, w.keepVigil(in)); facts.AgentDue {
		rest = min(rest, settleTime-time.Since(w.watch.began))
	}
	switch {
	case w.settling:
		return min(rest, settle-time.Since(w.watch.began))
	case in.Want == lifecycle.Delete:
		return min(rest, graceCheck) // Nothing announces the end of the grace period.
	case now.agent.Command == guest.BackingOff && now.agent.Restarts > 0 && !w.watch.backedOff:
		w.watch.backedOff = true
		w.tell(in.Pod, true, "BackOff", "the command ended with exit code %d, and will be restarted\n%s", now.agent.ExitCode, now.agent.Problem)
	}
	if !facts.Address.Confirmed {
		return min(rest, w.await(in))
	}
	w.confirmed(in)
	if !w.launch.began.IsZero() && lifecycle.Render(in.Want, facts).State == lifecycle.Ready {
		if took := time.Since(w.launch.began); w.launch.cloned {
			w.Metrics.Cloned(in.Pod.Namespace, w.record.Machine.Platform.Hypervisor, took)
		} else if w.launch.slept {
			w.Metrics.Roused(took)
		} else if w.launch.restored {
			w.Metrics.Woke(w.launch.pulled, took)
		} else {
			w.Metrics.Booted(in.Pod.Namespace, w.record.Machine.Platform.Hypervisor, took)
		}
		if !w.launch.restored { // A woken guest maps its memory only as it uses it.
			w.locked(func() { w.arrival = arrival{} })
		}
		w.launch = launch{}
	}
	return rest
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
		console:  w.path(runDir, consoleFile), chores: map[string]chore{},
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
	setup := guest.Setup{Booted: w.launch.restored && (!t.system || r.Machine.Memory.Agent), Address: address, Lent: lent}
	if r.Machine.Memory.Unnamed {
		setup.Identity = guest.Identity{Pod: in.Pod.UID, MAC: r.Machine.MAC, Hostname: in.Spec.Advice.Hostname, MachineID: r.Machine.MachineID}
	}
	if w.launch.restored && !w.launch.slept && in.Spec.MustRestore && w.Remote != nil {
		t.workers.Go(func() { w.helpUntag(t.ctx, in, r) })
	}
	t.workers.Go(func() {
		if r.Machine.Version == 1 {
			setup.Workload = w.firstWorkload(t.ctx, in.Pod, r.Machine)
		}
		t.link.Follow(t.ctx, t.instance.DialAgent, setup, func(s guest.Status) { w.hearOf(func(h *heard) { h.take(s) }) })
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
