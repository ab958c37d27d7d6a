package firewall

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/internal/sysctl"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// standIn takes the place of the link-local network.
var standIn = netip.MustParsePrefix("10.99.0.0/24")

// machine is a network namespace. Its link leads to the host, which has the first address of its subnet.
type machine struct {
	*testing.T
	space   netns.NsHandle
	address netip.Addr
	mac     net.HardwareAddr
}

func (m machine) run(do func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := testenv.Value(netns.Get())(m)
	defer home.Close()
	testenv.Must(m, netns.Set(m.space))
	defer func() { testenv.Must(m, netns.Set(home)) }()
	do()
}

// attach makes a machine with the address 10.N.0.2. It is on the named bridge, or else on a link of its own.
func attach(t *testing.T, n int, bridge string) machine {
	m := machine{T: t, space: testenv.Value(netns.Get())(t), address: netip.AddrFrom4([4]byte{10, byte(n), 0, 2})}
	m.run(func() { m.space = testenv.Value(netns.New())(t) })
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = fmt.Sprint("link", n), "eth0", netlink.NsFd(m.space)
	testenv.Must(t, netlink.LinkAdd(veth))
	t.Cleanup(func() { testenv.Must(t, errors.Join(netlink.LinkDel(veth), m.space.Close())) })
	address := func(last int) *netlink.Addr {
		return testenv.Value(netlink.ParseAddr(fmt.Sprintf("10.%d.0.%d/24", n, last)))(t)
	}
	if bridge == "" {
		testenv.Must(t, netlink.AddrAdd(veth, address(1)))
	} else {
		testenv.Must(t, netlink.LinkSetMaster(veth, testenv.Value(netlink.LinkByName(bridge))(t)))
	}
	testenv.Must(t, netlink.LinkSetUp(veth))
	m.run(func() {
		link := testenv.Value(netlink.LinkByName("eth0"))(t)
		m.mac = link.Attrs().HardwareAddr
		testenv.Must(t, errors.Join(netlink.AddrAdd(link, address(2)), netlink.LinkSetUp(link), netlink.RouteAdd(&netlink.Route{Gw: address(1).IP})))
	})
	return m
}

func (m machine) listen(port uint16) (conn *net.UDPConn) {
	m.run(func() { conn = testenv.Value(net.ListenUDP("udp4", &net.UDPAddr{Port: int(port)}))(m) })
	return conn
}

// want checks whether a datagram for an address arrives at a port of another machine, and whether the reply comes back.
// A datagram crosses virtual links within the call that sends it, so one that must not arrive needs no long wait.
func (m machine) want(arrives bool, address string, at machine, port uint16, mark ...int) {
	m.Helper()
	server, client := at.listen(port), m.listen(0)
	defer server.Close()
	defer client.Close()
	for _, value := range mark {
		testenv.Must(m, testenv.Value(syscall.Conn(client).SyscallConn())(m).Control(func(fd uintptr) {
			testenv.Must(m, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, value))
		}))
	}
	exchange := func() error {
		deadline := time.Now().Add(100 * time.Millisecond)
		testenv.Must(m, errors.Join(server.SetDeadline(deadline), client.SetDeadline(deadline)))
		if _, err := client.WriteToUDPAddrPort([]byte{1}, netip.MustParseAddrPort(address)); err != nil {
			return err
		}
		_, from, err := server.ReadFromUDPAddrPort([]byte{0})
		if err != nil || !arrives {
			return err
		}
		if _, err := server.WriteToUDPAddrPort([]byte{2}, from); err != nil {
			return err
		}
		_, err = client.Read([]byte{0})
		return err
	}
	if arrives {
		testenv.Eventually(m, exchange)
	} else if exchange() == nil {
		m.Errorf("%s reaches %s", m.address, address)
	}
}

func nftCommand(t *testing.T, line string) string {
	said, err := exec.CommandContext(t.Context(), "nft", line).CombinedOutput()
	if err != nil {
		t.Fatalf("nft %s: %v\n%s", line, err, said)
	}
	return string(said)
}

func openBridge(t *testing.T, name, gateway string) {
	testenv.Value(bridge.Open(name, netip.MustParsePrefix(gateway)))(t)
	t.Cleanup(func() { testenv.Must(t, bridge.Unplug(name)) })
}

func TestAGuestReachesOnlyWhatIsOpenAndTheHostRoutesOnlyForGuests(t *testing.T) {
	testenv.Tools(t)
	testenv.Must(t, sysctl.Set("ip_forward", "0"))
	openBridge(t, "guests", "10.1.0.1/24")
	openBridge(t, "joined", "10.2.0.1/24")
	host := machine{T: t, space: testenv.Value(netns.Get())(t)}
	guest, joiner, office, backend, metadata := attach(t, 1, "guests"), attach(t, 2, "joined"), attach(t, 3, ""), attach(t, 4, ""), attach(t, 99, "")
	config := Config{Name: "test", Bridge: "guests", Closed: standIn, Open: []destination.Range{
		destination.One(netip.MustParseAddr("10.3.0.1"), 5432), destination.One(metadata.address, 53),
	}}
	f := New(config)
	testenv.Must(t, f.Ensure())
	joiner.want(true, "10.2.0.1:9091", host, 9091)
	f.Join("joiner", joiner.mac)
	testenv.Must(t, f.Ensure())
	// These stand for kube-proxy's rules: Services that lead to the host and to a guest, and a NodePort.
	const services = `table ip services {
		chain arriving { type nat hook prerouting priority -100; ip daddr 10.50.0.1 dnat to 10.3.0.1; udp dport 30000 dnat to 10.4.0.2; }
		chain local { type nat hook output priority -100; ip daddr 10.3.0.50 dnat to 10.1.0.2; }; }`
	check := func() {
		t.Helper()
		nftCommand(t, services)
		guest.want(true, "10.1.0.1:67", host, 67)
		guest.want(true, "10.3.0.1:5432", host, 5432)
		guest.want(true, "10.50.0.1:6443", host, 6443)
		guest.want(true, "10.3.0.2:80", office, 80)
		guest.want(true, "10.99.0.2:53", metadata, 53)
		for _, closed := range []string{"10.1.0.1:9091", "10.3.0.1:9091", "10.1.0.255:9091"} {
			guest.want(false, closed, host, 9091)
		}
		guest.want(false, "10.1.0.1:5432", host, 5432)
		guest.want(false, "10.99.0.2:80", metadata, 80)
		joiner.want(true, "10.2.0.1:53", host, 53)
		joiner.want(false, "10.2.0.1:9091", host, 9091)

		host.want(true, "10.1.0.2:80", guest, 80)
		host.want(true, "10.3.0.50:80", guest, 80)
		host.want(true, "10.3.0.2:80", office, 80, destination.FetchMark)
		host.want(false, "10.3.0.50:80", guest, 80, destination.FetchMark)
		office.want(true, "10.3.0.1:9091", host, 9091)
		office.want(true, "10.1.0.2:80", guest, 80)
		office.want(true, "10.3.0.1:30000", backend, 30000)
		office.want(false, "10.4.0.2:80", backend, 80)
	}
	check()
	f.Close()
	nftCommand(t, "flush ruleset")
	check()

	// The host is no router even once the owned table has gone.
	f = New(config)
	testenv.Must(t, f.Ensure())
	testenv.Must(t, f.table.Discard())
	office.want(false, "10.4.0.2:80", backend, 80)

	// Someone else makes the host a router. The next daemon stays out of the way, and still closes what is closed.
	testenv.Must(t, sysctl.Set("ip_forward", "1"))
	f = New(config)
	defer f.Close()
	f.Join("joiner", joiner.mac)
	testenv.Must(t, f.Ensure())
	office.want(true, "10.4.0.2:80", backend, 80)
	joiner.want(true, "10.4.0.2:80", backend, 80)
	joiner.want(false, "10.99.0.2:80", metadata, 80)
	if tables := nftCommand(t, "list tables"); strings.Count(tables, "torpor-host-test") != 1 {
		t.Errorf("the tables are:\n%s", tables)
	}
}

func TestTheRulesThatAnotherBridgeHasLeftCutOffNoGuest(t *testing.T) {
	testenv.Tools(t)
	testenv.Must(t, sysctl.Set("ip_forward", "0"))
	openBridge(t, "earlier", "10.11.0.1/24")
	openBridge(t, "present", "10.12.0.1/24")
	guest, office, backend := attach(t, 12, "present"), attach(t, 13, ""), attach(t, 14, "")
	for _, name := range []string{"earlier", "present"} {
		f := New(Config{Name: name, Bridge: name})
		testenv.Must(t, f.Ensure())
		t.Cleanup(func() { testenv.Must(t, errors.Join(f.table.Discard(), f.copyRoutingRules(nil))) })
	}
	guest.want(true, "10.13.0.2:80", office, 80)
	office.want(true, "10.12.0.2:80", guest, 80)
	office.want(false, "10.14.0.2:80", backend, 80)
}

func TestTheLinkLocalNetworkIsClosedByDefault(t *testing.T) {
	testenv.Tools(t)
	openBridge(t, "plain", "10.7.0.1/24")
	f := New(Config{Name: "plain", Bridge: "plain"})
	defer f.Close()
	testenv.Must(t, f.Ensure())
	if rules := nftCommand(t, "list table ip "+f.table.Table.Name); !strings.Contains(rules, "ip daddr 169.254.0.0/16 jump closed") {
		t.Errorf("the rules are:\n%s", rules)
	}
}
