// Package podstatus renders a VM's status as its pod's status and annotations.
//
// Its functions are pure. They change only the fields that the node owns, and rendering the same status twice
// gives no second patch.
package podstatus

import (
	"cmp"
	"slices"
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

// Render returns a copy of pod in which every field that the node owns
// says what the machine's status does. It touches no other field.
func Render(pod *corev1.Pod, s machine.Status, hostIP string, now time.Time) *corev1.Pod {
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
		keys.StateAnnotation: string(s.State), keys.MessageAnnotation: s.Message, keys.ObservedAnnotation: s.Generation,
		keys.Backend: s.Hypervisor, keys.IDAnnotation: id, keys.IPAnnotation: ip, keys.SnapshotAnnotation: s.Snapshot, keys.SnapshotBytesAnnotation: bytes,
	} {
		if s.Reason == external && (key == keys.IDAnnotation || key == keys.IPAnnotation) {
			continue // The operator's.
		}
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
	status.ContainerStatuses, status.EphemeralContainerStatuses = containerStatuses(pod, s), nil
	for _, extra := range pod.Spec.EphemeralContainers {
		refused := &corev1.ContainerStateWaiting{Reason: string(lifecycle.InvalidPod), Message: "this node runs no ephemeralContainers; use kubectl exec"}
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses,
			corev1.ContainerStatus{Name: extra.Name, Image: extra.Image, State: corev1.ContainerState{Waiting: refused}})
	}

	ready := corev1.PodCondition{Status: corev1.ConditionTrue}
	setCondition(status, corev1.PodInitialized, ready, now)
	// The stages on the way, of which the first that is false has the cause.
	unready := corev1.PodCondition{Status: corev1.ConditionFalse, Reason: string(s.Reason), Message: s.Message}
	if cause := unready; s.Reason != external {
		for _, stage := range []struct {
			kind    corev1.PodConditionType
			reached bool
		}{{keys.RunningCondition, s.Live}, {keys.AddressCondition, s.Address.IsValid()}} {
			if stage.reached {
				setCondition(status, stage.kind, ready, now)
			} else {
				setCondition(status, stage.kind, cause, now)
				cause.Message = ""
			}
		}
	}
	if s.State != lifecycle.Ready {
		ready = unready
	}
	setCondition(status, corev1.ContainersReady, ready, now)
	closed := func(gate corev1.PodReadinessGate) bool { return !podspec.HasCondition(pod, gate.ConditionType) }
	if s.State == lifecycle.Ready && slices.ContainsFunc(pod.Spec.ReadinessGates, closed) {
		ready = corev1.PodCondition{Status: corev1.ConditionFalse, Reason: "ReadinessGatesNotReady"}
	}
	setCondition(status, corev1.PodReady, ready, now)
	offerCondition(status, keys.SyncedCondition, s.Unsynced != "", corev1.PodCondition{Status: corev1.ConditionFalse, Reason: "NotSet", Message: s.Unsynced}, now)
	asleep := corev1.PodCondition{Status: corev1.ConditionFalse}
	if s.Sleep.Asleep {
		asleep = corev1.PodCondition{Status: corev1.ConditionTrue, Reason: cmp.Or(string(s.Sleep.Reason), "Idle"), Message: s.Sleep.Message}
	}
	offerCondition(status, keys.AsleepCondition, s.Sleep.Allowed, asleep, now)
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
		exit := guest.Exit{Started: cmp.Or(s.Last.Started, s.Launched), Ended: cmp.Or(s.Last.Ended, s.Ended), OutOfMemory: s.Last.OutOfMemory, Message: s.Last.Message}
		if state.Terminated, last = terminated(exit, s.ExitCode), (corev1.ContainerState{}); !exit.OutOfMemory {
			state.Terminated.Reason = string(s.Reason)
		}
	case s.Running:
		state.Running = &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(s.Launched)}
	default:
		state.Waiting = &corev1.ContainerStateWaiting{Reason: string(s.Reason), Message: s.Message}
	}
	// Only a refused pod has more than one.
	for _, container := range pod.Spec.Containers {
		status := corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, ImageID: s.ImageDigest, State: state, LastTerminationState: last,
			Ready: s.State == lifecycle.Ready, Started: new(s.Started), RestartCount: int32(s.Restarts),
		}
		if s.Used {
			status.Image, status.ContainerID = s.Image, s.Hypervisor+"://"+s.ID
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

// offerCondition is for one that a pod has only at times.
func offerCondition(status *corev1.PodStatus, kind corev1.PodConditionType, has bool, condition corev1.PodCondition, now time.Time) {
	if has {
		setCondition(status, kind, condition, now)
	} else {
		status.Conditions = slices.DeleteFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	}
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

// external marks the status of a pod that stands for a VM which runs elsewhere.
const external lifecycle.Reason = "External"

// Static is Ready whatever is asked. The pod gets no podIP, since anyone who can
// write its annotation could then have the cluster send requests anywhere.
func Static(pod *corev1.Pod) machine.Status {
	return machine.Status{
		Report:     lifecycle.Report{State: lifecycle.Ready, Reason: external, Running: true, Started: true},
		Generation: podspec.Generation(pod), Launched: pod.CreationTimestamp.Time,
	}
}

func HasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
