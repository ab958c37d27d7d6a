package podstatus

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// setResources shows a container's resources, without which the API server refuses to resize it.
// They stay as they were until the VM has followed a change.
func setResources(status *corev1.ContainerStatus, pod *corev1.Pod, c podconfig.Container, s machine.Status, before []corev1.ContainerStatus) {
	status.Resources = &corev1.ResourceRequirements{Limits: c.Resources.Limits, Requests: c.Resources.Requests}
	n := slices.IndexFunc(before, func(was corev1.ContainerStatus) bool { return was.Name == c.Name && was.Resources != nil })
	if n >= 0 && (s.Revision != pod.Generation || s.Resize != machine.ResizeStatus{}) {
		status.Resources = before[n].Resources
	}
	status.AllocatedResources = status.Resources.Requests
}

func setResizeConditions(status *corev1.PodStatus, s machine.Status, now time.Time) {
	pending := corev1.PodCondition{Status: corev1.ConditionTrue, Reason: corev1.PodReasonDeferred, Message: s.Resize.Pending}
	if s.Resize.Infeasible {
		pending.Reason = corev1.PodReasonInfeasible
	}
	offerCondition(status, corev1.PodResizePending, s.Resize.Pending != "", pending, now)
	offerCondition(status, corev1.PodResizeInProgress, s.Resize.InProgress, corev1.PodCondition{Status: corev1.ConditionTrue}, now)
}
