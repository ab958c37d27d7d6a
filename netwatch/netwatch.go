// Package netwatch finds out which address a guest has, and on what evidence.
//
// A DHCP lease is only a hint. An address is confirmed when the guest answers for it on its own tap.
// There is no deadline, so a guest that first answers after hours is still confirmed.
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
	// patience is how many checks in a row may go unanswered before a guest is no longer confirmed.
	// Counting checks rather than time keeps a stalled host from blaming its guests.
	patience = 4
)

// search is the back-off between checks of a guest that is not confirmed.
var search = backoff.Policy{First: 25 * time.Millisecond, Max: 3 * time.Second}

// Leases says which address a NIC should have.
type Leases interface {
	// Lookup returns the address leased to mac.
	Lookup(mac net.HardwareAddr) (netip.Addr, bool)
	// Subscribe calls changed whenever the NIC's lease is made, used or ended, until cancel is called.
	// The changed function must not block.
	Subscribe(mac net.HardwareAddr, changed func()) (cancel func())
}

// Prober asks one guest which address it has.
type Prober interface {
	// Ask asks the guest once whether it has the address.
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
	// Problem is set if the guest could not be asked, and says why.
	Problem string
}

// Watch calls report with the first evidence and with each change, until ctx ends.
func Watch(ctx context.Context, mac net.HardwareAddr, leases Leases, prober Prober, report func(Evidence)) {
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

		case claimed := <-prober.Answers():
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
				if err := prober.Ask(now.Address); err != nil {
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
