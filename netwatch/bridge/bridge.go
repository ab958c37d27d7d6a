// Package bridge connects guests to a Linux bridge, with one tap each. It confines a guest to its own
// address, tracks its traffic, answers ARP for it while it sleeps, and holds its frames back while it
// wakes.
//
// The bridge and its taps belong to the kernel rather than the daemon, so guests keep their network
// while the daemon is down. Every call is idempotent.
package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/netwatch/internal/nft"
	"github.com/torpor/torpor/netwatch/internal/sysctl"
)

// gatewayMAC is the same on every node, so a guest's ARP cache is still right when it wakes on another
// one. Without a fixed MAC, a bridge uses that of one of its ports and changes it as taps come and go.
var gatewayMAC = net.HardwareAddr{0x02, 0x74, 0x70, 0x00, 0x00, 0x01}

// Bridge is the link that a node's guests share.
type Bridge struct {
	link    netlink.Link
	gateway netip.Addr
	subnet  netip.Prefix
	joined  bool
}

// Open creates the bridge if needed, and makes gateway its only address. Package firewall has the host route for it.
func Open(name string, gateway netip.Prefix) (*Bridge, error) {
	if err := CheckUnused(name, gateway.Masked()); err != nil {
		return nil, err
	}
	link, err := ensure(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: name, HardwareAddr: gatewayMAC, TxQLen: -1}})
	if err != nil {
		return nil, err
	}
	address := &netlink.Addr{IPNet: &net.IPNet{IP: gateway.Addr().AsSlice(), Mask: net.CIDRMask(gateway.Bits(), 32)}}
	if err := errors.Join(netlink.LinkSetGroup(link, nft.GuestsGroup), netlink.AddrReplace(link, address), netlink.LinkSetUp(link)); err != nil {
		return nil, fmt.Errorf("set up bridge %s: %w", name, err)
	}
	// If listing fails, old addresses are removed at the next start.
	held, _ := netlink.AddrList(link, netlink.FAMILY_V4)
	for _, earlier := range held {
		if !earlier.Equal(*address) {
			// Add the address again, because removing a primary address also removes the others in its
			// subnet.
			err = errors.Join(err, netlink.AddrDel(link, &earlier), netlink.AddrReplace(link, address))
		}
	}
	if err := errors.Join(err, loosenRPFilter(name), turnOnNetfilter(link.Attrs().Index)); err != nil {
		return nil, fmt.Errorf("set up bridge %s: %w", name, err)
	}
	return &Bridge{link: link, gateway: gateway.Addr(), subnet: gateway.Masked()}, nil
}

// Name returns the name of the bridge's link.
func (b *Bridge) Name() string { return b.link.Attrs().Name }

// loosenRPFilter admits DHCP requests from a guest that still has an address in another subnet. The
// kernel applies the higher of the host's and the link's rp_filter, where 0 is off and 2 is loose.
func loosenRPFilter(link string) error {
	if sysctl.Get("conf/all/rp_filter") == "0" {
		return sysctl.Set("conf/"+link+"/rp_filter", "0")
	}
	return sysctl.Set("conf/"+link+"/rp_filter", "2")
}

// CheckUnused fails if subnet overlaps an address of the host that is not on the named bridge, because
// the host would lose that network.
func CheckUnused(name string, subnet netip.Prefix) error {
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_V4)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list the host's addresses: %w", err)
	}
	for _, address := range addresses {
		if other, err := netip.ParsePrefix(address.IPNet.String()); err == nil && address.Label != name && other.Overlaps(subnet) {
			return fmt.Errorf("the guests' subnet %s overlaps %s on %s", subnet, other, address.Label)
		}
	}
	return nil
}

// ensure returns the link of want's name, and creates it if there is none.
func ensure(want netlink.Link) (netlink.Link, error) {
	name := want.Attrs().Name
	link, err := netlink.LinkByName(name)
	if isAbsent(err) {
		if err := netlink.LinkAdd(want); err != nil {
			return nil, fmt.Errorf("create %s %s (this needs CAP_NET_ADMIN): %w", want.Type(), name, err)
		}
		link, err = netlink.LinkByName(name)
	}
	if err != nil {
		return nil, fmt.Errorf("find link %s: %w", name, err)
	}
	if link.Type() != want.Type() {
		return nil, fmt.Errorf("link %s exists, but is a %s and not a %s; remove it or use another name", name, link.Type(), want.Type())
	}
	return link, nil
}

func isAbsent(err error) bool {
	_, absent := errors.AsType[netlink.LinkNotFoundError](err)
	return absent
}

// Plug creates tap if needed and attaches it to the bridge, ready for a hypervisor to open.
func (b *Bridge) Plug(tap string) error {
	link, err := ensure(&netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: tap},
		Mode:      netlink.TUNTAP_MODE_TAP,
		Flags:     netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
	})
	if err != nil {
		return err
	}
	addGate(link.Attrs().Index)
	err = errors.Join(b.blendIn(link), netlink.LinkSetMaster(link, b.link))
	if err == nil && !b.joined {
		// A Service or a host port may lead a guest back to itself.
		err = netlink.LinkSetHairpin(link, true)
	}
	if err := errors.Join(err, netlink.LinkSetUp(link)); err != nil {
		return fmt.Errorf("plug %s into %s: %w", tap, b.link.Attrs().Name, err)
	}
	return nil
}

// Traffic returns the bytes that the guest behind tap has received and sent.
func Traffic(tap string) (received, sent uint64, err error) {
	link, err := netlink.LinkByName(tap)
	if err != nil || link.Attrs().Statistics == nil {
		return 0, 0, err
	}
	return link.Attrs().Statistics.TxBytes, link.Attrs().Statistics.RxBytes, nil
}

// Unplug removes tap, whichever bridge it is on.
func Unplug(tap string) error { return errors.Join(removeLink(tap), removeLink(shaperName(tap))) }

func removeLink(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !isAbsent(err) {
		return fmt.Errorf("remove link %s: %w", name, err)
	}
	return nil
}
