// Package policy enforces network policies for the guests of one bridge, in an nftables table.
//
// Every packet is judged by the connection that it belongs to: who opened it, and whom and which port it reached
// after any address translation. So a reply needs no rule of its own, a Service hides nothing, and a connection
// ends as soon as no rule allows it any more.
//
// A reload of the host's firewall leaves the table alone. The table also gives bridge.PolicyMark to all of the bridge's
// packets. A sealed bridge drops packets without that mark, so nothing opens if the table is removed all the same.
package policy

import (
	"net/netip"

	"go4.org/netipx"
)

// Ruleset is what is to be enforced. Nothing in it may change once it has been applied.
type Ruleset struct {
	// Guests has the isolated guests, by address. Any other may send and receive everything.
	Guests map[netip.Addr]Isolation
	// Sets has every set that a rule names.
	Sets map[string]*Set
}

// Isolation limits the connections that a guest accepts and opens. A nil list does not limit them.
type Isolation struct{ Ingress, Egress *Allowlist }

// Allowlist allows what any of its rules matches.
type Allowlist struct {
	// Key identifies the rules. Two lists with the same key must have the same rules and direction.
	Key   string
	Rules []Rule
}

// Rule matches the connections that meet all of its conditions.
type Rule struct {
	// Peers, unless empty, names a set that has the other end's address.
	Peers string
	// Protocol, unless zero, is the number of the IP protocol.
	Protocol byte
	// FirstPort and LastPort, unless zero, are the range of the server's port.
	FirstPort, LastPort uint16
	// Servers, unless empty, names a set that has the server's address and port.
	Servers string
}

// SetKind says what a set holds.
type SetKind int

const (
	// Addresses is the kind of a set of Members whose ports are zero.
	Addresses SetKind = iota
	// AddressesAndPorts is the kind of a set of Members with ports.
	AddressesAndPorts
	// Networks is the kind of a set of Ranges. Such a set has the same ranges for as long as it has the same name.
	Networks
)

// Set is a set of IPv4 peers.
type Set struct {
	Kind SetKind
	// Members are sorted and distinct.
	Members []netip.AddrPort
	// Ranges are sorted, and neither overlap nor touch.
	Ranges []netipx.IPRange
}
