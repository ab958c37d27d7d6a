// Package dhcp leases addresses to a node's guests.
//
// The node reserves an address for a card before its guest starts, and the
// reservation is on disk before anyone hears of it. It lasts until it is
// released, however long the guest stays saved. The server only tells guests what
// was reserved, so no request can use up or take over an address. A guest that
// declines its address gets a free one in its place.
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

// The sizes of subnet that a pool accepts.
const (
	widestSubnet    = 16
	narrowestSubnet = 30
)

const (
	tableVersion = 1
	// shunned is how long a declined address is given out only if there is no other.
	shunned = 10 * time.Minute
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

// Advice is what one guest is told beside its address.
type Advice struct {
	Hostname string `json:"hostname,omitempty"`
	// Servers, unless there are none, replace the server's own name servers.
	Servers []netip.Addr `json:"servers,omitempty"`
	Search  []string     `json:"search,omitempty"`
	// Renew, unless zero, has the guest ask again that soon, and ask everyone after
	// half as long again. A guest that nothing else reaches then learns that it has moved.
	Renew time.Duration `json:"renew,omitempty"`
}

// Pool is the durable table of reservations in one subnet.
type Pool struct {
	path   string
	subnet netip.Prefix

	// writing orders changes. It is apart from mu so that a slow disk delays no
	// answer to a guest.
	writing sync.Mutex
	// declined holds when a guest last found each address in use.
	declined map[netip.Addr]time.Time

	mu          sync.Mutex
	byMAC       map[string]lease // Replaced, never changed.
	subscribers subscribers.Set
}

// CheckSubnet says why a pool cannot use subnet.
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
			return nil, fmt.Errorf("read DHCP leases: %s: the entry of %q is malformed or repeats another", path, l.Owner)
		}
		p.byMAC[l.MAC], taken[l.Address] = l, true
	}
	return p, nil
}

// Gateway is the node's own address, the first of the subnet.
func (p *Pool) Gateway() netip.Prefix {
	return netip.PrefixFrom(p.subnet.Addr().Next(), p.subnet.Bits())
}

// usable excludes the subnet's own address, the gateway and the broadcast address.
func (p *Pool) usable(a netip.Addr) bool {
	return p.subnet.Contains(a) && p.subnet.Contains(a.Next()) && a.Compare(p.Gateway().Addr()) > 0
}

// Reserve returns the address of owner's card. A card without one in this
// subnet gets prefer, if that is free, and otherwise any.
func (p *Pool) Reserve(owner string, mac net.HardwareAddr, prefer netip.Addr) (netip.Addr, error) {
	p.writing.Lock()
	defer p.writing.Unlock()
	held, ok := p.leases()[mac.String()]
	if ok && held.Owner != owner {
		return netip.Addr{}, fmt.Errorf("VM %s already has a card with the MAC %s", held.Owner, mac)
	} else if ok && p.usable(held.Address) {
		return held.Address, nil
	}
	return p.assign(lease{Owner: owner, MAC: mac.String(), Advice: held.Advice}, prefer)
}

// assign gives l an address that no card has.
func (p *Pool) assign(l lease, prefer netip.Addr) (netip.Addr, error) {
	taken := map[netip.Addr]bool{}
	for _, other := range p.leases() {
		taken[other.Address] = true
	}
	maps.DeleteFunc(p.declined, func(_ netip.Addr, when time.Time) bool { return time.Since(when) > shunned })
	l.Address = netip.Addr{}
	for address := range p.candidates(l.MAC, prefer) {
		if p.usable(address) && !taken[address] {
			if l.Address = address; p.declined[address].IsZero() {
				break
			}
		}
	}
	if !l.Address.IsValid() {
		return netip.Addr{}, fmt.Errorf("%w in %s", ErrExhausted, p.subnet)
	}
	if err := p.put(l); err != nil {
		return netip.Addr{}, err
	}
	p.subscribers.Notify(l.MAC)
	return l.Address, nil
}

// candidates go round the subnet from the card's hash. That makes it unlikely that
// a new guest gets the address of one that has just left and may return.
func (p *Pool) candidates(mac string, first netip.Addr) iter.Seq[netip.Addr] {
	size := uint32(1) << (32 - p.subnet.Bits())
	base, start := binary.BigEndian.Uint32(p.subnet.Addr().AsSlice()), crc32.ChecksumIEEE([]byte(mac))
	return func(yield func(netip.Addr) bool) {
		for n, address := uint32(0), first; yield(address) && n < size; n++ {
			address, _ = netip.AddrFromSlice(binary.BigEndian.AppendUint32(nil, base+(start+n)%size))
		}
	}
}

// decline moves a card off its address. If no other is free, it keeps that one.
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

// Advise sets what the guest behind a reserved card is told from now on.
func (p *Pool) Advise(mac net.HardwareAddr, advice Advice) error {
	p.writing.Lock()
	defer p.writing.Unlock()
	held, ok := p.leases()[mac.String()]
	if !ok {
		return fmt.Errorf("the card %s has no reservation", mac)
	} else if reflect.DeepEqual(held.Advice, advice) {
		return nil
	}
	held.Advice = advice
	return p.put(held)
}

// Retain frees whatever is held by an owner that does not exist.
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
