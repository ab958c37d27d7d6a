package bridge

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

const (
	// routeProtocol tells the node's own routes from all others.
	routeProtocol = 0x74
	// routeMetric is high, so that anyone else's route to the same subnet can be added, and wins.
	routeMetric = 0x7470
)

// Route says that a subnet is behind another host.
type Route struct {
	Subnet netip.Prefix
	Via    netip.Addr
}

// listRoutes returns the node's own routes, and those of others but for default routes.
func listRoutes() (own map[Route]netlink.Route, foreign []netlink.Route, err error) {
	all, err := netlink.RouteList(nil, netlink.FAMILY_V4)
	own = map[Route]netlink.Route{}
	for _, route := range all {
		via, _ := netipx.FromStdIP(route.Gw)
		if subnet := destination(route); route.Protocol == routeProtocol {
			own[Route{subnet, via}] = route
		} else if subnet.Bits() > 0 {
			foreign = append(foreign, route)
		}
	}
	return own, foreign, err
}

func destination(route netlink.Route) netip.Prefix {
	if route.Dst == nil {
		return netip.Prefix{}
	}
	subnet, _ := netipx.FromStdIPNet(route.Dst)
	return subnet
}

// SetRoutes makes the wanted routes the node's own. It leaves out one whose host is not on a link of this host,
// and one for a subnet that anyone else routes, such as a CNI plugin.
func SetRoutes(wanted []Route) error {
	own, foreign, err := listRoutes()
	if err != nil {
		return fmt.Errorf("list the host's routes: %w", err)
	}
	var onLink, taken netipx.IPSetBuilder
	for _, route := range foreign {
		if taken.AddPrefix(destination(route)); route.Scope == unix.RT_SCOPE_LINK {
			onLink.AddPrefix(destination(route))
		}
	}
	// The builders fail only for invalid prefixes.
	neighbours, _ := onLink.IPSet()
	routed, _ := taken.IPSet()
	wanted = slices.DeleteFunc(slices.Clone(wanted), func(r Route) bool { return !neighbours.Contains(r.Via) || routed.OverlapsPrefix(r.Subnet) })

	for _, r := range wanted {
		if _, has := own[r]; !has {
			route := &netlink.Route{Dst: netipx.PrefixIPNet(r.Subnet), Gw: r.Via.AsSlice(), Protocol: routeProtocol, Priority: routeMetric}
			if failed := netlink.RouteReplace(route); failed != nil {
				err = errors.Join(err, fmt.Errorf("route %s via %s: %w", r.Subnet, r.Via, failed))
			}
		}
		delete(own, r)
	}
	for _, route := range own {
		// A route that has just been replaced is already gone.
		if failed := netlink.RouteDel(&route); !errors.Is(failed, unix.ESRCH) {
			err = errors.Join(err, failed)
		}
	}
	return err
}
