package provider

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

func operators(role, annotations string) string {
	return fmt.Sprintf(`metadata: {labels: {%s: %s}, annotations: {%s: "true", %s}}`, roleLabel, role, managedAnnotation, annotations)
}

func TestAPodSaysWhatItStartsFromAndWhatItLeaves(t *testing.T) {
	type meaning struct {
		from    machine.Source
		archive bool
	}
	clone := machine.Source{Template: "app"}
	for patch, want := range map[string]meaning{
		"{}": {},
		annotation(policyAnnotation, " Always\r"):                                      {archive: true},
		annotation(modeAnnotation, "clone"):                                            {from: clone},
		annotation(cloneDirAnnotation, "/srv/a/../b"):                                  {from: machine.Source{Dir: "/srv/b"}},
		operators("main", ""):                                                          {clone, true},
		operators("toolbox", ""):                                                       {archive: true},
		operators("main", policyAnnotation+": main-only"):                              {clone, true},
		operators("main", policyAnnotation+": never, "+forcePullAnnotation+`: "true"`): {from: machine.Source{Template: "app", Refetch: true}},
		operators("sub-agent", policyAnnotation+": main-only, "+forkAnnotation+": p"):  {from: machine.Source{Parent: "p"}},
		container("resources: {limits: {memory: 1Gi}}"):                                {from: machine.Source{MostMemory: 1 << 30}},
	} {
		if spec := specOf(t, patch); (meaning{spec.From, spec.Archive}) != want || spec.Refusal != "" {
			t.Errorf("%s: %+v", patch, spec)
		}
	}
}

func TestWhatTheOperatorsAnnotationsCannotMeanIsRefused(t *testing.T) {
	for patch, says := range map[string]string{
		annotation(osAnnotation, "macos"):                                     "vk-cocoon nodes",
		annotation(osAnnotation, "plan9"):                                     "linux, windows, android",
		annotation(policyAnnotation, "sometimes"):                             `"sometimes"`,
		annotation(forkAnnotation, "vk-team-desk"):                            "own VM",
		annotation(forkAnnotation, "../x"):                                    `"../x"`,
		annotation(nameAnnotation, "desk__team"):                              "only the node",
		annotation(cloneDirAnnotation, "here"):                                "absolute",
		annotation(networkAnnotation, "lan"):                                  "--networks",
		operators("main", forkAnnotation+": p, "+cloneDirAnnotation+": /srv"): "either",
		"spec: {nodeSelector: {" + cpuClassLabel + ": zen4}}":                 `class "zen4"`,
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
	node.backends = hypervisor.Set{Default: "cloud-hypervisor", Drivers: map[string]vm.Driver{"cloud-hypervisor": vmtest.NewFake()}}
	paths := testenv.Value(filepath.Glob(filepath.Join(dir, "*.json")))(t)
	if len(paths) == 0 {
		t.Fatal("there are none")
	}
	for _, path := range paths {
		pod := &corev1.Pod{}
		testenv.Must(t, json.Unmarshal(testenv.Value(os.ReadFile(path))(t), pod))
		node.cpuClass, node.networks = pod.Spec.NodeSelector[cpuClassLabel], []string{pod.Annotations[networkAnnotation]}
		spec := node.intent(pod, lifecycle.Run).Spec
		if refused := isStatic(pod) || pod.Annotations[backendAnnotation] == "firecracker"; refused != (spec.Refusal != "") ||
			spec.Name != pod.Annotations[nameAnnotation] || spec.Owner == "" || len(spec.NeedsAgent)+len(ignoredIn(pod)) > 0 {
			t.Errorf("%s: %+v", filepath.Base(path), spec)
		}
	}
}

func TestOnlyPassingStepsAndAHibernatedPodsEchoAreHeldBack(t *testing.T) {
	since, asked := time.Unix(100, 0), time.Unix(200, 0)
	for _, c := range []struct {
		shown, state lifecycle.State
		generation   string
		want         time.Time
	}{
		{lifecycle.Hibernated, lifecycle.Hibernated, "2", asked.Add(brief)},
		{lifecycle.Creating, lifecycle.Creating, "1", since.Add(brief)},
		{lifecycle.Creating, lifecycle.Creating, "2", time.Time{}},
		{lifecycle.Hibernating, lifecycle.Hibernated, "2", time.Time{}},
		{lifecycle.Ready, lifecycle.Ready, "2", time.Time{}},
	} {
		pod := &corev1.Pod{}
		pod.Annotations = map[string]string{stateAnnotation: string(c.shown), observedAnnotation: "1"}
		if got := due(pod, machine.Status{Report: lifecycle.Report{State: c.state}, Generation: c.generation, Steady: since, Asked: asked}); !got.Equal(c.want) {
			t.Errorf("%+v is due at %v", c, got)
		}
	}
}
