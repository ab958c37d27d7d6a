// Package netwatch finds out which address a guest has, and on what evidence.
//
// A lease is only a hint. An address is confirmed when the guest answers for it
// on its own port. There is no deadline: a guest that answers after hours is
// confirmed as promptly as one that answers at once.
package netwatch

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

const (
	// recheck is the pause between checks of a confirmed guest.
	recheck = 5 * time.Second
	// A confirmed guest is doubted only after this many checks in a row went
	// unanswered. Counting checks and not time keeps a stalled host from blaming
	// its guests.
	patience = 4
)

// search paces the checks of a guest that is not confirmed.
var search = backoff.Policy{First: 25 * time.Millisecond, Max: 3 * time.Second}

// Leases says which address a card should have.
type Leases interface {
	// Lookup returns the address leased to mac.
	Lookup(mac net.HardwareAddr) (netip.Addr, bool)
	// Subscribe calls changed, which must not block, whenever the card's lease
	// is made, used or ended, until cancel is called.
	Subscribe(mac net.HardwareAddr, changed func()) (cancel func())
}

// Port is the host's end of one guest's card.
type Port interface {
	// Ask sends the guest one question: is this address yours?
	Ask(netip.Addr) error
	// Answers yields each address that the guest itself claims in reply.
	Answers() <-chan netip.Addr
}

// Evidence is what is known of a guest's address.
type Evidence struct {
	// Address is the leased address. It is not valid when there is no lease.
	Address netip.Addr
	// Confirmed means that the guest answers for Address.
	Confirmed bool
	// Problem is why the guest could not be asked, if it could not.
	Problem string
}

// Watch calls report with the first evidence and with each change, until ctx ends.
func Watch(ctx context.Context, mac net.HardwareAddr, leases Leases, port Port, report func(Evidence)) {
	changed := make(chan struct{}, 1)
	defer leases.Subscribe(mac, func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})()

	var now Evidence
	var reported *Evidence
	unanswered := 0
	check := time.NewTimer(0)
	defer check.Stop()
	for {
		select {
		case <-ctx.Done():
			return

		case <-changed:
			if !now.Confirmed {
				unanswered = 0
			}
			check.Reset(0)
			continue

		case claimed := <-port.Answers():
			if !claimed.IsValid() || claimed != now.Address {
				continue
			}
			now.Confirmed, now.Problem, unanswered = true, "", 0
			check.Reset(backoff.UntilNext(recheck))

		case <-check.C:
			if leased, _ := leases.Lookup(mac); leased != now.Address {
				now, unanswered = Evidence{Address: leased}, 0
			}
			now.Confirmed = now.Confirmed && unanswered < patience
			now.Problem = ""
			if now.Address.IsValid() {
				if err := port.Ask(now.Address); err != nil {
					now.Problem = err.Error()
				}
			}
			if now.Confirmed {
				check.Reset(backoff.UntilNext(recheck))
			} else {
				check.Reset(search.Delay(unanswered))
			}
			unanswered++
		}
		if reported == nil || *reported != now {
			reported = new(now)
			report(now)
		}
	}
}
