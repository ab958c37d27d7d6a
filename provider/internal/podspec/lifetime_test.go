package podspec

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
)

func controlledBy(t *testing.T, kind string, annotations map[string]string) *corev1.Pod {
	pod := podtest.With(t, "metadata: {ownerReferences: [{apiVersion: example.com/v1, kind: "+kind+", name: box, uid: u2, controller: true}]}")
	pod.Annotations = annotations
	return pod
}

func TestStateEndsWithAControllerOnlyOnAClearRequest(t *testing.T) {
	box := spec.Controller{APIVersion: "example.com/v1", Name: "Box/box", UID: "u2"}
	for _, c := range []struct {
		keep, reason string
		lifetime     spec.Lifetime
		deleted      lifecycle.Want
		ignored      string
	}{
		{"true", "", spec.Lifetime{Controller: box}, lifecycle.Keep, ""},
		{" TRUE\r\n", " Expired\n", spec.Lifetime{Controller: box, EndReason: "Expired"}, lifecycle.Keep, ""},
		{"true", "it has expired", spec.Lifetime{Controller: box}, lifecycle.Keep, keys.ControllerEndReasonAnnotation},
		{"ture", "", spec.Lifetime{}, lifecycle.Keep, keys.KeepWithControllerAnnotation},
		{"false", "", spec.Lifetime{}, lifecycle.Delete, ""},
		{"", "Expired", spec.Lifetime{}, lifecycle.Delete, "it needs"},
	} {
		pod := controlledBy(t, "Box", map[string]string{keys.KeepWithControllerAnnotation: c.keep, keys.ControllerEndReasonAnnotation: c.reason})
		lifetime, ignored := standard.Intent(pod, lifecycle.Run).Spec.Lifetime, strings.Join(Ignored(pod), "")
		if lifetime != c.lifetime || Want(pod, true) != c.deleted || ignored == "" != (c.ignored == "") || !strings.Contains(ignored, c.ignored) {
			t.Errorf("%+v gives %+v and %d, and says %q", c, lifetime, Want(pod, true), ignored)
		}
	}
	alone := podtest.With(t, podtest.Annotation(keys.KeepWithControllerAnnotation, "true"))
	if ignored := strings.Join(Ignored(alone), ""); Want(alone, true) != lifecycle.Delete || !strings.Contains(ignored, "has no controller") {
		t.Errorf("a pod with no controller wants %d, and is told %q", Want(alone, true), ignored)
	}
}
