package rig

import (
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// History holds every version of the pods that a watch has seen.
type History struct {
	mu       sync.Mutex
	versions []*corev1.Pod
}

// Named selects the pods with one name.
func Named(name string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "metadata.name=" + name}
}

// Watch watches pods in the default namespace. It starts at any resource version, because the lab's etcd is too old to say
// which is the latest.
func (r *Rig) Watch(which metav1.ListOptions) watch.Interface {
	which.ResourceVersion = "0"
	return testenv.Value(r.Client.CoreV1().Pods(metav1.NamespaceDefault).Watch(r.Ctx, which))(r)
}

// Record starts a History. When the test ends, each version is checked against the rules that cocoon-operator relies on.
func (r *Rig) Record(which metav1.ListOptions) *History {
	h, changes := &History{}, r.Watch(which)
	var reading sync.WaitGroup
	reading.Go(func() {
		for change := range changes.ResultChan() {
			if pod, is := change.Object.(*corev1.Pod); is {
				h.mu.Lock()
				h.versions = append(h.versions, pod)
				h.mu.Unlock()
			}
		}
	})
	r.Cleanup(func() {
		changes.Stop()
		reading.Wait()
		for what, breaks := range map[string]func(*corev1.Pod) bool{
			"hibernated and seems live": func(p *corev1.Pod) bool {
				return p.Annotations[lab.StateAnnotation] == "hibernated" && (p.Annotations[IDAnnotation] != "" || p.Status.ContainerStatuses[0].State.Running != nil)
			},
			"in a terminal phase": func(p *corev1.Pod) bool {
				return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
			},
			"in a state with no generation": func(p *corev1.Pod) bool {
				return p.Annotations[lab.StateAnnotation] != "" && p.Annotations[ObservedAnnotation] == ""
			},
		} {
			h.WantNever(r, what, breaks)
		}
	})
	return h
}

// NeverFailed records the pods with a name, and checks at the end of the test that none was ever marked as failed.
func (r *Rig) NeverFailed(name string) *History {
	h := r.Record(Named(name))
	r.Cleanup(func() { h.WantNever(r, "failed", IsFailed) })
	return h
}

// WantNever checks that at least one version was seen, and that none matches. The text what describes a match in a failure.
func (h *History) WantNever(r *Rig, what string, matches func(*corev1.Pod) bool) {
	r.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.versions) == 0 {
		r.Error("no pod was seen")
	} else if n := slices.IndexFunc(h.versions, matches); n >= 0 {
		r.Errorf("%s was %s: %v\n%s\nits first status: %s", h.versions[n].Name, what, h.versions[n].Annotations, &h.versions[n].Status, &h.versions[0].Status)
	}
}

// CountPods counts the different pods that have had the name.
func (h *History) CountPods(name string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	seen := map[string]bool{}
	for _, pod := range h.versions {
		if pod.Name == name {
			seen[string(pod.UID)] = true
		}
	}
	return len(seen)
}

// DescribeLast describes the newest version, for a failure message.
func (h *History) DescribeLast() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.versions) == 0 {
		return "no pod was seen"
	}
	last := h.versions[len(h.versions)-1]
	return fmt.Sprint(last.Name, last.Annotations)
}
