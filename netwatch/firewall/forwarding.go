package firewall

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/netwatch/internal/sysctl"
)

// uplink is a link of the host on which replies for guests may arrive.
type uplink struct {
	name   string
	bridge bool
}

// routesForAll reports whether someone else, such as a CNI plugin or Docker, has made the host a router.
// The node itself leaves that setting alone, and turns on forwarding link by link.
func routesForAll() bool { return sysctl.Get("ip_forward") == "1" }

// findUplinks lists the links that are not ports of another. A link needs no address of its own to carry packets.
func findUplinks(bridge string) (uplinks []uplink, err error) {
	links, err := netlink.LinkList()
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		err = nil // The next look finds what this one has missed.
	}
	links = slices.DeleteFunc(links, func(link netlink.Link) bool {
		has := link.Attrs()
		tap, _ := link.(*netlink.Tuntap)
		isGuests := has.Name == bridge || link.Type() == "ifb" || tap != nil && tap.Mode == netlink.TUNTAP_MODE_TAP && has.Flags&net.FlagUp == 0
		return isGuests || has.MasterIndex != 0 || has.Flags&net.FlagLoopback != 0
	})
	for _, link := range links {
		uplinks = append(uplinks, uplink{link.Attrs().Name, link.Type() == "bridge"})
	}
	return uplinks, err
}

func turnOnForwarding(bridge string, uplinks []uplink) (problems error) {
	for _, link := range append([]uplink{{name: bridge}}, uplinks...) {
		// The link may have just been removed.
		if err := sysctl.Set("conf/"+link.name+"/forwarding", "1"); err != nil && !errors.Is(err, os.ErrNotExist) {
			problems = errors.Join(problems, fmt.Errorf("route for guests: %w", err))
		}
	}
	return problems
}
