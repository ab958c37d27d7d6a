package monitor

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/netwatch"
)

// clockLead is how far a guest's clock may be ahead for its times to be taken as they are. Such a time then
// reads the same after a wake, when it has long been past.
const clockLead = 5 * time.Second

// maxRestarts keeps a guest's count of restarts within what the API server takes.
const maxRestarts = 1 << 24

// Status is what a guest has said, and what its monitor has found out, since the guest last resumed.
// Copies share its slices and its map, which are therefore replaced and never changed.
type Status struct {
	// Since is when the monitor started, and WatchedAddress is the address for which it did.
	Since          time.Time
	WatchedAddress netip.Addr
	// Address is the latest evidence of the guest's address. LookedUp is true once its lease has been looked up.
	Address  netwatch.Evidence
	LookedUp bool
	// Agent is the agent's last status, with everything that could do harm taken out.
	Agent guest.Status

	fullOS, wokeFromSleep bool
	// claimed is the agent's last status as the guest gave it.
	claimed guest.Status
	// exited is when the agent first said that every container had exited.
	exited time.Time
	// found has the findings on each container of the pod, by name.
	found map[string]findings
	// failure is set once a failed probe calls for the end of the whole VM.
	failure state.ProbeFailure
	// configProblem says what the pod names that could not be given to the guest.
	configProblem string
	// inheritedRun names the run that was started for another pod, if the agent is too old to know that itself.
	inheritedRun string
	// secretMounts are the paths at which such an agent has been given Secrets and tokens.
	secretMounts []string
}

// findings is what the monitor has found out about one container.
type findings struct {
	// logged is how many bytes of the container's output the node has.
	logged uint64
	// health is the verdict of the probes on the run that probedRun names. passing is true if the last check of each has passed.
	health    probe.Verdict
	probedRun string
	passing   bool
	// pull and config say why the guest could not be given the container's image or config.
	// pulled is the image that pull is about.
	pull   lifecycle.Problem
	pulled guest.ImageUse
	config string
}

func (s *Status) note(name string, change func(*findings)) {
	one := s.found[name]
	if change(&one); one != s.found[name] {
		all := map[string]findings{}
		maps.Copy(all, s.found)
		all[name] = one
		s.found = all
	}
}

// takeAgentStatus believes only as much of what the agent said as can do no harm.
func (s *Status) takeAgentStatus(said guest.Status, pod spec.Pod) {
	said.Name = guest.Main
	said.Others = slices.DeleteFunc(slices.Clone(said.Others), func(c guest.ContainerStatus) bool { return !spec.ContainerName.MatchString(c.Name) })
	said.Others = said.Others[:min(len(said.Others), guest.MaxContainers+guest.MaxEphemeral)]
	believed, room := said, guest.MaxMessages
	believed.ContainerStatus = s.believe(said.ContainerStatus, &room)
	believed.Others = nil
	for _, c := range said.Others {
		believed.Others = append(believed.Others, s.believe(c, &room))
	}
	// The boot ID cannot change, since a guest that boots again gets another monitor.
	believed.BootID = cmp.Or(s.Agent.BootID, fmt.Sprintf("%.64s", said.BootID))
	s.Agent, s.claimed = believed, said
	if believed.Ended() && s.exited.IsZero() {
		s.exited = time.Now()
	}
	if said.Version < guest.OwnEnvironmentVersion && s.configuredForAnother(pod) {
		s.inheritedRun = s.run(guest.Main)
	}
}

// believe bounds one container's status. Its termination message is taken out of room.
func (s *Status) believe(said guest.ContainerStatus, room *int) guest.ContainerStatus {
	claimed, before := s.claimed.Container(said.Name), s.Agent.Container(said.Name)
	said.Started = believeTime(said.Started, claimed.Started, before.Started)
	said.Last.Started = believeTime(said.Last.Started, claimed.Last.Started, before.Last.Started)
	said.Last.Ended = believeTime(said.Last.Ended, claimed.Last.Ended, before.Last.Ended)
	said.Restarts = max(before.Restarts, min(said.Restarts, maxRestarts))
	said.Last.Message = strings.ToValidUTF8(said.Last.Message[:min(len(said.Last.Message), guest.MaxMessage, *room)], "")
	*room -= len(said.Last.Message)
	said.Root = guest.Origin{Reference: lifecycle.Clean(said.Root.Reference), Digest: lifecycle.Clean(fmt.Sprintf("%.160s", said.Root.Digest))}
	return said
}

// believeTime replaces a time that cannot be right with the present. If the guest repeats its last claim, the last result stands.
func believeTime(claim, lastClaim, lastResult time.Time) time.Time {
	switch now := time.Now().Round(0); {
	case claim.Equal(lastClaim):
		return lastResult
	case !claim.IsZero() && (claim.After(now.Add(clockLead)) || claim.UTC().Year() < 2000):
		return now
	default:
		return claim.UTC()
	}
}

// AgentAnswered reports whether an agent has answered since the guest last resumed.
func (s Status) AgentAnswered() bool { return s.Agent.Command != "" }

// Moved reports whether the guest has been given another address than the one that the monitor was started for.
func (s Status) Moved() bool { return s.LookedUp && s.Address.Address != s.WatchedAddress }

// LogBehind reports whether a container has written output that the node does not have yet.
func (s Status) LogBehind(name string) bool {
	return s.found[name].logged < s.Agent.Container(name).Logged
}

// ProbePending reports whether the last check of any of the pod's probes has not passed.
func (s Status) ProbePending(wanted spec.VM) bool {
	return slices.ContainsFunc(wanted.Containers(), func(c spec.Container) bool { return c.Probes != probe.Set{} && !s.found[c.Name].passing })
}

// run names the current run of a container. For a full-OS guest, the run is its boot.
func (s Status) run(name string) string {
	if s.fullOS {
		return "boot"
	}
	return s.Agent.BootID + "/" + strconv.FormatUint(uint64(s.Agent.Container(name).Restarts), 10)
}

// configuredForAnother reports whether the guest's volumes and environment are still those of an earlier pod.
func (s Status) configuredForAnother(pod spec.Pod) bool {
	return s.Agent.Supplied.Pod != "" && s.Agent.Supplied.Pod != pod.UID
}
