package dhcp

import (
	"net"
	"net/netip"
	"testing"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/torpor/torpor/test/testenv"
)

func FuzzNoRequestGetsAnAddressButItsOwn(f *testing.F) {
	pool := testenv.Value(OpenPool(f.TempDir()+"/leases.json", subnet))(f)
	own := testenv.Value(pool.Reserve("desk", card(1), netip.Addr{}))(f)
	other := testenv.Value(pool.Reserve("other", card(2), netip.Addr{}))(f)
	for kind := dhcpv4.MessageTypeDiscover; kind <= dhcpv4.MessageTypeInform; kind++ {
		for _, wanted := range []netip.Addr{own, other} {
			f.Add(testenv.Value(dhcpv4.New(dhcpv4.WithHwAddr(card(1)), dhcpv4.WithMessageType(kind), dhcpv4.WithClientIP(wanted.AsSlice()),
				dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(wanted.AsSlice())), dhcpv4.WithOption(dhcpv4.OptClientIdentifier(card(2)))))(f).ToBytes())
		}
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		request, err := dhcpv4.FromBytes(message[:min(len(message), maxRequest)])
		if err != nil {
			return
		}
		reply := (&Server{pool: pool, limits: map[string]limits{}}).answer(request)
		if reply == nil {
			return
		}
		reserved, known := pool.Lookup(request.ClientHWAddr)
		// The reply goes to its client address, unless that is unset.
		for _, address := range []net.IP{reply.YourIPAddr, reply.ClientIPAddr} {
			if !known || !address.IsUnspecified() && !address.Equal(reserved.AsSlice()) {
				t.Errorf("%s gets %s", request.Summary(), reply.Summary())
			}
		}
		testenv.Value(dhcpv4.FromBytes(reply.ToBytes()))(t)
	})
}
