package dhcp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/torpor/torpor/test/testenv"
)

var subnet = netip.MustParsePrefix("10.9.0.0/28")

func card(n int) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0, byte(n)} }

func fixture(t *testing.T, edits ...string) string {
	path := filepath.Join(t.TempDir(), "leases.json")
	text := strings.NewReplacer(edits...).Replace(string(testenv.Value(os.ReadFile("testdata/leases-v1.json"))(t)))
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestReservationsAreUniqueAndDurable(t *testing.T) {
	path := filepath.Join(t.TempDir(), "leases.json")
	pool := testenv.Value(OpenPool(path, subnet))(t)
	got, errs := make([]netip.Addr, 20), make([]error, 20)
	var all sync.WaitGroup
	for n := range got {
		all.Go(func() { got[n], errs[n] = pool.Reserve(fmt.Sprint(n), card(n), pool.Gateway().Addr()) })
	}
	all.Wait()

	pool = testenv.Value(OpenPool(path, subnet))(t)
	holders := map[netip.Addr]int{}
	for n, address := range got {
		if stored, _ := pool.Lookup(card(n)); stored != address || errors.Is(errs[n], ErrExhausted) == address.IsValid() {
			t.Errorf("card %d got %v, %v, and then has %v", n, address, errs[n], stored)
		}
		if last := address.As16()[15]; address.IsValid() && last >= 2 && last <= 14 {
			holders[address] = n
		}
	}
	if len(holders) != 13 {
		t.Fatalf("the 13 usable addresses went to %v", holders)
	}
	freed := netip.MustParseAddr("10.9.0.7")
	testenv.Must(t, pool.Retain(func(owner string) bool { return owner != fmt.Sprint(holders[freed]) }))
	if address := testenv.Value(pool.Reserve("next", card(99), netip.Addr{}))(t); address != freed {
		t.Errorf("got %s, want %s", address, freed)
	}
}

func TestVersion1LeasesOpen(t *testing.T) {
	pool := testenv.Value(OpenPool(fixture(t, "\n", "\r\n"), subnet))(t)
	if address, _ := pool.Lookup(card(2)); address.String() != "10.9.0.5" {
		t.Errorf("got %s", address)
	}
	_, err := pool.Reserve("impostor", card(1), netip.Addr{})
	testenv.Refused(t, err, "desk already has")

	for says, edit := range map[string][]string{"newer release": {`"version": 1`, `"version": 2`}, "repeats": {"10.9.0.5", "10.9.0.4"}, "JSON": {"]", ""}} {
		_, err := OpenPool(fixture(t, edit...), subnet)
		testenv.Refused(t, err, says, "leases.json")
	}

	moved := netip.MustParsePrefix("10.8.0.0/24")
	pool = testenv.Value(OpenPool(fixture(t), moved))(t)
	if address := testenv.Value(pool.Reserve("desk", card(1), netip.MustParseAddr("10.9.0.4")))(t); !moved.Contains(address) {
		t.Errorf("after a change of subnet: %s", address)
	}
}

func TestTheServerTellsOnlyWhatIsReserved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Server{pool: testenv.Value(OpenPool(fixture(t), subnet))(t), limits: map[string]limits{}}
		ask := func(n int, kind dhcpv4.MessageType, more ...dhcpv4.Modifier) string {
			reply := s.answer(testenv.Value(dhcpv4.New(append(more, dhcpv4.WithHwAddr(card(n)), dhcpv4.WithMessageType(kind))...))(t))
			if reply == nil {
				return "nothing"
			}
			return fmt.Sprint(reply.MessageType(), " ", reply.YourIPAddr, " ", reply.Router())
		}
		wants := func(ip string) dhcpv4.Modifier {
			return dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(net.ParseIP(ip)))
		}
		for name, c := range map[string][2]string{
			"discover":        {ask(1, dhcpv4.MessageTypeDiscover), "OFFER 10.9.0.4 [10.9.0.1]"},
			"request":         {ask(1, dhcpv4.MessageTypeRequest, wants("10.9.0.4")), "ACK 10.9.0.4 [10.9.0.1]"},
			"renewal":         {ask(1, dhcpv4.MessageTypeRequest, dhcpv4.WithClientIP(net.ParseIP("10.9.0.4"))), "ACK 10.9.0.4 [10.9.0.1]"},
			"a neighbour's":   {ask(1, dhcpv4.MessageTypeRequest, wants("10.9.0.5")), "NAK 0.0.0.0 []"},
			"inform":          {ask(1, dhcpv4.MessageTypeInform, dhcpv4.WithClientIP(net.ParseIP("10.9.0.4"))), "ACK 0.0.0.0 [10.9.0.1]"},
			"release":         {ask(1, dhcpv4.MessageTypeRelease), "nothing"},
			"an unknown card": {ask(3, dhcpv4.MessageTypeDiscover), "nothing"},
		} {
			if c[0] != c[1] {
				t.Errorf("%s: %s, want %s", name, c[0], c[1])
			}
		}
		for range requestsPerSecond {
			ask(1, dhcpv4.MessageTypeDiscover)
		}
		if ask(1, dhcpv4.MessageTypeDiscover) != "nothing" || ask(2, dhcpv4.MessageTypeDiscover) == "nothing" {
			t.Error("a flood is answered, or costs a neighbour its answer")
		}
	})
}

func TestDeclinesCannotUseUpThePool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := testenv.Value(OpenPool(filepath.Join(t.TempDir(), "leases.json"), subnet))(t)
		s := &Server{pool: pool, limits: map[string]limits{}, declines: make(chan lease, 2)}
		address, had := testenv.Value(pool.Reserve("picky", card(1), netip.Addr{}))(t), map[netip.Addr]bool{}
		for range 13 {
			had[address] = true
			for range 2 {
				s.answer(testenv.Value(dhcpv4.New(dhcpv4.WithHwAddr(card(1)), dhcpv4.WithMessageType(dhcpv4.MessageTypeDecline),
					dhcpv4.WithOption(dhcpv4.OptRequestedIPAddress(address.AsSlice()))))(t))
			}
			if len(s.declines) != 1 {
				t.Fatalf("%d of two declines at once are heard", len(s.declines))
			}
			declined := <-s.declines
			testenv.Must(t, pool.decline(declined.MAC, declined.Address))
			address, _ = pool.Lookup(card(1))
			time.Sleep(declineEvery)
		}
		if len(had) != 13 {
			t.Errorf("a declined address came back while others were free: %v", had)
		}
		for n := range 12 {
			testenv.Value(pool.Reserve(fmt.Sprint(n), card(2+n), netip.Addr{}))(t)
		}
		if err := pool.decline(card(1).String(), address); !errors.Is(err, ErrExhausted) {
			t.Errorf("with none free: %v", err)
		} else if kept, _ := pool.Lookup(card(1)); kept != address {
			t.Errorf("the guest is left with %s", kept)
		}
	})
}

func TestStoredAdviceIsGiven(t *testing.T) {
	s := &Server{pool: testenv.Value(OpenPool("testdata/leases-v1-advice.json", subnet))(t), limits: map[string]limits{}}
	offer := s.answer(testenv.Value(dhcpv4.NewDiscovery(card(1)))(t))
	got := fmt.Sprint(offer.HostName(), offer.DNS(), offer.DomainSearch().Labels, offer.IPAddressRenewalTime(0), offer.IPAddressRebindingTime(0))
	if got != "desk[10.96.0.10] [team.svc.cluster.local] 1m0s 1m30s" {
		t.Error(got)
	}
}
