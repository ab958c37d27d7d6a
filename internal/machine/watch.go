package machine

import (
	"context"
	"io"
	"os"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch"
)

const (
	// settleTime is how long a guest that was taken back may take to answer
	// before its pod stops being Ready. One that was still waiting gets
	// waitingSettleTime before it counts as late.
	settleTime        = 15 * time.Second
	waitingSettleTime = 2 * time.Second
	// A console log is cut back to its end when it passes maxConsole.
	maxConsole  = 4 << 20
	keptConsole = 1 << 20
)

// heard is what a guest has said since it last resumed.
type heard struct {
	address netwatch.Evidence
	agent   guest.Status
}

// watch listens to one guest for as long as it runs.
type watch struct {
	began     time.Time
	cancel    context.CancelFunc
	listeners sync.WaitGroup
	// backedOff keeps a guest from raising events at will.
	backedOff bool
}

// launch is a start whose duration is still to be measured.
type launch struct {
	began            time.Time
	restored, pulled bool
}

// follow listens to a guest that is wanted, and keeps the books of its wait. It
// returns how soon it has more to do.
func (w *worker) follow(ctx context.Context, in Intent) time.Duration {
	if w.instance == nil {
		return lookAgain
	}
	w.trimConsole()
	if in.Want != lifecycle.Run || w.record.Stage != lifecycle.Live || w.presence == lifecycle.Paused {
		return lookAgain
	}
	w.setAside()
	if w.watch == nil {
		// A guest that was taken back may have lost its lease, or the node its subnet.
		address, _, err := w.connect()
		if err != nil {
			w.locked(func() { w.heard.address, w.settling = netwatch.Evidence{Problem: err.Error()}, false })
			defer w.locked(w.announce)
			return min(w.await(in), retryDelay.Max/4)
		}
		if r := w.record; address != r.Machine.Address {
			r.Machine.Address = address
			w.note(r)
		}
		w.startWatch(ctx, in)
	}
	var now heard
	settle := settleTime
	if !w.record.Wait.Since.IsZero() {
		settle = waitingSettleTime
	}
	w.locked(func() {
		now = w.heard
		answered := now.address.Confirmed && now.agent.Command != ""
		w.settling = w.settling && !answered && time.Since(w.watch.began) < settle
	})
	defer w.locked(w.announce)
	if w.settling {
		return settle - time.Since(w.watch.began)
	}
	if now.agent.Command != "" && int(now.agent.Restarts) != w.record.Reruns {
		// Stored with the next change, since a guest must not drive the node's disk.
		w.locked(func() { w.record.Reruns = int(now.agent.Restarts) })
	}
	if now.agent.Command == guest.BackingOff && !w.watch.backedOff {
		w.watch.backedOff = true
		w.tell(in.Pod, true, "BackOff", "the command ended with exit code %d, and will be restarted %s", now.agent.ExitCode, now.agent.Problem)
	}
	if !now.address.Confirmed {
		return w.await(in)
	}

	if r := w.record; !r.Wait.Since.IsZero() {
		waited := time.Since(r.Wait.Since)
		r.Wait, w.expired = lifecycle.Wait{}, false
		w.note(r)
		w.Metrics.Confirmed(waited)
		w.tell(in.Pod, false, "AddressConfirmed", "the guest confirmed its address %s after %s", now.address.Address, waited.Round(time.Millisecond))
	}
	if now.agent.Command == guest.Running && !w.launch.began.IsZero() {
		if took := time.Since(w.launch.began); w.launch.restored {
			w.Metrics.Woke(w.launch.pulled, took)
		} else {
			w.Metrics.Booted(in.Pod.Namespace, w.record.Machine.Platform.Hypervisor, took)
		}
		w.launch = launch{}
	}
	return lookAgain
}

// await only changes what is said of a late guest. The watch goes on as before.
func (w *worker) await(in Intent) time.Duration {
	r := w.record
	if r.Wait.Since.IsZero() {
		r.Wait.Since = time.Now()
		w.note(r)
	}
	rest := lookAgain
	if due := w.AddressWarning - time.Since(r.Wait.Since); !r.Wait.Warned && due > 0 {
		rest = due
	} else if !r.Wait.Warned {
		r.Wait.Warned = true
		w.note(r)
		w.tell(in.Pod, true, "AddressOverdue",
			"the guest has not confirmed its address %s within %s; the node keeps waiting, and the pod recovers by itself", r.Machine.Address, w.AddressWarning)
	}
	if deadline, ok := w.deadline(in.Spec); ok && time.Now().Before(deadline) {
		rest = min(rest, time.Until(deadline))
	} else if ok && !w.expired {
		w.expired = true
		w.Metrics.Failed(string(lifecycle.AddressDeadline))
		w.tell(in.Pod, true, string(lifecycle.AddressDeadline), "no confirmed address within %s; the pod is marked failed until there is one", w.AddressDeadline)
	}
	return rest
}

// deadline returns when the current wait is reported as a failure, if ever.
func (w *worker) deadline(spec Spec) (time.Time, bool) {
	since := w.record.Wait.Since
	return since.Add(w.AddressDeadline), w.AddressDeadline > 0 && !spec.NoDeadline && !since.IsZero()
}

func (w *worker) startWatch(ctx context.Context, in Intent) {
	ctx, cancel := context.WithCancel(ctx)
	w.watch = &watch{began: time.Now(), cancel: cancel}
	hear := func(update func()) {
		w.locked(update)
		signal(w.wake)
	}
	r, instance, booted := w.record, w.instance, w.launch.restored
	w.watch.listeners.Go(func() {
		w.Network.Watch(ctx, r.ID, r.Machine.mac(), func(e netwatch.Evidence) { hear(func() { w.heard.address = e }) })
	})
	w.watch.listeners.Go(func() {
		setup := guest.Setup{Booted: booted, Address: r.Machine.Address, Workload: in.Spec.workload(r.Machine.Config)}
		guest.Follow(ctx, instance.DialAgent, setup, func(s guest.Status) { hear(func() { w.heard.agent = s }) })
	})
}

// unwatch forgets what was heard, because it says nothing of the guest's next run.
func (w *worker) unwatch() {
	if w.watch != nil {
		w.watch.cancel()
		w.watch.listeners.Wait()
		w.watch = nil
	}
	w.locked(func() { w.heard = heard{} })
}

// trimConsole moves the end of a long log to a second file. A failure only
// leaves the log long until the next pass.
func (w *worker) trimConsole() {
	path := w.path(runDir, consoleFile)
	info, err := os.Stat(path)
	if err != nil || info.Size() <= maxConsole {
		return
	}
	if f, err := os.Open(path); err == nil {
		end, _ := io.ReadAll(io.NewSectionReader(f, info.Size()-keptConsole, keptConsole))
		_ = f.Close()
		_ = os.WriteFile(path+".1", end, 0o600)
	}
	_ = os.Truncate(path, 0)
}
