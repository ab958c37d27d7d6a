package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// wantUnchanged starts recording the pod. The returned function fails if the pod has ever differed from now, apart from its
// Asleep condition.
func wantUnchanged(g *rig.Guest) (check func()) {
	seen, was := g.Record(rig.Named(g.Pod.Name)), g.Pod
	return func() {
		g.Helper()
		seen.WantNever(g.Rig, "changed by a sleep", func(now *corev1.Pod) bool {
			after := g.GuestOf(now)
			return fmt.Sprint(now.Annotations) != fmt.Sprint(was.Annotations) || !after.IsReady() || now.Status.PodIP != was.Status.PodIP ||
				now.Status.ContainerStatuses[0].String() != was.Status.ContainerStatuses[0].String()
		})
	}
}

func TestSleepEndsWithWhateverNeedsTheGuest(t *testing.T) {
	r := rig.New(t)
	period := 1
	if rig.OnCloudHypervisor() {
		period = 30
	}
	r.Apply("{apiVersion: v1, kind: Service, metadata: {name: sleeper}, spec: {selector: {app: sleeper}, ports: [{port: 80}]}}")
	g := r.Create("sleeper", "node-2", rig.Sleepy, func(pod *corev1.Pod) { pod.Labels["app"] = "sleeper" }, r.WithContainer(fmt.Sprintf(
		"{readinessProbe: {httpGet: {port: 80}, periodSeconds: %[1]d, timeoutSeconds: 30}, livenessProbe: {tcpSocket: {port: 80}, periodSeconds: %[1]d, timeoutSeconds: 30}}", period)))
	token := g.Page()
	g.AwaitSleep()
	unchanged := wantUnchanged(g)
	if r.Hypervisors() != 0 || g.Tagged() || r.MetricOf("node-2", "torpor_vms_asleep") != 1 || r.MetricOf("node-2", `torpor_vms{state="ready"}`) != 1 {
		t.Error("a VM that sleeps has a hypervisor or a tag, or is not counted")
	}
	testenv.Eventually(t, func() error {
		return rig.Same("the Service", r.MustKubectl("get", "endpointslices", "--selector=kubernetes.io/service-name=sleeper",
			"--output=jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses[0]}"), g.Pod.Status.PodIP)
	})

	g.WakeBy(func() { g.WantFirstTry(token) })
	g.WakeBy(func() { setClockBack(g) })
	g.WakeBy(func() { wantRightTime(r, g.Pod.Status.PodIP, testenv.Patience) })
	g.WakeBy(func() {
		conn := g.Dial("udp", 9)
		testenv.Value(conn.Write([]byte("anyone there?")))(t)
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("the guest's answer to a datagram for a closed port: %v", err)
		}
	})
	// The pings begin with an ARP request and continue through the wake. None may be lost.
	before := r.MetricOf("node-2", rig.WakesFromSleep)
	r.FlushARP("node-2")
	g.WakeBy(func() { testenv.Must(t, g.Ping(200, 2*time.Millisecond)) })
	r.AwaitMetric("node-2", rig.WakesFromSleep, before+1)
	g.WakeBy(func() { g.WantPageAt(g.PortForward(80), token) })

	// An exec session, a busy CPU and an open connection each keep the guest awake past its one idle second.
	g.WakeBy(func() { g.WantSh("sleep 3; echo awake", "awake") })
	g.WakeBy(func() {
		g.Sh(`(timeout 4 sh -c 'while :; do :; done'; printf done >/dev/shm/www/index.html) >/dev/null 2>&1 &`)
	})
	g.WakeBy(func() { g.WantFirstTry("done") })
	g.WakeBy(func() {
		conn := g.Dial("tcp", 80)
		r.AwaitOnNode2(`awake, until .* a connection between its port 80 and `+conn.LocalAddr().String(), "vm", "describe", "default/sleeper")
		testenv.Must(t, conn.Close())
	})

	_, _, failures := g.RaceWithSleep("done", 8, rand.New(rand.NewPCG(1, 0)))
	testenv.Must(t, errors.Join(failures...))
	unchanged()
	testenv.Must(t, rig.Same("warnings", g.Events(corev1.EventTypeWarning, "")-g.Events(corev1.EventTypeWarning, "Unhealthy")-g.Events(corev1.EventTypeWarning, "AddressOverdue"), 0))

	g.Annotate(lab.SleepAnnotation, "")
	g.Until("without the condition", func() bool { return lab.Asleep(g.Pod) == "" })
	testenv.Eventually(t, func() error { return rig.Same("hypervisors", r.Hypervisors(), 1) })
}

func TestSleepOutlastsTheDaemonAndTheCluster(t *testing.T) {
	r := rig.New(t)
	g := r.Create("sturdy", "node-2", rig.Sleepy, r.WithContainer("lifecycle: {preStop: {exec: {command: [sh, -c, 'echo leaving | nc "+rig.Hub+" 8081']}}}"))
	token := g.Page()
	g.WakeBy(func() { g.WantFirstTry(token) })
	unchanged := wantUnchanged(g)

	// A daemon that restarted without the API server still wakes the guest, and reaches its agent to set the clock.
	reconnect := r.Fault("apiserver", "node-2")
	r.Run("torpor-lab", "node", "kill", "node-2")
	r.Run("torpor-lab", "node", "start", "node-2")
	r.AwaitOnNode2("asleep, and the node answers", "vm", "describe", "default/sturdy")
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 0))
	r.FlushARP("node-2")
	testenv.Must(t, g.Ping(1, 0))
	g.WantFirstTry(token)
	r.AwaitOnNode2(`Agent\W+answers`, "vm", "describe", "default/sturdy")
	g.WakeBy(reconnect)

	// A daemon that loses the API server later wakes the guest too.
	reconnect = r.Fault("apiserver", "node-2")
	g.WakeBy(func() { g.WantFirstTry(token) })
	reconnect()
	testenv.Must(t, r.Links("node-2").LinkDel(r.Node2Taps()[0]))
	g.AwaitEvent(corev1.EventTypeWarning, "PortLost")
	g.WakeBy(func() { g.WantFirstTry(token) })
	unchanged()

	// A fork leaves its parent asleep, and can sleep itself.
	before := r.MetricOf("node-2", rig.WakesFromSleep)
	child := r.Create("sturdy-child", "node-2", rig.ForkOf(g), rig.Sleepy)
	child.Await("ready", "")
	child.AwaitSleep()
	testenv.Must(t, rig.Same("wakes", r.MetricOf("node-2", rig.WakesFromSleep), before))
	child.WantFirstTry(token)
	child.AwaitSleep()
	child.Hibernate()
	if !child.Tagged() || lab.Asleep(child.Pod) != corev1.ConditionFalse {
		t.Errorf("a VM that was hibernated from its sleep has no tag, or is said to sleep: %v", child.Pod.Status.Conditions)
	}
	child.Wake()
	child.WantPage(token)
	child.AwaitSleep()
	child.Remove()
	if child.Tagged() {
		t.Error("a VM that was deleted in its sleep leaves a tag")
	}

	if said := r.ReceiveLine(rig.Hub+":8081", g.Remove); strings.TrimSpace(said) != "leaving" {
		t.Errorf("the hook of a pod that was deleted in its sleep said %q", said)
	}
	testenv.Eventually(t, func() error { return rig.Same("taps", len(r.Node2Taps()), 0) })
}
