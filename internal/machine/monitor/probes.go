package monitor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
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
	if m == nil {
		return
	}
	for name := range m.tasks {
		if name.kind == probeTask {
			m.stopTask(name)
		}
	}
}

// runProbes starts the probes of each run of a container, once the guest has its own pod's environment.
// As on a kubelet, only the readiness probe goes on while the pod terminates.
func (m *Monitor) runProbes(in spec.Intent, c spec.Container, r state.Record, now Status, terminate bool) {
	if terminate {
		c.Probes = probe.Set{Readiness: c.Probes.Readiness}
	}
	task, set := taskName{probeTask, c.Name}, c.Probes
	if set == (probe.Set{}) {
		m.note(c.Name, func(f *findings) { f.probedRun = "" })
		m.stopTask(task)
		return
	}
	said := now.Agent.Container(c.Name)
	commandRuns := m.fullOS || said.Command == guest.Running
	wanted := (terminate || in.Want == lifecycle.Run) && commandRuns && !r.Machine.Memory.Unhealthy.Failed && !now.configuredForAnother(in.Pod)
	described, _ := json.Marshal(set) // Plain values always encode.
	key := keyIf(wanted, now.run(c.Name), string(described))
	// Probes do not start before the address is confirmed, so that a late DHCP lease gets no command killed.
	if key != m.tasks[task].key && !now.Address.Confirmed {
		key = ""
	}
	m.ensure(task, key, func(ctx context.Context) {
		probing := m.newProbeRun(ctx, in.Pod, c, now)
		probing.Started = now.passedStartup(c.Name, r.Machine)
		if failed, why := m.watchProbes(ctx, set, probing); failed != nil {
			message := "the command is being stopped, because " + why
			probing.Report(probe.Verdict{Starting: failed == set.Startup, Unready: true, Problem: message})
			m.config.Events.Normal(in.Pod, "Killing", "%s%s", about(c.Name), message)
			var readiness sync.WaitGroup
			defer readiness.Wait()
			if failed == set.Liveness && !m.fullOS {
				// The container stays unready whatever this finds.
				probing.Report, probing.Passing = func(probe.Verdict) {}, nil
				readiness.Go(func() { probe.Set{Readiness: set.Readiness}.Watch(ctx, probing) })
			}
			m.stopFailedRun(ctx, c.Name, said.Restarts, failed.Grace)
		}
	})
}

// newProbeRun connects the probes of one run of a container to the status, the agent, the events and the metrics.
func (m *Monitor) newProbeRun(ctx context.Context, pod spec.Pod, c spec.Container, now Status) probe.Run {
	run, said, found := now.run(c.Name), now.Agent.Container(c.Name), now.found[c.Name]
	warnings := map[*probe.Probe]*rate.Sometimes{}
	for _, p := range []*probe.Probe{c.Probes.Startup, c.Probes.Readiness, c.Probes.Liveness} {
		warnings[p] = &rate.Sometimes{First: 3, Interval: time.Minute}
	}
	// The agent starts what comes after a sidecar when it hears this, and remembers it through a hibernation.
	tellStarted := sync.OnceFunc(func() { m.tell(ctx, guest.Call{Container: c.Name, Probed: &guest.Probed{Run: said.Restarts}}) })
	return probe.Run{
		Target: probe.Target{
			Address: m.config.Address, Mark: network.ProbeMark, DialInGuest: m.dialProbe,
			Exec: func(ctx context.Context, args []string) error { return m.execProbe(ctx, c.Name, args) },
		},
		Began: cmp.Or(said.Started, m.config.RunBegan),
		Ready: found.probedRun == run && found.health == probe.Verdict{},
		Report: func(v probe.Verdict) {
			m.note(c.Name, func(f *findings) { f.health, f.probedRun = v, run })
			if c.Name != guest.Main && c.Probes.Startup != nil && !v.Starting && !said.Probed {
				tellStarted()
			}
		},
		Passing: func(all bool) { m.note(c.Name, func(f *findings) { f.passing = all }) },
		Failed: func(p *probe.Probe, message string) {
			warnings[p].Do(func() { m.config.Events.Warning(pod, "Unhealthy", "%s%s", about(c.Name), message) })
		},
		Checking: func() (checked func()) { return m.timeCheck(ctx, pod) },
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

// watchProbes is set.Watch, except that a probe which fails while the guest waits for the node's disk or for the
// registry does not count.
func (m *Monitor) watchProbes(ctx context.Context, set probe.Set, run probe.Run) (failed *probe.Probe, why string) {
	for ctx.Err() == nil {
		failed, why = set.Watch(ctx, run)
		if failed == nil || !WaitsForDisk(ctx, m.config.Instance) && !m.config.WaitedForPages() && ctx.Err() == nil {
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
func (m *Monitor) stopFailedRun(ctx context.Context, container string, run uint32, grace time.Duration) {
	if m.fullOS {
		m.update(func(s *Status) { s.failure = state.ProbeFailure{Failed: true, Grace: grace} })
		return
	}
	waiting, cancel := context.WithTimeout(ctx, grace+guest.Patience)
	defer cancel()
	m.askToEnd(waiting, container, guest.Stop{Run: run, Grace: grace})
	<-waiting.Done()
	// The command's next run would have ended ctx.
	if ctx.Err() == nil {
		m.update(func(s *Status) { s.failure = state.ProbeFailure{Failed: true} })
	}
}

// endUnhealthy ends a VM whose record says that it has failed its probe.
func (m *Monitor) endUnhealthy(in spec.Intent, failure state.ProbeFailure) {
	m.ensure(taskName{kind: unhealthyTask}, keyIf(failure.Failed && in.Want == lifecycle.Run), func(ctx context.Context) {
		if m.fullOS {
			grace, cancel := context.WithTimeout(ctx, failure.Grace)
			defer cancel()
			m.askToEnd(grace, guest.Main, guest.Stop{})
		}
		if ctx.Err() == nil {
			_ = m.config.Instance.Stop(ctx) // The worker observes whether that has worked.
		}
	})
}

// askToEnd returns once the agent has heard. For a full-OS guest, it presses the power button until ctx ends.
func (m *Monitor) askToEnd(ctx context.Context, container string, stop guest.Stop) {
	if !m.fullOS {
		m.tell(ctx, guest.Call{Container: container, Stop: &stop})
		return
	}
	for ctx.Err() == nil {
		if button, has := m.config.Instance.(vm.PowerButton); has {
			_ = button.PressPower(ctx) // It is pressed again.
		}
		wait.For(ctx, pressAgain)
	}
}

// tell repeats a call until the agent has heard it, or ctx ends.
func (m *Monitor) tell(ctx context.Context, call guest.Call) {
	_ = lifecycle.RetryDelay.Until(ctx, func() (bool, error) { return m.link.Tell(ctx, call) == nil, nil })
}

// dialProbe connects to the host that a probe names. The guest does that, so that a pod cannot make the node reach what the pod cannot.
func (m *Monitor) dialProbe(ctx context.Context, host string, port uint16) (net.Conn, error) {
	if m.Status().Agent.Version < guest.ContainersVersion {
		return nil, fmt.Errorf("%w: the guest's agent is too old for a probe with a host", probe.ErrNotMade)
	}
	conn, err := m.link.Dial(ctx, host, port)
	if _, refused := errors.AsType[guest.Refusal](err); err != nil && !refused {
		return nil, fmt.Errorf("%w: %w", probe.ErrNotMade, err)
	}
	return conn, err
}

func (m *Monitor) execProbe(ctx context.Context, container string, args []string) error {
	call, err := m.withOwnEnvironment(ctx, guest.Exec{Args: args, Tied: true})
	// If nothing can replace the command's environment, a probe with that environment is better than none.
	if errors.Is(err, guest.ErrNoEnvProgram) {
		err = nil
	}
	var output guest.Excerpt
	var code uint8
	if err == nil {
		code, err = m.link.Join(ctx, guest.Call{Container: container, Exec: &call}, guest.Session{Stdout: &output, Stderr: &output})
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
