package bridge

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"

	"github.com/torpor/torpor/netwatch/internal/nft"
)

// ownRules is the number of rules in natChain, not counting the exceptions.
const natChain, ownRules = "leaving", 3

// Masquerade sets up NAT, so that guests reach other networks from the host's address. The networks in
// except and peers see the guest's own address. Only those in peers can be read back.
func (b *Bridge) Masquerade(except []netip.Prefix, peers ...netip.Prefix) error {
	err := nft.ReplaceTable(b.table(), func(conn *nftables.Conn, table *nftables.Table) {
		conn.AddTable(table)
		chain := conn.AddChain(&nftables.Chain{
			Table: table, Name: natChain, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		})
		// Exempt broadcasts and multicasts too. On a host with br_netfilter, those between guests pass
		// through this chain.
		for _, network := range append([]netip.Prefix{b.subnet, netip.MustParsePrefix("224.0.0.0/3")}, except...) {
			nft.AddRule(conn, chain, nft.Within(nft.DestinationAt, network), nft.Verdict(expr.VerdictReturn))
		}
		// Either verdict ends this chain. The difference only tells the two kinds apart.
		for _, network := range peers {
			nft.AddRule(conn, chain, nft.Within(nft.DestinationAt, network), nft.Verdict(expr.VerdictAccept))
		}
		nft.AddRule(conn, chain, nft.Within(nft.SourceAt, b.subnet), nft.Part{&expr.Masq{}})
	})
	if err != nil {
		return fmt.Errorf("set up NAT (this needs the kernel's nf_tables and nft_masq): %w", err)
	}
	return nil
}

// ExemptPeers returns the peers of the last Masquerade, also that of an earlier process, as far as they can be read.
func (b *Bridge) ExemptPeers() (peers []netip.Prefix) {
	rules, _ := new(nftables.Conn).GetRules(b.table(), &nftables.Chain{Name: natChain})
	for _, rule := range rules {
		var network net.IPNet
		for _, part := range rule.Exprs {
			switch part := part.(type) {
			case *expr.Bitwise:
				network.Mask = part.Mask
			case *expr.Cmp:
				network.IP = part.Data
			case *expr.Verdict:
				if peer, valid := netipx.FromStdIPNet(&network); valid && part.Kind == expr.VerdictAccept {
					peers = append(peers, peer)
				}
			}
		}
	}
	return peers
}

// Unmasquerade undoes Masquerade.
func (b *Bridge) Unmasquerade() error { return nft.RemoveTable(b.table()) }

// Masquerades reports whether the NAT rules are complete, for the given number of exceptions. It
// returns true if that cannot be found out.
func (b *Bridge) Masquerades(exceptions int) bool {
	return nft.HasRules(b.table(), natChain, exceptions+ownRules)
}

func (b *Bridge) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "torpor-" + b.Name()}
}
