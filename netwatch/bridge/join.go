package bridge

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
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

// toClient passes the DHCP replies that leave through a tap.
var toClient = all(
	when(toGuest, when(is(typeAt, 2, unix.ETH_P_IP), when(is(ipProtocolAt, 1, unix.IPPROTO_UDP), all(
		whenAny(bpf.LoadAbsolute{Off: ipFragmentAt, Size: 2}, moreFragments|fragmentOffset, skip),
		program{bpf.LoadMemShift{Off: payloadAt}},
		when(port(udpFromAt, serverPort), when(port(udpToAt, clientPort), keep)))))),
	skip)

const maxReply = 1600

// Overhear calls heard with each DHCP message that a server sends through tap,
// until the result is closed. The slice is reused.
func Overhear(tap string, heard func(message []byte)) (io.Closer, error) {
	return listen(tap, toClient, maxReply, func(frame []byte) {
		// The filter has seen both headers.
		udp := frame[payloadAt+4*int(frame[payloadAt]&0xf):]
		if len(udp) >= 8 {
			heard(udp[8:min(len(udp), max(8, int(binary.BigEndian.Uint16(udp[4:]))))])
		}
	})
}
