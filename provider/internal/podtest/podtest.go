// Package podtest builds pods for the tests of the provider's packages. Only tests import it.
package podtest

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"
)

const plainPod = `{"metadata": {"namespace": "team", "name": "desk", "uid": "u1", "resourceVersion": "7"},
	"spec": {"containers": [{"name": "c", "image": "app"}], "volumes": [{"name": "kube-api-access-x", "projected": {}}]}}`

// With returns a plain pod to which a strategic merge patch in YAML has been applied.
func With(t *testing.T, patch string) *corev1.Pod {
	t.Helper()
	asJSON, err := yaml.YAMLToJSON([]byte(patch))
	if err != nil {
		t.Fatal(err)
	}
	pod := &corev1.Pod{}
	merged, err := strategicpatch.StrategicMergePatch([]byte(plainPod), asJSON, pod)
	if err != nil {
		t.Fatal(err)
	}
	if err := yaml.UnmarshalStrict(merged, pod); err != nil {
		t.Fatal(err)
	}
	return pod
}

// Annotation returns a patch that sets one annotation.
func Annotation(key, value string) string {
	return fmt.Sprintf("metadata: {annotations: {%s: %q}}", key, value)
}
