package podstatus

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/keys"
)

func setConditions(pod *corev1.Pod, s machine.Status, now time.Time) {
	status := &pod.Status
	ready := corev1.PodCondition{Status: corev1.ConditionTrue}
	initialized := ready
	if names := uninitialized(pod, s); len(names) > 0 && !podspec.HasCondition(pod, corev1.PodInitialized) {
		// The message is a kubelet's, because clients compare it.
		initialized = corev1.PodCondition{Status: corev1.ConditionFalse, Reason: "ContainersNotInitialized", Message: fmt.Sprintf("containers with incomplete status: %s", names)}
	}
	setCondition(status, corev1.PodInitialized, initialized, now)
	// No scheduler has set this on a pod that names its node.
	setCondition(status, corev1.PodScheduled, ready, now)
	unready := corev1.PodCondition{Status: corev1.ConditionFalse, Reason: string(s.Reason), Message: s.Message}
	if s.Reason != external {
		// These conditions become true in order, and only the first false one carries the message.
		cause := unready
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
	offerCondition(status, keys.StalledCondition, s.Stall != "", corev1.PodCondition{Status: corev1.ConditionTrue, Reason: lifecycle.PullStalled, Message: s.Stall}, now)
	asleep := corev1.PodCondition{Status: corev1.ConditionFalse}
	if s.Sleep.Asleep {
		asleep = corev1.PodCondition{Status: corev1.ConditionTrue, Reason: cmp.Or(string(s.Sleep.Reason), "Idle"), Message: s.Sleep.Message}
	}
	offerCondition(status, keys.AsleepCondition, s.Sleep.Allowed, asleep, now)
	offerCondition(status, keys.RolledBackCondition, s.Rollback.Request != "", rollbackCondition(s.Rollback), now)
	setResizeConditions(status, s, now)
}

func rollbackCondition(s machine.RollbackStatus) corev1.PodCondition {
	switch {
	case !s.Done:
		return corev1.PodCondition{Status: corev1.ConditionFalse, Reason: keys.RollbackInProgress, Message: s.Message}
	case s.Refused:
		return corev1.PodCondition{Status: corev1.ConditionFalse, Reason: keys.RollbackRefused, Message: s.Message}
	default:
		return corev1.PodCondition{Status: corev1.ConditionTrue, Message: s.Message}
	}
}

// offerCondition sets a condition if present is true, and otherwise removes it.
func offerCondition(status *corev1.PodStatus, kind corev1.PodConditionType, present bool, condition corev1.PodCondition, now time.Time) {
	if present {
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
