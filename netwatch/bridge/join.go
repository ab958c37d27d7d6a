package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// nobody asks on a bridge where the host has no address. A question from 0.0.0.0
// would make a guest that is checking its new address take that for a rival's.
var nobody = netip.MustParseAddr("169.254.254.254")

// Join returns a bridge that someone else keeps, as it is now, and changes nothing.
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
	b := &Bridge{link: link, gateway: nobody, joined: true}
	if held, _ := netlink.AddrList(link, netlink.FAMILY_V4); len(held) > 0 {
		b.gateway, _ = netip.AddrFromSlice(held[0].IP.To4())
	}
	return b, nil
}

// current returns the bridge as it is now, with tap in it. The owner of one that was
// joined may have changed its MAC or address, or made it anew.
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

// blendIn keeps a tap from changing its bridge, which takes the lowest MAC and MTU
// of its ports unless it was given its own.
func (b *Bridge) blendIn(tap netlink.Link) (err error) {
	has, bridge := tap.Attrs(), b.link.Attrs()
	if has.MasterIndex == bridge.Index {
		return nil
	}
	if has.MTU != bridge.MTU {
		err = netlink.LinkSetMTU(tap, bridge.MTU)
	}
	return errors.Join(err, netlink.LinkSetHardwareAddr(tap, append(net.HardwareAddr{0xfe}, has.HardwareAddr[1:]...)))
}
