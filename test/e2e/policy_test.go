package e2e

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func applyPolicy(r *rig.Rig, name, spec string) {
	r.Apply(fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: %s}, spec: %s}", name, spec))
}

func applyService(r *rig.Rig, app string) {
	r.Apply(fmt.Sprintf("{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {selector: {app: %[1]s}, ports: [{port: 81, targetPort: 80}]}}", app))
}

// tries is a command that says whether each address, with a port after a space, takes a connection.
func tries(addresses ...string) string {
	return fmt.Sprintf(`for to in "%s"; do nc -w 3 $to </dev/null >/dev/null 2>&1 && echo open || echo closed; done | xargs`, strings.Join(addresses, `" "`))
}

// The test runs alone, since it stops node-2's daemon.
func TestAPolicyHoldsForServicesForksAndAStoppedDaemon(t *testing.T) {
	r := rig.New(t)
	applyPolicy(r, "sandbox", `{podSelector: {matchExpressions: [{key: app, operator: In, values: [sandbox, copy]}]}, policyTypes: [Ingress, Egress],
		egress: [{ports: [{port: 1053, protocol: UDP}], to: [{ipBlock: {cidr: 10.200.0.1/32}}]}]}`)
	applyPolicy(r, "to-allowed", `{podSelector: {matchLabels: {app: sandbox}}, policyTypes: [Egress],
		egress: [{ports: [{port: web}], to: [{podSelector: {matchLabels: {app: allowed}}}]}]}`)
	applyService(r, "allowed")
	applyService(r, "forbidden")
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	web := r.WithContainer("{ports: [{name: web, containerPort: 80}], readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1, timeoutSeconds: 30}}")
	allowed, forbidden := r.Create("allowed", "node-1", quick, web, rig.Labelled("app", "allowed")), r.Create("forbidden", "node-2", quick, web, rig.Labelled("app", "forbidden"))
	// Its first act is to call another host.
	sandbox := r.Create("sandbox", "node-2", quick, web, rig.Labelled("app", "sandbox"), rig.Script(tries("10.200.0.11 9091")+"; httpd -f -p 80"))
	for _, g := range []*rig.Guest{allowed, forbidden, sandbox} {
		g.Await("ready", "")
	}
	sandbox.AwaitLog("closed\n")
	forbidden.AwaitSh(tries("allowed 81", "forbidden.default 81", "10.200.0.11 9091"), "open open open")
	targets := tries("allowed 81", "forbidden.default 81", forbidden.Pod.Status.PodIP+" 80", "kubernetes 443")
	sandbox.WantSh(targets, "open closed closed closed")
	forbidden.WantSh(tries(sandbox.Pod.Status.PodIP+" 80"), "closed")

	fork := r.Create("copy", "node-2", quick, rig.ForkOf(sandbox), rig.Labelled("app", "copy"))
	fork.Await("ready", "")
	fork.WantSh(tries("allowed 81"), "closed")
	r.MustKubectl("label", "pod/copy", "app=sandbox", "--overwrite")
	fork.AwaitSh(tries("allowed 81"), "open")
	fork.Remove()

	// The sandbox keeps calling both, and each logs its callers.
	applyPolicy(r, "calls", `{podSelector: {matchLabels: {app: sandbox}}, policyTypes: [Egress], egress: [{ports: [{port: 9}], to: [{podSelector: {matchLabels: {app: allowed}}}]}]}`)
	heard := func(g *rig.Guest) int {
		return len(testenv.Value(lab.Get(r.Ctx, "http://"+g.Pod.Status.PodIP+"/calls"))(t))
	}
	for _, g := range []*rig.Guest{allowed, forbidden} {
		g.Sh(`: >/dev/shm/www/calls; (nc -ll -p 9 -e sh -c 'echo >>/dev/shm/www/calls' >/dev/null 2>&1 &)`)
		sandbox.Sh(fmt.Sprintf("(for n in $(seq 2000); do nc -w 1 %s 9 </dev/null; sleep 0.2; done >/dev/null 2>&1 &)", g.Pod.Status.PodIP))
	}
	awaitCalls := func() {
		before := heard(allowed)
		testenv.Eventually(t, func() error { return rig.Same("more calls have come", heard(allowed) > before+8, true) })
		testenv.Must(t, rig.Same("the forbidden calls", heard(forbidden), 0))
	}
	awaitCalls()
	r.FlushFirewall("node-2")
	awaitCalls()
	r.Run("torpor-lab", "node", "stop", "node-2")
	awaitCalls()
	r.FlushFirewall("node-2")
	awaitCalls()
	r.Run("torpor-lab", "node", "start", "node-2")
	awaitCalls()
}

func TestSleepEndsForAServiceAndNotForADeniedPacket(t *testing.T) {
	r := rig.New(t)
	const only = `{podSelector: {matchLabels: {app: sleeper}}, policyTypes: [Ingress, Egress], ingress: [{ports: [%s]}]}`
	applyPolicy(r, "sleeper", fmt.Sprintf(only, "{port: 80}, {port: 9}"))
	applyService(r, "sleeper")
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	// The node follows the connections only of a guest that may sleep.
	g := r.Create("sleeper", "node-2", quick, rig.Labelled("app", "sleeper"), rig.Annotated(lab.SleepAnnotation, "1h"))
	caller := r.Create("caller", "node-2", quick)
	token := g.Page()
	caller.Await("ready", "")
	caller.AwaitSh("timeout 5 wget -qO- sleeper:81", token)

	// Both guests keep trying what the policy denies.
	g.Sh("(nc -w 600 " + caller.Pod.Status.PodIP + " 80 >/dev/null 2>&1 &); (ping -c 600 " + rig.Hub + " >/dev/null 2>&1 &)")
	caller.Sh("(ping -c 3000 -i 0.2 " + g.Pod.Status.PodIP + " >/dev/null 2>&1 &)")
	// A connection is open when the policy stops allowing it.
	g.Sh("(nc -ll -p 9 -e cat >/dev/null 2>&1 &)")
	g.AwaitSh("netstat -ltn | grep -c ':9 '", "1")
	caller.Sh("((echo; sleep 600) | nc " + g.Pod.Status.PodIP + " 9 >/dev/null 2>&1 &) >/dev/null 2>&1")
	g.AwaitSh("netstat -tn | grep -c ':9 .*ESTABLISHED'", "1")
	g.Annotate(lab.SleepAnnotation, "3s")
	r.AwaitOnNode2("a connection between its port 9", "vm", "describe", g.VMName())
	applyPolicy(r, "sleeper", fmt.Sprintf(only, "{port: 80}"))
	g.AwaitSleep()
	caller.WantSh(tries(g.Pod.Status.PodIP+" 22"), "closed")
	testenv.Must(t, rig.Same("the wakes", g.Events(corev1.EventTypeNormal, "Roused"), 0))
	g.WakeBy(func() { caller.WantSh("timeout 60 wget -qO- sleeper:81", token) })
}

func TestBandwidthIsLimitedInEachDirection(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	const ingress, egress = "kubernetes.io/ingress-bandwidth", "kubernetes.io/egress-bandwidth"
	g := r.Create("throttled", "node-1", r.WithSpec("terminationGracePeriodSeconds: 1"), rig.Annotated(ingress, "4M"), rig.Annotated(egress, "fast"))
	g.Await("creating", `"fast" is not a number of bits`)
	g.Annotate(egress, "2M")
	g.Await("ready", "")
	g.Sh("(nc -ll -p 1 -e head -c 500000 /dev/zero >/dev/null 2>&1 &); (nc -ll -p 2 -e sh -c 'head -c 500000 | wc -c' >/dev/null 2>&1 &)")
	g.AwaitSh("netstat -ltn | grep -cE ':[12] '", "2")
	// A busy machine can only make a transfer slower, so only the least time is checked.
	wantAtLeast := func(least time.Duration, port uint16, send, receive int) {
		t.Helper()
		began, conn := time.Now(), g.Dial("tcp", port)
		testenv.Value(conn.Write(make([]byte, send)))(t)
		testenv.Value(io.ReadFull(conn, make([]byte, receive)))(t)
		if took := time.Since(began); took < least {
			t.Errorf("port %d takes %s", port, took)
		}
	}
	wantAtLeast(1900*time.Millisecond, 1, 0, 500_000)
	wantAtLeast(950*time.Millisecond, 2, 500_000, len("500000"))

	g.Annotate(egress, "1e99")
	g.AwaitEvent(corev1.EventTypeWarning, "BandwidthInvalid")
	wantAtLeast(1900*time.Millisecond, 1, 0, 500_000)
	g.Hibernate()
	g.Annotate(egress, "1M")
	g.Wake()
	g.Await("ready", "")
	wantAtLeast(3800*time.Millisecond, 1, 0, 500_000)
	wantAtLeast(950*time.Millisecond, 2, 500_000, len("500000"))

	// At the old limits, this much would take longer than a test waits.
	r.MustKubectl("annotate", "pod/throttled", ingress+"-", egress+"-")
	g.Sh("(nc -ll -p 3 -e sh -c 'head -c 100000000 >/dev/null; head -c 50000000 /dev/zero' >/dev/null 2>&1 &)")
	g.AwaitSh("netstat -ltn | grep -c ':3 '", "1")
	wantAtLeast(0, 3, 100_000_000, 50_000_000)
}
