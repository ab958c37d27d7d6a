package podstatus

import (
	"bytes"
	"encoding/json"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/keys"
)

// brief is how long a step must last to be shown.
const brief = time.Second

// Due returns the earliest time at which a status may be written. That is the zero time for most.
func Due(pod *corev1.Pod, status machine.Status) time.Time {
	echoed := pod.Annotations[keys.ObservedAnnotation] == status.Generation
	switch {
	case pod.Annotations[keys.StateAnnotation] != string(status.State), status.Address.IsValid() && pod.Status.PodIP == "":
	case status.Rollback.Done && pod.Annotations[keys.ObservedRollbackAnnotation] != status.Rollback.Request:
	case echoed && (status.State == lifecycle.Creating || status.State == lifecycle.Hibernating):
		// A wake passes through several steps within moments, and only a step that lasts is worth a write.
		return status.Steady.Add(brief)
	case !echoed && status.State == lifecycle.Hibernated:
		// cocoon-operator marks its set as Suspending for each new generation. If the pod reports that generation
		// before the operator's cache has that write, the operator sees nothing to change, and the set stays
		// Suspending.
		return status.Asked.Add(brief)
	}
	return time.Time{}
}

// Patch returns a strategic merge patch from one pod's annotations and status to another's, or nil if they are
// equal. The patch applies only to the UID and resource version of have.
func Patch(have, want *corev1.Pod) ([]byte, error) {
	owned := func(pod *corev1.Pod, meta metav1.ObjectMeta) ([]byte, error) {
		meta.Annotations = pod.Annotations
		return json.Marshal(corev1.Pod{ObjectMeta: meta, Status: pod.Status})
	}
	before, beforeErr := owned(have, metav1.ObjectMeta{})
	after, afterErr := owned(want, metav1.ObjectMeta{})
	if err := errors.Join(beforeErr, afterErr); err != nil || bytes.Equal(before, after) {
		return nil, err
	}
	after, err := owned(want, metav1.ObjectMeta{UID: have.UID, ResourceVersion: have.ResourceVersion})
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(before, after, corev1.Pod{})
}
