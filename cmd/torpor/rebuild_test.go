package main

import (
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/test/testenv"
)

func TestADamagedFileIsSetAsideAndANewerOneIsRefused(t *testing.T) {
	for text, says := range map[string]string{
		`{"version": 1, "lea`: "",
		``:                    "",
		`{"version": 1, "leases": [{"owner": "a", "mac": "none"}]}`: "",
		`{"version": 2}`: "newer release",
	} {
		path := filepath.Join(t.TempDir(), "leases.json")
		testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := openOrRebuild(path, slog.New(slog.DiscardHandler), func() (*dhcp.Pool, error) {
			return dhcp.OpenPool(path, netip.MustParsePrefix(fallbackSubnet))
		})
		if says != "" {
			testenv.Refused(t, err, says)
			testenv.Value(os.Stat(path))(t)
		} else if testenv.Must(t, err); string(testenv.Value(os.ReadFile(path+".damaged"))(t)) != text {
			t.Errorf("%q was not kept", text)
		}
	}
}

func TestADamagedSubnetFileGivesWayToTheBridge(t *testing.T) {
	testenv.Isolated(t)
	dir, link := t.TempDir(), &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "rebuilt0"}}
	testenv.Must(t, errors.Join(os.WriteFile(filepath.Join(dir, subnetFile), []byte("{"), 0o600), netlink.LinkAdd(link)))
	defer func() { testenv.Must(t, netlink.LinkDel(link)) }()
	testenv.Must(t, netlink.AddrAdd(link, testenv.Value(netlink.ParseAddr("10.77.3.1/24"))(t)))
	s := settings{stateDir: dir, bridge: link.Name}
	if got := testenv.Value(s.guestSubnet())(t); got.String() != "10.77.3.0/24" {
		t.Errorf("the subnet is %s", got)
	}
}
