package bench

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// each calls do for every number below count, several at once.
func each(r *rig.Rig, count int, do func(n int) error) {
	var calls errgroup.Group
	calls.SetLimit(16)
	for n := range count {
		calls.Go(func() error { return do(n) })
	}
	testenv.Must(r, calls.Wait())
}

// policyForPort selects every pod that has the label, and lets it use one port with the pods of every namespace.
func policyForPort(label string, port int32) *networkingv1.NetworkPolicy {
	ports := []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt32(port))}}
	peers := []networkingv1.NetworkPolicyPeer{{NamespaceSelector: &metav1.LabelSelector{}}}
	return &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("port-%05d", port)}, Spec: networkingv1.NetworkPolicySpec{
		PodSelector: metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: label, Operator: metav1.LabelSelectorOpExists}}},
		Ingress:     []networkingv1.NetworkPolicyIngressRule{{From: peers, Ports: ports}},
		Egress:      []networkingv1.NetworkPolicyEgressRule{{To: peers, Ports: ports}},
	}}
}

// All policies select both guests while those have the label, and only the last one allows their connection.
func BenchmarkNetworkThroughputUnderPolicies(b *testing.B) {
	const count, size = 1000, 128
	r := rig.New(b)
	server, client := r.Create("server", "node-1"), r.Create("client", "node-1")
	policies := r.Client.NetworkingV1().NetworkPolicies(metav1.NamespaceDefault)
	b.Cleanup(func() {
		testenv.Must(b, policies.DeleteCollection(r.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{}))
	})
	each(r, count, func(n int) error {
		_, err := policies.Create(r.Ctx, policyForPort("guarded", int32(9001+n-count)), metav1.CreateOptions{})
		return err
	})
	server.Await("ready", "")
	client.Await("ready", "")
	server.Sh(fmt.Sprintf("(nc -ll -p 9000 -e dd if=/dev/zero bs=1M count=%d status=none >/dev/null 2>&1 &)", size))
	speeds := map[string]samples{}
	for n := range 4*rounds + 2 {
		web := []string{"open", "closed", "closed", "open"}[n%4]
		r.MustKubectl("label", "--overwrite", "pod/server", "pod/client", map[string]string{"open": "guarded-", "closed": "guarded=yes"}[web])
		client.AwaitSh("nc -w 1 "+server.Pod.Status.PodIP+" 80 </dev/null 2>/dev/null && echo open || echo closed", web)
		speeds[web] = append(speeds[web], size/timed(func() {
			client.WantSh("nc "+server.Pod.Status.PodIP+" 9000 -e sh -c 'dd of=/dev/null bs=1M iflag=fullblock 2>/tmp/said'; head -1 /tmp/said", fmt.Sprint(size, "+0 records in"))
		}))
	}
	ratio := speeds["closed"].median() / speeds["open"].median()
	reportTarget(r, ratio >= 0.9, "TCP between two guests under %d policies: %v MiB/s, and under none %v MiB/s: %.1f%%, of 90", count, speeds["closed"], speeds["open"], 100*ratio)
}

func BenchmarkNetworkFirstReplyByService(b *testing.B) {
	r := rig.New(b)
	g := r.Create("sleeper", "node-1", rig.Labelled("app", "sleeper"))
	r.Apply("{apiVersion: v1, kind: Service, metadata: {name: sleeper}, spec: {type: NodePort, selector: {app: sleeper}, ports: [{port: 80, nodePort: 30080}]}}")
	token := g.Page()
	g.Annotate(lab.SleepAnnotation, "1s")
	g.AwaitSleep()
	var direct, served samples
	for range 4*rounds + 1 {
		g.WakeBy(func() { direct = append(direct, timed(func() { g.WantFirstTry(token) })) })
		g.WakeBy(func() { served = append(served, timed(func() { r.WantPageAt("10.200.0.11:30080", token) })) })
	}
	ratio := served.median() / direct.median()
	reportTarget(r, ratio <= 1.2, "a sleeper's page by its Service: %v s, and by its address %v s: %.2f times as long, of 1.2", served, direct, ratio)
}

func BenchmarkNetworkOfALargeCluster(b *testing.B) {
	const local, all = 256, 5000
	r := rig.New(b)
	c, dir := newSimulatedFleet(r, local, tapsVariable+"=1")
	_, before, _ := c.idle()
	addPodsElsewhere(r, all-local)
	_, after, _ := c.idle()
	reportTarget(r, after <= 1.5*before, "the idle daemon with %d pods takes %.0f MiB in a cluster of %d, and %.0f MiB alone: %.2f times as much, of 1.5", local, after, all, before, after/before)

	policies := r.Client.NetworkingV1().NetworkPolicies(metav1.NamespaceDefault)
	passes := sendFromAGuest(r, dir)
	var patches, delays samples
	for n := range 4*rounds + 1 {
		patches = append(patches, timed(func() {
			patch := fmt.Appendf(nil, `{"metadata": {"annotations": {"round": "%d"}}}`, n)
			testenv.Value(r.Client.CoreV1().Pods(metav1.NamespaceDefault).Patch(r.Ctx, "elsewhere-0", types.MergePatchType, patch, metav1.PatchOptions{}))(b)
		}))
		testenv.Eventually(b, func() error { return rig.Same("packets pass", passes(), true) })
		began, created := time.Now(), make(chan error, 1)
		go func() {
			_, err := policies.Create(r.Ctx, policyForPort("crowd", 80), metav1.CreateOptions{})
			created <- err
		}()
		last := began
		for ; passes() && time.Since(began) < testenv.Patience; time.Sleep(200 * time.Microsecond) {
			last = time.Now()
		}
		delays = append(delays, last.Sub(began).Seconds())
		testenv.Must(b, <-created)
		testenv.Must(b, policies.Delete(r.Ctx, "port-00080", metav1.DeleteOptions{}))
		time.Sleep(time.Second) // The next patch is timed on a quiet machine.
	}
	ratio := delays.median() / patches.median()
	reportTarget(r, ratio <= 10, "a policy for %d pods with %d peers is in force after %v s, and a patch takes %v s: %.1f patches, of 10", local, all, delays, patches, ratio)
}

// addPodsElsewhere makes pods with addresses, on a Node that nothing serves.
func addPodsElsewhere(r *rig.Rig, count int) {
	pods := r.Client.CoreV1().Pods(metav1.NamespaceDefault)
	r.Apply("{apiVersion: v1, kind: Node, metadata: {name: elsewhere}}")
	r.Cleanup(func() {
		testenv.Must(r, pods.DeleteCollection(r.Ctx, *metav1.NewDeleteOptions(0), metav1.ListOptions{LabelSelector: "elsewhere"}))
	})
	each(r, count, func(n int) error {
		pod, err := pods.Create(r.Ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("elsewhere-", n), Labels: map[string]string{"elsewhere": "true", "app": fmt.Sprint("app-", n%500), "tier": "web"}},
			Spec: corev1.PodSpec{
				NodeName: "elsewhere", Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
				Containers: []corev1.Container{{Name: "c", Image: "none", Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: 80}}}},
			},
		}, metav1.CreateOptions{})
		if err == nil {
			pod.Status.PodIP = fmt.Sprintf("10.209.%d.%d", n/250, 1+n%250)
			pod.Status.PodIPs = []corev1.PodIP{{IP: pod.Status.PodIP}}
			_, err = pods.UpdateStatus(r.Ctx, pod, metav1.UpdateOptions{})
		}
		return err
	})
}

// sendFromAGuest plays one guest of the simulated node in dir. The function sends a packet to its host, and reports whether that has arrived.
func sendFromAGuest(r *rig.Rig, dir string) (passes func() bool) {
	var table struct {
		Leases []struct {
			Owner, MAC string
			Address    netip.Addr
		}
	}
	testenv.Must(r, json.Unmarshal(testenv.Value(os.ReadFile(filepath.Join(dir, "leases.json")))(r), &table))
	lease, host := table.Leases[0], net.IPv4(10, 208, 0, 1).To4()
	tap := testenv.Tap(r, network.TapName(lease.Owner))
	listener := testenv.Value(net.ListenUDP("udp4", &net.UDPAddr{IP: host, Port: 9}))(r)
	r.Cleanup(func() { _ = listener.Close() })
	header := slices.Concat([]byte{0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17, 0, 0}, lease.Address.AsSlice(), host)
	sum := 0
	for pair := range slices.Chunk(header, 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum+sum>>16))
	frame := slices.Concat[[]byte](testenv.Value(net.InterfaceByName("simulated"))(r).HardwareAddr, testenv.Value(net.ParseMAC(lease.MAC))(r), []byte{8, 0}, header, []byte{0, 9, 0, 9, 0, 8, 0, 0})
	return func() bool {
		testenv.Value(tap.Write(frame))(r)
		testenv.Must(r, listener.SetReadDeadline(time.Now().Add(200*time.Millisecond)))
		_, err := listener.Read(make([]byte, 1))
		return err == nil
	}
}
