// Package snoop tracks the addresses that external DHCP servers have leased to a node's guests.
//
// It learns them from the replies that pass through a guest's tap, and from cocoon-net's lease file.
// The most recent information wins. A lease is only a hint that package netwatch confirms, so a stale
// or lost one costs no more than a new DHCP request.
package snoop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/netwatch/internal/subscribers"
)

const (
	tableVersion = 1
	// tick is how often the lease file is read and the table is stored. A guest therefore cannot drive
	// disk I/O.
	tick = time.Second
)

// Config holds the settings of a Table.
type Config struct {
	// Path is the file in which the table is stored.
	Path string
	// LeaseFile and ControlSocket belong to cocoon-net, and need not exist.
	LeaseFile, ControlSocket string
	// Released is called with the result of each request to ControlSocket.
	Released func(error)
	Log      *slog.Logger
}

// stored is the format of the table's file.
type stored struct {
	Version int   `json:"version"`
	Cards   []nic `json:"cards"`
}

type nic struct {
	// Owner is the VM's id. It is empty once the VM is gone and the lease only has to be released.
	Owner   string `json:"owner,omitempty"`
	Network string `json:"network"`
	lease
	awake bool
	// server is the DHCP server that granted the lease, if its reply was seen. outdated is an entry of
	// the lease file that is known to be wrong. denied is a lease that cannot be used yet, because a
	// running guest has its address.
	server           net.IP
	outdated, denied lease
}

// lease has the same format as an entry of cocoon-net's lease file.
type lease struct {
	MAC     string     `json:"mac"`
	Address netip.Addr `json:"ip,omitzero"`
	Expiry  time.Time  `json:"expiry,omitzero"`
}

func (l lease) same(other lease) bool {
	return l.Address == other.Address && l.Expiry.Equal(other.Expiry)
}

// Table implements netwatch.Leases.
type Table struct {
	config Config

	mu          sync.Mutex
	byMAC       map[string]*nic
	unstored    bool
	subscribers subscribers.Set
	// listed holds the entries of the lease file, as of its last successful read.
	listed map[string]lease
}

// Open reads the table, or starts an empty one.
func Open(config Config) (*Table, error) {
	found, err := durable.Read[stored](config.Path, tableVersion)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("read the leases of joined networks: %w", err)
	}
	t := &Table{config: config, byMAC: map[string]*nic{}}
	for _, c := range found.Cards {
		if mac, err := net.ParseMAC(c.MAC); err == nil && (c.Address.Is4() || !c.Address.IsValid()) {
			c.MAC = mac.String()
			t.byMAC[c.MAC] = &c
		}
	}
	return t, nil
}

// Admit starts to track owner's NIC on the named network, and returns its address if one is known. An
// expired lease is dropped only if the guest is not running, because a running guest may have renewed
// it unseen.
func (t *Table) Admit(owner, network string, mac net.HardwareAddr, running bool) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.byMAC[mac.String()]
	if c == nil || c.Owner != owner || c.Network != network || !running && c.Expiry.Before(time.Now()) {
		fresh := &nic{Owner: owner, Network: network, lease: lease{MAC: mac.String()}}
		if c != nil && c.Network != network {
			fresh.outdated = t.listed[c.MAC]
		} else if c != nil {
			fresh.outdated, fresh.denied = c.outdated, c.denied
		}
		c = fresh
		t.byMAC[c.MAC] = c
		t.unstored = true
	}
	c.awake = true
	if !c.Address.IsValid() && !t.listed[c.MAC].same(c.outdated) {
		t.offer(c, t.listed[c.MAC])
	}
	return c.Address
}

// MarkStopped records that owner's guest no longer runs. It keeps its lease, unless the server gives
// the address to another guest.
func (t *Table) MarkStopped(owner string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.byMAC {
		c.awake = c.awake && c.Owner != owner
	}
}

// HandleReply updates the NIC's lease from a DHCP message that was sent to it.
func (t *Table) HandleReply(mac net.HardwareAddr, message []byte) {
	reply, err := dhcpv4.FromBytes(message)
	if err != nil || reply.OpCode != dhcpv4.OpcodeBootReply || !slices.Equal(reply.ClientHWAddr, mac) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch c := t.byMAC[mac.String()]; {
	case c == nil || c.Owner == "":
	case reply.MessageType() == dhcpv4.MessageTypeNak:
		// Ignore a NAK from another server. A renewal is broadcast, and a second server may reject a
		// lease that it did not grant.
		if c.server == nil || c.server.Equal(reply.ServerIdentifier()) {
			c.outdated = t.listed[c.MAC]
			t.set(c, lease{})
		}
	case reply.MessageType() == dhcpv4.MessageTypeAck:
		address, _ := netip.AddrFromSlice(reply.YourIPAddr)
		t.offer(c, lease{Address: address.Unmap(), Expiry: time.Now().Add(reply.IPAddressLeaseTime(time.Hour))})
		c.server = reply.ServerIdentifier()
	}
}

// offer gives c the lease, unless a running guest has that address. A guest could otherwise take its
// neighbour's address from a server that trusts the client identifier. The caller must hold mu.
func (t *Table) offer(c *nic, l lease) {
	if !l.Address.Is4() || !l.Address.IsGlobalUnicast() || !l.Expiry.After(time.Now()) {
		return
	}
	for _, other := range t.byMAC {
		if other == c || other.Owner == "" || other.Network != c.Network || other.Address != l.Address {
			continue
		} else if other.awake {
			if c.denied.Address != l.Address {
				t.config.Log.Warn("a server leased the address of a running guest to another, which waits", "address", l.Address.String(), "mac", c.MAC)
			}
			c.denied = l
			return
		}
		t.set(other, lease{})
	}
	t.set(c, l)
}

func (t *Table) set(c *nic, l lease) {
	c.Address, c.Expiry = l.Address, l.Expiry
	t.unstored = true
	c.denied, c.server = lease{}, nil
	t.subscribers.Notify(c.MAC)
}

// Retain marks the leases of owners that no longer exist for release. Run releases them as soon as
// their server answers.
func (t *Table) Retain(exists func(owner string) bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.byMAC {
		if c.Owner != "" && !exists(c.Owner) {
			c.Owner = ""
			t.set(c, lease{Expiry: time.Now().Add(giveBackFor)})
		}
	}
}

// Lookup implements netwatch.Leases.
func (t *Table) Lookup(mac net.HardwareAddr) (netip.Addr, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	address := cmp.Or(t.byMAC[mac.String()], &nic{}).Address
	return address, address.IsValid()
}

// Expiry returns when the NIC's lease expires, or zero if it has none.
func (t *Table) Expiry(mac net.HardwareAddr) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return cmp.Or(t.byMAC[mac.String()], &nic{}).Expiry
}

// Subscribe implements netwatch.Leases.
func (t *Table) Subscribe(mac net.HardwareAddr, changed func()) (cancel func()) {
	return t.subscribers.Add(mac, changed)
}

// Run polls the lease file, releases leases and stores the table, until ctx ends.
func (t *Table) Run(ctx context.Context) {
	var giver sync.WaitGroup
	defer giver.Wait()
	giver.Go(func() { t.giveBack(ctx) })
	file, said := leaseFile{path: t.config.LeaseFile}, ""
	ticks := time.Tick(tick)
	last := false
	for {
		listed, err := file.read()
		if listed != nil {
			t.list(listed)
		}
		t.offerDenied()
		err = errors.Join(err, t.store())
		if err != nil && err.Error() != said {
			said = err.Error()
			t.config.Log.Warn("the leases of joined networks may be out of date", "error", err)
		}
		if last {
			return
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			last = true
		}
	}
}

func (t *Table) offerDenied() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.byMAC {
		t.offer(c, c.denied)
	}
}

// list applies the entries of the lease file that have changed. On the first read, it applies only
// those that expire later than the stored lease.
func (t *Table) list(listed map[string]lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for mac, c := range t.byMAC {
		if l := listed[mac]; c.Owner != "" && !l.same(t.listed[mac]) && (t.listed != nil || l.Expiry.After(c.Expiry)) {
			t.offer(c, l)
		}
	}
	t.listed = listed
}

func (t *Table) store() error {
	t.mu.Lock()
	now, needed := stored{Version: tableVersion}, t.unstored
	t.unstored = false
	if needed {
		for _, mac := range slices.Sorted(maps.Keys(t.byMAC)) {
			now.Cards = append(now.Cards, *t.byMAC[mac])
		}
	}
	t.mu.Unlock()
	if !needed {
		return nil
	}
	err := durable.Write(t.config.Path, now)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unstored = t.unstored || err != nil
	return err
}
