// Package snoop knows which addresses other people's DHCP servers have leased to
// a node's guests.
//
// It learns them from the replies that pass a guest's port, and from cocoon-net's
// lease file. The latest news counts. A lease is only a hint for package netwatch
// to confirm, so one that is stale or lost costs a new request and nothing else.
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
	// tick paces every look at a file and every write, which a guest could otherwise drive.
	tick = time.Second
)

// Config is what a table works with.
type Config struct {
	// Path is the table's own file.
	Path string
	// LeaseFile and ControlSocket are cocoon-net's, and need not exist.
	LeaseFile, ControlSocket string
	// Released hears how each request to that socket went.
	Released func(error)
	Log      *slog.Logger
}

// stored is the table's format.
type stored struct {
	Version int    `json:"version"`
	Cards   []card `json:"cards"`
}

type card struct {
	// Owner is empty once the lease is only to be given back.
	Owner   string `json:"owner,omitempty"`
	Network string `json:"network"`
	lease
	awake bool
	// server gave the lease, if that was heard. Outdated is an entry of the file that is
	// known to be wrong, and denied a lease whose address a running guest has.
	server           net.IP
	outdated, denied lease
}

// lease is also an entry of cocoon-net's file.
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
	byMAC       map[string]*card
	unstored    bool
	subscribers subscribers.Set
	// listed is the lease file as it was last read whole.
	listed map[string]lease
}

// Open reads the table, or starts an empty one.
func Open(config Config) (*Table, error) {
	found, err := durable.Read[stored](config.Path, tableVersion)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("read the leases of joined networks: %w", err)
	}
	t := &Table{config: config, byMAC: map[string]*card{}}
	for _, c := range found.Cards {
		if mac, err := net.ParseMAC(c.MAC); err == nil && (c.Address.Is4() || !c.Address.IsValid()) {
			c.MAC = mac.String()
			t.byMAC[c.MAC] = &c
		}
	}
	return t, nil
}

// Admit follows owner's card on the named network, and returns its address if
// one is known. A guest that has been running may have renewed its lease unseen,
// so only one that has not loses an expired lease.
func (t *Table) Admit(owner, network string, mac net.HardwareAddr, running bool) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.byMAC[mac.String()]
	if c == nil || c.Owner != owner || c.Network != network || !running && c.Expiry.Before(time.Now()) {
		fresh := &card{Owner: owner, Network: network, lease: lease{MAC: mac.String()}}
		if c != nil && c.Network != network {
			fresh.outdated = t.listed[c.MAC]
		} else if c != nil {
			fresh.outdated, fresh.denied = c.outdated, c.denied
		}
		c, t.byMAC[fresh.MAC], t.unstored = fresh, fresh, true
	}
	if c.awake = true; !c.Address.IsValid() && !t.listed[c.MAC].same(c.outdated) {
		t.offer(c, t.listed[c.MAC])
	}
	return c.Address
}

// Rest says that owner's guest no longer runs. It keeps its lease, unless the server gives that to another.
func (t *Table) Rest(owner string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.byMAC {
		c.awake = c.awake && c.Owner != owner
	}
}

// Hear takes a DHCP message that was sent to the card.
func (t *Table) Hear(mac net.HardwareAddr, message []byte) {
	reply, err := dhcpv4.FromBytes(message)
	if err != nil || reply.OpCode != dhcpv4.OpcodeBootReply || !slices.Equal(reply.ClientHWAddr, mac) {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	switch c := t.byMAC[mac.String()]; {
	case c == nil || c.Owner == "":
	case reply.MessageType() == dhcpv4.MessageTypeNak:
		// A renewal is sent to all, and a second server may object to what is not its own.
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

// offer needs the lock. A server that goes by the name which a client gives itself
// can be made to hand over a neighbour's address, so a running guest's is never taken.
func (t *Table) offer(c *card, l lease) {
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

func (t *Table) set(c *card, l lease) {
	c.Address, c.Expiry, t.unstored = l.Address, l.Expiry, true
	c.denied, c.server = lease{}, nil
	t.subscribers.Notify(c.MAC)
}

// Retain gives back the leases of owners that do not exist, as soon as their server listens.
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
	address := cmp.Or(t.byMAC[mac.String()], &card{}).Address
	return address, address.IsValid()
}

// Expiry returns when the card's lease runs out, if it has one.
func (t *Table) Expiry(mac net.HardwareAddr) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return cmp.Or(t.byMAC[mac.String()], &card{}).Expiry
}

// Subscribe implements netwatch.Leases.
func (t *Table) Subscribe(mac net.HardwareAddr, changed func()) (cancel func()) {
	return t.subscribers.Add(mac, changed)
}

// Run follows the lease file, gives leases back and stores the table, until ctx ends.
func (t *Table) Run(ctx context.Context) {
	var giver sync.WaitGroup
	defer giver.Wait()
	giver.Go(func() { t.giveBack(ctx) })
	file, said := leaseFile{path: t.config.LeaseFile}, ""
	for ticks, last := time.Tick(tick), false; ; {
		listed, err := file.read()
		if listed != nil {
			t.list(listed)
		}
		t.offerDenied()
		if err = errors.Join(err, t.store()); err != nil && err.Error() != said {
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

// list takes what is new in the file, and newer than what a card has.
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
	if t.unstored = false; needed {
		for _, mac := range slices.Sorted(maps.Keys(t.byMAC)) {
			now.Cards = append(now.Cards, *t.byMAC[mac])
		}
	}
	if t.mu.Unlock(); !needed {
		return nil
	}
	err := durable.Write(t.config.Path, now)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unstored = t.unstored || err != nil
	return err
}
