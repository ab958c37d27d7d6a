package bridge

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/netwatch/internal/nft"
)

// HostPort sends what arrives at a port of the host on to a guest.
type HostPort struct {
	// Protocol is the number of TCP, UDP or SCTP.
	Protocol    byte
	Host, Guest netip.AddrPort
}

// SetHostPorts replaces the host ports that are kept under the owner's name. It leaves out a port whose
// address is not one of the host's own, since that would capture traffic which is meant for others.
func SetHostPorts(owner string, ports []HostPort) error {
	own, err := hostPrefixes()
	if err != nil {
		return err
	}
	err = nft.ReplaceTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: fmt.Sprintf("torpor-ports-%.200s", owner)}, func(conn *nftables.Conn, table *nftables.Table) {
		if len(ports) == 0 {
			return
		}
		conn.AddTable(table)
		chain := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) func(...[]expr.Any) {
			c := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeNAT, Hooknum: hook, Priority: priority})
			return func(parts ...[]expr.Any) {
				nft.AddRule(conn, c, parts...)
			}
		}
		arriving := chain("arriving", nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
		local := chain("local", nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
		returning := chain("returning", nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
		for _, port := range ports {
			if !slices.ContainsFunc(own, func(p netip.Prefix) bool { return p.Addr() == port.Host.Addr() }) {
				continue
			}
			arriving(sentTo(port.Protocol, port.Host), redirect(port.Guest))
			local(sentTo(port.Protocol, port.Host), redirect(port.Guest))
			// A guest would answer its neighbour directly, from an address that the neighbour did not call.
			if n := slices.IndexFunc(own, func(p netip.Prefix) bool { return p.Contains(port.Guest.Addr()) }); n >= 0 {
				returning(sentTo(port.Protocol, port.Guest), nft.Within(nft.SourceAt, own[n]), nft.Redirected(), []expr.Any{&expr.Masq{}})
			}
		}
	})
	if err != nil {
		return fmt.Errorf("set up host ports (this needs the kernel's nf_tables, nft_nat and nft_ct): %w", err)
	}
	return nil
}

// hostPrefixes returns the host's IPv4 addresses with their subnets, except for loopback.
func hostPrefixes() (prefixes []netip.Prefix, err error) {
	addresses, err := net.InterfaceAddrs()
	for _, address := range addresses {
		if p, bad := netip.ParsePrefix(address.String()); bad == nil && p.Addr().Is4() && !p.Addr().IsLoopback() {
			prefixes = append(prefixes, p)
		}
	}
	return prefixes, err
}

func sentTo(protocol byte, to netip.AddrPort) []expr.Any {
	return append(nft.Within(nft.DestinationAt, netip.PrefixFrom(to.Addr(), 32)), nft.ToPort(protocol, to.Port())...)
}

func redirect(to netip.AddrPort) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, to.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2},
	}
}
