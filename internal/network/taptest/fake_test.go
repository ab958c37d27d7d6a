package taptest

import (
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/torpor/torpor/internal/network"
)

func TestTheFakeConforms(t *testing.T) {
	address := netip.MustParseAddr("10.9.0.2")
	f := &Fake{Lookup: func(net.HardwareAddr) (netip.Addr, bool) { return address, true }}
	Conformance(t, Subject{
		Taps: f, NIC: network.NIC{Owner: "desk"}, Address: address, Tap: func() *os.File { return nil },
		Send: func() { f.Send("desk") }, Connect: func() (network.Connection, func()) { return f.Connect("desk") },
	})
}
