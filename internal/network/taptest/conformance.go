// Package taptest has the conformance suite for network.Taps, which sleeping VMs rely on. It also
// has a fake, for tests of faults and scale, that passes the same suite.
package taptest

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/test/testenv"
)

// Subject is a network with one guest.
type Subject struct {
	Taps    network.Taps
	NIC     network.NIC
	Address netip.Addr
	// Tap returns a new descriptor for the guest's tap.
	Tap func() *os.File
	// Send sends a datagram through the tap to the guest's port 9.
	Send func()
	// Connect opens a connection to the guest.
	Connect func() (c network.Connection, end func())
}

// Conformance runs the suite.
func Conformance(t *testing.T, s Subject) {
	// The guest never had this connection, so a challenge must remove it.
	stale := network.Connection{Peer: netip.AddrPortFrom(s.Address.Prev(), 1), Port: 2}
	activity := testenv.Value(s.Taps.Observe(s.NIC, s.Address, []network.Connection{stale}))(t)
	defer activity.Close()
	await := func(meanwhile func(), want ...network.Connection) {
		t.Helper()
		testenv.Eventually(t, func() error {
			meanwhile()
			if !slices.Equal(activity.Connections(), want) {
				return fmt.Errorf("the connections are %v, want %v", activity.Connections(), want)
			}
			return nil
		})
	}

	s.Send()
	first := activity.Traffic()
	second := activity.Traffic()
	if !strings.HasSuffix(first, "to port 9") || second != "" {
		t.Errorf("one datagram is reported as %q and then %q", first, second)
	}
	open, end := s.Connect()
	await(func() {}, stale, open)
	activity.Traffic()
	await(activity.Challenge, open)
	if traffic := activity.Traffic(); traffic != "" {
		t.Errorf("a challenge is taken for %s", traffic)
	}
	end()
	await(func() {})

	calls := make(chan string, 64)
	hold := testenv.Value(s.Taps.Hold(s.NIC, s.Address, s.Tap(), func(by string) { calls <- by }))(t)
	testenv.Must(t, errors.Join(hold.Pad(), hold.Shut()))
	s.Send()
	for by := ""; !strings.HasSuffix(by, "to port 9"); {
		testenv.Eventually(t, func() error {
			if len(calls) == 0 {
				return errors.New("the hold did not report a datagram")
			}
			return nil
		})
		by = <-calls
	}
	testenv.Value(hold.Tap())(t)
	testenv.Must(t, hold.Close())
	before := len(calls)
	s.Send()
	if len(calls) > before {
		t.Error("a closed hold still reports packets")
	}
	if address, ends := s.Taps.Lease(s.NIC); address != s.Address || !ends.IsZero() {
		t.Errorf("the lease is of %s until %s", address, ends)
	}
}
