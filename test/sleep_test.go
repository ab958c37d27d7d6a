package test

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
	"github.com/torpor/torpor/test/testenv"
)

// wantUnchanged fails if the pod ever looks different from now, but for its one condition.
func (g *guest) wantUnchanged() (check func()) {
	seen, was := g.record(named(g.pod.Name)), g.pod
	return func() {
		g.Helper()
		seen.wantNever(g.rig, "changed by a sleep", func(now *corev1.Pod) bool {
			after := &guest{g.rig, now}
			return fmt.Sprint(now.Annotations) != fmt.Sprint(was.Annotations) || !after.isReady() || now.Status.PodIP != was.Status.PodIP ||
				now.Status.ContainerStatuses[0].String() != was.Status.ContainerStatuses[0].String()
		})
	}
}

func TestSleepEndsWithWhateverNeedsTheGuest(t *testing.T) {
	r := newRig(t)
	period := map[bool]int{false: 1, true: 30}[onCloudHypervisor()]
	r.apply("{apiVersion: v1, kind: Service, metadata: {name: dozy}, spec: {selector: {app: dozy}, ports: [{port: 80}]}}")
	g := r.create("dozy", "node-2", sleepy, func(pod *corev1.Pod) { pod.Labels["app"] = "dozy" }, r.withContainer(fmt.Sprintf(
		"{readinessProbe: {httpGet: {port: 80}, periodSeconds: %[1]d, timeoutSeconds: 30}, livenessProbe: {tcpSocket: {port: 80}, periodSeconds: %[1]d, timeoutSeconds: 30}}", period)))
	token := g.page()
	g.awaitSleep()
	unchanged := g.wantUnchanged()
	if r.hypervisors() != 0 || g.tagged() || r.metricOf("node-2", "torpor_vms_asleep") != 1 || r.metricOf("node-2", `torpor_vms{state="ready"}`) != 1 {
		t.Error("a VM that sleeps has a hypervisor or a tag, or is not counted")
	}
	testenv.Eventually(t, func() error {
		return same("the Service", r.output("get", "endpointslices", "--selector=kubernetes.io/service-name=dozy",
			"--output=jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses[0]}"), g.pod.Status.PodIP)
	})

	g.wakes(func() { g.wantFirstTry(token) })
	g.wakes(g.setClockBack)
	g.wakes(func() { r.wantRightTime(g.pod.Status.PodIP, testenv.Patience) })
	g.wakes(func() {
		conn := g.dial("udp", 9)
		testenv.Value(conn.Write([]byte("anyone there?")))(t)
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("the guest's answer to a datagram for a closed port: %v", err)
		}
	})
	// These go on through the wake, and begin with a question by ARP.
	before := r.metricOf("node-2", wakesFromSleep)
	r.forgetNeighbours("node-2")
	g.wakes(func() { testenv.Must(t, g.ping(200, 2*time.Millisecond)) })
	r.awaitMetric("node-2", wakesFromSleep, before+1)
	g.wakes(func() { g.wantPageAt(g.forward(80), token) })

	// Whatever is open or busy outlasts the second after which it would sleep.
	g.wakes(func() { g.wantSh("sleep 3; echo awake", "awake") })
	g.wakes(func() {
		g.sh(`(timeout 4 sh -c 'while :; do :; done'; printf done >/dev/shm/www/index.html) >/dev/null 2>&1 &`)
	})
	g.wakes(func() { g.wantFirstTry("done") })
	g.wakes(func() {
		conn := g.dial("tcp", 80)
		r.awaitOnNode(`awake, until .* a connection between its port 80 and `+conn.LocalAddr().String(), "vm", "describe", "default/dozy")
		testenv.Must(t, conn.Close())
	})

	_, _, failures := g.race("done", 8, rand.New(rand.NewPCG(1, 0)))
	testenv.Must(t, errors.Join(failures...))
	unchanged()
	testenv.Must(t, same("warnings", g.events(corev1.EventTypeWarning, "")-g.events(corev1.EventTypeWarning, "Unhealthy")-g.events(corev1.EventTypeWarning, "AddressOverdue"), 0))

	g.annotate(lab.SleepAnnotation, "")
	g.until("without the condition", func() bool { return lab.Asleep(g.pod) == "" })
	testenv.Eventually(t, func() error { return same("hypervisors", r.hypervisors(), 1) })
}

func TestSleepOutlastsTheDaemonAndTheCluster(t *testing.T) {
	r := newRig(t)
	g := r.create("sturdy", "node-2", sleepy, r.withContainer("lifecycle: {preStop: {exec: {command: [sh, -c, 'echo leaving | nc "+hub+" 8081']}}}"))
	token := g.page()
	g.wakes(func() { g.wantFirstTry(token) })
	unchanged := g.wantUnchanged()

	// A daemon that has never heard of the pod wakes its guest, and reaches its agent to set the clock.
	reconnect := r.fault("apiserver", "node-2")
	r.run("torpor-lab", "node", "kill", "node-2")
	r.run("torpor-lab", "node", "start", "node-2")
	r.awaitOnNode("asleep, and the node answers", "vm", "describe", "default/sturdy")
	testenv.Must(t, same("hypervisors", r.hypervisors(), 0))
	r.forgetNeighbours("node-2")
	testenv.Must(t, g.ping(1, 0))
	g.wantFirstTry(token)
	r.awaitOnNode(`Agent\W+answers`, "vm", "describe", "default/sturdy")
	g.wakes(reconnect)

	// One that has heard needs no more of the cluster.
	reconnect = r.fault("apiserver", "node-2")
	g.wakes(func() { g.wantFirstTry(token) })
	reconnect()
	testenv.Must(t, r.links("node-2").LinkDel(r.taps()[0]))
	g.awaitEvent(corev1.EventTypeWarning, "PortLost")
	g.wakes(func() { g.wantFirstTry(token) })
	unchanged()

	// A fork leaves its parent asleep, and can sleep itself.
	before := r.metricOf("node-2", wakesFromSleep)
	child := r.create("sturdy-child", "node-2", forkOf(g), sleepy)
	child.await("ready", "")
	child.awaitSleep()
	testenv.Must(t, same("wakes", r.metricOf("node-2", wakesFromSleep), before))
	child.wantFirstTry(token)
	child.awaitSleep()
	child.hibernate()
	if !child.tagged() || lab.Asleep(child.pod) != corev1.ConditionFalse {
		t.Errorf("a VM that was hibernated from its sleep has no tag, or is said to sleep: %v", child.pod.Status.Conditions)
	}
	child.wake()
	child.wantPage(token)
	child.awaitSleep()
	child.remove()
	if child.tagged() {
		t.Error("a VM that was deleted in its sleep leaves a tag")
	}

	if said := r.overhear(hub+":8081", g.remove); strings.TrimSpace(said) != "leaving" {
		t.Errorf("the hook of a pod that was deleted in its sleep said %q", said)
	}
	testenv.Eventually(t, func() error { return same("taps", len(r.taps()), 0) })
}
