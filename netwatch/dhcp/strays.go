package dhcp

import (
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// headers is the length of an IP header without options plus a UDP header.
const headers = 20 + 8

// strays receives requests that are sent from 0.0.0.0 to the server's own address. Linux drops those
// before they reach a UDP socket, but systemd-networkd sends its DHCPDECLINE that way.
type strays struct{ net.PacketConn }

func listenForStrays(link string, server netip.Addr) (strays, error) {
	var program []bpf.Instruction
	for _, field := range []struct {
		at    uint32
		size  int
		value uint32
	}{
		{12, 4, 0}, // The source is 0.0.0.0.
		{16, 4, binary.BigEndian.Uint32(server.AsSlice())}, // The destination is the server.
		{0, 1, 0x45}, // The header is IPv4 without options.
		{9, 1, unix.IPPROTO_UDP},
		{22, 2, dhcpv4.ServerPort},
	} {
		program = append(program, bpf.LoadAbsolute{Off: field.at, Size: field.size}, bpf.JumpIf{Val: field.value, SkipTrue: 1}, bpf.RetConstant{})
	}
	filter, err := bpf.Assemble(append(program, bpf.RetConstant{Val: maxRequest}))
	if err != nil {
		return strays{}, err
	}
	on, err := net.InterfaceByName(link)
	if err != nil {
		return strays{}, err
	}
	conn, err := packet.Listen(on, packet.Datagram, unix.ETH_P_IP, &packet.Config{Filter: filter})
	return strays{conn}, err
}

func (s strays) ReadFrom(p []byte) (int, net.Addr, error) {
	n, from, err := s.PacketConn.ReadFrom(p)
	return copy(p, p[min(headers, max(n, 0)):max(n, 0)]), from, err
}
