package bridge

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// PolicyMark is the bit in a packet's mark which says that the rules of package policy were there to see it.
// In a connection's mark, the same bit says that those rules have dropped its last packet.
const PolicyMark = 0x08

// Guard says which IP packets may pass a tap, beside what Confine allows.
type Guard int

const (
	// Unguarded lets all pass.
	Unguarded Guard = iota
	// Sealed lets only packets with PolicyMark reach the guest.
	Sealed
	// Blocked lets only DHCP pass, in either direction.
	Blocked
)

var (
	isIP       = is(typeAt, 2, unix.ETH_P_IP)
	onlyMarked = all(when(isIP, all(whenAny(bpf.LoadExtension{Num: bpf.ExtMark}, PolicyMark, pass), drop)), pass)
	// Confine has already made sure that a DHCP message is about the guest's own lease.
	onlyDHCP = all(when(isIP, all(
		ifUDP(all(when(port(udpToAt, clientPort), pass), when(port(udpToAt, serverPort), when(has(ipToAt, net.IPv4bcast.To4()), pass)))), drop)), pass)
)

// SetGuard changes the guard of a tap on which Confine was called. It does nothing if there is no such tap.
func SetGuard(tap string, guard Guard) error {
	link, err := netlink.LinkByName(tap)
	if isAbsent(err) {
		return nil
	}
	if err == nil {
		index := link.Attrs().Index
		err = errors.Join(
			setFilter(index, netlink.HANDLE_MIN_INGRESS, guardPriority, map[Guard]program{Blocked: onlyDHCP}[guard]),
			setFilter(index, netlink.HANDLE_MIN_EGRESS, guardPriority, map[Guard]program{Sealed: onlyMarked, Blocked: onlyDHCP}[guard]))
	}
	if err != nil {
		return fmt.Errorf("guard tap %s: %w", tap, err)
	}
	return nil
}

// Seal lets only packets with PolicyMark pass from the bridge to the host, or again lets all pass. With a Sealed
// guard on every tap, no guest then sends or receives anything that the policy rules have not seen.
func (b *Bridge) Seal(on bool) error {
	index := b.link.Attrs().Index
	var filter program
	if on {
		filter = onlyMarked
	}
	if err := errors.Join(addFilterHooks(index), setFilter(index, netlink.HANDLE_MIN_INGRESS, guardPriority, filter)); err != nil {
		return fmt.Errorf("seal bridge %s: %w", b.Name(), err)
	}
	return nil
}

// Netfiltered reports whether frames between the bridge's guests pass through the host's IP firewall. Network
// policies need that, and so does a Service whose client and server are on the bridge.
func Netfiltered() bool {
	_, err := os.Stat("/proc/sys/net/bridge")
	return err == nil
}

// turnOnNetfilter sets nf_call_iptables for one bridge, which package netlink cannot.
func turnOnNetfilter(index int) error {
	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	message := nl.NewIfInfomsg(unix.AF_UNSPEC)
	message.Index = int32(index)
	request.AddData(message)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.IFLA_BR_NF_CALL_IPTABLES, nl.Uint8Attr(1))
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// BlockStrangers blocks each guest on the bridge whose tap is not known, if always is true or its tap has a guard.
// Such a guest belongs to a VM whose record cannot be read, so its policies cannot be found either.
func (b *Bridge) BlockStrangers(known func(tap string) bool, always bool) error {
	links, err := netlink.LinkList()
	for _, link := range links {
		if has := link.Attrs(); has.MasterIndex == b.link.Attrs().Index && link.Type() == "tuntap" && !known(has.Name) {
			filters, _ := netlink.FilterList(link, netlink.HANDLE_MIN_EGRESS) // A tap that is gone has none.
			if always || slices.ContainsFunc(filters, func(f netlink.Filter) bool { return f.Attrs().Priority == guardPriority }) {
				err = errors.Join(err, SetGuard(has.Name, Blocked))
			}
		}
	}
	return err
}
