package bridge

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// A tap's filters run in this order.
const (
	confinePriority = iota + 1
	guardPriority
	shaperPriority
)

// Confine filters tap so that its guest can send only IPv4 and ARP from the given MAC and address, and
// receives only others' broadcasts and multicasts, and what is for that MAC and address. The guest can ask for a DHCP lease, but can
// neither serve one nor see another guest's.
//
// The filters are attached to the tap, so they survive a restart of the daemon or of the host's
// firewall, and disappear with the tap.
func (b *Bridge) Confine(tap string, mac net.HardwareAddr, address netip.Addr) error {
	if len(mac) != len(gatewayMAC) || bytes.Equal(mac, gatewayMAC) || !address.Is4() {
		return fmt.Errorf("no guest can have the MAC %s and the address %s", mac, address)
	}
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return fmt.Errorf("find tap %s: %w", tap, err)
	}
	index := link.Attrs().Index
	err = cmp.Or(addFilterHooks(index),
		setFilter(index, netlink.HANDLE_MIN_INGRESS, confinePriority, maySend(mac, address)),
		setFilter(index, netlink.HANDLE_MIN_EGRESS, confinePriority, mayReceive(mac, address)))
	if err != nil {
		return fmt.Errorf("filter tap %s (this needs the kernel's sch_ingress and cls_bpf): %w", tap, err)
	}
	return nil
}

// addFilterHooks lets a link have filters.
func addFilterHooks(index int) error {
	err := netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}})
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

// setFilter atomically replaces a link's classic BPF filter, or removes it if filter is nil. It builds the request
// itself because package netlink supports only eBPF, which needs more privilege than the rest of the bridge.
func setFilter(index int, direction uint32, priority uint16, filter program) error {
	if filter == nil {
		request := nl.NewNetlinkRequest(unix.RTM_DELTFILTER, unix.NLM_F_ACK)
		request.AddData(&nl.TcMsg{Ifindex: int32(index), Parent: direction, Info: netlink.MakeHandle(priority, 0)})
		// These errors say that the link has no such filter, or none at all.
		if _, err := request.Execute(unix.NETLINK_ROUTE, 0); !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EINVAL) {
			return err
		}
		return nil
	}
	raw, err := bpf.Assemble(filter)
	if err != nil {
		return err
	}
	code, err := binary.Append(nil, binary.NativeEndian, raw)
	if err != nil {
		return err
	}
	request := nl.NewNetlinkRequest(unix.RTM_NEWTFILTER, unix.NLM_F_CREATE|unix.NLM_F_REPLACE|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{Ifindex: int32(index), Handle: 1, Parent: direction, Info: netlink.MakeHandle(priority, nl.Swap16(unix.ETH_P_ALL))})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("bpf")))
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_BPF_OPS_LEN, nl.Uint16Attr(uint16(len(raw))))
	options.AddRtAttr(nl.TCA_BPF_OPS, code)
	options.AddRtAttr(nl.TCA_BPF_FLAGS, nl.Uint32Attr(nl.TCA_BPF_FLAG_ACT_DIRECT))
	request.AddData(options)
	_, err = request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// maySend returns the filter for frames from the guest.
func maySend(mac net.HardwareAddr, address netip.Addr) program {
	// A DHCP request must not be fragmented, because a later fragment could name any MAC. It may come
	// from 0.0.0.0, or be broadcast from an old address, as a client that has lost its lease does.
	whole := all(program{bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, bpf.JumpIf{Cond: bpf.JumpBitsNotSet, Val: moreFragments, SkipTrue: 1}}, drop)
	request := all(whole, ownLease(mac), when(has(ipFromAt, net.IPv4zero.To4()), pass), when(has(ipToAt, net.IPv4bcast.To4()), pass))
	return all(
		atLeast(ipEnd), need(has(fromAt, mac)),
		need(test{{bpf.LoadExtension{Num: bpf.ExtVLANTagPresent}, 0}}),
		when(is(typeAt, 2, unix.ETH_P_ARP), all(
			atLeast(arpEnd), need(has(payloadAt, []byte(arpForIPv4))), need(has(arpSenderAt, mac)),
			when(has(arpAddressAt, net.IPv4zero.To4()), pass), // An ARP probe for an address conflict comes from 0.0.0.0.
			need(has(arpAddressAt, address.AsSlice())), pass)),
		need(is(typeAt, 2, unix.ETH_P_IP)),
		ifUDP(all(when(port(udpFromAt, serverPort), drop), when(port(udpToAt, clientPort), drop), when(port(udpToAt, serverPort), request))),
		need(has(ipFromAt, address.AsSlice())), pass)
}

// mayReceive returns the filter for frames to the guest.
func mayReceive(mac net.HardwareAddr, address netip.Addr) program {
	// An offer of a lease may be sent to an address that the guest does not have yet.
	dhcp := ifUDP(all(when(port(udpToAt, serverPort), drop), when(port(udpToAt, clientPort), all(ownLease(mac), pass))))
	return all(
		// A policy judges a packet by its IP address, so no other may come in a frame for this MAC.
		when(isIP, all(atLeast(ipEnd), dhcp, when(has(toAt, mac), need(has(ipToAt, address.AsSlice()))))),
		when(has(toAt, mac), pass),
		// A tap in hairpin mode would also get the guest's own broadcasts.
		when(has(fromAt, mac), drop),
		// Drop unicasts for other MACs, which a bridge floods to all ports while it has not learned
		// them.
		program{bpf.LoadAbsolute{Off: toAt, Size: 1}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: 1, SkipTrue: 1}}, drop,
		pass)
}

// ifUDP runs then, with the index register set, on a packet that has a UDP header.
func ifUDP(then program) program {
	then = all(program{bpf.LoadMemShift{Off: payloadAt}}, atLeastIndexed(udpEnd), then)
	first := program{bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: fragmentOffset, SkipTrue: uint8(len(then))}}
	return when(is(ipProtocolAt, 1, unix.IPPROTO_UDP), all(first, then))
}

// ownLease drops a DHCP message unless its client hardware address is mac.
func ownLease(mac net.HardwareAddr) program {
	return all(atLeastIndexed(dhcpMACEnd), need(test{
		{bpf.LoadIndirect{Off: dhcpMACAt, Size: 4}, binary.BigEndian.Uint32(mac)},
		{bpf.LoadIndirect{Off: dhcpMACAt + 4, Size: 2}, uint32(binary.BigEndian.Uint16(mac[4:]))},
	}))
}
