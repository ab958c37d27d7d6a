package network

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/mdlayher/arp"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }

// client is a real DHCP client. It runs from the Debian system, with its files in /run/setup.
type client struct {
	files map[string]string
	line  string
	// renew is the signal that forces a renewal, for a client that ignores the server's renewal time.
	renew   syscall.Signal
	release func(*host)
	// slow is how long the client checks an address for conflicts. It must not be made to renew before
	// that.
	slow time.Duration
}

const renewAfter = 3 * time.Second

const applyLease = `#!/bin/sh
case ${reason:-$1} in
BOUND | REBOOT | RENEW | REBIND | bound | renew)
	# dhclient leaves the check for a conflict to its script.
	[ "$reason" = BOUND ] && ! busybox arping -q -D -c 1 -w 1 -I eth0 $new_ip_address && exit 2
	ip address replace ${new_ip_address:-$ip}/29 dev eth0 ;;
EXPIRE | RELEASE | STOP | deconfig) ip address flush dev eth0 ;;
esac
`

var clients = map[string]client{
	"udhcpc": {
		files: map[string]string{"script": applyLease},
		line:  "busybox udhcpc -f -i eth0 -s /run/setup/script -T 1 -A 1 -a200",
		renew: syscall.SIGUSR1, release: func(h *host) { h.signal(syscall.SIGUSR2) },
	},
	"dhclient": {
		files: map[string]string{"script": applyLease, "conf": "retry 1; initial-interval 1; backoff-cutoff 2;"},
		line:  "dhclient -d --decline-wait-time 1 -cf /run/setup/conf -sf /run/setup/script -lf /run/setup/leases -pf /run/setup/pid eth0",
		release: func(h *host) {
			h.start("dhclient -r -cf /run/setup/conf -sf /run/setup/script -lf /run/setup/leases -pf /run/setup/pid eth0")
		},
	},
	"systemd-networkd": {
		files:   map[string]string{"eth0.network": "[Match]\nName=eth0\n[Network]\nDHCP=ipv4\nLinkLocalAddressing=no\n[DHCPv4]\nSendDecline=yes\n"},
		line:    "/lib/systemd/systemd-networkd",
		release: func(h *host) { h.signal(syscall.SIGTERM) },
		slow:    7 * time.Second,
	},
}

// host stands in for a guest. It is a network namespace whose frames the test relays to a tap of the
// bridge.
type host struct {
	*testing.T
	setup, space string
	process      *os.Process
	links        *netlink.Handle
	// deaf drops the requests that are unicast to the server.
	deaf     atomic.Bool
	released atomic.Bool
	// inUse is an address for which another host answers.
	inUse atomic.Pointer[netip.Addr]

	mu   sync.Mutex
	seen []string
}

func newHost(t *testing.T, name string, mac net.HardwareAddr, tap string) *host {
	h := &host{T: t, setup: t.TempDir(), space: filepath.Join(t.TempDir(), "net")}
	testenv.Must(t, errors.Join(os.Chmod(h.setup, 0o755), os.WriteFile(h.space, nil, 0o600), exec.CommandContext(t.Context(), "unshare", "--net="+h.space, "true").Run()))
	t.Cleanup(func() { _ = syscall.Unmount(h.space, syscall.MNT_DETACH) })
	space := testenv.Value(netns.GetFromPath(h.space))(t)
	h.links = testenv.Value(netlink.NewHandleAt(space, 0))(t)

	port, nic := testenv.Tap(t, tap), testenv.Tap(t, name)
	testenv.Must(t, netlink.LinkSetNsFd(testenv.Value(netlink.LinkByName(name))(t), int(space)))
	link := testenv.Value(h.links.LinkByName(name))(t)
	testenv.Must(t, errors.Join(h.links.LinkSetName(link, "eth0"), h.links.LinkSetHardwareAddr(link, mac), h.links.LinkSetUp(link)))
	go h.relay(nic, port)
	go h.relay(port, nic)
	return h
}

func (h *host) relay(from, to *os.File) {
	const payloadAt, ipTo, udpTo, dhcpAt = 14, 30, 37, 42
	for buf := make([]byte, 2048); ; {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		var asked arp.Packet
		if inUse := h.inUse.Load(); inUse != nil && asked.UnmarshalBinary(buf[payloadAt:n]) == nil && asked.Operation == arp.OperationRequest && asked.TargetIP == *inUse {
			owner := net.HardwareAddr{2, 0, 0, 0, 9, 9}
			reply, _ := arp.NewPacket(arp.OperationReply, owner, *inUse, asked.SenderHardwareAddr, asked.SenderIP)
			payload, _ := reply.MarshalBinary()
			_, _ = from.Write(slices.Concat(asked.SenderHardwareAddr, owner, buf[payloadAt-2:payloadAt], payload))
		}
		if message, err := dhcpv4.FromBytes(buf[min(n, dhcpAt):n]); err == nil && (buf[udpTo] == 67 || buf[udpTo] == 68) {
			what := message.MessageType().String()
			if what == "REQUEST" && !message.ClientIPAddr.IsUnspecified() {
				what = map[bool]string{true: "REBIND", false: "RENEW"}[net.IPv4bcast.Equal(buf[ipTo:ipTo+4])]
			}
			if what == "RENEW" && h.deaf.Load() {
				continue
			}
			h.mu.Lock()
			h.seen = append(h.seen, what)
			h.mu.Unlock()
		}
		_, _ = to.Write(buf[:n])
	}
}

func (h *host) start(line string) {
	// A read-only /sys tells systemd-networkd not to wait for udev. It also needs a machine id before
	// it asks for a lease.
	const enter = `root=$0; mount --bind -o ro "$root" "$root" && mount -t proc proc "$root/proc" && mount -t sysfs -o ro sysfs "$root/sys" &&
		mount --rbind /dev "$root/dev" && mount -t tmpfs run "$root/run" && mkdir -p "$root/run/setup" "$root/run/systemd/network" &&
		mount --bind "$1" "$root/run/setup" && mount --bind "$1" "$root/run/systemd/network" &&
		echo 0123456789abcdef0123456789abcdef >"$1/machine-id" && mount --bind "$1/machine-id" "$root/etc/machine-id" && exec chroot "$root" $2`
	cmd := exec.CommandContext(h.Context(), "nsenter", "--net="+h.space, "unshare", "--mount", "--uts", "sh", "-c", enter, testenv.Debian(h).Root(), h.setup, line)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = h.Output(), h.Output(), time.Second
	testenv.Start(h, cmd)
	h.process = cmd.Process
}

func (h *host) signal(signal syscall.Signal) { testenv.Must(h, h.process.Signal(signal)) }

// await waits for a sequence of consecutive messages, and discards everything up to its end.
func (h *host) await(messages string) {
	h.Helper()
	testenv.Eventually(h, func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		_, rest, found := strings.Cut(strings.Join(h.seen, " "), messages)
		if !found {
			return fmt.Errorf("saw %q, want %s", h.seen, messages)
		}
		h.seen = strings.Fields(rest)
		return nil
	})
}

func (h *host) awaitAddress(want netip.Addr) {
	h.Helper()
	testenv.Eventually(h, func() error {
		held, err := h.links.AddrList(nil, netlink.FAMILY_V4)
		if err != nil || len(held) != 1 || held[0].IPNet.String() != want.String()+"/29" {
			return errors.Join(fmt.Errorf("the guest has %v, want %s", held, want), err)
		}
		return nil
	})
}

func TestRealClientsGoThroughEveryStateOfALease(t *testing.T) {
	testenv.Debian(t)
	for n, name := range slices.Sorted(maps.Keys(clients)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			throughEveryState(t, n, clients[name])
		})
	}
}

func throughEveryState(t *testing.T, n int, c client) {
	link, id, mac := fmt.Sprint("bridge", n), fmt.Sprint("guest", n), net.HardwareAddr{2, 0, 0, 0, 1, byte(n)}
	network, nic := &Networks{}, NIC{Owner: id, MAC: mac}
	network.Pool = testenv.Value(dhcp.OpenPool(filepath.Join(t.TempDir(), "leases.json"), netip.MustParsePrefix(fmt.Sprintf("10.9.%d.0/29", n))))(t)
	network.Bridge = testenv.Value(bridge.Open(link, network.Pool.Gateway()))(t)
	server := testenv.Value(dhcp.Listen(link, network.Pool, nil))(t)
	go func() { _ = server.Run(t.Context(), slog.New(slog.DiscardHandler)) }()
	reserve := func(prefer netip.Addr) netip.Addr {
		address := testenv.Value(network.Reserve(nic, prefer))(t)
		testenv.Must(t, network.Advise(nic, dhcp.Advice{Hostname: id, Search: []string{"team.svc.cluster.local"}, Renew: renewAfter + c.slow}))
		testenv.Value(network.Plug(nic, address))(t)
		return address
	}
	gateway := &netlink.Route{Type: syscall.RTN_UNREACHABLE, Dst: &net.IPNet{IP: network.Pool.Gateway().Addr().AsSlice(), Mask: net.CIDRMask(32, 32)}}

	var others []netip.Addr
	for other := range 5 {
		others = append(others, testenv.Value(network.Pool.Reserve(fmt.Sprint(other), net.HardwareAddr{2, 0, 0, 0, 2, byte(other)}, netip.Addr{}))(t))
	}
	if _, err := network.Reserve(nic, netip.Addr{}); !errors.Is(err, dhcp.ErrExhausted) {
		t.Fatalf("in a full pool: %v", err)
	}
	h := newHost(t, id, mac, testenv.Value(network.Plug(nic, others[0]))(t))
	for name, content := range c.files {
		testenv.Must(t, os.WriteFile(filepath.Join(h.setup, name), []byte(content), 0o755))
	}
	h.start(c.line)
	h.await("DISCOVER DISCOVER")

	h.inUse.Store(&others[0])
	testenv.Must(t, errors.Join(network.Release("0"), network.Release("1")))
	reserve(others[0])
	h.await("ACK DECLINE")
	testenv.Eventually(t, func() error {
		if now := reserve(netip.Addr{}); now != others[1] {
			return fmt.Errorf("after a decline the VM has %s", now)
		}
		return nil
	})
	h.awaitAddress(others[1])

	if udhcpc := h.process; c.renew != 0 {
		go func() {
			for ticks := time.Tick(renewAfter); t.Context().Err() == nil && !h.released.Load(); <-ticks {
				_ = udhcpc.Signal(c.renew)
			}
		}()
	}
	h.await("RENEW ACK")
	h.deaf.Store(true)
	if c.renew != 0 {
		// Add a route, because udhcpc broadcasts at once when it cannot reach the server.
		testenv.Must(t, h.links.RouteAdd(gateway))
	}
	h.await("REBIND ACK")

	testenv.Must(t, errors.Join(network.Release(id), network.Release("2")))
	moved := reserve(others[2])
	h.await("REBIND NAK")
	h.awaitAddress(moved)

	h.deaf.Store(false)
	if c.renew != 0 {
		testenv.Must(t, h.links.RouteDel(gateway))
	}
	h.await("RENEW ACK")
	h.released.Store(true)
	c.release(h)
	h.await("RELEASE")
	if kept, _ := network.Pool.Lookup(mac); kept != moved {
		t.Errorf("after a release the VM has %s, not %s", kept, moved)
	}
}
