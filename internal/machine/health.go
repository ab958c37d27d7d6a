package machine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/hostnet"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/probe"
)

// stopwatch runs while anything is under way.
type stopwatch struct {
	mu       sync.Mutex
	underway int
	since    time.Time
	total    time.Duration
}

// count changes how many things are, and returns the time so far.
func (s *stopwatch) count(change int) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.underway > 0 {
		s.total += time.Since(s.since)
	}
	s.underway, s.since = s.underway+change, time.Now()
	return s.total
}

// probe begins once the address is confirmed, so that a late lease has no command killed.
func (w *worker) probe(in Intent, now heard) {
	t, set, run := w.watch, in.Spec.Probes, now.run(w.watch.system)
	wanted := in.Want == lifecycle.Run && set != probe.Set{} && (t.system || now.agent.Command == guest.Running)
	described, _ := json.Marshal(set) // It is plain values.
	key := keyIf(wanted, run, string(described))
	if key != t.chores["probe"].key && wanted && !now.address.Confirmed {
		key = ""
	}
	if set == (probe.Set{}) {
		w.hearOf(func(h *heard) { h.probed = "" })
	}
	r := probe.Run{Target: probe.Target{Address: t.address, Exec: t.execProbe, Mark: hostnet.ProbeMark}, Started: w.record.Machine.Memory.Started == run}
	r.Ready = now.probed == run && now.health == probe.Verdict{}
	w.locked(func() { r.Began = w.began() })
	t.keep("probe", key, func(ctx context.Context) {
		events := map[*probe.Probe]*rate.Sometimes{}
		for _, p := range []*probe.Probe{set.Startup, set.Readiness, set.Liveness} {
			events[p] = &rate.Sometimes{First: 3, Interval: time.Minute}
		}
		r.Report = func(v probe.Verdict) { w.hearOf(func(h *heard) { h.health, h.probed = v, run }) }
		r.Passing = func(all bool) { w.hearOf(func(h *heard) { h.passing = all }) }
		r.Checking = func() func() {
			began := time.Now()
			t.probing.count(1)
			// The rest of a slow one is waiting, which would hide the guest's own work.
			stop := sync.OnceFunc(func() { t.probing.count(-1) })
			slow := time.AfterFunc(mostBurst, stop)
			return func() {
				slow.Stop()
				if stop(); ctx.Err() == nil {
					w.Metrics.Probed(in.Pod.Namespace, time.Since(began))
				}
			}
		}
		r.Failed = func(p *probe.Probe, message string) {
			events[p].Do(func() { w.tell(in.Pod, true, "Unhealthy", "%s", message) })
		}
		failed, why := t.runProbes(ctx, set, r)
		if failed == nil {
			return
		}
		message := "the command is being stopped, because " + why
		r.Report(probe.Verdict{Starting: failed == set.Startup, Unready: true, Problem: message})
		w.tell(in.Pod, false, "Killing", "%s", message)
		// The next run ends this chore. A guest that hangs has none, and is ended whole.
		patience := failed.Grace
		if !t.system {
			patience += guest.Patience
		}
		grace, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		w.locked(func() { w.unhealthy = t.system })
		t.askToEnd(grace, guest.Stop{Run: now.agent.Restarts, Grace: failed.Grace})
		if <-grace.Done(); ctx.Err() == nil {
			w.locked(func() { w.unhealthy = true })
			_ = t.instance.Stop(ctx) // The worker sees how that went.
		}
	})
}

func (t *watch) execProbe(ctx context.Context, args []string) error {
	said := &guest.Excerpt{}
	code, err := t.link.Join(ctx, guest.Call{Exec: &guest.Exec{Args: args, Tied: true}}, guest.Session{Stdout: said, Stderr: said})
	if _, refused := errors.AsType[guest.Refusal](err); err != nil && !refused {
		return fmt.Errorf("%w: %w", probe.ErrNotMade, err)
	} else if err == nil && code != 0 {
		return said.Failure(code)
	}
	return err
}
