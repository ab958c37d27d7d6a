package provider

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/testenv"
)

func TestOnlyTheClustersDefaultTolerationsAreLifted(t *testing.T) {
	toleration := func(key string, seconds int) string {
		return fmt.Sprintf(`{"key": "node.kubernetes.io/%s", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": %d}`, key, seconds)
	}
	with := func(all ...string) string { return "spec: {tolerations: [" + strings.Join(all, ", ") + "]}\n" }
	notReady, unreachable := toleration("not-ready", 300), toleration("unreachable", 300)
	// under applies the patch of a node with the given setting, and returns the pod's bounds.
	under := func(setting int64, pod *corev1.Pod) (bounds string) {
		p := &Provider{toleration: setting}
		if patch := p.tolerationPatch(pod); patch != nil {
			pod.Spec.Tolerations = nil
			testenv.Must(t, json.Unmarshal(patch, pod))
		}
		if again := p.tolerationPatch(pod); again != nil {
			t.Errorf("it is patched again: %s", again)
		}
		for _, one := range pod.Spec.Tolerations {
			if one.TolerationSeconds == nil {
				bounds += "ever "
			} else {
				bounds += fmt.Sprint(*one.TolerationSeconds, " ")
			}
		}
		return strings.TrimSpace(bounds)
	}
	for patch, want := range map[string]string{
		with(notReady, unreachable):                                "ever ever",
		with(toleration("unreachable", 60), notReady):              "60 ever",
		with(toleration("not-ready", 0), toleration("other", 300)): "0 300",
		with(notReady, toleration("other", 5), unreachable):        "ever 5 ever",
		with(notReady, unreachable) + podtest.Annotation(corev1.LastAppliedConfigAnnotation, `{"spec": {"tolerations": [`+notReady+`]}}`): "300 ever",
		with(notReady, unreachable) + podtest.Annotation(keys.TolerationAnnotation, "null"):                                               "ever ever",
	} {
		if got := under(0, podtest.With(t, patch)); got != want {
			t.Errorf("%s gives %s, want %s", patch, got, want)
		}
	}

	pod := podtest.With(t, with(notReady, unreachable))
	got := under(900, pod) + ", " + under(0, pod) + ", " + under(60, pod)
	pod.Spec.Tolerations[1].TolerationSeconds = new(int64(300)) // Its owner's edit.
	got += ", " + under(0, pod)
	if got != "900 900, ever ever, 60 60, ever 300" {
		t.Errorf("as the setting changes, the pod has %s", got)
	}
}
