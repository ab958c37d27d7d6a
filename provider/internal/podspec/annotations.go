package podspec

import (
	"cmp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/provider/keys"
)

// normalized returns an annotation's value in lower case, without surrounding space.
func normalized(pod *corev1.Pod, key string) string {
	return strings.ToLower(strings.TrimSpace(pod.Annotations[key]))
}

// isTrue reads a boolean annotation such as hibernate. A value that is neither true nor false counts as false, and
// Ignored reports it.
func isTrue(pod *corev1.Pod, key string) bool {
	return strings.EqualFold(strings.TrimSpace(pod.Annotations[key]), "true")
}

// isInvalidFlag reports whether a boolean annotation is set to something other than true or false.
func isInvalidFlag(pod *corev1.Pod, key string) bool {
	return !slices.Contains([]string{"", "true", "false"}, normalized(pod, key))
}

// duration returns zero if the annotation is absent or invalid.
func duration(pod *corev1.Pod, key string, least time.Duration) (value time.Duration, understood bool) {
	value, err := time.ParseDuration(cmp.Or(normalized(pod, key), "0"))
	if err != nil || value != 0 && value < least {
		return 0, false
	}
	return value, true
}

// deletionIsAmbiguous reports whether an annotation that could preserve a deleted pod's VM has an invalid value.
func deletionIsAmbiguous(pod *corev1.Pod) bool {
	policy := normalized(pod, keys.PolicyAnnotation)
	return isInvalidFlag(pod, keys.KeepAnnotation) || isInvalidFlag(pod, keys.KeepWithControllerAnnotation) || isInvalidFlag(pod, keys.HibernateAnnotation) ||
		policy == "" && isInvalidFlag(pod, keys.ManagedAnnotation) || policy != "" && !slices.Contains(snapshotPolicies, policy)
}

// Want returns what a pod wants for its VM. A deleted pod gives up the VM only if the deletion is deliberate, and
// not an eviction.
func Want(pod *corev1.Pod, deleted bool) lifecycle.Want {
	lifetime, _ := lifetimeOf(pod)
	switch hibernates := isTrue(pod, keys.HibernateAnnotation); {
	case !deleted && hibernates:
		return lifecycle.Hibernate
	case !deleted:
		return lifecycle.Run
	case HasCondition(pod, corev1.DisruptionTarget), isTrue(pod, keys.KeepAnnotation), lifetime.Limited(), deletionIsAmbiguous(pod):
		return lifecycle.Keep
	case hibernates:
		return lifecycle.Release
	default:
		return lifecycle.Delete
	}
}
