package test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// guest is a pod as last seen.
type guest struct {
	*rig
	pod *corev1.Pod
}

// create leaves the pod to the scheduler, which may choose only the given node.
func (r *rig) create(name, node string, edits ...func(*corev1.Pod)) *guest {
	r.Helper()
	pod := testenv.Value(lab.Pod(name))(r)
	pod.Spec.NodeSelector[corev1.LabelHostname] = node
	for _, edit := range edits {
		edit(pod)
	}
	g := &guest{r, testenv.Value(r.client.CoreV1().Pods(pod.Namespace).Create(r.ctx, pod, metav1.CreateOptions{}))(r)}
	r.Cleanup(g.remove)
	return g
}

func annotated(key, value string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

// script runs shell commands in place of the image's.
func script(text string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"sh", "-c", text} }
}

func (g *guest) refresh() error {
	pod, err := g.client.CoreV1().Pods(g.pod.Namespace).Get(g.ctx, g.pod.Name, metav1.GetOptions{})
	if err == nil {
		g.pod = pod
	}
	return err
}

func (g *guest) until(what string, holds func() bool) {
	g.Helper()
	testenv.Eventually(g, func() error {
		if err := g.refresh(); err != nil || holds() {
			return err
		}
		return fmt.Errorf("pod %s is not %s: %v\n%v", g.pod.Name, what, g.pod.Annotations, g.pod.Status.String())
	})
}

func (g *guest) state() string { return g.pod.Annotations[lab.StateAnnotation] }

func (g *guest) message() string { return g.pod.Annotations[lab.MessageAnnotation] }

func (g *guest) isReady() bool {
	return slices.ContainsFunc(g.pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// await waits for a state whose message has the given text, and checks that the
// rest of that very version of the pod agrees with it.
func (g *guest) await(state, text string) {
	g.Helper()
	g.until(state+" with "+strconv.Quote(text), func() bool { return g.state() == state && strings.Contains(g.message(), text) })
	_, hasMessage := g.pod.Annotations[lab.MessageAnnotation]
	ip, id := g.pod.Status.PodIP, g.pod.Annotations[idAnnotation]
	if g.isReady() != (state == "ready") || ip != g.pod.Annotations[ipAnnotation] || hasMessage == (state == "ready" || state == "hibernated") ||
		state == "ready" && (ip == "" || id == "") ||
		state == "hibernated" && (ip != "" || id != "" || g.pod.Status.ContainerStatuses[0].State.Running != nil) {
		g.Fatalf("the pod contradicts its state %s: %v\n%v", state, g.pod.Annotations, g.pod.Status.String())
	}
}

// page waits for the pod to be ready, and returns what its guest serves.
func (g *guest) page() (page string) {
	g.Helper()
	g.await("ready", "")
	testenv.Eventually(g, func() (err error) {
		if page, err = lab.Get(g.ctx, "http://"+g.pod.Status.PodIP+"/"); err != nil {
			g.await("ready", "")
		}
		return err
	})
	if page == "" {
		g.Fatal("the guest serves an empty page")
	}
	return page
}

func (g *guest) wantPage(want string) {
	g.Helper()
	if got := g.page(); got != want {
		g.Fatalf("the guest answers %q, want %q", got, want)
	}
}

func (g *guest) annotate(key, value string) {
	g.Helper()
	testenv.Must(g, lab.Annotate(g.ctx, g.client, g.pod, key, value))
}

func (g *guest) hibernate() {
	g.Helper()
	g.annotate(lab.HibernateAnnotation, "true")
	g.await("hibernated", "")
}

func (g *guest) wake() { g.annotate(lab.HibernateAnnotation, "") }

// remove deletes the pod, and waits for the node to let it go.
func (g *guest) remove() {
	g.Helper()
	err := g.client.CoreV1().Pods(g.pod.Namespace).Delete(g.ctx, g.pod.Name, *metav1.NewPreconditionDeleteOptions(string(g.pod.UID)))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return
	}
	testenv.Must(g, err)
	g.awaitGone()
}

func (g *guest) awaitGone() {
	g.Helper()
	testenv.Eventually(g, func() error {
		now := &guest{g.rig, g.pod}
		if err := now.refresh(); !apierrors.IsNotFound(err) && now.pod.UID == g.pod.UID {
			return errors.Join(fmt.Errorf("pod %s is still there: %v", g.pod.Name, now.pod.Annotations), err)
		}
		return nil
	})
}

// events counts the pod's events of a type and, unless it is empty, of a reason.
func (g *guest) events(kind, reason string) (count int32) {
	for _, event := range testenv.Value(lab.Events(g.ctx, g.client, g.pod))(g) {
		if event.Type == kind && (reason == "" || event.Reason == reason) {
			count += event.Count
		}
	}
	return count
}

func (g *guest) awaitEvent(kind, reason string) {
	g.Helper()
	g.until("the subject of a "+kind+" event "+reason, func() bool { return g.events(kind, reason) > 0 })
}

// files is the directory of the pod's VM, which must be live.
func (g *guest) files() string {
	return filepath.Join(g.dir.StateDir(g.pod.Spec.NodeName), "vms", g.pod.Annotations[idAnnotation])
}

func (g *guest) tagged() bool { return g.hasTag(g.pod.Name, "hibernate") }

const serve = "; exec httpd -f -p 80 -h /dev/shm"

func (g *guest) vmName() string { return "vk-" + g.pod.Namespace + "-" + g.pod.Name }

// in makes the namespace if needed, and leaves it for the lab's end.
func (r *rig) in(namespace string) func(*corev1.Pod) {
	_, err := r.client.CoreV1().Namespaces().Create(r.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	if !apierrors.IsAlreadyExists(err) {
		testenv.Must(r, err)
	}
	testenv.Eventually(r, func() error {
		_, err := r.client.CoreV1().ServiceAccounts(namespace).Get(r.ctx, "default", metav1.GetOptions{})
		return err
	})
	return func(pod *corev1.Pod) { pod.Namespace = namespace }
}

func (g *guest) deleteAndGoOn() {
	testenv.Must(g, g.client.CoreV1().Pods(g.pod.Namespace).Delete(g.ctx, g.pod.Name, metav1.DeleteOptions{}))
}

func (g *guest) forceDelete() {
	g.Helper()
	testenv.Must(g, g.client.CoreV1().Pods(g.pod.Namespace).Delete(g.ctx, g.pod.Name,
		metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(g.pod.UID))}))
}

// wantNoMark checks a pod that is ready again.
func (g *guest) wantNoMark(page string) {
	g.Helper()
	g.wantPage(page)
	for _, c := range g.pod.Status.Conditions {
		if c.Status != corev1.ConditionTrue || c.Message != "" {
			g.Errorf("a condition is left: %+v", c)
		}
	}
	if s := g.pod.Status; s.Reason+s.Message != "" || g.container().RestartCount != 0 || g.container().LastTerminationState != (corev1.ContainerState{}) {
		g.Errorf("a mark is left: %s", s.String())
	}
}

// successor waits for the next pod of a guest's name.
func (g *guest) successor() *guest {
	g.Helper()
	next := &guest{g.rig, g.pod}
	next.until("replaced", func() bool { return next.pod.UID != g.pod.UID })
	return next
}

func (g *guest) evict() {
	testenv.Must(g, g.client.CoreV1().Pods(g.pod.Namespace).EvictV1(g.ctx, &policyv1.Eviction{ObjectMeta: g.pod.ObjectMeta}))
}
