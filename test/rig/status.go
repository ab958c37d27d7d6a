package rig

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Until reads the pod again and again until holds returns true. The text what describes that condition in a failure.
func (g *Guest) Until(what string, holds func() bool) {
	g.Helper()
	testenv.Eventually(g, func() error {
		if err := g.Refresh(); err != nil || holds() {
			return err
		}
		return fmt.Errorf("pod %s is not %s: %v\n%v", g.Pod.Name, what, g.Pod.Annotations, g.Pod.Status.String())
	})
}

// Await waits for a lifecycle state whose message contains the text. It then checks that the rest of the same version of the
// pod agrees with that state.
func (g *Guest) Await(state, text string) {
	g.Helper()
	g.Until(state+" with "+strconv.Quote(text), func() bool { return g.State() == state && strings.Contains(g.Message(), text) })
	_, hasMessage := g.Pod.Annotations[lab.MessageAnnotation]
	ip, id := g.Pod.Status.PodIP, g.Pod.Annotations[IDAnnotation]
	ready, hibernated := state == "ready", state == "hibernated"
	switch {
	case g.IsReady() != ready,
		ip != g.Pod.Annotations[IPAnnotation],
		hasMessage == (ready || hibernated),
		ready && (ip == "" || id == ""),
		hibernated && (ip != "" || id != "" || g.Pod.Status.ContainerStatuses[0].State.Running != nil):
		g.Fatalf("the pod contradicts its state %s: %v\n%v", state, g.Pod.Annotations, g.Pod.Status.String())
	}
}

// State returns the pod's lifecycle state.
func (g *Guest) State() string { return g.Pod.Annotations[lab.StateAnnotation] }

// Message returns the message that explains the pod's lifecycle state.
func (g *Guest) Message() string { return g.Pod.Annotations[lab.MessageAnnotation] }

// IsReady reports whether the pod has the Ready condition.
func (g *Guest) IsReady() bool {
	return slices.ContainsFunc(g.Pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// Condition returns the pod's condition of that type, or an empty one.
func (g *Guest) Condition(kind corev1.PodConditionType) corev1.PodCondition {
	if n := slices.IndexFunc(g.Pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); n >= 0 {
		return g.Pod.Status.Conditions[n]
	}
	return corev1.PodCondition{}
}

// Container returns the status of the pod's container, or an empty one if there is none yet.
func (g *Guest) Container() corev1.ContainerStatus {
	if len(g.Pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return g.Pod.Status.ContainerStatuses[0]
}

// Named returns the status of the pod's container of that name, whatever its kind. It is empty if there is none yet.
func (g *Guest) Named(container string) corev1.ContainerStatus {
	s := g.Pod.Status
	for _, c := range slices.Concat(s.InitContainerStatuses, s.ContainerStatuses, s.EphemeralContainerStatuses) {
		if c.Name == container {
			return c
		}
	}
	return corev1.ContainerStatus{}
}

// AwaitColumns waits until the columns READY and STATUS of kubectl get pod show the text, such as "0/1 Init:0/2".
func (g *Guest) AwaitColumns(want string) {
	g.Helper()
	testenv.Eventually(g, func() error {
		return Same("the pod's columns", strings.Join(strings.Fields(g.MustKubectl("get", "pod", g.Pod.Name, "--no-headers"))[1:3], " "), want)
	})
	testenv.Must(g, g.Refresh())
}

// WantHealthy checks that the guest serves the page, and that its status shows no trace of an earlier problem or restart.
func (g *Guest) WantHealthy(page string) {
	g.Helper()
	g.WantPage(page)
	for _, c := range g.Pod.Status.Conditions {
		if c.Status != corev1.ConditionTrue || c.Message != "" {
			g.Errorf("a condition is left: %+v", c)
		}
	}
	if s := g.Pod.Status; s.Reason+s.Message != "" || g.Container().RestartCount != 0 || g.Container().LastTerminationState != (corev1.ContainerState{}) {
		g.Errorf("a trace of an earlier problem is left: %s", s.String())
	}
}

// Events counts the pod's events of a type. An empty reason matches every reason.
func (g *Guest) Events(kind, reason string) (count int32) {
	for _, event := range testenv.Value(lab.Events(g.Ctx, g.Client, g.Pod))(g) {
		if event.Type == kind && (reason == "" || event.Reason == reason) {
			count += event.Count
		}
	}
	return count
}

// AwaitEvent waits until the pod has an event of the type and reason.
func (g *Guest) AwaitEvent(kind, reason string) {
	g.Helper()
	g.Until("the subject of a "+kind+" event "+reason, func() bool { return g.Events(kind, reason) > 0 })
}

// IsLive reports whether cocoon-operator would take the pod's VM to be running.
func IsLive(pod *corev1.Pod) bool {
	return pod.Annotations[IDAnnotation] != "" && slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil })
}

// IsFailed reports whether the pod's lifecycle state is failed.
func IsFailed(pod *corev1.Pod) bool { return pod.Annotations[lab.StateAnnotation] == "failed" }
