package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/test/testenv"
)

func TestTheSubnetIsTheSettingOrThePodCIDRLastSeen(t *testing.T) {
	for want, args := range map[string][]string{
		"10.9.0.0/24":   {"--state-dir=testdata/v1", "--subnet=10.9.0.0/24"},
		"10.244.7.0/24": {"--state-dir=testdata/v1"},
		fallbackSubnet:  {"--state-dir=" + t.TempDir()},
	} {
		if got := testenv.Value(testenv.Value(parse(t, nil, args...))(t).GuestSubnet())(t); got.String() != want {
			t.Errorf("%q gives %s, want %s", args, got, want)
		}
	}
}

func TestGuestsGetNoNameServerThatOnlyTheHostReaches(t *testing.T) {
	stub, behind := filepath.Join(t.TempDir(), "stub"), filepath.Join(t.TempDir(), "behind")
	testenv.Must(t, os.WriteFile(stub, []byte("nameserver 127.0.0.53\n"), 0o600))
	testenv.Must(t, os.WriteFile(behind, []byte("\ufeffnameserver 10.0.0.1\r\nnameserver fe80::1\r\nsearch office\r\n"), 0o600))
	if got := new(Settings).resolverFrom([]string{"absent", stub, behind}).String(); got != "search office\nnameserver 10.0.0.1\n" {
		t.Errorf("%q", got)
	}
}

func TestTooManyNetworksAreRefused(t *testing.T) {
	var pairs []string
	for n := range maxList + 1 {
		pairs = append(pairs, fmt.Sprintf("net%d=br%[1]d", n))
	}
	if s := testenv.Value(parse(t, nil, "--networks="+strings.Join(pairs[:maxList], ",")))(t); len(s.Networks) != maxList {
		t.Errorf("%d of %d networks are known", len(s.Networks), maxList)
	}
	_, err := parse(t, nil, "--networks="+strings.Join(pairs, ","))
	testenv.Refused(t, err, "--networks", "at most 63")
}

func TestADamagedSubnetFileGivesWayToTheBridge(t *testing.T) {
	testenv.Isolated(t)
	dir, link := t.TempDir(), &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: "rebuilt0"}}
	testenv.Must(t, errors.Join(os.WriteFile(filepath.Join(dir, subnetFile), []byte("{"), 0o600), netlink.LinkAdd(link)))
	defer func() { testenv.Must(t, netlink.LinkDel(link)) }()
	testenv.Must(t, netlink.AddrAdd(link, testenv.Value(netlink.ParseAddr("10.77.3.1/24"))(t)))
	s := Settings{StateDir: dir, Bridge: link.Name}
	if got := testenv.Value(s.GuestSubnet())(t); got.String() != "10.77.3.0/24" {
		t.Errorf("the subnet is %s", got)
	}
}

func TestMain(m *testing.M) { os.Exit(testenv.Main(m.Run)) }
