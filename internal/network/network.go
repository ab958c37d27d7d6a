// Package network joins bridges, leases and netwatch into the networks that machines
// use: a port and an address for each, which one that sleeps keeps.
package network

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/netwatch/snoop"
)

var relisten = backoff.Policy{First: 100 * time.Millisecond, Max: 5 * time.Second}

// Card is a machine's place on a network. Every call for one may be repeated.
type Card struct {
	// Owner is the machine's id.
	Owner string
	// Network is a name among Bridges, or empty for the default.
	Network string
	MAC     net.HardwareAddr
}

// Networks are the node's own bridge, whose addresses come from its pool, and those that it joins.
type Networks struct {
	// Pool and Bridge are nil if no network is the node's own.
	Pool   *dhcp.Pool
	Bridge *bridge.Bridge
	// Bridges has the joined one of each name. The empty one is the node's own.
	Bridges map[string]string
	Default string
	// Learned is nil if the node joins none.
	Learned *snoop.Table

	ears ears
}

// TapName is that of the machine with the given id. It fits the 15 bytes of a link's name.
func TapName(id string) string {
	sum := sha256.Sum256([]byte(id))
	return fmt.Sprintf("tp%x", sum[:6])
}

// joined returns the name of the card's bridge, unless that is the node's own.
func (n *Networks) joined(c Card) (string, error) {
	network := cmp.Or(c.Network, n.Default)
	name, known := n.Bridges[network]
	if !known && network != "" {
		return "", fmt.Errorf("the node has no network %.64q; see --networks", network)
	}
	return name, nil
}

func (n *Networks) find(c Card) (*bridge.Bridge, netwatch.Leases, error) {
	name, err := n.joined(c)
	if err != nil || name == "" {
		return n.Bridge, n.Pool, err
	}
	b, err := bridge.Join(name)
	return b, n.Learned, err
}

// Lent reports whether another server leases the card's address.
func (n *Networks) Lent(c Card) bool {
	name, _ := n.joined(c)
	return name != ""
}

// Reserve returns the card's address. One that is lent is not valid until the server has named it.
func (n *Networks) Reserve(c Card, prefer netip.Addr) (netip.Addr, error) {
	name, err := n.joined(c)
	if err != nil {
		return netip.Addr{}, err
	}
	// The machine may have been on another network until now.
	others := func(owner string) bool { return owner != c.Owner }
	if name == "" {
		n.ears.close(TapName(c.Owner))
		n.retainLearned(others)
		return n.Pool.Reserve(c.Owner, c.MAC, prefer)
	}
	_, unplugged := net.InterfaceByName(TapName(c.Owner))
	return n.Learned.Admit(c.Owner, name, c.MAC, unplugged == nil), n.retainOwn(others)
}

// Advise sets what the node's own server tells the guest.
func (n *Networks) Advise(c Card, advice dhcp.Advice) error {
	if n.Lent(c) {
		return nil
	}
	return n.Pool.Advise(c.MAC, advice)
}

// Release frees the address of the machine with the given id.
func (n *Networks) Release(id string) error {
	return n.Retain(func(owner string) bool { return owner != id })
}

// Retain frees those of machines that do not exist.
func (n *Networks) Retain(exists func(id string) bool) error {
	n.retainLearned(exists)
	return n.retainOwn(exists)
}

func (n *Networks) retainLearned(exists func(string) bool) {
	if n.Learned != nil {
		n.Learned.Retain(exists)
	}
}

func (n *Networks) retainOwn(exists func(string) bool) error {
	if n.Pool == nil {
		return nil
	}
	return n.Pool.Retain(exists)
}

// Plug returns the card's tap, which carries only its MAC and the given address.
func (n *Networks) Plug(c Card, address netip.Addr) (string, error) {
	b, _, err := n.find(c)
	if err != nil {
		return "", err
	}
	tap := TapName(c.Owner)
	if err := b.Plug(tap); err != nil {
		return "", err
	}
	if err = b.Confine(tap, c.MAC, orNone(address)); err == nil && n.Lent(c) {
		err = n.ears.open(tap, c.MAC, n.Learned)
	}
	return tap, err
}

// Unplug removes the machine's tap.
func (n *Networks) Unplug(id string) error {
	if n.ears.close(TapName(id)); n.Learned != nil {
		n.Learned.Rest(id)
	}
	return bridge.Unplug(TapName(id))
}

// Port is what is wrong with a card's tap. The zero one is also for what cannot be found out.
type Port = bridge.Condition

// Check looks at the card's tap.
func (n *Networks) Check(c Card) Port {
	b, _, err := n.find(c)
	if err != nil {
		return Port{}
	}
	return b.Check(TapName(c.Owner))
}

// Traffic returns the bytes that the machine's guest has received and sent since it was plugged in.
func (n *Networks) Traffic(id string) (received, sent uint64, err error) {
	return bridge.Traffic(TapName(id))
}

// Watch reports on the card's address until ctx ends.
func (n *Networks) Watch(ctx context.Context, c Card, report func(netwatch.Evidence)) {
	for attempt := 0; ; attempt++ {
		b, leases, err := n.find(c)
		var port *bridge.Port
		if err == nil {
			port, err = b.Listen(TapName(c.Owner), c.MAC)
		}
		if err == nil {
			netwatch.Watch(ctx, c.MAC, leases, port, report)
			_ = port.Close()
			return
		}
		report(netwatch.Evidence{Problem: err.Error()})
		if relisten.Sleep(ctx, attempt) != nil {
			return
		}
	}
}

// Close stops listening, and leaves every guest its port.
func (n *Networks) Close() { n.ears.closeAll() }
