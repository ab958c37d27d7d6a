package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// maxProbeCost is the most that one check counts for in ProbeTime. The rest of a slow check is
	// waiting, and counting that would hide the guest's own use of the CPU.
	maxProbeCost = 250 * time.Millisecond
	// diskRetry is how soon probes start again after they have failed while the guest waited for the node's disk.
	diskRetry = 2 * time.Second
	// pressAgain is how often the power button is pressed, since a booting guest may not listen for it yet.
	pressAgain = 15 * time.Second
)

// stopwatch runs while at least one thing is under way.
type stopwatch struct {
	mu       sync.Mutex
	underway int
	since    time.Time
	total    time.Duration
}

// add changes how many things are under way, and returns the time so far.
func (s *stopwatch) add(change int) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.underway > 0 {
		s.total += time.Since(s.since)
	}
	s.underway += change
	s.since = time.Now()
	return s.total
}

// ProbeTime returns the time that the guest has spent on answering probes, as far as the node can tell.
func (m *Monitor) ProbeTime() time.Duration { return m.probing.add(0) }

// StopProbes stops the probes until the next Reconcile, so that they do not take a pause for a failure.
func (m *Monitor) StopProbes() {
	if m != nil {
		m.stopTask(probeTask)
	}
}

// runProbes starts the probes of each run of the command, once the guest has its own pod's environment.
func (m *Monitor) runProbes(in spec.Intent, r state.Record, now Status) {
	set, run := in.Spec.Probes, now.run()
	if set == (probe.Set{}) {
		m.update(func(s *Status) { s.probedRun = "" })
		m.StopProbes()
		return
	}
	commandRuns := m.fullOS || now.Agent.Command == guest.Running
	wanted := in.Want == lifecycle.Run && commandRuns && !r.Machine.Memory.Unhealthy.Failed && !now.configuredForAnother(in.Pod)
	described, _ := json.Marshal(set) // Plain values always encode.
	key := keyIf(wanted, run, string(described))
	// Probes do not start before the address is confirmed, so that a late DHCP lease gets no command killed.
	if key != m.tasks[probeTask].key && !now.Address.Confirmed {
		key = ""
	}
	m.ensure(probeTask, key, func(ctx context.Context) {
		probing := m.newProbeRun(ctx, in, now)
		probing.Started = r.Machine.Memory.Started == run
		if failed, why := m.watchProbes(ctx, set, probing); failed != nil {
			message := "the command is being stopped, because " + why
			probing.Report(probe.Verdict{Starting: failed == set.Startup, Unready: true, Problem: message})
			m.config.Events.Normal(in.Pod, "Killing", "%s", message)
			m.stopFailedRun(ctx, now.Agent.Restarts, failed.Grace)
		}
	})
}

// newProbeRun connects the probes of one run of the command to the status, the events and the metrics.
func (m *Monitor) newProbeRun(ctx context.Context, in spec.Intent, now Status) probe.Run {
	run, set := now.run(), in.Spec.Probes
	warnings := map[*probe.Probe]*rate.Sometimes{}
	for _, p := range []*probe.Probe{set.Startup, set.Readiness, set.Liveness} {
		warnings[p] = &rate.Sometimes{First: 3, Interval: time.Minute}
	}
	began := now.Agent.Started
	if began.IsZero() {
		began = m.config.RunBegan
	}
	return probe.Run{
		Target:  probe.Target{Address: m.config.Address, Exec: m.execProbe, Mark: network.ProbeMark},
		Began:   began,
		Ready:   now.probedRun == run && now.health == probe.Verdict{},
		Report:  func(v probe.Verdict) { m.update(func(s *Status) { s.health, s.probedRun = v, run }) },
		Passing: func(all bool) { m.update(func(s *Status) { s.ProbesPassing = all }) },
		Failed: func(p *probe.Probe, message string) {
			warnings[p].Do(func() { m.config.Events.Warning(in.Pod, "Unhealthy", "%s", message) })
		},
		Checking: func() (checked func()) { return m.timeCheck(ctx, in.Pod) },
	}
}

func (m *Monitor) timeCheck(ctx context.Context, pod spec.Pod) (checked func()) {
	began := time.Now()
	m.probing.add(1)
	stop := sync.OnceFunc(func() { m.probing.add(-1) })
	slow := time.AfterFunc(maxProbeCost, stop)
	return func() {
		slow.Stop()
		stop()
		if ctx.Err() == nil {
			m.config.Metrics.Probed(pod.Namespace, time.Since(began))
		}
	}
}

// watchProbes is set.Watch, except that a probe which fails while the guest waits for the node's disk does not count.
func (m *Monitor) watchProbes(ctx context.Context, set probe.Set, run probe.Run) (failed *probe.Probe, why string) {
	for ctx.Err() == nil {
		failed, why = set.Watch(ctx, run)
		if failed == nil || !WaitsForDisk(ctx, m.config.Instance) && ctx.Err() == nil {
			return failed, why
		}
		wait.For(ctx, diskRetry)
	}
	return nil, ""
}

// WaitsForDisk reports whether the guest is held up because the node's disk is full.
func WaitsForDisk(ctx context.Context, instance vm.Instance) bool {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
	defer cancel()
	waiter, can := instance.(vm.DiskWaiter)
	return can && waiter.WaitsForDisk(ctx)
}

// stopFailedRun has the agent restart the command. A full-OS guest, or a guest that hangs, is ended whole instead.
func (m *Monitor) stopFailedRun(ctx context.Context, run uint32, grace time.Duration) {
	if m.fullOS {
		m.update(func(s *Status) { s.failure = state.ProbeFailure{Failed: true, Grace: grace} })
		return
	}
	waiting, cancel := context.WithTimeout(ctx, grace+guest.Patience)
	defer cancel()
	m.askToEnd(waiting, guest.Stop{Run: run, Grace: grace})
	<-waiting.Done()
	// The command's next run would have ended ctx.
	if ctx.Err() == nil {
		m.update(func(s *Status) { s.failure = state.ProbeFailure{Failed: true} })
	}
}

// endUnhealthy ends a VM whose record says that it has failed its probe.
func (m *Monitor) endUnhealthy(in spec.Intent, failure state.ProbeFailure) {
	m.ensure(unhealthyTask, keyIf(failure.Failed && in.Want == lifecycle.Run), func(ctx context.Context) {
		if m.fullOS {
			grace, cancel := context.WithTimeout(ctx, failure.Grace)
			defer cancel()
			m.askToEnd(grace, guest.Stop{})
		}
		if ctx.Err() == nil {
			_ = m.config.Instance.Stop(ctx) // The worker observes whether that has worked.
		}
	})
}

// askToEnd returns once the agent has heard. For a full-OS guest, it presses the power button until ctx ends.
func (m *Monitor) askToEnd(ctx context.Context, stop guest.Stop) {
	if !m.fullOS {
		_ = lifecycle.RetryDelay.Until(ctx, func() (bool, error) { return m.link.Tell(ctx, guest.Call{Stop: &stop}) == nil, nil })
		return
	}
	for ctx.Err() == nil {
		if button, has := m.config.Instance.(vm.PowerButton); has {
			_ = button.PressPower(ctx) // It is pressed again.
		}
		wait.For(ctx, pressAgain)
	}
}

func (m *Monitor) execProbe(ctx context.Context, args []string) error {
	call, err := m.withOwnEnvironment(ctx, guest.Exec{Args: args, Tied: true})
	// If nothing can replace the command's environment, a probe with that environment is better than none.
	if errors.Is(err, guest.ErrNoEnvProgram) {
		err = nil
	}
	var output guest.Excerpt
	var code uint8
	if err == nil {
		code, err = m.link.Join(ctx, guest.Call{Exec: &call}, guest.Session{Stdout: &output, Stderr: &output})
	}
	_, refused := errors.AsType[guest.Refusal](err)
	switch {
	case err != nil && !refused:
		return fmt.Errorf("%w: %w", probe.ErrNotMade, err)
	case err == nil && code != 0:
		return output.Failure(code)
	default:
		return err
	}
}
