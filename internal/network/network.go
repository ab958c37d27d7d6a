// Package network gives each VM a tap and an address, which the VM keeps while it sleeps. It builds on
// the bridges, DHCP leases and address checks of package netwatch.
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
	"github.com/torpor/torpor/netwatch/firewall"
	"github.com/torpor/torpor/netwatch/snoop"
)

var relisten = backoff.Policy{First: 100 * time.Millisecond, Max: 5 * time.Second}

// NIC identifies a VM's NIC on a network. Every method that takes one is idempotent.
type NIC struct {
	// Owner is the VM's id.
	Owner string
	// Network is a key of Networks.Bridges, or empty for the default network.
	Network string
	MAC     net.HardwareAddr
	Pod     Pod
}

// Networks are the networks of one node. On its own bridge, the node leases addresses from its pool.
// On a joined bridge, which someone else manages, an external DHCP server leases them.
type Networks struct {
	// Pool and Bridge are nil if the node has no bridge of its own.
	Pool   *dhcp.Pool
	Bridge *bridge.Bridge
	// Bridges maps each network's name to the bridge that it joins. An empty value means the node's
	// own bridge.
	Bridges map[string]string
	Default string
	// Learned holds the leases from external DHCP servers. It is nil if the node joins no bridge.
	Learned *snoop.Table
	// Firewall closes the host to the guests. Only a test leaves it nil.
	Firewall *firewall.Firewall

	snoopers    snoopers
	enforcement enforcement
}

// TapName returns the name of the tap of the VM with the given id. It fits the kernel's limit of 15
// bytes.
func TapName(id string) string {
	sum := sha256.Sum256([]byte(id))
	return fmt.Sprintf("tp%x", sum[:6])
}

// joined returns the name of the joined bridge that the NIC is on, or "" for the node's own bridge.
func (n *Networks) joined(c NIC) (string, error) {
	network := cmp.Or(c.Network, n.Default)
	name, known := n.Bridges[network]
	if !known && network != "" {
		return "", fmt.Errorf("the node has no network %.64q; see --networks", network)
	}
	return name, nil
}

func (n *Networks) find(c NIC) (*bridge.Bridge, netwatch.Leases, error) {
	name, err := n.joined(c)
	if err != nil || name == "" {
		return n.Bridge, n.Pool, err
	}
	b, err := bridge.Join(name)
	return b, n.Learned, err
}

// ExternalDHCP reports whether an external DHCP server leases the NIC's address.
func (n *Networks) ExternalDHCP(c NIC) bool {
	name, _ := n.joined(c)
	return name != ""
}

// Reserve returns the NIC's address. On a joined bridge, the address is invalid until the external
// server has leased one.
func (n *Networks) Reserve(c NIC, prefer netip.Addr) (netip.Addr, error) {
	name, err := n.joined(c)
	if err != nil {
		return netip.Addr{}, err
	}
	// Release the VM's address on the other kind of network, in case it has just moved from there.
	others := func(owner string) bool { return owner != c.Owner }
	if name == "" {
		n.snoopers.close(TapName(c.Owner))
		n.retainLearned(others)
		return n.Pool.Reserve(c.Owner, c.MAC, prefer)
	}
	return n.Learned.Admit(c.Owner, name, c.MAC, hasTap(c.Owner)), n.retainOwn(others)
}

// Advise sets the DHCP options that the node's own server sends to the guest.
func (n *Networks) Advise(c NIC, advice dhcp.Advice) error {
	if n.ExternalDHCP(c) {
		return nil
	}
	return n.Pool.Advise(c.MAC, advice)
}

// Release frees the address of the VM with the given id.
func (n *Networks) Release(id string) error {
	return n.Retain(func(owner string) bool { return owner != id })
}

// Retain frees the addresses of all VMs for which exists returns false.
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

// Plug creates the NIC's tap and returns its name. The guest can send on it only from its own MAC and
// the given address, and only what its rules allow.
func (n *Networks) Plug(c NIC, address netip.Addr) (string, error) {
	b, _, err := n.find(c)
	if err != nil {
		return "", err
	}
	tap := TapName(c.Owner)
	if err := n.admit(b, c, address); err != nil {
		return "", err
	}
	if n.ExternalDHCP(c) && n.Firewall != nil {
		n.Firewall.Join(c.Owner, c.MAC)
		if err := n.Firewall.Ensure(); err != nil {
			return "", err
		}
	}
	if err := b.Plug(tap); err != nil {
		return "", err
	}
	err = b.Confine(tap, c.MAC, orNone(address))
	if err == nil {
		err = n.enforcement.guard(c.Owner)
	}
	if err == nil && n.ExternalDHCP(c) {
		err = n.snoopers.open(tap, c.MAC, n.Learned)
	}
	return tap, err
}

// ShieldHost closes the host to all guests, and has it route for them. Known are the NICs that may still have a tap.
// Until it is called, the rules of an earlier daemon stay in force.
func (n *Networks) ShieldHost(known []Guest) error {
	for _, g := range known {
		if n.ExternalDHCP(g.NIC) && hasTap(g.Owner) {
			n.Firewall.Join(g.Owner, g.MAC)
		}
	}
	return n.Firewall.Ensure()
}

// Unplug removes the VM's tap.
func (n *Networks) Unplug(id string) error {
	n.snoopers.close(TapName(id))
	if n.Learned != nil {
		n.Learned.MarkStopped(id)
	}
	if err := bridge.Unplug(TapName(id)); err != nil {
		return err
	}
	n.enforcement.forget(id)
	if n.Firewall != nil {
		n.Firewall.Leave(id)
	}
	return nil
}

// MTU returns the MTU that the node gives the NIC, or zero if an external DHCP server decides that.
func (n *Networks) MTU(c NIC) int {
	if n.ExternalDHCP(c) || n.Bridge == nil {
		return 0
	}
	return n.Bridge.MTU()
}

// TapCondition describes what is wrong with a NIC's tap. It is zero if nothing is, or if that cannot be found
// out.
type TapCondition = bridge.Condition

// Check inspects the NIC's tap.
func (n *Networks) Check(c NIC) TapCondition {
	b, _, err := n.find(c)
	if err != nil {
		return TapCondition{}
	}
	return b.Check(TapName(c.Owner))
}

// Traffic returns the bytes that the VM has received and sent since its tap was created.
func (n *Networks) Traffic(id string) (received, sent uint64, err error) {
	return bridge.Traffic(TapName(id))
}

// Watch reports evidence of the NIC's address until ctx ends.
func (n *Networks) Watch(ctx context.Context, c NIC, report func(netwatch.Evidence)) {
	for attempt := 0; ; attempt++ {
		b, leases, err := n.find(c)
		var prober *bridge.Prober
		if err == nil {
			prober, err = b.Listen(TapName(c.Owner), c.MAC)
		}
		if err == nil {
			netwatch.Watch(ctx, c.MAC, leases, prober, report)
			_ = prober.Close()
			return
		}
		report(netwatch.Evidence{Problem: err.Error()})
		if err := relisten.Sleep(ctx, attempt); err != nil {
			return
		}
	}
}

// Close stops listening for DHCP replies. It leaves all taps and rules in place.
func (n *Networks) Close() {
	n.snoopers.closeAll()
	n.enforcement.close()
	if n.Firewall != nil {
		n.Firewall.Close()
	}
}
