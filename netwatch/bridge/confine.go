package bridge

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Confine lets the guest behind tap send only IPv4 and ARP, under the given MAC
// and address, and hear only what is meant for it or for all. It may ask for a
// lease, and neither serve one nor overhear another's.
//
// The filters belong to the tap, so they outlast the daemon and any reload of
// the host's firewall, and end with the tap.
func (b *Bridge) Confine(tap string, mac net.HardwareAddr, address netip.Addr) error {
	if len(mac) != len(gatewayMAC) || bytes.Equal(mac, gatewayMAC) || !address.Is4() {
		return fmt.Errorf("no guest can have the MAC %s and the address %s", mac, address)
	}
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return fmt.Errorf("find tap %s: %w", tap, err)
	}
	index := link.Attrs().Index
	err = netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}})
	if err == nil || errors.Is(err, unix.EEXIST) {
		err = errors.Join(setFilter(index, netlink.HANDLE_MIN_INGRESS, maySend(mac, address)), setFilter(index, netlink.HANDLE_MIN_EGRESS, mayHear(mac)))
	}
	if err != nil {
		return fmt.Errorf("filter tap %s (this needs the kernel's sch_ingress and cls_bpf): %w", tap, err)
	}
	return nil
}

// setFilter replaces the filter in one step. Package netlink sets only extended
// programs, which take more privilege than the bridge does.
func setFilter(index int, direction uint32, filter program) error {
	raw, err := bpf.Assemble(filter)
	if err != nil {
		return err
	}
	code, err := binary.Append(nil, binary.NativeEndian, raw)
	if err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{Ifindex: int32(index), Handle: 1, Parent: direction, Info: netlink.MakeHandle(1, nl.Swap16(unix.ETH_P_ALL))})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(raw))))
	options.AddRtAttr(nl.TCA_BPF_OPS, code)
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	request.AddData(options)
	_, err = request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// Places in a frame. Those of UDP and DHCP come after the length of the IP header.
const (
	toAt, fromAt, typeAt, payloadAt = 0, 6, 12, 14

	arpSenderAt, arpAddressAt, arpEnd = payloadAt + 8, payloadAt + 14, payloadAt + 28
	// arpForIPv4 is how ARP begins when those places hold.
	arpForIPv4 = "\x00\x01\x08\x00\x06\x04"

	ipFragmentAt, ipProtocolAt, ipFromAt, ipToAt, ipEnd = payloadAt + 6, payloadAt + 9, payloadAt + 12, payloadAt + 16, payloadAt + 20
	moreFragments, fragmentOffset                       = 0x2000, 0x1fff

	udpFromAt, udpToAt, udpEnd = payloadAt, payloadAt + 2, payloadAt + 8
	dhcpCardAt, dhcpCardEnd    = udpEnd + 28, udpEnd + 34
	serverPort, clientPort     = 67, 68
)

func maySend(mac net.HardwareAddr, address netip.Addr) program {
	// A request is whole, since a later fragment could name any card. A client that has
	// lost its lease has no address, or asks everyone from the old one.
	whole := all(program{bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, bpf.JumpIf{Cond: bpf.JumpBitsNotSet, Val: moreFragments, SkipTrue: 1}}, drop)
	request := all(whole, ownLease(mac), when(has(ipFromAt, net.IPv4zero.To4()), pass), when(has(ipToAt, net.IPv4bcast.To4()), pass))
	return all(
		atLeast(ipEnd), need(has(fromAt, mac)),
		need(test{{bpf.LoadExtension{Num: bpf.ExtVLANTagPresent}, 0}}),
		when(is(typeAt, 2, unix.ETH_P_ARP), all(
			atLeast(arpEnd), need(has(payloadAt, []byte(arpForIPv4))), need(has(arpSenderAt, mac)),
			when(has(arpAddressAt, net.IPv4zero.To4()), pass), // A probe for a conflict.
			need(has(arpAddressAt, address.AsSlice())), pass)),
		need(is(typeAt, 2, unix.ETH_P_IP)),
		ifUDP(all(when(port(udpFromAt, serverPort), drop), when(port(udpToAt, clientPort), drop), when(port(udpToAt, serverPort), request))),
		need(has(ipFromAt, address.AsSlice())), pass)
}

func mayHear(mac net.HardwareAddr) program {
	return all(
		when(is(typeAt, 2, unix.ETH_P_IP), all(atLeast(ipEnd), ifUDP(all(when(port(udpToAt, serverPort), drop), when(port(udpToAt, clientPort), ownLease(mac)))))),
		when(has(toAt, mac), pass),
		// A bridge floods what is meant for a card that it has not heard from.
		program{bpf.LoadAbsolute{Off: toAt, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: 1, SkipTrue: 1}}, drop,
		pass)
}

// ifUDP runs then, with the index register set, on a packet that has a UDP header.
func ifUDP(then program) program {
	then = all(program{bpf.LoadMemShift{Off: payloadAt}}, atLeastIndexed(udpEnd), then)
	first := program{bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: fragmentOffset, SkipTrue: uint8(len(then))}}
	return when(is(ipProtocolAt, 1, unix.IPPROTO_UDP), all(first, then))
}

func ownLease(mac net.HardwareAddr) program {
	return all(atLeastIndexed(dhcpCardEnd), need(test{
		{bpf.LoadIndirect{Off: dhcpCardAt, Size: 4}, binary.BigEndian.Uint32(mac)},
		{bpf.LoadIndirect{Off: dhcpCardAt + 4, Size: 2}, uint32(binary.BigEndian.Uint16(mac[4:]))},
	}))
}

// program is classic BPF. One that reads beyond a frame ends with zero, which
// here means to pass it, so each place is first checked to exist.
type program []bpf.Instruction

var (
	pass = program{bpf.RetConstant{Val: uint32(netlink.TC_ACT_OK)}}
	drop = program{bpf.RetConstant{Val: uint32(netlink.TC_ACT_SHOT)}}
)

func all(parts ...program) program { return slices.Concat(parts...) }

// test holds if each load gives its value.
type test []struct {
	load  bpf.Instruction
	value uint32
}

func is(at uint32, size int, value uint32) test {
	return test{{bpf.LoadAbsolute{Off: at, Size: size}, value}}
}

func port(at, number uint32) test { return test{{bpf.LoadIndirect{Off: at, Size: 2}, number}} }

func has(at uint32, content []byte) (t test) {
	for n := 0; n < len(content); n += 2 {
		t = append(t, is(at+uint32(n), 2, uint32(binary.BigEndian.Uint16(content[n:])))...)
	}
	return t
}

func when(t test, then program) program {
	for _, one := range slices.Backward(t) {
		then = all(program{one.load, bpf.JumpIf{Cond: bpf.JumpEqual, Val: one.value, SkipFalse: uint8(len(then))}}, then)
	}
	return then
}

func need(t test) program { return all(when(t, program{bpf.Jump{Skip: 1}}), drop) }

func atLeast(length uint32) program {
	return all(program{bpf.LoadExtension{Num: bpf.ExtLen}, bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: length, SkipTrue: 1}}, drop)
}

func atLeastIndexed(length uint32) program {
	return all(atLeast(length), program{bpf.ALUOpConstant{Op: bpf.ALUOpSub, Val: length}, bpf.JumpIfX{Cond: bpf.JumpGreaterOrEqual, SkipTrue: 1}}, drop)
}
