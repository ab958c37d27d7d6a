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
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/network"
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

// probeFailure is a failed liveness or startup probe that ends the whole VM. It is stored before the
// guest is asked to end, so that no later daemon or node takes a clean shutdown for a success.
type probeFailure struct {
	Failed bool `json:"failed,omitempty"`
	// Grace is how long the guest gets to shut down.
	Grace time.Duration `json:"grace,omitempty"`
}

// probe begins once the address is confirmed, so that a late lease has no command killed, and
// once the guest has its own pod's environment.
func (w *worker) probe(in Intent, now heard) {
	t, set, run := w.watch, in.Spec.Probes, now.run(w.watch.system)
	wanted := in.Want == lifecycle.Run && set != probe.Set{} && (t.system || now.agent.Command == guest.Running)
	wanted = wanted && !w.record.Machine.Memory.Unhealthy.Failed && !now.suppliedForAnother(in.Pod)
	described, _ := json.Marshal(set) // It is plain values.
	key := keyIf(wanted, run, string(described))
	if key != t.chores["probe"].key && wanted && !now.address.Confirmed {
		key = ""
	}
	if set == (probe.Set{}) {
		w.hearOf(func(h *heard) { h.probed = "" })
	}
	exec := func(ctx context.Context, args []string) error { return w.execProbe(ctx, t, args) }
	r := probe.Run{Target: probe.Target{Address: t.address, Exec: exec, Mark: network.ProbeMark}, Started: w.record.Machine.Memory.Started == run}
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
		if t.system {
			w.hearOf(func(h *heard) { h.failure = probeFailure{Failed: true, Grace: failed.Grace} })
			return
		}
		// The next run ends this chore. A guest that hangs has none, and is ended whole.
		grace, cancel := context.WithTimeout(ctx, failed.Grace+guest.Patience)
		defer cancel()
		t.askToEnd(grace, guest.Stop{Run: now.agent.Restarts, Grace: failed.Grace})
		<-grace.Done()
		if ctx.Err() == nil {
			w.hearOf(func(h *heard) { h.failure = probeFailure{Failed: true} })
		}
	})
}

// endUnhealthy ends a VM whose record says that it has failed its probe.
func (w *worker) endUnhealthy(in Intent) {
	t, failure := w.watch, w.record.Machine.Memory.Unhealthy
	t.keep("unhealthy", keyIf(failure.Failed && in.Want == lifecycle.Run), func(ctx context.Context) {
		if t.system {
			grace, cancel := context.WithTimeout(ctx, failure.Grace)
			defer cancel()
			t.askToEnd(grace, guest.Stop{})
		}
		if ctx.Err() == nil {
			_ = t.instance.Stop(ctx) // The worker sees how that went.
		}
	})
}

func (w *worker) execProbe(ctx context.Context, t *watch, args []string) error {
	call, err := w.withOwnEnvironment(ctx, t, guest.Exec{Args: args, Tied: true})
	// Where nothing can replace the command's environment, a probe with that one is better than none.
	if errors.Is(err, guest.ErrNoEnvProgram) {
		err = nil
	}
	said, code := &guest.Excerpt{}, uint8(0)
	if err == nil {
		code, err = t.link.Join(ctx, guest.Call{Exec: &call}, guest.Session{Stdout: said, Stderr: said})
	}
	if _, refused := errors.AsType[guest.Refusal](err); err != nil && !refused {
		return fmt.Errorf("%w: %w", probe.ErrNotMade, err)
	} else if err == nil && code != 0 {
		return said.Failure(code)
	}
	return err
}
