package bridge

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/netwatch/internal/nft"
)

const (
	// EthernetMTU is the MTU of a guest that has been told of no other.
	EthernetMTU = 1500
	// maxMTU is the largest that a guest gets. The hypervisors' own limits are higher.
	maxMTU     = 9000
	clampChain = "clamp"
)

// UplinkMTU returns the least MTU of the host's default route and of the link that has the host's address.
func UplinkMTU(host netip.Addr) int {
	var mtus []int
	addLink := func(index int) {
		if link, err := netlink.LinkByIndex(index); err == nil {
			mtus = append(mtus, link.Attrs().MTU)
		}
	}
	// What cannot be listed is left out.
	addresses, _ := netlink.AddrList(nil, netlink.FAMILY_V4)
	if n := slices.IndexFunc(addresses, func(a netlink.Addr) bool { return a.IP.Equal(host.AsSlice()) }); n >= 0 {
		addLink(addresses[n].LinkIndex)
	}
	// This asks for the route to an address that is set aside for documentation, and sends nothing.
	routes, _ := netlink.RouteGet([]byte{192, 0, 2, 1})
	for _, route := range routes {
		if addLink(route.LinkIndex); route.MTU > 0 {
			mtus = append(mtus, route.MTU)
		}
	}
	if len(mtus) == 0 {
		return EthernetMTU
	}
	return slices.Min(append(mtus, maxMTU))
}

// MTU returns the bridge's MTU, which Plug gives each tap.
func (b *Bridge) MTU() int { return b.link.Attrs().MTU }

// SetMTU changes the bridge's MTU. Below EthernetMTU it also lowers the segment size that either end of a TCP
// connection announces, for guests that ignore the MTU in their DHCP lease.
func (b *Bridge) SetMTU(mtu int) error {
	if err := netlink.LinkSetMTU(b.link, mtu); err != nil {
		return fmt.Errorf("give bridge %s the MTU %d: %w", b.Name(), mtu, err)
	}
	b.link.Attrs().MTU = mtu
	return b.Clamp()
}

// Clamp writes the rules of SetMTU again.
func (b *Bridge) Clamp() error {
	mtu := b.MTU()
	if mtu >= EthernetMTU {
		return nft.RemoveTable(b.clampTable())
	}
	const headers, flagsAt, segmentSizeOption = 40, 13, 2
	err := nft.ReplaceTable(b.clampTable(), func(conn *nftables.Conn, table *nftables.Table) {
		chain := conn.AddChain(&nftables.Chain{
			Table: conn.AddTable(table), Name: clampChain, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityMangle,
		})
		opens := nft.HasBits(&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsAt, Len: 1}, []byte{syn})
		// The kernel never raises the size that way.
		lower := nft.Part{
			&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, uint16(mtu-headers))},
			&expr.Exthdr{Op: expr.ExthdrOpTcpopt, Type: segmentSizeOption, Offset: 2, Len: 2, SourceRegister: 1},
		}
		nft.AddRule(conn, chain, nft.ArrivesOn(b.Name()), nft.Protocol(unix.IPPROTO_TCP), opens, lower)
		nft.AddRule(conn, chain, nft.LeavesOn(b.Name()), nft.Protocol(unix.IPPROTO_TCP), opens, lower)
	})
	if err != nil {
		return fmt.Errorf("limit the size of guests' TCP segments (this needs the kernel's nf_tables): %w", err)
	}
	return nil
}

// Clamps reports whether the rules of SetMTU are in place, if it needs any.
func (b *Bridge) Clamps() bool {
	return b.MTU() >= EthernetMTU || nft.HasRules(b.clampTable(), clampChain, 2)
}

func (b *Bridge) clampTable() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "torpor-mtu-" + b.Name()}
}
