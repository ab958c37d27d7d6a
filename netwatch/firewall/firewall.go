// Package firewall protects the host from its guests, and from becoming a router for others.
//
// Its rules are in an nftables table that outlasts the daemon, and that a reload of the host's own firewall leaves alone.
package firewall

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"reflect"
	"sync"

	"github.com/google/nftables"

	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/netwatch/internal/nft"
)

// Config says who the guests are, and what they may reach.
type Config struct {
	// Name tells the tables of two nodes on one host apart.
	Name string
	// Bridge is the node's own, on which every sender is a guest. It is empty if the node has none.
	Bridge string
	// Open lists what guests may reach on the host, and among link-local addresses.
	Open []destination.Range
	// Closed, unless invalid, takes the place of destination.LinkLocal, so that a test sends nothing to a real one.
	Closed netip.Prefix
}

// Firewall is safe for concurrent use.
type Firewall struct {
	Config

	mu sync.Mutex
	// table is nil until the rules have been written, and written is what they were made from.
	table   *nft.Owned
	written inputs
	// joined has the MACs of the guests on other bridges, by the id of their VM.
	joined map[string]net.HardwareAddr
}

// inputs are what the rules depend on, beside the Config.
type inputs struct {
	joined map[string]net.HardwareAddr
	// uplinks forward packets only because of the guests.
	uplinks []uplink
}

// New returns a firewall that leaves the kernel's rules as they are until Ensure is called.
func New(c Config) *Firewall { return &Firewall{Config: c, joined: map[string]net.HardwareAddr{}} }

// Join makes the rules hold for a guest on another bridge, from the next call of Ensure on.
func (f *Firewall) Join(owner string, mac net.HardwareAddr) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.joined[owner] = mac
}

// Leave undoes Join.
func (f *Firewall) Leave(owner string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.joined, owner)
}

// Ensure writes the rules unless they are in force, and has the host route for the guests of the node's own bridge.
func (f *Firewall) Ensure() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	wanted := inputs{joined: maps.Clone(f.joined)}
	var err error
	if f.Bridge != "" && !routesForAll() {
		wanted.uplinks, err = findUplinks(f.Bridge)
	}
	if err == nil {
		err = f.write(wanted)
	}
	if err != nil {
		return fmt.Errorf("close the host to guests (this needs the kernel's nf_tables and nft_ct): %w", err)
	}
	if f.Bridge == "" {
		return nil
	}
	return turnOnForwarding(f.Bridge, wanted.uplinks)
}

func (f *Firewall) write(wanted inputs) error {
	intact := f.table != nil && f.table.Intact(inputChain, inputRules)
	if intact && reflect.DeepEqual(wanted, f.written) {
		return nil
	}
	if err := f.copyRoutingRules(wanted.uplinks); err != nil {
		return err
	}
	table := f.table
	if !intact {
		var err error
		table, err = nft.Own(nftables.TableFamilyIPv4, "torpor-host-"+f.Name, cmp.Or(f.Bridge, "lo"))
		if err != nil {
			return err
		}
	}
	f.addRules(table, wanted)
	err := table.Flush()
	switch {
	case err != nil && !intact:
		return errors.Join(err, table.Discard())
	case err != nil:
		return err
	case !intact && f.table != nil:
		f.table.Close()
	}
	f.table, f.written = table, wanted
	return table.RemoveEarlier()
}

// Close leaves the rules in force.
func (f *Firewall) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.table != nil {
		f.table.Close()
	}
	f.table = nil
}
