package test

import (
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

func isLive(pod *corev1.Pod) bool {
	return pod.Annotations[idAnnotation] != "" && slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.State.Running != nil })
}

// watch begins at any version, since the lab's etcd is too old to say which is the latest.
func (r *rig) watch(which metav1.ListOptions) watch.Interface {
	which.ResourceVersion = "0"
	return testenv.Value(r.client.CoreV1().Pods(metav1.NamespaceDefault).Watch(r.ctx, which))(r)
}

// history has every version of some pods.
type history struct {
	mu       sync.Mutex
	versions []*corev1.Pod
}

// record begins one, and holds each version to what the operator relies on.
func (r *rig) record(which metav1.ListOptions) *history {
	h, changes := &history{}, r.watch(which)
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
				return p.Annotations[lab.StateAnnotation] == "hibernated" && (p.Annotations[idAnnotation] != "" || p.Status.ContainerStatuses[0].State.Running != nil)
			},
			"in a terminal phase": func(p *corev1.Pod) bool {
				return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
			},
			"in a state with no generation": func(p *corev1.Pod) bool {
				return p.Annotations[lab.StateAnnotation] != "" && p.Annotations[observedAnnotation] == ""
			},
		} {
			h.wantNever(r, what, breaks)
		}
	})
	return h
}

func (h *history) wantNever(r *rig, what string, is func(*corev1.Pod) bool) {
	r.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.versions) == 0 {
		r.Error("no pod was seen")
	} else if n := slices.IndexFunc(h.versions, is); n >= 0 {
		r.Errorf("%s was %s: %v", h.versions[n].Name, what, h.versions[n].Annotations)
	}
}

func isFailed(pod *corev1.Pod) bool { return pod.Annotations[lab.StateAnnotation] == "failed" }

// uids counts the pods that have had a name.
func (h *history) uids(name string) int {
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

func named(name string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "metadata.name=" + name}
}

// neverFailed records the pods of a name, none of which may ever be marked so.
func (r *rig) neverFailed(name string) *history {
	h := r.record(named(name))
	r.Cleanup(func() { h.wantNever(r, "failed", isFailed) })
	return h
}
