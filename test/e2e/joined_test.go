package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/host/unixsock"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// lan is a bridge on node-2 that Torpor does not manage.
type lan struct {
	*rig.Rig
	space, files string
	links        *netlink.Handle
}

func newLAN(r *rig.Rig) *lan {
	return &lan{Rig: r, space: r.NetNS("node-2"), files: r.ScratchDir(), links: r.Links("node-2")}
}

// build creates the bridge with one port, whose MAC the bridge takes. The returned function checks that this MAC has not
// changed.
func (l *lan) build() (unchanged func()) {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "lan0", TxQLen: -1}}
	testenv.Must(l, l.links.LinkAdd(bridge))
	port := netlink.NewVeth(netlink.NewLinkAttrs())
	port.Name = "lan1"
	port.PeerName = "lan2"
	port.MasterIndex = bridge.Index
	port.HardwareAddr = net.HardwareAddr{0xfa, 0, 0, 0, 0, 1}
	address := testenv.Value(netlink.ParseAddr("10.204.0.1/24"))(l)
	route := &netlink.Route{Dst: testenv.Value(netlink.ParseIPNet("10.204.0.0/24"))(l), Gw: net.ParseIP("10.200.0.12")}
	testenv.Must(l, errors.Join(l.links.LinkAdd(port), l.links.AddrAdd(bridge, address), l.links.LinkSetUp(bridge), netlink.RouteAdd(route)))
	// Whoever owns a bridge also routes for it.
	forward := func(setting string) {
		l.Run("nsenter", "--net="+l.space, "sh", "-c", "echo "+setting+" >/proc/sys/net/ipv4/ip_forward")
	}
	forward("1")
	l.Cleanup(func() {
		forward("0")
		testenv.Must(l, errors.Join(netlink.RouteDel(route), l.links.LinkDel(port), l.links.LinkDel(bridge)))
	})
	return func() {
		l.Helper()
		testenv.Must(l, rig.Same("the bridge's MAC", testenv.Value(l.links.LinkByName("lan0"))(l).Attrs().HardwareAddr.String(), port.HardwareAddr.String()))
	}
}

// serve runs dnsmasq with a range of ten addresses. For tens = 5, they end in 50 to 59.
func (l *lan) serve(tens int) (stop func()) {
	cmd := exec.CommandContext(l.Ctx, "nsenter", "--net="+l.space, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--quiet-dhcp",
		"--interface=lan0", "--bind-interfaces", "--dhcp-authoritative", fmt.Sprintf("--dhcp-range=10.204.0.%[1]d0,10.204.0.%[1]d9,1h", tens),
		fmt.Sprint("--dhcp-leasefile=", l.files, "/dnsmasq-", tens))
	cmd.Stdout, cmd.Stderr = l.Output(), l.Output()
	return testenv.Start(l, cmd)
}

// writeLeases replaces the lease file as cocoon-net does.
func (l *lan) writeLeases(text string) {
	path := filepath.Join(l.files, "leases.json")
	testenv.Must(l, errors.Join(os.WriteFile(path+".new", []byte(text), 0o600), os.Rename(path+".new", path)))
}

func TestGuestsJoinANetworkWithItsOwnDHCP(t *testing.T) {
	r := rig.New(t)
	r.PublishTemplate()
	l := newLAN(r)
	on := func(network string) func(*corev1.Pod) {
		return rig.Annotated("cocoonset.cocoonstack.io/network", network)
	}
	flags := []string{"--networks=lan=lan0,home=torpor0", "--address-warning=2s", "--leases-path=" + l.files + "/leases.json", "--cocoon-net-control-socket=" + l.files + "/control.sock"}
	r.RestartNode2(flags...)
	// restartWithoutLeases restarts the daemon without the leases that it has learned from DHCP traffic.
	restartWithoutLeases := func(more ...string) {
		r.Run("torpor-lab", "node", "stop", "node-2")
		testenv.Must(t, os.Remove(filepath.Join(r.Lab.StateDir("node-2"), "lent.json")))
		r.Run("torpor-lab", append(append([]string{"node", "start", "node-2", "--"}, flags...), more...)...)
	}

	r.Create("lost", "node-2", on("wan")).Await("failed", `--networks are ["home" "lan"]`)
	home := r.Create("home", "node-2", rig.CloneOf(rig.Template), on("home"))
	applyPolicy(r, "unenforceable", "{podSelector: {matchLabels: {app: selected}}, policyTypes: [Ingress]}")
	g := r.Create("joiner", "node-2", on("lan"), r.WithContainer("env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]"))
	seen := r.Record(rig.Named("joiner"))
	g.Await("creating", "the bridge lan0 does not exist")
	unchanged := l.build()
	g.AwaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.Await("creating", "DHCP lease")

	selected := r.Create("selected", "node-2", on("lan"), rig.Labelled("app", "selected"))
	selected.Await("creating", "a bridge that the node has only joined")
	selected.Remove()

	stop := l.serve(5)
	token, address := g.Page(), g.Pod.Status.PodIP
	g.WantSh("echo $IP", address)
	child := r.Create("child", "node-2", rig.ForkOf(g), on("lan"))
	child.WantPage(token)
	r.WantDistinct(g, child)
	home.WantPage(rig.TemplatePage)
	if !strings.HasPrefix(address, "10.204.0.5") || !strings.HasPrefix(child.Pod.Status.PodIP, "10.204.0.5") || !strings.HasPrefix(home.Pod.Status.PodIP, "10.201.2.") {
		t.Errorf("the addresses are %s, %s and %s", address, child.Pod.Status.PodIP, home.Pod.Status.PodIP)
	}
	unchanged()
	home.Remove()
	child.WantSh("ip address add "+address+"/24 dev eth0; ping -c 1 -W 1 -I "+address+" 10.204.0.1 >/dev/null || echo dropped", "dropped")
	child.Remove()

	// The bridge's owner may detach taps that it does not know. The node attaches them again.
	for _, tap := range r.Node2Taps() {
		testenv.Must(t, l.links.LinkSetNoMaster(tap))
	}
	g.WantPage(token)

	// A wake and a restart of the daemon work without the DHCP server.
	stop()
	g.Hibernate()
	r.RestartNode2(flags...)
	g.Wake()
	g.WantPage(token)

	g.Annotate(lab.SleepAnnotation, "1s")
	g.AwaitSleep()
	r.FlushARP("node-2")
	g.WantFirstTry(token)
	g.Annotate(lab.SleepAnnotation, "")

	mac := g.Sh("cat /sys/class/net/eth0/address")
	entry := func(address string, left time.Duration) string {
		return fmt.Sprintf(`[{"mac":%q,"ip":%q,"expiry":%q}]`, mac, address, time.Now().Add(left).UTC().Format(time.RFC3339))
	}
	l.writeLeases(entry(address, -time.Minute))
	restartWithoutLeases()
	g.Await("creating", "DHCP lease")
	l.writeLeases(entry(address, time.Hour))
	g.WantPage(token)

	// The DHCP server's answer overrides a lease file that is wrong.
	l.writeLeases(entry("10.204.0.200", time.Hour))
	l.serve(7)
	g.Until("renumbered", func() bool { return g.IsReady() && strings.HasPrefix(g.Pod.Status.PodIP, "10.204.0.7") })
	g.WantPage(token)

	// With this default network, the node serves no DHCP. It retries a lease's release until the control socket exists.
	l.writeLeases("null")
	restartWithoutLeases("--default-network=lan")
	plain := r.Create("plain", "node-2", rig.CloneOf(rig.Template))
	plain.WantPage(rig.TemplatePage)
	if !strings.HasPrefix(plain.Pod.Status.PodIP, "10.204.0.7") {
		t.Errorf("a pod that names no network has %s", plain.Pod.Status.PodIP)
	}
	g.WantPage(token)
	g.Remove()
	var released sync.Map
	listener := testenv.Value(unixsock.Listen(filepath.Join(l.files, "control.sock")))(t)
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
			released.Store(request.Method+" "+request.URL.Path, true)
			w.WriteHeader(http.StatusNoContent)
		}))
	}()
	testenv.Eventually(t, func() error {
		_, has := released.Load("DELETE /v1/leases/" + mac)
		return rig.Same("the lease's release", has, true)
	})
	seen.WantNever(r, "failed", rig.IsFailed)
}
