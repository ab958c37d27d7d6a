package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// fallbackSender is the sender of ARP requests on a bridge where the host has no address. A request
// from 0.0.0.0 would look like an address conflict to a guest that is checking its new address.
var fallbackSender = netip.MustParseAddr("169.254.254.254")

// Join returns an existing bridge that someone else manages. It changes nothing.
func Join(name string) (*Bridge, error) {
	link, err := netlink.LinkByName(name)
	if isAbsent(err) {
		return nil, fmt.Errorf("the bridge %s does not exist", name)
	} else if err != nil {
		return nil, fmt.Errorf("find bridge %s: %w", name, err)
	}
	if link.Type() != "bridge" {
		return nil, fmt.Errorf("link %s is a %s and not a bridge", name, link.Type())
	}
	b := &Bridge{link: link, gateway: fallbackSender, joined: true}
	if held, _ := netlink.AddrList(link, netlink.FAMILY_V4); len(held) > 0 {
		b.gateway, _ = netip.AddrFromSlice(held[0].IP.To4())
	}
	return b, nil
}

// current looks a joined bridge up again, and reattaches tap if needed. The bridge's owner may have
// changed its MAC or address, or recreated it.
func (b *Bridge) current(tap string) (*Bridge, error) {
	if !b.joined {
		return b, nil
	}
	now, err := Join(b.link.Attrs().Name)
	if link, absent := netlink.LinkByName(tap); err == nil && absent == nil && link.Attrs().MasterIndex != now.link.Attrs().Index {
		err = now.Plug(tap)
	}
	return now, err
}

// blendIn gives a tap the bridge's MTU and a high MAC, so that attaching it changes neither. A bridge
// takes the lowest MAC and MTU of its ports unless it was given its own.
func (b *Bridge) blendIn(tap netlink.Link) (err error) {
	has, bridge := tap.Attrs(), b.link.Attrs()
	if has.MTU != bridge.MTU {
		err = netlink.LinkSetMTU(tap, bridge.MTU)
	}
	if has.MasterIndex == bridge.Index {
		return err
	}
	return errors.Join(err, netlink.LinkSetHardwareAddr(tap, append(net.HardwareAddr{0xfe}, has.HardwareAddr[1:]...)))
}
