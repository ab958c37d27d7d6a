package machine

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch"
)

const (
	// maxRestarts keeps a guest's count within what the API takes.
	maxRestarts = 1 << 24
	// afterGrace lets an agent that keeps the grace period itself say how the command ended.
	afterGrace = 3 * time.Second
)

// heard is what a guest has said, and what its chores have found, since it last resumed.
type heard struct {
	address netwatch.Evidence
	// asked means that the address has been looked up.
	asked bool
	agent guest.Status
	// times are those of the status, as the guest gave them.
	times [3]time.Time
	// exited is when the agent first said that its command had.
	exited time.Time
	// logged is how much of the command's output the node has.
	logged uint64
	// health is the verdict on the run that probed names.
	health probe.Verdict
	probed string
	// passing means that the last check of each probe has passed.
	passing bool
	// failure is set once a failed probe calls for the end of the whole VM.
	failure probeFailure
	// missing is what could not be supplied.
	missing string
	// idle means that it has been for as long as its pod asks.
	idle bool
}

// take believes of a status only what can do no harm.
func (h *heard) take(s guest.Status) {
	believed := [...]time.Time{h.agent.Started, h.agent.Last.Started, h.agent.Last.Ended}
	for n, t := range [...]*time.Time{&s.Started, &s.Last.Started, &s.Last.Ended} {
		said, now := t.UTC(), time.Now().Round(0)
		switch {
		case said.Equal(h.times[n]):
			*t = believed[n]
		case !said.IsZero() && (said.After(now) || said.Year() < 2000):
			*t = now
		default:
			*t = said
		}
		h.times[n] = said
	}
	// A guest that has booted anew has another watch.
	s.BootID, s.Restarts = cmp.Or(h.agent.BootID, fmt.Sprintf("%.64s", s.BootID)), max(h.agent.Restarts, min(s.Restarts, maxRestarts))
	s.Last.Message = strings.ToValidUTF8(s.Last.Message[:min(len(s.Last.Message), guest.MaxMessage)], "")
	if h.agent = s; s.Command == guest.Exited && h.exited.IsZero() {
		h.exited = time.Now()
	}
}

// run names the current run of the command, which for a system is its boot.
func (h heard) run(system bool) string {
	if system {
		return "boot"
	}
	return fmt.Sprint(h.agent.BootID, "/", h.agent.Restarts)
}

// hearOf is for a watch's goroutines.
func (w *worker) hearOf(change func(*heard)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.heard
	if change(&w.heard); w.heard != before {
		signal(w.wake)
	}
}

// remember stores the little that must outlast the daemon, since a guest must not
// drive the node's disk. The rest is stored with the next change.
func (w *worker) remember() (now heard) {
	var r record
	w.locked(func() { now, r = w.heard, w.current() })
	t := w.watch
	if t.system && (now.agent.Command != "" || time.Since(t.began) >= settleTime && !r.Machine.Memory.Unnamed) {
		r.Machine.Memory.Agent = now.agent.Command != ""
	}
	if r.Machine.Memory.Unnamed && now.agent.MachineID == r.Machine.MachineID {
		r.Machine.Memory.Unnamed = false
		w.Metrics.Renamed(true)
	} else if r.Machine.Memory.Unnamed && now.agent.Problem != "" {
		t.complained.Do(func() { w.Metrics.Renamed(false) })
	}
	if now.probed == now.run(t.system) && !now.health.Starting {
		r.Machine.Memory.Started = now.probed
	}
	if now.failure.Failed {
		r.Machine.Memory.Unhealthy = now.failure
	}
	if now.agent.Version < guest.OwnEnvironmentVersion && now.suppliedForAnother(r.Pod) {
		r.Machine.Memory.Inherited = now.run(t.system)
	}
	if r.Machine.Memory != w.record.Machine.Memory || r.Reruns != w.record.Reruns {
		w.note(r)
	}
	return now
}

// current is the record with what the agent has said since. It needs the lock.
func (w *worker) current() record {
	r, agent := w.record, w.heard.agent
	if agent.Command == "" || r.Stage != lifecycle.Live || r.Machine.Config.System() {
		return r
	}
	if r.Reruns = int(agent.Restarts); !agent.Last.Ended.IsZero() || agent.Command == guest.Exited {
		r.ExitCode, r.Exit = agent.ExitCode, agent.Last
	}
	return r
}

// began is when the command's current run did. It needs the lock.
func (w *worker) began() time.Time {
	if started := w.heard.agent.Started; !started.IsZero() {
		return started
	} else if w.record.asleep() || w.roused {
		return w.record.Sleep.Began
	}
	return w.record.Launched
}

// addHeard needs the lock.
func (w *worker) addHeard(f *lifecycle.Facts, pod *claimant) {
	h, machine := w.heard, w.record.Machine
	f.Address, f.Agent, f.Missing = h.address, h.agent, h.missing
	// The port carries only the address for which the watch began.
	f.Address.Confirmed = h.address.Confirmed && w.watch != nil && h.address.Address == w.watch.address
	f.Unnamed = machine.Memory.Unnamed && h.agent.MachineID != machine.MachineID
	f.System, f.Restored = machine.Config.System(), machine.Memory.Restored
	if f.Health = h.health; h.probed != h.run(f.System) {
		f.Health = pod.Spec.Probes.Initial(machine.Memory.Started == h.run(f.System))
	}
	if machine.Memory.Unhealthy.Failed && f.Health.Problem == "" {
		f.Health = probe.Verdict{Unready: true, Problem: "the VM is being ended, because it failed its probe"}
	}
	takesCalls := h.agent.Command != "" && !f.System
	if f.System {
		f.AgentDue = machine.Memory.Agent && h.agent.Command == ""
		// Whatever an agent there says, the command is the whole system.
		if h.agent.Command != "" {
			f.Agent = guest.Status{Command: guest.Running, Unset: h.agent.Unset, Problem: h.agent.Problem}
		}
	} else if stamp := h.agent.Supplied; takesCalls && w.watch != nil {
		// One that has only slept is given a moment for a new token, and is otherwise as if it had run on.
		expired := !stamp.Expires.IsZero() && stamp.Expires.Before(w.watch.began) && (!w.roused || w.settling && h.missing == "")
		f.Unsupplied = stamp.Pod != pod.Pod.UID || expired
		f.Draining = h.logged < h.agent.Logged && time.Since(h.exited) < drainTime
	}
	// A system that has never had an address may be too early in its boot to listen.
	listens := takesCalls || w.settling || f.System && (w.record.Wait.Since.IsZero() || f.Restored)
	if w.record.asleep() {
		listens = w.problem.Reason == "" // One that cannot be woken at once is not waited for.
	}
	grace := pod.Spec.Grace
	if grace > 0 && !f.System {
		grace += afterGrace
	}
	f.Grace = listens && time.Since(pod.since) < grace
}
