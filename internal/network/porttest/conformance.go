// Package porttest holds networks to what a machine that may sleep needs of them, and
// has a fake, for faults and scale, that passes the same suite.
package porttest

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
	Ports   network.Ports
	Card    network.Card
	Address netip.Addr
	// Tap returns another descriptor of the guest's.
	Tap func() *os.File
	// Send has a datagram pass that tap, to the guest's port 9.
	Send func()
	// Connect opens a connection to the guest.
	Connect func() (c network.Connection, end func())
}

// Conformance runs the suite.
func Conformance(t *testing.T, s Subject) {
	// The guest has never had this one.
	stale := network.Connection{Peer: netip.AddrPortFrom(s.Address.Prev(), 1), Port: 2}
	activity := testenv.Value(s.Ports.Observe(s.Card, s.Address, []network.Connection{stale}))(t)
	defer activity.Close()
	await := func(meanwhile func(), want ...network.Connection) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if meanwhile(); !slices.Equal(activity.Connections(), want) {
				return fmt.Errorf("the connections are %v, want %v", activity.Connections(), want)
			}
			return nil
		})
	}

	s.Send()
	if first, second := activity.Traffic(), activity.Traffic(); !strings.HasSuffix(first, "to port 9") || second != "" {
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
	hold := testenv.Value(s.Ports.Hold(s.Card, s.Address, s.Tap(), func(by string) { calls <- by }))(t)
	testenv.Must(t, errors.Join(hold.Pad(), hold.Shut()))
	s.Send()
	for by := ""; !strings.HasSuffix(by, "to port 9"); {
		testenv.Eventually(t, func() error {
			if len(calls) == 0 {
				return errors.New("a datagram is no call")
			}
			return nil
		})
		by = <-calls
	}
	testenv.Value(hold.Tap())(t)
	testenv.Must(t, hold.Close())
	before := len(calls)
	if s.Send(); len(calls) > before {
		t.Error("a hold that is closed still calls")
	}
	if address, ends := s.Ports.Lease(s.Card); address != s.Address || !ends.IsZero() {
		t.Errorf("the lease is of %s until %s", address, ends)
	}
}
