package podspec

import (
	"fmt"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/keys"
)

// conditionReason matches what Kubernetes allows as the reason of a condition.
var conditionReason = regexp.MustCompile(`^[A-Za-z]([\w,:]{0,254}\w)?$`)

// ControllerOf translates the reference to a controller.
func ControllerOf(owner metav1.OwnerReference) spec.Controller {
	return spec.Controller{APIVersion: owner.APIVersion, Name: owner.Kind + "/" + owner.Name, UID: string(owner.UID)}
}

// lifetimeOf returns the lifetime that a pod asks for, and names what has no effect on that.
func lifetimeOf(pod *corev1.Pod) (lifetime spec.Lifetime, ignored []string) {
	owner, reason := metav1.GetControllerOf(pod), strings.TrimSpace(pod.Annotations[keys.ControllerEndReasonAnnotation])
	switch asked := isTrue(pod, keys.KeepWithControllerAnnotation); {
	case !asked && reason != "":
		return lifetime, []string{fmt.Sprintf("%s (it needs %s)", keys.ControllerEndReasonAnnotation, keys.KeepWithControllerAnnotation)}
	case !asked:
		return lifetime, nil
	case owner == nil:
		return lifetime, []string{keys.KeepWithControllerAnnotation + " (the pod has no controller)"}
	case reason != "" && !conditionReason.MatchString(reason):
		ignored = []string{fmt.Sprintf("%s: %.40q (only the reason of a condition counts, such as SandboxExpired)", keys.ControllerEndReasonAnnotation, reason)}
		reason = ""
	}
	return spec.Lifetime{Controller: ControllerOf(*owner), EndReason: reason}, ignored
}
