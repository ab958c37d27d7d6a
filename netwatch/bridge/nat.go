package bridge

import (
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/torpor/torpor/netwatch/internal/nft"
)

// ownRules is the number of rules in natChain, not counting the exceptions.
const natChain, ownRules = "leaving", 3

// Masquerade sets up NAT, so that guests reach other networks from the host's address. The networks in
// except see the guest's own address.
func (b *Bridge) Masquerade(except []netip.Prefix) error {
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
		nft.AddRule(conn, chain, nft.Within(nft.SourceAt, b.subnet), nft.Part{&expr.Masq{}})
	})
	if err != nil {
		return fmt.Errorf("set up NAT (this needs the kernel's nf_tables and nft_masq): %w", err)
	}
	return nil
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
