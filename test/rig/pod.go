package rig

import (
	"errors"
	"fmt"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// Guest is a pod and the VM that runs it. Pod is the version that was last read from the API server.
type Guest struct {
	*Rig
	Pod *corev1.Pod
}

// GuestOf wraps a pod that the caller has already read.
func (r *Rig) GuestOf(pod *corev1.Pod) *Guest { return &Guest{r, pod} }

// Create creates the example pod with the edits, and removes it when the test ends. The scheduler may choose only the given
// node.
func (r *Rig) Create(name, node string, edits ...func(*corev1.Pod)) *Guest {
	r.Helper()
	pod := testenv.Value(lab.Pod(name))(r)
	pod.Spec.NodeSelector[corev1.LabelHostname] = node
	for _, edit := range edits {
		edit(pod)
	}
	g := &Guest{r, testenv.Value(r.Client.CoreV1().Pods(pod.Namespace).Create(r.Ctx, pod, metav1.CreateOptions{}))(r)}
	r.Cleanup(g.Remove)
	return g
}

// Existing waits for a pod that a manifest or a controller creates in the default namespace.
func (r *Rig) Existing(name string) *Guest {
	g := &Guest{r, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name}}}
	testenv.Eventually(r, g.Refresh)
	return g
}

// Guests returns the pods of the default namespace that a label selector matches.
func (r *Rig) Guests(selector string) (all []*Guest) {
	for _, pod := range testenv.Value(r.Client.CoreV1().Pods(metav1.NamespaceDefault).List(r.Ctx, metav1.ListOptions{LabelSelector: selector}))(r).Items {
		all = append(all, r.GuestOf(&pod))
	}
	return all
}

// Refresh reads the pod again.
func (g *Guest) Refresh() error {
	pod, err := g.Client.CoreV1().Pods(g.Pod.Namespace).Get(g.Ctx, g.Pod.Name, metav1.GetOptions{})
	if err == nil {
		g.Pod = pod
	}
	return err
}

// Annotate sets an annotation on the pod, or removes it if value is empty.
func (g *Guest) Annotate(key, value string) {
	g.Helper()
	testenv.Must(g, lab.Annotate(g.Ctx, g.Client, g.Pod, key, value))
}

// Resize changes the resources of the pod's container, which are given in JSON.
func (g *Guest) Resize(resources string) {
	g.Helper()
	g.MustKubectl("patch", "pod", g.Pod.Name, "--subresource=resize", "--patch",
		fmt.Sprintf(`{"spec": {"containers": [{"name": %q, "resources": %s}]}}`, g.Pod.Spec.Containers[0].Name, resources))
}

// Hibernate asks for a hibernation, and waits until it is complete.
func (g *Guest) Hibernate() {
	g.Helper()
	g.Annotate(lab.HibernateAnnotation, "true")
	g.Await("hibernated", "")
}

// Wake asks for a wake, and does not wait for it.
func (g *Guest) Wake() { g.Annotate(lab.HibernateAnnotation, "") }

// Remove deletes the pod, and waits until it is gone.
func (g *Guest) Remove() {
	g.Helper()
	err := g.Client.CoreV1().Pods(g.Pod.Namespace).Delete(g.Ctx, g.Pod.Name, *metav1.NewPreconditionDeleteOptions(string(g.Pod.UID)))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return
	}
	testenv.Must(g, err)
	g.AwaitGone()
}

// Delete deletes the pod, and does not wait.
func (g *Guest) Delete() {
	testenv.Must(g, g.Client.CoreV1().Pods(g.Pod.Namespace).Delete(g.Ctx, g.Pod.Name, metav1.DeleteOptions{}))
}

// ForceDelete deletes the pod with no grace period, so that it is gone before its node has stopped the VM.
func (g *Guest) ForceDelete() {
	g.Helper()
	testenv.Must(g, g.Client.CoreV1().Pods(g.Pod.Namespace).Delete(g.Ctx, g.Pod.Name,
		metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(g.Pod.UID))}))
}

// Evict asks for the pod's eviction, as a drain does.
func (g *Guest) Evict() {
	testenv.Must(g, g.Client.CoreV1().Pods(g.Pod.Namespace).EvictV1(g.Ctx, &policyv1.Eviction{ObjectMeta: g.Pod.ObjectMeta}))
}

// AwaitGone waits until the pod no longer exists. A replacement pod of the same name does not count.
func (g *Guest) AwaitGone() {
	g.Helper()
	testenv.Eventually(g, func() error {
		now := g.GuestOf(g.Pod)
		if err := now.Refresh(); !apierrors.IsNotFound(err) && now.Pod.UID == g.Pod.UID {
			return errors.Join(fmt.Errorf("pod %s is still there: %v", g.Pod.Name, now.Pod.Annotations), err)
		}
		return nil
	})
}

// Replacement waits for the next pod with the same name, and returns it.
func (g *Guest) Replacement() *Guest {
	g.Helper()
	next := g.GuestOf(g.Pod)
	next.Until("replaced", func() bool { return next.Pod.UID != g.Pod.UID })
	return next
}

// VMName returns the default name of the pod's VM.
func (g *Guest) VMName() string { return "vk-" + g.Pod.Namespace + "-" + g.Pod.Name }

// VMDir returns the directory of the pod's VM on its node. The pod must show the VM's ID.
func (g *Guest) VMDir() string {
	return filepath.Join(g.Lab.StateDir(g.Pod.Spec.NodeName), "vms", g.Pod.Annotations[IDAnnotation])
}
