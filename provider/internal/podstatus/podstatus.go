// Package podstatus renders a VM's status as its pod's status and annotations.
//
// Its functions are pure. They change only the fields that the node owns, and rendering the same status twice
// gives no second patch.
package podstatus

import (
	"cmp"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/keys"
	"github.com/torpor/torpor/provider/internal/podspec"
)

// Render returns a copy of pod in which every field that the node owns reflects the VM's status. It changes no
// other field.
func Render(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) *corev1.Pod {
	pod = pod.DeepCopy()
	setAnnotations(pod, s)
	setStatusFields(pod, s, hostIP, now)
	setConditions(pod, s, now)
	return pod
}

func setAnnotations(pod *corev1.Pod, s machine.Status) {
	var id, ip, bytes string
	if s.Live {
		id = s.ID
	}
	if s.Address.IsValid() {
		ip = s.Address.String()
	}
	if s.Snapshot != "" {
		bytes = strconv.FormatInt(s.SnapshotBytes, 10)
	}
	for key, value := range map[string]string{
		keys.StateAnnotation:         string(s.State),
		keys.MessageAnnotation:       s.Message,
		keys.ObservedAnnotation:      s.Generation,
		keys.Backend:                 s.Hypervisor,
		keys.IDAnnotation:            id,
		keys.IPAnnotation:            ip,
		keys.SnapshotAnnotation:      s.Snapshot,
		keys.SnapshotBytesAnnotation: bytes,
	} {
		if s.Reason == external && (key == keys.IDAnnotation || key == keys.IPAnnotation) {
			continue // The operator writes these two on a static pod.
		}
		if value == "" {
			delete(pod.Annotations, key)
		} else {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
		}
	}
}

func setStatusFields(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) {
	status := &pod.Status
	status.Phase = phaseOf(s)
	status.Reason, status.Message = "", ""
	status.HostIP = hostIP
	status.HostIPs = []corev1.HostIP{{IP: hostIP}}
	status.PodIP, status.PodIPs = "", nil
	if s.Address.IsValid() {
		status.PodIP = s.Address.String()
		status.PodIPs = []corev1.PodIP{{IP: status.PodIP}}
	}
	status.StartTime = cmp.Or(status.StartTime, &metav1.Time{Time: now})
	status.ContainerStatuses = containerStatuses(pod, s)
	status.EphemeralContainerStatuses = nil
	for _, extra := range pod.Spec.EphemeralContainers {
		refused := &corev1.ContainerStateWaiting{Reason: string(lifecycle.InvalidPod), Message: "this node runs no ephemeralContainers; use kubectl exec"}
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses,
			corev1.ContainerStatus{Name: extra.Name, Image: extra.Image, State: corev1.ContainerState{Waiting: refused}})
	}
}

// phaseOf is terminal only for a VM that has ended for good, because a pod can never leave a terminal phase.
func phaseOf(s machine.Status) corev1.PodPhase {
	switch {
	case s.Finished && s.ExitCode == 0:
		return corev1.PodSucceeded
	case s.Finished:
		return corev1.PodFailed
	case s.Used, s.Reason == external:
		return corev1.PodRunning
	default:
		return corev1.PodPending
	}
}

func containerStatuses(pod *corev1.Pod, s machine.Status) (statuses []corev1.ContainerStatus) {
	var state, last corev1.ContainerState
	if !s.Last.Ended.IsZero() {
		last.Terminated = terminated(s.Last, s.LastCode)
	}
	switch {
	case s.Finished:
		exit := guest.Exit{
			Started:     cmp.Or(s.Last.Started, s.Launched),
			Ended:       cmp.Or(s.Last.Ended, s.Ended),
			OutOfMemory: s.Last.OutOfMemory,
			Message:     s.Last.Message,
		}
		state.Terminated = terminated(exit, s.ExitCode)
		last = corev1.ContainerState{}
		if !exit.OutOfMemory {
			state.Terminated.Reason = string(s.Reason)
		}
	case s.Running:
		state.Running = &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(s.Launched)}
	default:
		state.Waiting = &corev1.ContainerStateWaiting{Reason: string(s.Reason), Message: s.Message}
	}
	// Only a refused pod has more than one container.
	for _, container := range pod.Spec.Containers {
		status := corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, ImageID: s.ImageDigest, State: state, LastTerminationState: last,
			Ready: s.State == lifecycle.Ready, Started: new(s.Started), RestartCount: int32(s.Restarts),
		}
		if s.Used {
			status.Image = s.Image
			status.ContainerID = s.Hypervisor + "://" + s.ID
		}
		statuses = append(statuses, status)
	}
	return statuses
}

func terminated(exit guest.Exit, code uint8) *corev1.ContainerStateTerminated {
	reason := "Completed"
	if exit.OutOfMemory {
		reason = "OOMKilled"
	} else if code != 0 {
		reason = "Error"
	}
	return &corev1.ContainerStateTerminated{
		ExitCode: int32(code), Reason: reason, Message: exit.Message, StartedAt: metav1.NewTime(exit.Started), FinishedAt: metav1.NewTime(exit.Ended),
	}
}

// external is the reason in the status of a static pod, which represents a VM that runs elsewhere.
const external lifecycle.Reason = "External"

// Static returns the status of a static pod, which is always Ready. The pod gets no podIP, because anyone who can
// write its annotations could then make the cluster send requests to any address.
func Static(pod *corev1.Pod) machine.Status {
	return machine.Status{
		Report:     lifecycle.Report{State: lifecycle.Ready, Reason: external, Running: true, Started: true},
		Generation: podspec.Generation(pod), Launched: pod.CreationTimestamp.Time,
	}
}

// HasEnded reports whether the pod is in a terminal phase.
func HasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
