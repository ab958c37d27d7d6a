package bridge

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// NoiseMark is the socket mark of packets that the host sends only to check on a guest, such as
// probes. It avoids the bits that kube-proxy and the common CNI plugins use.
const NoiseMark = 0x74

var (
	tcpFlags = bpf.LoadIndirect{Off: tcpFlagsAt, Size: 1}

	// wantsReply keeps the packets that a guest is expected to answer. It skips probes, DHCP replies
	// and TCP resets.
	wantsReply = unicast(all(
		ifNoise(skip),
		laterFragment(keep),
		when(carries(unix.IPPROTO_UDP), when(port(udpToAt, clientPort), skip)),
		when(carries(unix.IPPROTO_TCP), whenAny(tcpFlags, rst, skip)),
		keep))

	// guestInitiated keeps the packets that a guest sends on its own initiative. Anything else either
	// answers a probe, or answers a packet that has already been counted.
	guestInitiated = unicast(all(
		laterFragment(keep),
		when(carries(unix.IPPROTO_UDP), when(port(udpToAt, serverPort), skip)),
		when(carries(unix.IPPROTO_TCP), whenAny(tcpFlags, ack|rst, skip)),
		when(carries(unix.IPPROTO_ICMP), all(when(test{{bpf.LoadIndirect{Off: icmpTypeAt, Size: 1}, echoRequest}}, keep), skip)),
		keep))

	// opensOrEnds keeps the packets that open or close a TCP connection. It skips a peer's FIN,
	// because that peer may still wait for the guest's reply, unless the peer is a probe.
	opensOrEnds = unicast(all(
		laterFragment(skip),
		when(carries(unix.IPPROTO_TCP), all(
			whenAny(tcpFlags, rst, keep),
			whenAny(tcpFlags, fin, all(ifNoise(keep), when(toGuest, skip), keep)),
			whenAny(tcpFlags, syn, whenAny(tcpFlags, ack, keep)))),
		skip))
)

// ifNoise runs then on packets with NoiseMark.
func ifNoise(then program) program {
	return all(when(test{{bpf.LoadExtension{Num: bpf.ExtMark}, NoiseMark}}, then), when(test{{bpf.LoadExtension{Num: bpf.ExtMark}, NoiseMark | PolicyMark}}, then))
}

// unicast runs then on unicast IPv4 frames, and skips all others.
func unicast(then program) program {
	return all(whenAny(bpf.LoadAbsolute{Off: toAt, Size: 1}, 1, skip), when(is(typeAt, 2, unix.ETH_P_IP), then), skip)
}

// laterFragment runs then on IP fragments other than the first. For other packets, it loads the length
// of the IP header into the index register.
func laterFragment(then program) program {
	return all(whenAny(bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, fragmentOffset, then), program{bpf.LoadMemShift{Off: payloadAt}})
}

func carries(protocol uint32) test { return is(ipProtocolAt, 1, protocol) }

// Connection is a TCP connection of a guest.
type Connection struct {
	Peer netip.AddrPort `json:"peer"`
	// Port is the guest's own port.
	Port uint16 `json:"port"`
}

// packetInfo summarises the headers of an IPv4 frame. Ports and flags are zero if the packet has none.
type packetInfo struct {
	Connection
	protocol, flags byte
	inbound         bool
}

func parseHeaders(frame []byte, guest net.HardwareAddr) (h packetInfo) {
	if len(frame) < ipEnd {
		return h
	}
	from, to := netip.AddrFrom4([4]byte(frame[ipFromAt:])), netip.AddrFrom4([4]byte(frame[ipToAt:]))
	var fromPort, toPort uint16
	h.protocol, h.inbound = frame[ipProtocolAt], bytes.Equal(frame[toAt:fromAt], guest)
	rest := frame[min(len(frame), 4*int(frame[payloadAt]&0xf)):]
	first := binary.BigEndian.Uint16(frame[ipFragmentAt:])&fragmentOffset == 0
	isTCP := h.protocol == unix.IPPROTO_TCP
	hasPorts := isTCP && len(rest) >= tcpEnd || h.protocol == unix.IPPROTO_UDP && len(rest) >= udpEnd
	if first && hasPorts {
		fromPort = binary.BigEndian.Uint16(rest[udpFromAt:])
		toPort = binary.BigEndian.Uint16(rest[udpToAt:])
		if isTCP {
			h.flags = rest[tcpFlagsAt]
		}
	}
	h.Connection = Connection{netip.AddrPortFrom(to, toPort), fromPort}
	if h.inbound {
		h.Connection = Connection{netip.AddrPortFrom(from, fromPort), toPort}
	}
	return h
}

func (h packetInfo) String() string {
	name, known := map[byte]string{unix.IPPROTO_TCP: "TCP", unix.IPPROTO_UDP: "UDP", unix.IPPROTO_ICMP: "ICMP"}[h.protocol]
	if !known {
		name = fmt.Sprint("IP protocol ", h.protocol)
	}
	switch {
	case h.inbound && h.Port != 0:
		return fmt.Sprintf("%s from %s to port %d", name, h.Peer.Addr(), h.Port)
	case h.inbound:
		return fmt.Sprintf("%s from %s", name, h.Peer.Addr())
	case h.Port != 0:
		return fmt.Sprintf("%s to %s", name, h.Peer)
	default:
		return fmt.Sprintf("%s to %s", name, h.Peer.Addr())
	}
}

// challenge builds an empty TCP segment outside the connection's window. A guest that has the
// connection repeats its last ACK, and one that does not sends a reset.
func challenge(c Connection, from, to net.HardwareAddr, address netip.Addr) []byte {
	frame := make([]byte, ipEnd+tcpEnd-payloadAt)
	ip, tcp := frame[payloadAt:ipEnd], frame[ipEnd:]
	copy(frame[toAt:], to)
	copy(frame[fromAt:], from)
	binary.BigEndian.PutUint16(frame[typeAt:], unix.ETH_P_IP)
	copy(ip, []byte{0x45, 0, 0, byte(len(ip) + len(tcp)), 0, 0, 0, 0, 64, unix.IPPROTO_TCP})
	copy(frame[ipFromAt:ipToAt], c.Peer.Addr().AsSlice())
	copy(frame[ipToAt:ipEnd], address.AsSlice())
	binary.BigEndian.PutUint16(ip[10:], checksum(ip, 0))
	binary.BigEndian.PutUint16(tcp, c.Peer.Port())
	binary.BigEndian.PutUint16(tcp[2:], c.Port)
	copy(tcp[12:], []byte{5 << 4, ack, 0xff, 0xff})
	binary.BigEndian.PutUint16(tcp[16:], checksum(frame[ipFromAt:], unix.IPPROTO_TCP+len(tcp)))
	return frame
}

// checksum computes the Internet checksum (RFC 1071) of an even number of bytes.
func checksum(data []byte, sum int) uint16 {
	for ; len(data) > 0; data = data[2:] {
		sum += int(binary.BigEndian.Uint16(data))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
