package destination

import (
	"net/netip"
	"testing"
)

func TestARangeIsAnAddressOrANetworkWithAnOptionalPort(t *testing.T) {
	to := netip.MustParseAddrPort("10.0.0.7:5432")
	for text, covers := range map[string]bool{
		"10.0.0.7": true, "10.0.0.7:5432": true, "10.0.0.9/24": true, "0.0.0.0/0:5432": true, "10.0.0.7:80": false, "10.0.0.8": false,
	} {
		if r, err := Parse(text); err != nil || Covers([]Range{r}, to) != covers {
			t.Errorf("%s gives %+v (%v)", text, r, err)
		}
	}
	for _, text := range []string{"", "host", "10.0.0.7:", "10.0.0.7:0", "10.0.0.7:65536", "10.0.0.7:http", "10.0.0.7:99999999999", "10.0.0.0/33", "::1", "010.0.0.7"} {
		if r, err := Parse(text); err == nil {
			t.Errorf("%q gives %+v", text, r)
		}
	}
}
