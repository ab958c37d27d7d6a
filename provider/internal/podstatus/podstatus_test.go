package podstatus

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/testenv"
)

func TestAPatchHasOnlyWhatTheNodeOwnsAndSettles(t *testing.T) {
	pod := podtest.With(t, `
metadata: {annotations: {theirs: kept, `+keys.StateAnnotation+`: failed, `+keys.MessageAnnotation+`: late}}
spec: {readinessGates: [{conditionType: theirs}]}
status: {podIP: 10.0.0.1, podIPs: [{ip: 10.0.0.1}], conditions: [{type: theirs, status: "False"}]}`)
	status := machine.Status{Generation: "3", ID: "id", Used: true}
	status.Report = lifecycle.Report{State: lifecycle.Ready, Live: true, Running: true, Address: netip.MustParseAddr("10.0.0.2")}

	patch := testenv.Value(Patch(pod, Render(pod, status, "10.1.0.1", time.Now())))(t)
	for _, part := range []string{`"uid":"u1"`, `"resourceVersion":"7"`, keys.MessageAnnotation + `":null`, keys.ObservedAnnotation + `":"3"`} {
		if !strings.Contains(string(patch), part) || strings.Contains(string(patch), "kept") {
			t.Errorf("the patch lacks %s or has others' fields: %s", part, patch)
		}
	}
	patched := &corev1.Pod{}
	testenv.Must(t, json.Unmarshal(testenv.Value(strategicpatch.StrategicMergePatch(testenv.Value(json.Marshal(pod))(t), patch, pod))(t), patched))
	if len(patched.Status.PodIPs) != 1 || !podspec.HasCondition(patched, corev1.ContainersReady) || podspec.HasCondition(patched, corev1.PodReady) || len(patched.Status.Conditions) != 7 {
		t.Errorf("%v", patched.Status.String())
	}
	if again := testenv.Value(Patch(patched, Render(patched, status, "10.1.0.1", time.Now().Add(time.Hour))))(t); again != nil {
		t.Errorf("a second patch follows: %s", again)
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
		pod.Annotations = map[string]string{keys.StateAnnotation: string(c.shown), keys.ObservedAnnotation: "1"}
		if got := Due(pod, machine.Status{Report: lifecycle.Report{State: c.state}, Generation: c.generation, Steady: since, Asked: asked}); !got.Equal(c.want) {
			t.Errorf("%+v is due at %v", c, got)
		}
	}
}

func TestAContainerStaysTerminatedUnlessItsPolicyRestartsIt(t *testing.T) {
	for _, c := range []struct {
		policy corev1.RestartPolicy
		code   int32
		stays  bool
	}{{"Never", 1, true}, {"OnFailure", 0, true}, {"OnFailure", 1, false}, {"Always", 0, false}} {
		pod := podtest.With(t, "spec: {restartPolicy: "+string(c.policy)+"}")
		ended := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: c.code}}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: pod.Spec.Containers[0].Name, State: ended}}
		if got := Render(pod, machine.Status{}, "10.1.0.1", time.Now()).Status.ContainerStatuses[0].State; (got.Terminated != nil) != c.stays {
			t.Errorf("%+v becomes %v", c, got.String())
		}
	}
}
