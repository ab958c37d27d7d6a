package machine

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch"
)

// launch is a start whose duration is still to be measured.
type launch struct {
	began                           time.Time
	restored, pulled, cloned, slept bool
}

// measure ends the launch of a guest that is ready.
func (w *worker) measure(pod Pod) {
	switch took, hypervisor := time.Since(w.launch.began), w.record.Machine.Platform.Hypervisor; {
	case w.launch.cloned:
		w.Metrics.Cloned(pod.Namespace, hypervisor, took)
	case w.launch.slept:
		w.Metrics.Roused(took)
	case w.launch.restored:
		w.Metrics.Woke(w.launch.pulled, took)
	default:
		w.Metrics.Booted(pod.Namespace, hypervisor, took)
	}
	if !w.launch.restored { // A woken guest maps its memory only as it uses it.
		w.locked(func() { w.arrival = arrival{} })
	}
	w.launch = launch{}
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
	w.resumeWithoutCluster(ctx, in)
	if w.record.Stage != lifecycle.Live || w.presence == lifecycle.Paused {
		return lookAgain
	}
	if in.Want != lifecycle.Run && in.Want != lifecycle.Delete {
		// A guest needs the time also while its pod is unknown or its save fails. A new copy's setup needs its pod.
		if w.presence == lifecycle.Running && !w.record.Machine.Memory.Unnamed {
			_ = w.ensureWatch(ctx, in) // The next pass tries again.
		}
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
	w.endUnhealthy(in)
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
		// It may have been woken long before the cluster was heard.
		settle -= min(time.Since(w.watch.began), time.Since(w.find(in.Pod.UID).since))
		w.settling = w.settling && !facts.Answered() && settle > 0
	})
	if rest = min(rest, w.keepVigil(in)); facts.AgentDue {
		rest = min(rest, settleTime-time.Since(w.watch.began))
	}
	switch {
	case w.settling:
		return min(rest, settle)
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
		w.measure(in.Pod)
	}
	return rest
}
