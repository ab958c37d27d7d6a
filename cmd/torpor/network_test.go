package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/torpor/torpor/internal/testenv"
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
