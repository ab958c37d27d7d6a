package e2e

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// tellsCaller makes a guest answer on port 8080 with the address that its caller has.
const tellsCaller = `mkdir -p /tmp/who/cgi-bin; printf '#!/bin/sh\necho\necho $REMOTE_ADDR\n' >/tmp/who/cgi-bin/who; chmod +x /tmp/who/cgi-bin/who; httpd -p 0.0.0.0:8080 -h /tmp/who`

func TestGuestsReachEachOtherAndServicesUnderTheirOwnAddresses(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	server := r.Create("served", "node-1", quick, rig.Labelled("app", "served"), r.WithContainer("ports: [{containerPort: 80, hostPort: 8099}]"))
	near, far := r.Create("near", "node-1", quick), r.Create("far", "node-2", quick)
	r.Apply(`{apiVersion: v1, kind: Service, metadata: {name: served}, spec: {type: NodePort, selector: {app: served},
  ports: [{name: page, port: 81, targetPort: 80, nodePort: 30081}, {name: who, port: 8080}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {app: served}}}`)
	token := server.Page()
	server.Sh(tellsCaller)

	for _, client := range []*rig.Guest{near, far} {
		client.Await("ready", "")
		client.AwaitSh("timeout 5 wget -qO- served:81", token)
		client.AwaitSh("timeout 5 wget -qO- headless.default.svc.cluster.local", token)
		client.WantSh(fmt.Sprintf("wget -qO- served:8080/cgi-bin/who %s:8080/cgi-bin/who", server.Pod.Status.PodIP), client.Pod.Status.PodIP+"\n"+client.Pod.Status.PodIP)
	}
	server.WantSh("timeout 60 wget -qO- served.default:81 10.200.0.11:8099", token+token)
	r.WantPageAt("10.200.0.11:30081", token)
	r.WantPageAt("10.200.0.12:30081", token)
	route := r.Run("nsenter", "--net="+r.NetNS("node-2"), "cat", "/proc/net/route")
	// The kernel prints 10.201.1.0 and 10.200.0.11 backwards.
	testenv.Must(t, rig.Same("node-2 has a route to node-1's guests", strings.Contains(route, "0001C90A\t0B00C80A"), true))

	// The lab's image has no TLS client, so the test brings its own through the guest.
	near.Sh("(nc -ll -p 8443 -e nc kubernetes.default 443 >/dev/null 2>&1 &)")
	const account = "/var/run/secrets/kubernetes.io/serviceaccount/"
	config := &tls.Config{ServerName: "kubernetes.default.svc", RootCAs: testenv.Value(certutil.NewPoolFromBytes([]byte(near.Sh("cat " + account + "ca.crt"))))(t)}
	request := testenv.Value(http.NewRequestWithContext(r.Ctx, http.MethodGet, "https://"+near.Pod.Status.PodIP+":8443/api", nil))(t)
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(near.Sh("cat "+account+"token")))
	testenv.Eventually(t, func() error {
		response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		return rig.Same("the API server's answer", response.Status, "200 OK")
	})
}

func TestGuestsFollowTheUplinksMTU(t *testing.T) {
	r := rig.New(t)
	const mtu = "cat /sys/class/net/eth0/mtu"
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	moved := r.Create("moved", "node-1", quick)
	moved.Await("ready", "")
	moved.WantSh(mtu, "1500")
	moved.Hibernate()
	moved.Remove()
	g := r.Create("narrow", "node-2", quick)
	g.Await("ready", "")

	// The hub's end of the link stays at 1500, and so larger packets vanish without any ICMP message.
	// Only the node's own connections to the hub are spared that.
	toNode := &netlink.Route{Dst: netlink.NewIPNet(net.IPv4(10, 200, 0, 12)), LinkIndex: testenv.Value(netlink.LinkByName("lab0"))(t).Attrs().Index, MTU: 1400}
	testenv.Must(t, netlink.RouteAdd(toNode))
	links := r.Links("node-2")
	uplink := testenv.Value(links.LinkByName("uplink"))(t)
	testenv.Must(t, links.LinkSetMTU(uplink, 1400))
	t.Cleanup(func() {
		testenv.Must(t, errors.Join(links.LinkSetMTU(uplink, 1500), netlink.RouteDel(toNode)))
		r.RestartNode2()
	})
	testenv.Eventually(t, func() error {
		return rig.Same("the bridge's MTU", testenv.Value(links.LinkByName("torpor0"))(t).Attrs().MTU, 1400)
	})
	g.AwaitAgent()
	g.AwaitSh(mtu, "1400")
	moved = r.Create("moved", "node-2", quick)
	moved.Await("ready", "")
	moved.WantSh(mtu, "1400")

	// A guest that ignores the MTU still announces segments that fit.
	g.Sh("ip link set eth0 mtu 1500")
	conn := g.Dial("tcp", 80)
	raw := testenv.Value(conn.(syscall.Conn).SyscallConn())(t)
	testenv.Must(t, raw.Control(func(fd uintptr) {
		if size := testenv.Value(unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG))(t); size > 1360 || size < 1300 {
			t.Errorf("the guest takes segments of %d bytes", size)
		}
	}))
}

func TestANodeWhoseSubnetIsAnothersSaysSoAndWaits(t *testing.T) {
	r := rig.New(t)
	// A Node that the cluster has given its subnet comes before one that has chosen its own.
	theirs := r.MustKubectl("get", "node", "node-1", "--output=jsonpath={.spec.podCIDR}")
	r.RestartNode("node-1", "--subnet="+theirs)
	r.RestartNode2("--subnet=" + theirs)
	// The scheduler would not choose such a node.
	g := r.Create("second", "node-2", r.WithSpec("{terminationGracePeriodSeconds: 1, nodeName: node-2}"))
	g.Await("creating", "of the Node node-1")
	r.KubectlWait("wait", "node/node-2", "--for=condition="+string(corev1.NodeNetworkUnavailable))
	r.RestartNode2()
	g.Await("ready", "")
	r.KubectlWait("wait", "node/node-2", "--for=condition="+string(corev1.NodeNetworkUnavailable)+"=false")
	r.KubectlWait("wait", "node/node-1", "--for=condition="+string(corev1.NodeNetworkUnavailable)+"=false")
}

func TestANodeTellsCloudsAndToolsWhatItIs(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	node := testenv.Value(r.Client.CoreV1().Nodes().Get(r.Ctx, "node-1", metav1.GetOptions{}))(t)
	server := testenv.Value(r.Client.Discovery().ServerVersion())(t)
	testenv.Must(t, rig.Same("the Node", fmt.Sprintln(node.Labels[corev1.LabelNodeExcludeBalancers], node.Spec.ProviderID, node.Status.NodeInfo.KubeletVersion),
		fmt.Sprintf("true torpor://node-1 v%s.%s.0-torpor\n", server.Major, server.Minor)))
}
