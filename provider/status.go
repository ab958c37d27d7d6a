package provider

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

// withStatus returns a copy of pod in which every field that the node owns
// says what the machine's status does. It touches no other field.
func withStatus(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) *corev1.Pod {
	pod = pod.DeepCopy()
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
		stateAnnotation: string(s.State), messageAnnotation: s.Message, observedAnnotation: s.Generation,
		backendKey: s.Hypervisor, idAnnotation: id, ipAnnotation: ip, snapshotAnnotation: s.Snapshot, snapshotBytesAnnotation: bytes,
	} {
		if value == "" {
			delete(pod.Annotations, key)
		} else {
			metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value)
		}
	}

	status := &pod.Status
	status.Phase, status.Reason, status.Message = phaseOf(s), "", ""
	status.HostIP, status.HostIPs = hostIP, []corev1.HostIP{{IP: hostIP}}
	status.PodIP, status.PodIPs = ip, nil
	if ip != "" {
		status.PodIPs = []corev1.PodIP{{IP: ip}}
	}
	status.StartTime = cmp.Or(status.StartTime, &metav1.Time{Time: now})
	status.ContainerStatuses = containerStatuses(pod, s)

	ready := corev1.PodCondition{Status: corev1.ConditionTrue}
	setCondition(status, corev1.PodInitialized, ready, now)
	if s.State != lifecycle.Ready {
		ready = corev1.PodCondition{Status: corev1.ConditionFalse, Reason: string(s.Reason), Message: s.Message}
	}
	setCondition(status, corev1.ContainersReady, ready, now)
	closed := func(gate corev1.PodReadinessGate) bool { return !isTrue(pod, gate.ConditionType) }
	if s.State == lifecycle.Ready && slices.ContainsFunc(pod.Spec.ReadinessGates, closed) {
		ready = corev1.PodCondition{Status: corev1.ConditionFalse, Reason: "ReadinessGatesNotReady"}
	}
	setCondition(status, corev1.PodReady, ready, now)
	return pod
}

// phaseOf is terminal only for a machine that has ended, because Kubernetes
// never takes such a pod back.
func phaseOf(s machine.Status) corev1.PodPhase {
	switch {
	case s.Finished && s.ExitCode == 0:
		return corev1.PodSucceeded
	case s.Finished:
		return corev1.PodFailed
	case s.Used:
		return corev1.PodRunning
	default:
		return corev1.PodPending
	}
}

func containerStatuses(pod *corev1.Pod, s machine.Status) (statuses []corev1.ContainerStatus) {
	var state corev1.ContainerState
	switch {
	case s.Finished:
		state.Terminated = &corev1.ContainerStateTerminated{
			ExitCode: int32(s.ExitCode), Reason: string(s.Reason), Message: s.Message,
			StartedAt: metav1.NewTime(s.Launched), FinishedAt: metav1.NewTime(s.Ended),
		}
	case s.Running:
		state.Running = &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(s.Launched)}
	default:
		state.Waiting = &corev1.ContainerStateWaiting{Reason: string(s.Reason), Message: s.Message}
	}
	// Only a refused pod has more than one.
	for _, container := range pod.Spec.Containers {
		status := corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, ImageID: s.ImageDigest, State: state,
			Ready: s.State == lifecycle.Ready, Started: new(s.Running), RestartCount: int32(s.Restarts),
		}
		if s.Used {
			status.Image, status.ContainerID = s.Image, s.Hypervisor+"://"+s.ID
		}
		statuses = append(statuses, status)
	}
	return statuses
}

func setCondition(status *corev1.PodStatus, kind corev1.PodConditionType, condition corev1.PodCondition, now time.Time) {
	condition.Type, condition.LastTransitionTime = kind, metav1.NewTime(now)
	n := slices.IndexFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if n < 0 {
		status.Conditions = append(status.Conditions, condition)
		return
	}
	if old := status.Conditions[n]; old.Status == condition.Status {
		condition.LastTransitionTime = old.LastTransitionTime
	}
	status.Conditions[n] = condition
}
