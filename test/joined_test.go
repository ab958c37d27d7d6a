package test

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
	"github.com/torpor/torpor/test/testenv"
)

// lan is a bridge on node-2 that is not the node's.
type lan struct {
	*rig
	space, files string
	links        *netlink.Handle
}

func (r *rig) newLAN() *lan {
	return &lan{rig: r, space: r.space("node-2"), files: r.scratch(), links: r.links("node-2")}
}

// build gives the bridge a port of its own, whose MAC it borrows.
func (l *lan) build() (unchanged func()) {
	bridge := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "lan0", TxQLen: -1}}
	testenv.Must(l, l.links.LinkAdd(bridge))
	port := netlink.NewVeth(netlink.NewLinkAttrs())
	port.Name, port.PeerName, port.MasterIndex, port.HardwareAddr = "lan1", "lan2", bridge.Index, net.HardwareAddr{0xfa, 0, 0, 0, 0, 1}
	address := testenv.Value(netlink.ParseAddr("10.204.0.1/24"))(l)
	route := &netlink.Route{Dst: testenv.Value(netlink.ParseIPNet("10.204.0.0/24"))(l), Gw: net.ParseIP("10.200.0.12")}
	testenv.Must(l, errors.Join(l.links.LinkAdd(port), l.links.AddrAdd(bridge, address), l.links.LinkSetUp(bridge), netlink.RouteAdd(route)))
	l.Cleanup(func() {
		testenv.Must(l, errors.Join(netlink.RouteDel(route), l.links.LinkDel(port), l.links.LinkDel(bridge)))
	})
	return func() {
		l.Helper()
		testenv.Must(l, same("the bridge's MAC", testenv.Value(l.links.LinkByName("lan0"))(l).Attrs().HardwareAddr.String(), port.HardwareAddr.String()))
	}
}

// serve runs dnsmasq, with ten addresses that end in the given tens.
func (l *lan) serve(tens int) (stop func()) {
	cmd := exec.CommandContext(l.ctx, "nsenter", "--net="+l.space, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--quiet-dhcp",
		"--interface=lan0", "--bind-interfaces", "--dhcp-authoritative", fmt.Sprintf("--dhcp-range=10.204.0.%[1]d0,10.204.0.%[1]d9,1h", tens),
		fmt.Sprint("--dhcp-leasefile=", l.files, "/dnsmasq-", tens))
	cmd.Stdout, cmd.Stderr = l.Output(), l.Output()
	return testenv.Start(l, cmd)
}

// list replaces the lease file as cocoon-net does.
func (l *lan) list(text string) {
	path := filepath.Join(l.files, "leases.json")
	testenv.Must(l, errors.Join(os.WriteFile(path+".new", []byte(text), 0o600), os.Rename(path+".new", path)))
}

func TestGuestsJoinANetworkWithItsOwnDHCP(t *testing.T) {
	r := newRig(t)
	r.publishBase()
	l, on := r.newLAN(), func(network string) func(*corev1.Pod) { return annotated("cocoonset.cocoonstack.io/network", network) }
	flags := []string{"--networks=lan=lan0,home=torpor0", "--address-warning=2s", "--leases-path=" + l.files + "/leases.json", "--cocoon-net-control-socket=" + l.files + "/control.sock"}
	r.reconfigure(flags...)
	// forgetfully restarts the daemon without what it has learned.
	forgetfully := func(more ...string) {
		r.run("torpor-lab", "node", "stop", "node-2")
		testenv.Must(t, os.Remove(filepath.Join(r.dir.StateDir("node-2"), "lent.json")))
		r.run("torpor-lab", append(append([]string{"node", "start", "node-2", "--"}, flags...), more...)...)
	}

	r.create("lost", "node-2", on("wan")).await("failed", `--networks are ["home" "lan"]`)
	home := r.create("home", "node-2", cloneOf(template), on("home"))
	g := r.create("joiner", "node-2", on("lan"), r.withContainer("env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]"))
	seen := r.record(named("joiner"))
	g.await("creating", "the bridge lan0 does not exist")
	unchanged := l.build()
	g.awaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.await("creating", "DHCP lease")

	stop := l.serve(5)
	token, address := g.page(), g.pod.Status.PodIP
	g.wantSh("echo $IP", address)
	child := r.create("child", "node-2", forkOf(g), on("lan"))
	child.wantPage(token)
	r.wantDistinct(g, child)
	if home.wantPage(inTemplate); !strings.HasPrefix(address, "10.204.0.5") || !strings.HasPrefix(child.pod.Status.PodIP, "10.204.0.5") || !strings.HasPrefix(home.pod.Status.PodIP, "10.201.2.") {
		t.Errorf("the addresses are %s, %s and %s", address, child.pod.Status.PodIP, home.pod.Status.PodIP)
	}
	unchanged()
	home.remove()
	child.wantSh("ip address add "+address+"/24 dev eth0; ping -c 1 -W 1 -I "+address+" 10.204.0.1 >/dev/null || echo dropped", "dropped")
	child.remove()

	// Whoever keeps the bridge may drop the ports that are not theirs.
	for _, tap := range r.taps() {
		testenv.Must(t, l.links.LinkSetNoMaster(tap))
	}
	g.wantPage(token)

	// A wake and a restart of the daemon need no server.
	stop()
	g.hibernate()
	r.reconfigure(flags...)
	g.wake()
	g.wantPage(token)

	g.annotate(lab.SleepAnnotation, "1s")
	g.awaitSleep()
	r.forgetNeighbours("node-2")
	g.wantFirstTry(token)
	g.annotate(lab.SleepAnnotation, "")

	mac := g.sh("cat /sys/class/net/eth0/address")
	entry := func(address string, left time.Duration) string {
		return fmt.Sprintf(`[{"mac":%q,"ip":%q,"expiry":%q}]`, mac, address, time.Now().Add(left).UTC().Format(time.RFC3339))
	}
	l.list(entry(address, -time.Minute))
	forgetfully()
	g.await("creating", "DHCP lease")
	l.list(entry(address, time.Hour))
	g.wantPage(token)

	// A file that is wrong gives way to what the server says.
	l.list(entry("10.204.0.200", time.Hour))
	l.serve(7)
	g.until("renumbered", func() bool { return g.isReady() && strings.HasPrefix(g.pod.Status.PodIP, "10.204.0.7") })
	g.wantPage(token)

	// With this as its default, the node serves no DHCP. A lease is given back however late someone listens.
	l.list("null")
	forgetfully("--default-network=lan")
	plain := r.create("plain", "node-2", cloneOf(template))
	if plain.wantPage(inTemplate); !strings.HasPrefix(plain.pod.Status.PodIP, "10.204.0.7") {
		t.Errorf("a pod that names no network has %s", plain.pod.Status.PodIP)
	}
	g.wantPage(token)
	g.remove()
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
		return same("the lease's release", has, true)
	})
	seen.wantNever(r, "failed", isFailed)
}
