package lifecycle

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
)

// These are a kubelet's reasons for a container that waits.
const (
	PodInitializing   Reason = "PodInitializing"
	ContainerCreating Reason = "ContainerCreating"
	CrashLoopBackOff  Reason = "CrashLoopBackOff"
	ImagePullBackOff  Reason = "ImagePullBackOff"
	NotReady          Reason = "ContainersNotReady"
)

// Container is what is known of one container of a pod.
type Container struct {
	// ContainerStatus is what the agent says now. Its Command is empty unless an agent has answered that has the container.
	guest.ContainerStatus
	Role   guest.Role
	Health probe.Verdict
	// Problem says why the node cannot give the guest the container's image or config.
	Problem Problem
	// Began is true if the command has run, and Done if it has ended for good. Released is true if an
	// init container no longer holds up those after it. All three outlast the guest's run.
	Began, Done, Released bool
}

// ContainerReport is what a pod is told of one container. One that neither runs nor is done waits.
type ContainerReport struct {
	Running, Started, Ready bool
	// Done is true if the container has ended for good.
	Done bool
	// Reason and Message say why the container waits.
	Reason  Reason
	Message string
}

// holdsUpPod reports whether the container keeps its pod from being ready.
func (c Container) holdsUpPod() bool {
	switch c.Role {
	case guest.Ephemeral:
		return false
	case guest.Init:
		return !c.Done || c.ExitCode != 0
	default:
		return c.Command != guest.Running || c.Health.Starting || c.Health.Unready
	}
}

// cannotSetUp reports whether a problem in the guest, such as a volume that does not mount, prevents a container's first run.
func cannotSetUp(c guest.ContainerStatus) bool { return c.Problem != "" && c.Started.IsZero() }

// obstacle says why a container of a guest that runs is not ready, if it is that container's turn.
func (c Container) obstacle() (Reason, string) {
	switch {
	case c.Command == guest.BackingOff && c.Problem.Reason != ImagePull && c.Problem.Reason != ImagePullBackOff:
		return CrashLoopBackOff, fmt.Sprintf("waiting to restart the command, which ended with exit code %d", c.ExitCode)
	case c.Done:
		return NotReady, fmt.Sprintf("the command has ended with exit code %d", c.ExitCode)
	case c.Command == guest.Running && c.Role == guest.Init:
		return PodInitializing, "waiting for the command to end"
	case c.Command == guest.Running:
		return NotReady, cmp.Or(c.Health.Problem, "waiting for its probes to pass")
	case c.Problem.Reason != "":
		return c.Problem.Reason, c.Problem.Message
	case cannotSetUp(c.ContainerStatus):
		return MissingConfig, c.ContainerStatus.Problem
	case c.Role.Initializes():
		return PodInitializing, "waiting for the command to start"
	default:
		return ContainerCreating, "waiting for the command to start"
	}
}

// firstUnready returns the first of the other containers that keeps the pod from being ready, among those that match.
func (f GuestFacts) firstUnready(matches func(Container) bool) (_ Container, found bool) {
	if n := slices.IndexFunc(f.Others, func(c Container) bool { return matches(c) && c.holdsUpPod() }); n >= 0 {
		return f.Others[n], true
	}
	return Container{}, false
}

// initializing reports whether the container is an init container that those after it still wait for.
func (c Container) initializing() bool { return c.Role.Initializes() && !c.Released }

func anyContainer(Container) bool { return true }

// blameContainer says which of the other containers the pod waits for, and why.
func (r *Report) blameContainer(c Container) {
	reason, message := c.obstacle()
	r.Reason, r.Message = reason, fmt.Sprintf("the container %s: %s", c.Name, message)
}

// RenderContainers describes each of a pod's containers, which are in the order in which they start. Pod is the pod's own report.
func RenderContainers(pod Report, containers []Container) []ContainerReport {
	reports := make([]ContainerReport, len(containers))
	blocked := false
	for n, c := range containers {
		reports[n] = renderContainer(pod, c, blocked && !c.Began && c.Role != guest.Ephemeral, len(containers) == 1)
		reports[n].Message = Clean(reports[n].Message)
		blocked = blocked || c.initializing()
	}
	return reports
}

// renderContainer describes a container. It is blocked if it waits for an init container, and alone if its pod has no other.
func renderContainer(pod Report, c Container, blocked, alone bool) ContainerReport {
	main := c.Name == guest.Main
	// The guest of a Ready pod may be asleep, and then says nothing.
	asleep := pod.State == Ready && c.Command == "" && (c.Began || c.Role != guest.Ephemeral)
	switch {
	case c.Done && c.Began, pod.Finished && (c.Began || main && !blocked):
		return ContainerReport{Done: true, Ready: c.Role == guest.Init && c.Done && c.ExitCode == 0}
	case main && pod.Running, !main && asleep, pod.Live && c.Command == guest.Running:
		started := asleep || !c.Health.Starting
		serves := pod.State == Ready || pod.Serving && started && !c.Health.Unready && !alone
		return ContainerReport{Running: true, Started: started, Ready: serves && (c.Role == guest.Ordinary || c.Role == guest.Sidecar)}
	case main && pod.Reason == ImagePull && !pod.Live && c.Problem.Reason != "":
		return ContainerReport{Reason: c.Problem.Reason, Message: pod.Message}
	case blocked:
		return ContainerReport{Reason: PodInitializing}
	case alone:
		return ContainerReport{Reason: pod.Reason, Message: pod.Message}
	case pod.Live && pod.Address.IsValid() && (c.Command != "" || c.Problem.Reason != ""):
		reason, message := c.obstacle()
		return ContainerReport{Reason: reason, Message: message}
	case pod.State == Creating && !c.Began && (pod.Reason == ImagePull || pod.Reason == Starting || pod.Live):
		// The pod's own reason is another container's, or says nothing more.
		reason, _ := c.obstacle()
		return ContainerReport{Reason: reason, Message: pod.Message}
	default:
		return ContainerReport{Reason: cmp.Or(pod.Reason, ContainerCreating), Message: pod.Message}
	}
}

// ExitCodeOf returns the exit code of a pod whose containers have all ended. Sidecars and ephemeral containers do not count.
func ExitCodeOf(containers []Container) uint8 {
	for _, c := range containers {
		switch {
		case c.Role != guest.Init && c.Role != guest.Ordinary:
		case c.ExitCode != 0:
			return c.ExitCode
		case !c.Began:
			return Killed
		}
	}
	return 0
}
