// Package dhcp leases addresses to a node's guests.
//
// The node reserves an address for a NIC before its guest starts, and writes the reservation to disk
// before it is used. A reservation lasts until it is released, however long the guest stays saved. The
// server only tells guests what was reserved, so no request can use up or take over an address. A
// guest that declines its address gets a free one instead.
package dhcp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"maps"
	"net"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/netwatch/internal/subscribers"
)

// These are the prefix lengths that a pool accepts.
const (
	widestSubnet    = 16
	narrowestSubnet = 30
)

const (
	tableVersion = 1
	// declinedFor is how long a declined address is leased only if no other is free.
	declinedFor = 10 * time.Minute
)

// ErrExhausted means that every address is reserved.
var ErrExhausted = errors.New("no free address")

// table is the stored format.
type table struct {
	Version int     `json:"version"`
	Leases  []lease `json:"leases"`
}

type lease struct {
	Owner   string     `json:"owner"`
	MAC     string     `json:"mac"`
	Address netip.Addr `json:"address"`
	Advice  Advice     `json:"advice,omitzero"`
}

// Advice holds the DHCP options of one guest, apart from its address.
type Advice struct {
	Hostname string `json:"hostname,omitempty"`
	// Servers replace the default name servers, if any are given.
	Servers []netip.Addr `json:"servers,omitempty"`
	Search  []string     `json:"search,omitempty"`
	// Renew, if set, is the lease's renewal time, and the rebinding time is 1.5 times that. A short
	// one lets a guest without an agent find out that it has moved.
	Renew time.Duration `json:"renew,omitempty"`
}

// Pool is the durable table of reservations in one subnet.
type Pool struct {
	path   string
	subnet netip.Prefix

	// writing serialises changes. It is separate from mu so that a slow disk does not delay replies to
	// guests.
	writing sync.Mutex
	// declined records when a guest last declined each address.
	declined map[netip.Addr]time.Time

	mu sync.Mutex
	// byMAC is replaced as a whole and never modified, so readers may keep it.
	byMAC       map[string]lease
	subscribers subscribers.Set
}

// CheckSubnet returns an error if a pool cannot use subnet.
func CheckSubnet(subnet netip.Prefix) error {
	if !subnet.Addr().Is4() || !subnet.Addr().IsGlobalUnicast() || subnet.Bits() < widestSubnet || subnet.Bits() > narrowestSubnet {
		return fmt.Errorf("%s is not an IPv4 unicast subnet between /%d and /%d", subnet, widestSubnet, narrowestSubnet)
	}
	return nil
}

// OpenPool reads the table at path, or starts an empty one. Only one pool may
// use a path at a time.
func OpenPool(path string, subnet netip.Prefix) (*Pool, error) {
	if err := CheckSubnet(subnet); err != nil {
		return nil, err
	}
	stored, err := durable.Read[table](path, tableVersion)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("read DHCP leases: %w", err)
	}
	p := &Pool{path: path, subnet: subnet.Masked(), byMAC: map[string]lease{}, declined: map[netip.Addr]time.Time{}}
	taken := map[netip.Addr]bool{}
	for _, l := range stored.Leases {
		mac, err := net.ParseMAC(l.MAC)
		l.MAC = mac.String()
		if _, twice := p.byMAC[l.MAC]; err != nil || twice || !l.Address.Is4() || taken[l.Address] {
			return nil, fmt.Errorf("read DHCP leases: %s: the entry of %q is malformed or repeats another; correct or remove that entry", path, l.Owner)
		}
		p.byMAC[l.MAC], taken[l.Address] = l, true
	}
	return p, nil
}

// Gateway is the node's own address, the first of the subnet.
func (p *Pool) Gateway() netip.Prefix {
	return netip.PrefixFrom(p.subnet.Addr().Next(), p.subnet.Bits())
}

// usable reports whether a guest may have the address. That excludes the network, gateway and
// broadcast addresses.
func (p *Pool) usable(a netip.Addr) bool {
	return p.subnet.Contains(a) && p.subnet.Contains(a.Next()) && a.Compare(p.Gateway().Addr()) > 0
}

// Reserve returns the address of owner's NIC. A NIC that has none in this subnet gets prefer if that
// is free, and otherwise any free address.
func (p *Pool) Reserve(owner string, mac net.HardwareAddr, prefer netip.Addr) (netip.Addr, error) {
	p.writing.Lock()
	defer p.writing.Unlock()
	held, ok := p.leases()[mac.String()]
	if ok && held.Owner != owner {
		return netip.Addr{}, fmt.Errorf("VM %s already has a NIC with the MAC %s", held.Owner, mac)
	} else if ok && p.usable(held.Address) {
		return held.Address, nil
	}
	return p.assign(lease{Owner: owner, MAC: mac.String(), Advice: held.Advice}, prefer)
}

// assign gives l a free address and stores it.
func (p *Pool) assign(l lease, prefer netip.Addr) (netip.Addr, error) {
	taken := map[netip.Addr]bool{}
	for _, other := range p.leases() {
		taken[other.Address] = true
	}
	maps.DeleteFunc(p.declined, func(_ netip.Addr, when time.Time) bool { return time.Since(when) > declinedFor })
	l.Address = netip.Addr{}
	for address := range p.candidates(l.MAC, prefer) {
		if p.usable(address) && !taken[address] {
			l.Address = address
			if p.declined[address].IsZero() {
				break
			}
		}
	}
	if !l.Address.IsValid() {
		return netip.Addr{}, fmt.Errorf("%w in %s; delete VMs that are no longer needed, or use a larger subnet", ErrExhausted, p.subnet)
	}
	if err := p.put(l); err != nil {
		return netip.Addr{}, err
	}
	p.subscribers.Notify(l.MAC)
	return l.Address, nil
}

// candidates yields first, and then every address of the subnet, starting from a hash of the MAC. The
// hash makes it unlikely that a new guest gets the address of one that has just left and may return.
func (p *Pool) candidates(mac string, first netip.Addr) iter.Seq[netip.Addr] {
	size := uint32(1) << (32 - p.subnet.Bits())
	base, start := binary.BigEndian.Uint32(p.subnet.Addr().AsSlice()), crc32.ChecksumIEEE([]byte(mac))
	return func(yield func(netip.Addr) bool) {
		for n, address := uint32(0), first; yield(address) && n < size; n++ {
			address, _ = netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, base+(start+n)%size))
		}
	}
}

// decline gives a NIC another address. If no other is free, the NIC keeps the one that it has.
func (p *Pool) decline(mac string, address netip.Addr) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	held := p.leases()[mac]
	if held.Address != address {
		return nil
	}
	p.declined[address] = time.Now()
	_, err := p.assign(held, netip.Addr{})
	return err
}

// Advise sets the DHCP options for a NIC that has a reservation.
func (p *Pool) Advise(mac net.HardwareAddr, advice Advice) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	held, ok := p.leases()[mac.String()]
	if !ok {
		return fmt.Errorf("the NIC %s has no reservation", mac)
	} else if reflect.DeepEqual(held.Advice, advice) {
		return nil
	}
	held.Advice = advice
	return p.put(held)
}

// Retain frees the addresses of all owners for which exists returns false.
func (p *Pool) Retain(exists func(owner string) bool) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	before := p.leases()
	after := maps.Clone(before)
	maps.DeleteFunc(after, func(_ string, l lease) bool { return !exists(l.Owner) })
	if len(after) == len(before) {
		return nil
	}
	if err := p.commit(after); err != nil {
		return err
	}
	for mac := range before {
		if _, kept := after[mac]; !kept {
			p.subscribers.Notify(mac)
		}
	}
	return nil
}

func (p *Pool) put(l lease) error {
	leases := maps.Clone(p.leases())
	leases[l.MAC] = l
	return p.commit(leases)
}

func (p *Pool) commit(leases map[string]lease) error {
	sorted := slices.SortedFunc(maps.Values(leases), func(a, b lease) int { return cmp.Compare(a.MAC, b.MAC) })
	if err := durable.Write(p.path, table{Version: tableVersion, Leases: sorted}); err != nil {
		return fmt.Errorf("store DHCP leases: %w", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.byMAC = leases
	return nil
}

func (p *Pool) leases() map[string]lease {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.byMAC
}

// Lookup implements netwatch.Leases.
func (p *Pool) Lookup(mac net.HardwareAddr) (netip.Addr, bool) {
	if l := p.leases()[mac.String()]; p.usable(l.Address) {
		return l.Address, true
	}
	return netip.Addr{}, false
}

// Subscribe implements netwatch.Leases.
func (p *Pool) Subscribe(mac net.HardwareAddr, changed func()) (cancel func()) {
	return p.subscribers.Add(mac, changed)
}
