package bridge

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/test/testenv"
)

func cardOf(n byte) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0, n} }
func addressOf(n byte) netip.Addr    { return netip.AddrFrom4([4]byte{10, 8, 0, n}) }

var me, other, mine, theirs, web = cardOf(2), cardOf(3), addressOf(2), addressOf(3), [2]uint16{4000, 80}

func awaitLink(t *testing.T, tap string) {
	testenv.Eventually(t, func() error {
		if state := testenv.Value(netlink.LinkByName(tap))(t).Attrs().OperState; state != netlink.OperUp {
			return fmt.Errorf("%s is %s", tap, state)
		}
		return nil
	})
}

func frame(to, from net.HardwareAddr, kind uint16, payload []byte) []byte {
	return slices.Concat(to, from, binary.BigEndian.AppendUint16(nil, kind), payload)
}

// datagram builds a UDP packet that has the given MAC where DHCP has the client's hardware address.
func datagram(from, to netip.Addr, ports [2]uint16, clientMAC net.HardwareAddr, edits ...func(header []byte) []byte) []byte {
	header := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, unix.IPPROTO_UDP, 0, 0}, from.AsSlice(), to.AsSlice())
	for _, edit := range edits {
		header = edit(header)
	}
	udp, _ := binary.Append(nil, binary.BigEndian, [4]uint16{ports[0], ports[1], 42})
	whole := slices.Concat(header, udp, make([]byte, 28), clientMAC)
	binary.BigEndian.PutUint16(whole[2:], uint16(len(whole)))
	sum := 0
	for pair := range slices.Chunk(whole[:len(header)], 2) {
		sum += int(binary.BigEndian.Uint16(pair))
	}
	binary.BigEndian.PutUint16(whole[10:], ^uint16(sum+sum>>16))
	return whole
}

// crosses reports whether a frame passes the filter. It sends a marker frame afterwards, which always
// passes, so that it need not wait for a timeout.
func crosses(t *testing.T, send func([]byte) error, receive *os.File, wire, marker []byte) bool {
	testenv.Must(t, errors.Join(send(wire), send(marker), receive.SetReadDeadline(time.Now().Add(testenv.Patience))))
	for buf, crossed := make([]byte, 2048), false; ; {
		got := buf[:testenv.Value(receive.Read(buf))(t)]
		if bytes.Equal(got, marker) {
			return crossed
		}
		crossed = crossed || bytes.Equal(got, wire)
	}
}

func TestAGuestNeitherImpersonatesNorOverhearsANeighbour(t *testing.T) {
	testenv.Isolated(t)
	b := testenv.Value(Open("confined", netip.MustParsePrefix("10.8.0.1/24")))(t)
	everyone, all, none := ethernet.Broadcast, netip.MustParseAddr("255.255.255.255"), netip.IPv4Unspecified()
	testenv.Must(t, errors.Join(b.Plug("guest"), b.Plug("witness"), b.Confine("guest", other, theirs), b.Confine("guest", me, mine)))
	guest, witness := testenv.Tap(t, "guest"), testenv.Tap(t, "witness")
	awaitLink(t, "guest")
	awaitLink(t, "witness")

	ip := func(to, from net.HardwareAddr, payload []byte) []byte { return frame(to, from, unix.ETH_P_IP, payload) }
	ask, serve := [2]uint16{clientPort, serverPort}, [2]uint16{serverPort, clientPort}
	options := func(header []byte) []byte { header[0]++; return append(header, 1, 1, 1, 1) }
	laterFragment := func(header []byte) []byte { header[7] = 9; return header }
	firstFragment := func(header []byte) []byte { header[6] = 0x20; return header }
	forgedSender := claim(t, other, mine.String())
	copy(forgedSender[fromAt:], me)
	for name, c := range map[string]struct {
		wire   []byte
		passes bool
	}{
		"its own traffic":                {ip(other, me, datagram(mine, theirs, web, me)), true},
		"a later fragment":               {ip(other, me, datagram(mine, theirs, serve, me, laterFragment)), true},
		"its own ARP":                    {claim(t, me, mine.String()), true},
		"a probe for a conflict":         {claim(t, me, none.String()), true},
		"a first request":                {ip(everyone, me, datagram(none, all, ask, me)), true},
		"a request from an old address":  {ip(everyone, me, datagram(netip.MustParseAddr("10.1.1.1"), all, ask, me, options)), true},
		"another MAC":                    {ip(everyone, other, datagram(mine, theirs, web, me)), false},
		"another address":                {ip(other, me, datagram(theirs, mine, web, me)), false},
		"another address, as a fragment": {ip(other, me, datagram(theirs, mine, web, me, laterFragment)), false},
		"another address, to port 67":    {ip(other, me, datagram(theirs, mine, ask, me)), false},
		"ARP for another address":        {claim(t, me, theirs.String()), false},
		"ARP for the gateway":            {claim(t, me, "10.8.0.1"), false},
		"ARP for another MAC":            {forgedSender, false},
		"ARP cut short":                  {claim(t, me, theirs.String())[:ipEnd], false},
		"a request for another card":     {ip(everyone, me, datagram(none, all, ask, other)), false},
		"a request in fragments":         {ip(everyone, me, datagram(none, all, ask, me, firstFragment)), false},
		"a request cut short":            {ip(everyone, me, datagram(none, all, ask, other))[:ipEnd+40], false},
		"an offer":                       {ip(everyone, me, datagram(mine, all, serve, other)), false},
		"an offer from another port":     {ip(other, me, datagram(mine, theirs, [2]uint16{4000, clientPort}, other)), false},
		"an offer behind options":        {ip(everyone, me, datagram(mine, all, serve, other, options)), false},
		"IPv6":                           {frame(everyone, me, unix.ETH_P_IPV6, slices.Concat([]byte{0x60, 0, 0, 0, 0, 8, 59, 1}, make([]byte, 40))), false},
		"a VLAN":                         {frame(everyone, me, unix.ETH_P_8021Q, slices.Concat([]byte{0, 5, 8, 0}, datagram(mine, theirs, web, me))), false},
	} {
		send := func(wire []byte) error { _, err := guest.Write(wire); return err }
		if got := crosses(t, send, witness, c.wire, ip(everyone, me, datagram(mine, all, [2]uint16{9, 9}, me))); got != c.passes {
			t.Errorf("sending %s: it passes: %t", name, got)
		}
	}

	towards := testenv.Value(packet.Listen(testenv.Value(net.InterfaceByName("guest"))(t), packet.Raw, 0, nil))(t)
	defer towards.Close()
	for name, c := range map[string]struct {
		wire   []byte
		passes bool
	}{
		"its own traffic":       {ip(me, other, datagram(theirs, mine, web, me)), true},
		"a broadcast":           {claim(t, other, theirs.String()), true},
		"its own offer":         {ip(everyone, gatewayMAC, datagram(b.gateway, all, serve, me)), true},
		"a neighbour's traffic": {ip(other, gatewayMAC, datagram(b.gateway, theirs, web, me)), false},
		"a neighbour's request": {ip(everyone, other, datagram(none, all, ask, other)), false},
		"a request sent to it":  {ip(me, other, datagram(b.gateway, all, ask, other)), false},
		"a neighbour's offer":   {ip(everyone, gatewayMAC, datagram(b.gateway, all, serve, other)), false},
	} {
		send := func(wire []byte) error {
			if _, err := towards.WriteTo(wire, &packet.Addr{HardwareAddr: me}); !errors.Is(err, unix.ENOBUFS) {
				return err
			}
			return nil
		}
		if got := crosses(t, send, guest, c.wire, ip(me, other, datagram(theirs, mine, [2]uint16{9, 9}, me))); got != c.passes {
			t.Errorf("hearing %s: it passes: %t", name, got)
		}
	}
	testenv.Refused(t, b.Confine("guest", gatewayMAC, mine), "no guest can have")
}

func TestABridgeGivesUpAnEarlierSubnet(t *testing.T) {
	testenv.Isolated(t)
	var b *Bridge
	for _, gateway := range []string{"10.5.0.1/24", "10.5.0.1/16", "10.4.0.1/24"} {
		b = testenv.Value(Open("moving", netip.MustParsePrefix(gateway)))(t)
		if held := testenv.Value(netlink.AddrList(b.link, netlink.FAMILY_V4))(t); len(held) != 1 || held[0].IPNet.String() != gateway {
			t.Errorf("%v, want %s", held, gateway)
		}
	}
}
