package podspec

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

func operators(role, annotations string) string {
	return fmt.Sprintf(`metadata: {labels: {%s: %s}, annotations: {%s: "true", %s}}`, keys.RoleLabel, role, keys.ManagedAnnotation, annotations)
}

func TestAPodSaysWhatItStartsFromAndWhatItLeaves(t *testing.T) {
	type meaning struct {
		from    spec.Source
		archive bool
	}
	clone := spec.Source{Template: "app"}
	for patch, want := range map[string]meaning{
		"{}": {},
		podtest.Annotation(keys.PolicyAnnotation, " Always\r"):     {archive: true},
		podtest.Annotation(keys.ModeAnnotation, "clone"):           {from: clone},
		podtest.Annotation(keys.CloneDirAnnotation, "/srv/a/../b"): {from: spec.Source{Dir: "/srv/b"}},
		operators("main", ""):                                  {clone, true},
		operators("toolbox", ""):                               {archive: true},
		operators("main", keys.PolicyAnnotation+": main-only"): {clone, true},
		operators("main", keys.PolicyAnnotation+": never, "+keys.ForcePullAnnotation+`: "true"`): {from: spec.Source{Template: "app", Refetch: true}},
		operators("sub-agent", keys.PolicyAnnotation+": main-only, "+keys.ForkAnnotation+": p"):  {from: spec.Source{Parent: "p"}},
		container("resources: {limits: {memory: 1Gi}}"):                                          {from: spec.Source{MostMemory: 1<<30 + 98<<20}},
	} {
		if spec := specOf(t, patch); (meaning{spec.From, spec.Archive}) != want || spec.Refusal != "" {
			t.Errorf("%s: %+v", patch, spec)
		}
	}
}

func TestWhatTheOperatorsAnnotationsCannotMeanIsRefused(t *testing.T) {
	for patch, says := range map[string]string{
		podtest.Annotation(keys.OSAnnotation, "macos"):                                  "vk-cocoon nodes",
		podtest.Annotation(keys.OSAnnotation, "plan9"):                                  "linux, windows, android",
		podtest.Annotation(keys.PolicyAnnotation, "sometimes"):                          `"sometimes"`,
		podtest.Annotation(keys.ForkAnnotation, "vk-team-desk"):                         "own VM",
		podtest.Annotation(keys.ForkAnnotation, "../x"):                                 `"../x"`,
		podtest.Annotation(keys.NameAnnotation, "desk__team"):                           "only the node",
		podtest.Annotation(keys.CloneDirAnnotation, "here"):                             "absolute",
		podtest.Annotation(keys.NetworkAnnotation, "lan"):                               "--networks",
		operators("main", keys.ForkAnnotation+": p, "+keys.CloneDirAnnotation+": /srv"): "either",
		"spec: {nodeSelector: {" + keys.CPUClassLabel + ": zen4}}":                      `class "zen4"`,
	} {
		if got := specOf(t, patch).Refusal; !strings.Contains(got, says) {
			t.Errorf("%s: %q, want %q", patch, got, says)
		}
	}
}

func TestPodsThatTheOperatorSentAreUnderstood(t *testing.T) {
	dir := os.Getenv("TORPOR_TEST_OPERATOR_PODS")
	if dir == "" {
		testenv.Without(t, testenv.ReferenceFiles, "missing: pods as cocoon-operator made them, in the directory of JSON files that TORPOR_TEST_OPERATOR_PODS names")
	}
	node := standard
	node.Backends = hypervisor.Set{Default: "cloud-hypervisor", Drivers: map[string]vm.Driver{"cloud-hypervisor": vmtest.NewFake()}}
	paths := testenv.Value(filepath.Glob(filepath.Join(dir, "*.json")))(t)
	if len(paths) == 0 {
		t.Fatal("there are none")
	}
	for _, path := range paths {
		pod := &corev1.Pod{}
		testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(path))(t), pod))
		node.CPUClass, node.Networks = pod.Spec.NodeSelector[keys.CPUClassLabel], []string{pod.Annotations[keys.NetworkAnnotation]}
		spec := node.Intent(pod, lifecycle.Run).Spec
		if refused := IsStatic(pod) || pod.Annotations[keys.BackendAnnotation] == "firecracker"; refused != (spec.Refusal != "") ||
			spec.Name != pod.Annotations[keys.NameAnnotation] || spec.Owner == "" || len(spec.NeedsAgent)+len(Ignored(pod)) > 0 {
			t.Errorf("%s: %+v", filepath.Base(path), spec)
		}
	}
}
