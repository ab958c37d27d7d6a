package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/testenv"
)

const (
	idAnnotation = "vm.cocoonstack.io/id"
	ipAnnotation = "vm.cocoonstack.io/ip"
)

var nodes = []string{"node-1", "node-2"}

type rig struct {
	testing.TB
	// ctx lasts through the clean-ups.
	ctx    context.Context
	client kubernetes.Interface
	dir    lab.Lab
	// missed means that a benchmark failed by its figures, which no log explains.
	missed bool
}

func newRig(t testing.TB) *rig {
	testenv.Tools(t)
	r := &rig{TB: t, ctx: context.Background(), client: testenv.Value(lab.Client())(t), dir: testenv.Value(lab.Open())(t)}
	t.Cleanup(func() {
		for _, node := range nodes {
			if said, _ := os.ReadFile(r.dir.Log(node)); t.Failed() && !r.missed {
				t.Logf("the log of %s ends with:\n%s", node, said[max(0, len(said)-5000):])
			}
		}
	})
	return r
}

func (r *rig) run(program string, args ...string) string {
	r.Helper()
	said, err := exec.CommandContext(r.ctx, program, args...).CombinedOutput()
	if err != nil {
		r.Fatalf("%s %q: %v\n%s", program, args, err, said)
	}
	return string(said)
}

// fault turns one on, and returns what turns it off before the test ends.
func (r *rig) fault(name string, nodes ...string) (off func()) {
	r.run("torpor-lab", append([]string{"fault", name, "on"}, nodes...)...)
	off = func() { r.run("torpor-lab", append([]string{"fault", name, "off"}, nodes...)...) }
	r.Cleanup(off)
	return off
}

// reconfigure restarts node-2 with further flags, for this test.
func (r *rig) reconfigure(flags ...string) { r.restartWith("node-2", flags...) }

func (r *rig) restartWith(node string, flags ...string) {
	restart := func(flags ...string) {
		r.run("torpor-lab", "node", "stop", node)
		r.run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
	}
	r.Cleanup(func() { restart() })
	restart(flags...)
}

// metric returns one series of node-1.
func (r *rig) metric(series string) float64 { return r.metricOf("node-1", series) }

func (r *rig) metricOf(node, series string) float64 {
	r.Helper()
	page := testenv.Value(lab.Get(r.ctx, "http://10.200.0.1"+strings.TrimPrefix(node, "node-")+":9091/metrics"))(r)
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return testenv.Value(strconv.ParseFloat(strings.TrimSpace(value), 64))(r)
		}
	}
	r.Fatalf("there is no series %s", series)
	return 0
}

func (r *rig) awaitMetric(node, series string, want float64) {
	r.Helper()
	testenv.Eventually(r, func() error { return same(series, r.metricOf(node, series), want) })
}

func (r *rig) wantMetric(series string, want float64) {
	r.Helper()
	if got := r.metric(series); got != want {
		r.Errorf("%s is %v, want %v", series, got, want)
	}
}

// hypervisors counts those of the whole lab.
func (r *rig) hypervisors() (count int) {
	for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/cmdline"))(r) {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), "memory-backend-file") || strings.Contains(string(line), "--api-socket") {
			count++
		}
	}
	return count
}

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

func (g *guest) state() string   { return g.pod.Annotations[lab.StateAnnotation] }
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
