package podstatus

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

func setContainerStatuses(pod *corev1.Pod, s machine.Status) {
	status := &pod.Status
	before := slices.Concat(status.InitContainerStatuses, status.ContainerStatuses)
	status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses = nil, nil, nil
	for c := range podconfig.Containers(pod) {
		list := &status.ContainerStatuses
		if c.Role.Initializes() {
			list = &status.InitContainerStatuses
		} else if c.Role == guest.Ephemeral {
			list = &status.EphemeralContainerStatuses
		}
		one := containerStatus(c, s)
		if c.Role != guest.Ephemeral && s.Reason != external && s.Reason != skipped {
			setResources(&one, pod, c, s, before)
		}
		n := slices.IndexFunc(before, func(was corev1.ContainerStatus) bool { return was.Name == c.Name })
		if n >= 0 && one.State.Terminated == nil && staysTerminated(pod, c, before[n]) {
			one = before[n]
		}
		*list = append(*list, one)
	}
	for _, c := range pod.Spec.EphemeralContainers[len(status.EphemeralContainerStatuses):] {
		waiting := &corev1.ContainerStateWaiting{Reason: string(lifecycle.InvalidPod), Message: fmt.Sprintf("a pod runs at most %d ephemeral containers", guest.MaxEphemeral)}
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses,
			corev1.ContainerStatus{Name: c.Name, Image: c.Image, State: corev1.ContainerState{Waiting: waiting}})
	}
}

// staysTerminated reports whether the API server would refuse the pod's whole status if it showed the container as anything else.
// The node knows nothing of a container once its VM is removed, and a VM can go back to before the container's end.
func staysTerminated(pod *corev1.Pod, c podconfig.Container, was corev1.ContainerStatus) bool {
	ended, policy := was.State.Terminated, pod.Spec.RestartPolicy
	if ended == nil || len(c.RestartPolicyRules) > 0 || restartsAll(pod) {
		return ended != nil && pod.DeletionTimestamp != nil
	}
	if c.RestartPolicy != nil {
		policy = corev1.RestartPolicy(*c.RestartPolicy)
	}
	return policy == corev1.RestartPolicyNever || policy == corev1.RestartPolicyOnFailure && ended.ExitCode == 0
}

// restartsAll reports whether one of the pod's containers may have all of them start again.
func restartsAll(pod *corev1.Pod) bool {
	for c := range podconfig.Containers(pod) {
		for _, rule := range c.RestartPolicyRules {
			if rule.Action == corev1.ContainerRestartRuleActionRestartAllContainers {
				return true
			}
		}
	}
	return false
}

func containerStatus(of podconfig.Container, s machine.Status) corev1.ContainerStatus {
	c := s.Container(of.InGuest)
	status := corev1.ContainerStatus{
		Name: of.Name, Image: of.Image, ImageID: c.Root.Digest, Ready: c.Ready, Started: new(c.Started), RestartCount: int32(c.Restarts),
	}
	if s.Used && c.Root.Reference != "" {
		status.Image = c.Root.Reference
		status.ContainerID = s.Hypervisor + "://" + s.ID
		if of.InGuest != guest.Main {
			status.ContainerID += "-" + of.Name
		}
	}
	var last *corev1.ContainerStateTerminated
	if !c.Last.Ended.IsZero() {
		last = terminated(c.Last, c.LastCode)
	}
	switch {
	case c.Done:
		status.State.Terminated = cmp.Or(last, terminated(guest.Exit{Started: c.Launched, Ended: s.Ended}, c.LastCode))
		if s.Reason == deleted && last == nil || s.Reason == lifecycle.Removed {
			status.State.Terminated.Reason = string(s.Reason)
		}
		return status
	case c.Running:
		status.State.Running = &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(c.Launched)}
	default:
		// An ephemeral container may be newer than the status.
		status.State.Waiting = &corev1.ContainerStateWaiting{Reason: string(cmp.Or(c.Reason, lifecycle.ContainerCreating)), Message: c.Message}
	}
	status.LastTerminationState.Terminated = last
	return status
}

func terminated(exit guest.Exit, code uint8) *corev1.ContainerStateTerminated {
	reason := "Completed"
	switch {
	case exit.OutOfMemory:
		reason = "OOMKilled"
	case exit.StartError:
		reason = "StartError"
	case code != 0:
		reason = "Error"
	}
	return &corev1.ContainerStateTerminated{
		ExitCode: int32(code), Reason: reason, Message: exit.Message, StartedAt: metav1.NewTime(exit.Started), FinishedAt: metav1.NewTime(exit.Ended),
	}
}

// uninitialized names the init containers that still hold up the pod.
func uninitialized(pod *corev1.Pod, s machine.Status) (names []string) {
	if s.Container(guest.Main).Began {
		return nil
	}
	for _, c := range pod.Spec.InitContainers {
		if !s.Container(c.Name).Released {
			names = append(names, c.Name)
		}
	}
	return names
}

// allBegan reports whether every ordinary container has run.
func allBegan(pod *corev1.Pod, s machine.Status) bool {
	for _, c := range pod.Spec.Containers {
		if !s.Container(podconfig.GuestName(pod, c.Name)).Began {
			return false
		}
	}
	return true
}
