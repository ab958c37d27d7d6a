package network_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/internal/network/taptest"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
)

// listenBehind puts the kernel's own TCP behind a tap, in a network namespace of its own.
func listenBehind(t *testing.T, port *os.File, mac net.HardwareAddr, address netip.Addr) net.Listener {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := testenv.Value(netns.Get())(t)
	defer home.Close()
	away := testenv.Value(netns.New())(t)
	defer away.Close()
	defer func() { testenv.Must(t, netns.Set(home)) }()

	nic := testenv.Tap(t, "eth0")
	link := testenv.Value(netlink.LinkByName("eth0"))(t)
	own := testenv.Value(netlink.ParseAddr(address.String() + "/30"))(t)
	testenv.Must(t, errors.Join(netlink.LinkSetHardwareAddr(link, mac), netlink.AddrAdd(link, own), netlink.LinkSetUp(link)))
	for _, ends := range [][2]*os.File{{nic, port}, {port, nic}} {
		go func() { _, _ = io.Copy(struct{ io.Writer }{ends[0]}, struct{ io.Reader }{ends[1]}) }()
	}
	listener := testenv.Value(new(net.ListenConfig).Listen(t.Context(), "tcp4", ":80"))(t)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func TestTheRealNetworkConforms(t *testing.T) {
	testenv.Isolated(t)
	pool := testenv.Value(dhcp.OpenPool(filepath.Join(t.TempDir(), "leases.json"), netip.MustParsePrefix("10.77.0.0/30")))(t)
	n := &network.Networks{Pool: pool, Bridge: testenv.Value(bridge.Open("sleepy", pool.Gateway()))(t)}
	nic := network.NIC{Owner: "sleeper", MAC: net.HardwareAddr{2, 0, 0, 0, 7, 7}}
	address := testenv.Value(n.Reserve(nic, netip.Addr{}))(t)
	port := testenv.Tap(t, testenv.Value(n.Plug(nic, address))(t))
	listener := listenBehind(t, port, nic.MAC, address)
	dial := func(network string, port uint16) net.Conn {
		return testenv.Value((&net.Dialer{Timeout: testenv.Patience}).DialContext(t.Context(), network, netip.AddrPortFrom(address, port).String()))(t)
	}

	taptest.Conformance(t, taptest.Subject{
		Taps: n, NIC: nic, Address: address,
		Tap: func() (another *os.File) {
			testenv.Must(t, testenv.Value(port.SyscallConn())(t).Control(func(fd uintptr) { another = os.NewFile(uintptr(testenv.Value(syscall.Dup(int(fd)))(t)), "tap") }))
			return another
		},
		Send: func() {
			conn := dial("udp", 9)
			defer conn.Close()
			testenv.Value(conn.Write([]byte{0}))(t)
			if _, err := conn.Read([]byte{0}); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Fatal(err)
			}
		},
		Connect: func() (network.Connection, func()) {
			near, far := dial("tcp", 80), testenv.Value(listener.Accept())(t)
			return network.Connection{Peer: netip.MustParseAddrPort(near.LocalAddr().String()), Port: 80}, func() {
				// The connection must still work after all the challenges.
				testenv.Value(near.Write([]byte{0}))(t)
				testenv.Value(far.Read([]byte{0}))(t)
				testenv.Must(t, errors.Join(near.Close(), far.Close()))
			}
		},
	})
}
