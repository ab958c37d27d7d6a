package monitor

import (
	"cmp"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

var (
	oldAgent     = lifecycle.Problem{Reason: lifecycle.InvalidPod, Message: "the guest booted under an earlier release, whose agent runs only one container; it runs more once the VM has booted again"}
	oneContainer = lifecycle.Problem{Reason: lifecycle.InvalidPod, Message: "a full-OS guest is a pod of one container; use kubectl exec or kubectl attach"}
)

// Apply returns the record with what the agent has reported of the containers since it was stored.
func (s Status) Apply(r state.Record) state.Record {
	if !s.AgentAnswered() || r.Stage != lifecycle.Live || r.Machine.FullOS() {
		return r
	}
	apply := func(said guest.ContainerStatus) state.Container {
		stored := r.Container(said.Name)
		c := stored.With(said)
		// A container that ends for a reboot starts again.
		if !r.Machine.Memory.Rebooting.IsZero() {
			c.Done = stored.Done
		}
		return c
	}
	r.SetMain(apply(s.Agent.ContainerStatus))
	if s.Agent.Command == guest.Exited && s.Agent.Version < guest.ContainersVersion {
		r.ExitCode = s.Agent.ExitCode
	}
	// A guest that has just booted knows of no other containers until it has its pod config.
	if s.Agent.Supplied.Digest != "" {
		var others []state.Container
		for _, said := range s.Agent.Others {
			c := apply(said)
			c.Blocked = cmp.Or(s.problem(said.Name).Reason, c.Blocked)
			if said.Root.Reference != "" {
				c.Blocked = ""
			}
			others = append(others, c)
		}
		r.Machine.Containers = others
		// Until the main container has a root, a zero one does not mean the disk.
		if s.Agent.Root.Reference != "" || !s.Agent.Started.IsZero() {
			r.Machine.MainRoot = s.Agent.Root
		}
	}
	return r
}

// Containers returns what is known of each of the pod's containers, in the order in which they start.
func (s Status) Containers(r state.Record, wanted spec.VM) []lifecycle.Container {
	s.fullOS = r.Machine.FullOS()
	r = s.Apply(r)
	specs := wanted.Containers()
	all := make([]lifecycle.Container, len(specs))
	laterBegan := false
	for n, c := range slices.Backward(specs) {
		stored, one := r.Container(c.Name), &all[n]
		*one = lifecycle.Container{Role: c.Role, Began: stored.Began(), Done: stored.Done, Health: s.health(c, r.Machine), Problem: s.problem(c.Name)}
		if !s.fullOS {
			one.ContainerStatus = s.Agent.Container(c.Name)
		}
		if stored.Blocked != "" && one.Command == "" {
			one.Problem = lifecycle.Problem{Reason: stored.Blocked, Message: "the node tries again when the guest next runs"}
		}
		one.Began = one.Began || one.Command == guest.Running
		one.Name, one.ExitCode = c.Name, stored.ExitCode
		started := one.Command == guest.Running && !one.Health.Starting
		one.Released = c.Role == guest.Init && stored.Done && stored.Began() && stored.ExitCode == 0 || c.Role == guest.Sidecar && (started || laterBegan)
		laterBegan = laterBegan || !stored.Started.IsZero() && c.Role != guest.Ephemeral
	}
	return all
}

// health returns the verdict of a container's probes on its current run.
func (s Status) health(c spec.Container, machine state.Machine) probe.Verdict {
	if found := s.found[c.Name]; found.probedRun == s.run(c.Name) {
		return found.health
	}
	return c.Probes.Initial(s.passedStartup(c.Name, machine))
}

// passedStartup reports whether a container's current run is known to have passed its startup probe.
func (s Status) passedStartup(name string, machine state.Machine) bool {
	if name == guest.Main {
		return machine.Memory.Started == s.run(name)
	}
	return s.Agent.Container(name).Probed
}

// problem says why the node cannot give the guest what a container needs.
func (s Status) problem(name string) lifecycle.Problem {
	switch found := s.found[name]; {
	case name != guest.Main && s.fullOS:
		return oneContainer
	case name != guest.Main && s.AgentAnswered() && s.Agent.Version < guest.ContainersVersion:
		return oldAgent
	case s.pullProblem(name).Reason != "":
		return found.pull
	case found.config != "":
		return lifecycle.Problem{Reason: lifecycle.MissingConfig, Message: found.config}
	default:
		return lifecycle.Problem{}
	}
}

// pullProblem says why a container does not get the image that it needs now.
func (s Status) pullProblem(name string) lifecycle.Problem {
	if found := s.found[name]; found.pulled == s.Agent.Container(name).Needs {
		return found.pull
	}
	return lifecycle.Problem{}
}

// Facts returns what the status says of the guest of the given VM and pod. It leaves the waits and the grace period to the caller.
// JustWoken is true while a guest that has woken from sleep is taken to be as it fell asleep.
func (s Status) Facts(r state.Record, in spec.Intent, justWoken bool) lifecycle.GuestFacts {
	machine := r.Machine
	s.fullOS = machine.FullOS()
	f := lifecycle.GuestFacts{
		Address: s.Address, Agent: s.Agent, ConfigProblem: s.configProblem, PullProblem: s.pullProblem(guest.Main),
		Health: s.health(spec.Container{Name: guest.Main, Probes: in.Spec.Probes}, machine),
		FullOS: s.fullOS, Restored: machine.Memory.Restored,
		NeedsIdentity: machine.Memory.NeedsIdentity && s.Agent.MachineID != machine.MachineID,
	}
	if len(in.Spec.Others) > 0 {
		f.Others = slices.DeleteFunc(s.Containers(r, in.Spec), func(c lifecycle.Container) bool { return c.Name == guest.Main })
	}
	// The tap carries only the address for which the monitor was started.
	f.Address.Confirmed = s.Address.Confirmed && !s.Since.IsZero() && s.Address.Address == s.WatchedAddress
	if machine.Memory.Unhealthy.Failed && f.Health.Problem == "" {
		f.Health = probe.Verdict{Unready: true, Problem: "the VM is being ended, because it failed its probe"}
	}
	switch {
	case !s.AgentAnswered():
		f.AgentDue = s.fullOS && machine.Memory.Agent
	case s.fullOS:
		// Whatever the agent of a full-OS guest says, the command is the whole system.
		f.Agent = guest.Status{ContainerStatus: guest.ContainerStatus{Command: guest.Running, Problem: s.Agent.Problem}, Unset: s.Agent.Unset}
	default:
		stamp := s.Agent.Supplied
		// A guest that has only slept gets a moment for a new token, and otherwise counts as if it had run on.
		tokenMatters := !s.wokeFromSleep || justWoken && s.configProblem == ""
		expired := !stamp.Expires.IsZero() && stamp.Expires.Before(s.Since) && tokenMatters
		f.StaleConfig = stamp.Pod != in.Pod.UID || expired
		f.Draining = slices.ContainsFunc(in.Spec.Containers(), func(c spec.Container) bool { return s.LogBehind(c.Name) }) && time.Since(s.exited) < drainTime
	}
	return f
}
