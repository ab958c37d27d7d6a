package bridge

import (
	"bytes"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/mdlayher/arp"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/test/testenv"
)

// The kernel runs the tap's filter, and the daemon reads copies of the frames that it is given.
func FuzzAFrameIsReadSafelyAndPassesOnlyAsItsGuests(f *testing.F) {
	mac, address := net.HardwareAddr{2, 0, 0, 0, 0, 1}, netip.MustParseAddr("10.9.0.2")
	tcp := challenge(Connection{netip.AddrPortFrom(address, 80), 5000}, mac, gatewayMAC, netip.MustParseAddr("10.9.0.1"))
	udp, options := slices.Concat(tcp, make([]byte, 300)), slices.Clone(tcp)
	udp[ipProtocolAt], options[payloadAt] = unix.IPPROTO_UDP, 0x4f
	for _, seed := range [][]byte{tcp, udp, options, tcp[:ipEnd], testenv.Value(arpFrame(arp.OperationReply, mac, address, gatewayMAC, address))(f), nil} {
		f.Add(seed)
	}
	// The library's machine lacks the kernel's extension for VLAN tags, so no frame has one here.
	filter := slices.Clone(maySend(mac, address))
	for n, step := range filter {
		if step == (bpf.LoadExtension{Num: bpf.ExtVLANTagPresent}) {
			filter[n] = bpf.LoadConstant{}
		}
	}
	machine := testenv.Value(bpf.NewVM(filter))(f)
	f.Fuzz(func(t *testing.T, frame []byte) {
		h := parseHeaders(frame, mac)
		_, message, isARP := parseARP(frame)
		if h.String() == "" || h.flags != 0 && h.protocol != unix.IPPROTO_TCP {
			t.Errorf("it is read as %+v", h)
		}
		if verdict := testenv.Value(machine.Run(frame))(t); uint32(verdict) == drop[0].(bpf.RetConstant).Val {
			return
		}
		from := message.SenderIP
		if frame[typeAt+1] == 0 {
			from = netip.AddrFrom4([4]byte(frame[ipFromAt:]))
		} else if !isARP {
			t.Fatalf("%x passes, and is neither IPv4 nor ARP", frame)
		}
		asksForLease := !isARP && h.protocol == unix.IPPROTO_UDP && (h.Peer.Port() == serverPort || h.inbound && h.Port == serverPort)
		if !bytes.Equal(frame[fromAt:typeAt], mac) || from != address && !asksForLease && (!isARP || !from.IsUnspecified()) {
			t.Errorf("%x passes, and is from %s", frame, from)
		}
	})
}
