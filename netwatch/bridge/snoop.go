package bridge

import (
	"encoding/binary"
	"io"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// toClient passes the DHCP replies that leave through a tap.
var toClient = all(
	when(toGuest, when(is(typeAt, 2, unix.ETH_P_IP), when(is(ipProtocolAt, 1, unix.IPPROTO_UDP), all(
		whenAny(bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, moreFragments|fragmentOffset, skip),
		program{bpf.LoadMemShift{Off: payloadAt}},
		when(port(udpFromAt, serverPort), when(port(udpToAt, clientPort), keep)))))),
	skip)

const maxReply = 1600

// SnoopDHCP calls heard with each DHCP message that a server sends through tap, until the returned
// Closer is closed. The message is valid only during the call.
func SnoopDHCP(tap string, heard func(message []byte)) (io.Closer, error) {
	return listen(tap, toClient, maxReply, func(frame []byte) {
		// The filter has already checked that the IP header and the UDP ports are present.
		udp := frame[payloadAt+4*int(frame[payloadAt]&0xf):]
		if len(udp) >= 8 {
			heard(udp[8:min(len(udp), max(8, int(binary.BigEndian.Uint16(udp[4:]))))])
		}
	})
}
