package bridge

import (
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Condition is what is known to be wrong with a tap.
type Condition struct {
	Missing bool
	// Idle is true if no process has the tap open.
	Idle bool
	// Altered is true if the tap is down, is not on its bridge, or has lost a filter.
	Altered bool
}

// Check inspects a tap on which Plug and Confine were called.
func (b *Bridge) Check(tap string) (c Condition) {
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return Condition{Missing: isAbsent(err)}
	}
	has := link.Attrs()
	up := has.Flags&net.FlagUp != 0
	c.Idle = up && has.RawFlags&unix.IFF_LOWER_UP == 0
	c.Altered = !up || has.MasterIndex != b.link.Attrs().Index
	for _, direction := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
		filters, err := netlink.FilterList(link, direction)
		c.Altered = c.Altered || err == nil && len(filters) == 0
	}
	return c
}

// Intact reports whether the bridge is still as Open left it. It returns true if that cannot be found
// out.
func (b *Bridge) Intact() bool {
	link, err := netlink.LinkByName(b.link.Attrs().Name)
	if err != nil {
		return !isAbsent(err)
	}
	held, err := netlink.AddrList(link, netlink.FAMILY_V4)
	return link.Attrs().Index == b.link.Attrs().Index && link.Attrs().Flags&net.FlagUp != 0 &&
		(err != nil || slices.ContainsFunc(held, func(a netlink.Addr) bool { return a.IP.Equal(b.gateway.AsSlice()) }))
}
