package bridge

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/test/testenv"
)

func TestRoutesStayOutOfTheWayOfOthers(t *testing.T) {
	testenv.Isolated(t)
	uplink := testenv.Value(Open("shared-link", netip.MustParsePrefix("10.30.0.1/24")))(t)
	route := func(subnet, via string) Route { return Route{netip.MustParsePrefix(subnet), netip.MustParseAddr(via)} }
	wanted := []Route{route("10.31.1.0/24", "10.30.0.2"), route("10.31.2.0/24", "10.99.0.2")}
	wantOwn := func(want string) {
		t.Helper()
		testenv.Must(t, SetRoutes(wanted))
		own, _, err := listRoutes()
		var got []Route
		for r := range own {
			got = append(got, r)
		}
		if fmt.Sprint(got) != want {
			t.Errorf("the routes are %v (%v), want %s", got, err, want)
		}
	}
	wantOwn("[{10.31.1.0/24 10.30.0.2}]")
	wanted[0] = route("10.31.1.0/24", "10.30.0.3")
	wantOwn("[{10.31.1.0/24 10.30.0.3}]")

	_, overlay, _ := net.ParseCIDR("10.31.0.0/16")
	plugin := &netlink.Route{Dst: overlay, LinkIndex: uplink.link.Attrs().Index, Gw: net.IPv4(10, 30, 0, 9)}
	testenv.Must(t, netlink.RouteAdd(plugin))
	wantOwn("[]")
	testenv.Must(t, netlink.RouteDel(plugin))
	wantOwn("[{10.31.1.0/24 10.30.0.3}]")
	wanted = nil
	wantOwn("[]")
}

func TestThePeersThatNATExemptsCanBeReadBack(t *testing.T) {
	testenv.Isolated(t)
	b := testenv.Value(Open("exempting", netip.MustParsePrefix("10.32.0.1/24")))(t)
	testenv.Must(t, b.Masquerade([]netip.Prefix{netip.MustParsePrefix("10.33.0.0/16")}, netip.MustParsePrefix("10.32.1.0/24")))
	if got := fmt.Sprint(b.ExemptPeers()); got != "[10.32.1.0/24]" || !b.Masquerades(2) {
		t.Errorf("the peers are %s", got)
	}
}
