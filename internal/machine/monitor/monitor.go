// Package monitor attends to one running guest: its agent, address and clock, and its containers' images, logs, volumes and probes.
//
// A Monitor lasts for one run of one hypervisor at one address. Its goroutines write only to its
// own Status, and then prompt the VM's worker to read that. Nothing that a guest says is trusted.
package monitor

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/vm"
)

// Config describes the guest that a Monitor attends to.
type Config struct {
	Instance vm.Instance
	NIC      vm.NIC
	Address  netip.Addr
	Dir      state.Dir
	// Record is the VM's record at the start.
	Record state.Record
	Setup  guest.Setup
	// Gate, unless nil, is opened once the guest's clock is set.
	Gate *Gate
	// RunBegan is when the main container's run began, until the agent says so itself.
	RunBegan time.Time
	// WokeFromSleep is true if the hypervisor was started to end a sleep.
	WokeFromSleep bool
	// PassedProbes is true if the guest has just woken from sleep, and so passed its probes when it was saved.
	PassedProbes bool
	// LeaseInDoubt is true if another DHCP server leases the address, and may have changed it unseen.
	LeaseInDoubt bool

	// WatchAddress reports evidence of the guest's address until ctx ends.
	WatchAddress func(ctx context.Context, report func(netwatch.Evidence))
	// WaitedForPages reports whether the registry is holding the guest up, or has just done so.
	WaitedForPages func() bool
	PodConfig      spec.ConfigSource
	Events         *events.Recorder
	Metrics        *metrics.Metrics
	// Changed is notified when the Status has changed.
	Changed wait.Signal
}

// Monitor attends to one guest. Any goroutine may read its Status and open sessions.
// Only the VM's worker calls the other methods.
type Monitor struct {
	config Config
	fullOS bool
	ctx    context.Context
	cancel context.CancelFunc
	link   guest.Link
	// resumed takes the gate of a guest that has been paused, to be opened once its clock is set.
	resumed chan *Gate
	// agentSpoke is notified after each status of the agent.
	agentSpoke wait.Signal
	// workload is the latest command and environment that the pod gives its main container.
	workload atomic.Pointer[guest.Workload]
	// probing measures the time that probes take.
	probing stopwatch

	mu     sync.Mutex
	status Status

	// The worker alone uses the rest.
	tasks      map[taskName]task
	goroutines sync.WaitGroup
	// Of crashes, failures to take on an identity and invalid wake times, the first is reported. A guest could otherwise raise events at will.
	crashReported, renameReported, wakeTimeReported bool
}

// Start begins to follow the guest's address and its agent, until Stop is called or ctx ends.
func Start(ctx context.Context, c Config) *Monitor {
	memory := c.Record.Machine.Memory
	m := &Monitor{config: c, fullOS: c.Record.Machine.FullOS(), resumed: make(chan *Gate, 1), agentSpoke: make(wait.Signal, 1), tasks: map[taskName]task{}}
	m.ctx, m.cancel = context.WithCancel(ctx)
	m.status = Status{Since: time.Now(), WatchedAddress: c.Address, fullOS: m.fullOS, wokeFromSleep: c.WokeFromSleep}
	m.status.inheritedRun, m.status.secretMounts = memory.Inherited, c.Record.Machine.SecretMounts
	if c.PassedProbes {
		m.status.note(guest.Main, func(f *findings) { f.probedRun = memory.Started })
	}
	m.link.OnTime = c.Gate.Open

	m.goroutines.Go(func() {
		c.WatchAddress(m.ctx, func(e netwatch.Evidence) {
			m.update(func(s *Status) { s.Address, s.LookedUp = e, e.Address.IsValid() || e.Problem == "" })
		})
	})
	m.goroutines.Go(m.keepClock)
	m.goroutines.Go(func() {
		m.link.Follow(m.ctx, c.Instance.DialAgent, c.Setup, func(said guest.Status) {
			m.update(func(s *Status) {
				first := !s.AgentAnswered()
				s.takeAgentStatus(said, c.Record.Pod)
				for _, other := range s.Agent.Others {
					if first && c.PassedProbes && int(other.Restarts) == c.Record.Container(other.Name).Reruns {
						s.note(other.Name, func(f *findings) { f.probedRun = s.run(other.Name) })
					}
				}
			})
			m.agentSpoke.Notify()
		})
	})
	return m
}

// Stop ends every goroutine and session of the monitor. The guest is left as it is.
func (m *Monitor) Stop() {
	m.cancel()
	m.goroutines.Wait()
}

// Status returns what is known of the guest now. For a nil monitor, nothing is.
func (m *Monitor) Status() Status {
	if m == nil {
		return Status{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.status
}

func (m *Monitor) update(change func(*Status)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	before := m.status
	change(&m.status)
	if !reflect.DeepEqual(m.status, before) {
		m.config.Changed.Notify()
	}
}

func (m *Monitor) note(container string, change func(*findings)) {
	m.update(func(s *Status) { s.note(container, change) })
}

// Remember returns the record with the little that must outlast the daemon, and reports whether that
// has changed. Other changes wait for the next write, so that a guest cannot drive the node's disk.
func (m *Monitor) Remember(r state.Record, now Status) (updated state.Record, changed bool) {
	updated = now.Apply(r)
	memory := &updated.Machine.Memory
	if m.fullOS && (now.AgentAnswered() || time.Since(now.Since) >= lifecycle.SettleTime && !memory.NeedsIdentity) {
		memory.Agent = now.AgentAnswered()
	}
	switch {
	case !memory.NeedsIdentity:
	case now.Agent.MachineID == r.Machine.MachineID:
		memory.NeedsIdentity = false
		m.config.Metrics.Renamed(true)
	case now.Agent.Problem != "" && !m.renameReported:
		m.renameReported = true
		m.config.Metrics.Renamed(false)
	}
	if main := now.found[guest.Main]; main.probedRun == now.run(guest.Main) && !main.health.Starting {
		memory.Started = main.probedRun
	}
	if now.failure.Failed {
		memory.Unhealthy = now.failure
	}
	memory.Inherited, updated.Machine.SecretMounts = now.inheritedRun, now.secretMounts
	// A pod of one container is stored when that restarts. In a larger one, a reboot must also know which have begun or are done.
	progressed := len(updated.Machine.Containers) > 0 && (updated.Started != r.Started || updated.Done != r.Done || !slices.Equal(updated.Machine.Containers, r.Machine.Containers))
	return updated, *memory != r.Machine.Memory || updated.Reruns != r.Reruns || updated.Machine.MainRoot != r.Machine.MainRoot || progressed ||
		!slices.Equal(now.secretMounts, r.Machine.SecretMounts)
}

// Reconcile starts and stops the monitor's tasks to fit the pod, the record and the guest's status.
// Terminate asks the guest to end. It returns how soon it has more to do.
func (m *Monitor) Reconcile(in spec.Intent, r state.Record, now Status, terminate bool, export ExportImage) time.Duration {
	rest := m.collectLogs(in.Spec, r, now)
	m.ensure(taskName{kind: terminateTask}, keyIf(terminate), func(ctx context.Context) {
		m.askToEnd(ctx, guest.Main, guest.Stop{Final: true, Grace: in.Spec.Grace})
	})
	m.supplyPodConfig(in, now)
	m.supplyImages(in, now, export)
	for _, c := range in.Spec.Containers() {
		m.runProbes(in, c, r, now, terminate)
	}
	m.endUnhealthy(in, r.Machine.Memory.Unhealthy)
	m.ensure(taskName{kind: promptTask}, keyIf(m.fullOS && !now.Address.Confirmed), func(ctx context.Context) { m.promptForLease(ctx, r.Machine.Memory.Moved) })
	return rest
}

// ReportCrash warns the pod the first time that one of its containers backs off after a restart.
func (m *Monitor) ReportCrash(pod spec.Pod, now Status) {
	for _, c := range now.Agent.Containers() {
		if c.Command == guest.BackingOff && c.Restarts > 0 && !m.crashReported {
			m.crashReported = true
			m.config.Events.Warning(pod, "BackOff", "%sthe command ended with exit code %d, and will be restarted\n%s", about(c.Name), c.ExitCode, c.Problem)
		}
	}
}

// about begins a message that is about a container. One about the main container needs no such beginning.
func about(container string) string {
	if container == guest.Main {
		return ""
	}
	return "the container " + container + ": "
}

// Go runs work in a goroutine that ends with the monitor at the latest.
func (m *Monitor) Go(work func(context.Context)) { m.goroutines.Go(func() { work(m.ctx) }) }

// Instance returns the guest's hypervisor.
func (m *Monitor) Instance() vm.Instance { return m.config.Instance }

// Tap returns the name of the guest's tap.
func (m *Monitor) Tap() string { return m.config.NIC.Tap }

// AgentConnected reports whether the agent takes calls now.
func (m *Monitor) AgentConnected() bool { return m.link.Connected() }

// taskName names one of the things that a monitor does in the background. Each container has its own log and probe tasks.
type taskName struct {
	kind      taskKind
	container string
}

type taskKind int

const (
	logTask taskKind = iota
	podConfigTask
	imageTask
	probeTask
	terminateTask
	unhealthyTask
	promptTask
)

// task is a goroutine that works for as long as the conditions described by its key hold.
type task struct {
	key  string
	stop func()
}

// keyIf returns a key made of the parts if the task is wanted, and otherwise the empty key.
func keyIf(wanted bool, parts ...string) string {
	if !wanted {
		return ""
	}
	return fmt.Sprint(parts)
}

// ensure has the named task run work. A change of the key restarts it, and the empty key stops it.
func (m *Monitor) ensure(name taskName, key string, work func(context.Context)) {
	if m.tasks[name].key == key {
		return
	}
	m.stopTask(name)
	if key == "" {
		return
	}
	ctx, cancel := context.WithCancel(m.ctx)
	done := make(chan struct{})
	m.tasks[name] = task{key, func() { cancel(); <-done }}
	m.goroutines.Go(func() {
		defer close(done)
		work(ctx)
	})
}

func (m *Monitor) stopTask(name taskName) {
	if running, is := m.tasks[name]; is {
		running.stop()
		delete(m.tasks, name)
	}
}
