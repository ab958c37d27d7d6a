package network_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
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

// kernelGuest is the kernel's own TCP behind a tap, in a network namespace of its own.
type kernelGuest struct {
	*testing.T
	networks *network.Networks
	nic      network.NIC
	address  netip.Addr
	port     *os.File
	listener net.Listener
	// No frame passes in either direction while wire is locked.
	wire sync.Mutex
}

func newKernelGuest(t *testing.T, name, subnet string) *kernelGuest {
	testenv.Isolated(t)
	pool := testenv.Value(dhcp.OpenPool(filepath.Join(t.TempDir(), "leases.json"), netip.MustParsePrefix(subnet)))(t)
	n := &network.Networks{Pool: pool, Bridge: testenv.Value(bridge.Open(name, pool.Gateway()))(t)}
	g := &kernelGuest{T: t, networks: n, nic: network.NIC{Owner: name, MAC: net.HardwareAddr{2, 0, 0, 0, 7, 7}}}
	g.address = testenv.Value(n.Reserve(g.nic, netip.Addr{}))(t)
	g.port = testenv.Tap(t, testenv.Value(n.Plug(g.nic, g.address))(t))

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home := testenv.Value(netns.Get())(t)
	defer home.Close()
	away := testenv.Value(netns.New())(t)
	defer away.Close()
	defer func() { testenv.Must(t, netns.Set(home)) }()

	nic := testenv.Tap(t, "eth0")
	link := testenv.Value(netlink.LinkByName("eth0"))(t)
	own := testenv.Value(netlink.ParseAddr(g.address.String() + "/30"))(t)
	testenv.Must(t, errors.Join(netlink.LinkSetHardwareAddr(link, g.nic.MAC), netlink.AddrAdd(link, own), netlink.LinkSetUp(link)))
	go g.carry(nic, g.port)
	go g.carry(g.port, nic)
	g.listener = testenv.Value(new(net.ListenConfig).Listen(t.Context(), "tcp4", ":80"))(t)
	t.Cleanup(func() { _ = g.listener.Close() })
	return g
}

func (g *kernelGuest) carry(from, to *os.File) {
	for frame := make([]byte, 1<<16); ; {
		n, err := from.Read(frame)
		if err != nil {
			return
		}
		g.wire.Lock()
		_, _ = to.Write(frame[:n]) // The other end may be closed.
		g.wire.Unlock()
	}
}

func (g *kernelGuest) dial(protocol string, port uint16) net.Conn {
	return testenv.Value((&net.Dialer{Timeout: testenv.Patience}).DialContext(g.Context(), protocol, netip.AddrPortFrom(g.address, port).String()))(g)
}

func (g *kernelGuest) connect() (c network.Connection, near, far net.Conn) {
	near, far = g.dial("tcp", 80), testenv.Value(g.listener.Accept())(g)
	return network.Connection{Peer: netip.MustParseAddrPort(near.LocalAddr().String()), Port: 80}, near, far
}

// When both ends close at once, both stay in TIME-WAIT, and neither answers a challenge with a reset.
func TestAConnectionThatClosedUnobservedIsForgottenWithoutAReset(t *testing.T) {
	g := newKernelGuest(t, "closing", "10.77.0.4/30")
	testenv.Must(t, g.networks.Bridge.Masquerade(nil))
	ended, near, far := g.connect()
	g.wire.Lock()
	testenv.Must(t, errors.Join(near.Close(), far.Close()))
	g.wire.Unlock()
	// A client that has finished sending still waits for the reply. The wire keeps the order of frames.
	halfOpen, near, far := g.connect()
	defer far.Close()
	testenv.Must(t, near.Close())
	testenv.Value(io.ReadAll(far))(t)

	g.wire.Lock()
	defer g.wire.Unlock()
	activity := testenv.Value(g.networks.Observe(g.nic, g.address, []network.Connection{halfOpen, ended}))(t)
	defer activity.Close()
	testenv.Eventually(t, func() error {
		activity.Challenge()
		if open := activity.Connections(); !slices.Equal(open, []network.Connection{halfOpen}) {
			return fmt.Errorf("the connections are %v, and only %v is open", open, halfOpen)
		}
		return nil
	})
}

func TestTheRealNetworkConforms(t *testing.T) {
	g := newKernelGuest(t, "sleepy", "10.77.0.0/30")
	taptest.Conformance(t, taptest.Subject{
		Taps: g.networks, NIC: g.nic, Address: g.address,
		Tap: func() (another *os.File) {
			testenv.Must(t, testenv.Value(g.port.SyscallConn())(t).Control(func(fd uintptr) { another = os.NewFile(uintptr(testenv.Value(syscall.Dup(int(fd)))(t)), "tap") }))
			return another
		},
		Send: func() {
			conn := g.dial("udp", 9)
			defer conn.Close()
			testenv.Value(conn.Write([]byte{0}))(t)
			if _, err := conn.Read([]byte{0}); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Fatal(err)
			}
		},
		Connect: func() (network.Connection, func()) {
			c, near, far := g.connect()
			return c, func() {
				// The connection must still work after all the challenges.
				testenv.Value(near.Write([]byte{0}))(t)
				testenv.Value(far.Read([]byte{0}))(t)
				testenv.Must(t, errors.Join(near.Close(), far.Close()))
			}
		},
	})
}
