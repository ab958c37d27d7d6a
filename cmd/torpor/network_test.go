package main

import (
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/test/testenv"
)

func TestTheSubnetIsTheSettingOrThePodCIDRLastSeen(t *testing.T) {
	for want, args := range map[string][]string{
		"10.9.0.0/24":   {"--state-dir=testdata/v1", "--subnet=10.9.0.0/24"},
		"10.244.7.0/24": {"--state-dir=testdata/v1"},
		fallbackSubnet:  {"--state-dir=" + t.TempDir()},
	} {
		if got := testenv.Value(testenv.Value(parse(t, nil, args...))(t).guestSubnet())(t); got.String() != want {
			t.Errorf("%q gives %s, want %s", args, got, want)
		}
	}
}

func TestGuestsGetNoNameServerThatOnlyTheHostReaches(t *testing.T) {
	stub, behind := filepath.Join(t.TempDir(), "stub"), filepath.Join(t.TempDir(), "behind")
	testenv.Must(t, os.WriteFile(stub, []byte("nameserver 127.0.0.53\n"), 0o600))
	testenv.Must(t, os.WriteFile(behind, []byte("\ufeffnameserver 10.0.0.1\r\nnameserver fe80::1\r\nsearch office\r\n"), 0o600))
	if got := new(settings).guestResolver([]string{"absent", stub, behind}).String(); got != "search office\nnameserver 10.0.0.1\n" {
		t.Errorf("%q", got)
	}
}

func TestTooManyNetworksAreRefused(t *testing.T) {
	var pairs []string
	for n := range maxList + 1 {
		pairs = append(pairs, fmt.Sprintf("net%d=br%[1]d", n))
	}
	if s := testenv.Value(parse(t, nil, "--networks="+strings.Join(pairs[:maxList], ",")))(t); len(s.networks) != maxList {
		t.Errorf("%d of %d networks are known", len(s.networks), maxList)
	}
	_, err := parse(t, nil, "--networks="+strings.Join(pairs, ","))
	testenv.Refused(t, err, "--networks", "at most 63")
}

func TestNATThatCannotBeTurnedOffStopsTheStart(t *testing.T) {
	testenv.Tools(t)
	// The kernel lets only the owner of a table remove it, for as long as that program runs.
	owner := exec.CommandContext(t.Context(), "nft", "--interactive")
	commands := testenv.Value(owner.StdinPipe())(t)
	stopOwner := testenv.Start(t, owner)
	testenv.Value(io.WriteString(commands, "add table ip torpor-owned0 { flags owner; }\n"))(t)
	testenv.Eventually(t, func() error {
		return exec.CommandContext(t.Context(), "nft", "list", "table", "ip", "torpor-owned0").Run()
	})

	s := testenv.Value(parse(t, nil, "--nat=false", "--bridge=owned0", "--state-dir="+t.TempDir()))(t)
	_, err := s.network(t.Context(), new(errgroup.Group), netip.MustParsePrefix("10.213.9.0/24"), slog.New(slog.DiscardHandler))
	testenv.Refused(t, err, "--nat", "operation not permitted")

	// The table goes with its owner, and having nothing to remove is no error.
	stopOwner()
	own := testenv.Value(bridge.Join("owned0"))(t)
	testenv.Eventually(t, func() error { return s.applyNAT(own) })
}
