package monitor

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/netwatch"
)

// maxRestarts keeps a guest's count of restarts within what the API server takes.
const maxRestarts = 1 << 24

// Status is what a guest has said, and what its monitor has found out, since the guest last resumed.
type Status struct {
	// Since is when the monitor started, and WatchedAddress is the address for which it did.
	Since          time.Time
	WatchedAddress netip.Addr
	// Address is the latest evidence of the guest's address. LookedUp is true once its lease has been looked up.
	Address  netwatch.Evidence
	LookedUp bool
	// Agent is the agent's last status, with everything that could do harm taken out.
	Agent guest.Status
	// ProbesPassing is true if the last check of every probe has passed.
	ProbesPassing bool

	fullOS, wokeFromSleep bool
	// claimedTimes are the times in Agent as the guest gave them.
	claimedTimes [3]time.Time
	// exited is when the agent first said that the command had exited.
	exited time.Time
	// logged is how many bytes of the command's output the node has.
	logged uint64
	// health is the verdict of the probes on the run that probedRun names.
	health    probe.Verdict
	probedRun string
	// failure is set once a failed probe calls for the end of the whole VM.
	failure state.ProbeFailure
	// configProblem says what the pod names that could not be given to the guest.
	configProblem string
	// inheritedRun names the run that was started for another pod, if the agent is too old to know that itself.
	inheritedRun string
}

// takeAgentStatus believes only as much of what the agent said as can do no harm.
func (s *Status) takeAgentStatus(said guest.Status, pod spec.Pod) {
	believed := [...]time.Time{s.Agent.Started, s.Agent.Last.Started, s.Agent.Last.Ended}
	for n, t := range [...]*time.Time{&said.Started, &said.Last.Started, &said.Last.Ended} {
		claimed, now := t.UTC(), time.Now().Round(0)
		switch {
		case claimed.Equal(s.claimedTimes[n]):
			*t = believed[n]
		case !claimed.IsZero() && (claimed.After(now) || claimed.Year() < 2000):
			*t = now
		default:
			*t = claimed
		}
		s.claimedTimes[n] = claimed
	}
	// The boot ID cannot change, since a guest that boots again gets another monitor.
	said.BootID = cmp.Or(s.Agent.BootID, fmt.Sprintf("%.64s", said.BootID))
	said.Restarts = max(s.Agent.Restarts, min(said.Restarts, maxRestarts))
	said.Last.Message = strings.ToValidUTF8(said.Last.Message[:min(len(said.Last.Message), guest.MaxMessage)], "")
	s.Agent = said
	if said.Command == guest.Exited && s.exited.IsZero() {
		s.exited = time.Now()
	}
	if said.Version < guest.OwnEnvironmentVersion && s.configuredForAnother(pod) {
		s.inheritedRun = s.run()
	}
}

// AgentAnswered reports whether an agent has answered since the guest last resumed.
func (s Status) AgentAnswered() bool { return s.Agent.Command != "" }

// Moved reports whether the guest has been given another address than the one that the monitor was started for.
func (s Status) Moved() bool { return s.LookedUp && s.Address.Address != s.WatchedAddress }

// LogBehind reports whether the command has written output that the node does not have yet.
func (s Status) LogBehind() bool { return s.logged < s.Agent.Logged }

// run names the current run of the command. For a full-OS guest, the run is its boot.
func (s Status) run() string {
	if s.fullOS {
		return "boot"
	}
	return fmt.Sprint(s.Agent.BootID, "/", s.Agent.Restarts)
}

// configuredForAnother reports whether the guest's volumes and environment are still those of an earlier pod.
func (s Status) configuredForAnother(pod spec.Pod) bool {
	return s.Agent.Supplied.Pod != "" && s.Agent.Supplied.Pod != pod.UID
}

// Apply returns the record with the restarts and the last exit that the agent has reported since it was stored.
func (s Status) Apply(r state.Record) state.Record {
	if !s.AgentAnswered() || r.Stage != lifecycle.Live || r.Machine.FullOS() {
		return r
	}
	r.Reruns = int(s.Agent.Restarts)
	if !s.Agent.Last.Ended.IsZero() || s.Agent.Command == guest.Exited {
		r.ExitCode, r.Exit = s.Agent.ExitCode, s.Agent.Last
	}
	return r
}

// Facts returns what the status says of the guest of the given VM and pod. It leaves the waits and the grace period to the caller.
// JustWoken is true while a guest that has woken from sleep is taken to be as it fell asleep.
func (s Status) Facts(machine state.Machine, in spec.Intent, justWoken bool) lifecycle.GuestFacts {
	s.fullOS = machine.FullOS()
	f := lifecycle.GuestFacts{
		Address: s.Address, Agent: s.Agent, Health: s.health, ConfigProblem: s.configProblem,
		FullOS: s.fullOS, Restored: machine.Memory.Restored,
		NeedsIdentity: machine.Memory.NeedsIdentity && s.Agent.MachineID != machine.MachineID,
	}
	// The tap carries only the address for which the monitor was started.
	f.Address.Confirmed = s.Address.Confirmed && !s.Since.IsZero() && s.Address.Address == s.WatchedAddress
	if s.probedRun != s.run() {
		f.Health = in.Spec.Probes.Initial(machine.Memory.Started == s.run())
	}
	if machine.Memory.Unhealthy.Failed && f.Health.Problem == "" {
		f.Health = probe.Verdict{Unready: true, Problem: "the VM is being ended, because it failed its probe"}
	}
	switch {
	case !s.AgentAnswered():
		f.AgentDue = s.fullOS && machine.Memory.Agent
	case s.fullOS:
		// Whatever the agent of a full-OS guest says, the command is the whole system.
		f.Agent = guest.Status{Command: guest.Running, Unset: s.Agent.Unset, Problem: s.Agent.Problem}
	default:
		stamp := s.Agent.Supplied
		// A guest that has only slept gets a moment for a new token, and otherwise counts as if it had run on.
		tokenMatters := !s.wokeFromSleep || justWoken && s.configProblem == ""
		expired := !stamp.Expires.IsZero() && stamp.Expires.Before(s.Since) && tokenMatters
		f.StaleConfig = stamp.Pod != in.Pod.UID || expired
		f.Draining = s.LogBehind() && time.Since(s.exited) < drainTime
	}
	return f
}
