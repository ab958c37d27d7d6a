package registry

import (
	"net/netip"
	"testing"
)

func TestOnlyAChosenOrPrivateRegistryMayRedirectToAPrivateStore(t *testing.T) {
	for _, c := range []struct {
		trusted         bool
		registry, store string
		allowed         bool
	}{
		{true, "203.0.113.7", "10.0.0.7", true},
		{true, "", "fd00::7", true},
		{false, "10.0.0.5", "192.168.0.7", true},
		{false, "127.0.0.1", "127.0.0.2", true},
		{false, "203.0.113.7", "10.0.0.7", false},
		{false, "203.0.113.7", "::ffff:10.0.0.7", false},
		{false, "", "10.0.0.7", false},
		{false, "10.0.0.5", "127.0.0.1", false},
		{true, "10.0.0.5", "169.254.7.7", false},
		{true, "10.0.0.5", "fe80::7", false},
		{true, "10.0.0.5", "0.0.0.0", false},
		{true, "10.0.0.5", "store.example", false},
	} {
		// Behind a proxy, the registry's address is unknown.
		registry, _ := netip.ParseAddr(c.registry)
		if allowed := (privateStores{trusted: c.trusted}).allows(registry, c.store); allowed != c.allowed {
			t.Errorf("%+v: got %t", c, allowed)
		}
	}
}
