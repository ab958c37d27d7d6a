package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
)

// These are the offsets of the addresses in an IPv4 header.
const sourceAt, destinationAt = 12, 16

// ownRules is the number of rules in natChain, not counting the exceptions.
const natChain, ownRules = "leaving", 3

// Masquerade sets up NAT, so that guests reach other networks from the host's address. The networks in
// except see the guest's own address.
func (b *Bridge) Masquerade(except []netip.Prefix) error {
	err := replaceTable(b.table(), func(conn *nftables.Conn, table *nftables.Table) {
		conn.AddTable(table)
		chain := conn.AddChain(&nftables.Chain{
			Table: table, Name: natChain, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
		})
		// Exempt broadcasts and multicasts too. On a host with br_netfilter, those between guests pass
		// through this chain.
		for _, network := range append([]netip.Prefix{b.subnet, netip.MustParsePrefix("224.0.0.0/3")}, except...) {
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(within(destinationAt, network), &expr.Verdict{Kind: expr.VerdictReturn})})
		}
		conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(within(sourceAt, b.subnet), &expr.Masq{})})
	})
	if err != nil {
		return fmt.Errorf("set up NAT (this needs the kernel's nf_tables and nft_masq): %w", err)
	}
	return nil
}

// Unmasquerade undoes Masquerade.
func (b *Bridge) Unmasquerade() error {
	return replaceTable(b.table(), func(*nftables.Conn, *nftables.Table) {})
}

func (b *Bridge) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "torpor-" + b.link.Attrs().Name}
}

// replaceTable deletes an nftables table and runs fill, in one transaction.
func replaceTable(table *nftables.Table, fill func(*nftables.Conn, *nftables.Table)) error {
	conn, err := nftables.New(nftables.WithSockOptions(enlargeBuffers))
	if err != nil {
		return err
	}
	conn.DelTable(conn.AddTable(table))
	fill(conn, table)
	return conn.Flush()
}

// enlargeBuffers makes room for a transaction of thousands of rules, which goes in one message and is echoed rule by rule.
// The kernel takes only the memory that is used.
func enlargeBuffers(conn *netlink.Conn) error {
	const size = 256 << 20
	// These fall back to the host's maximum where the process may not exceed that.
	return errors.Join(conn.SetWriteBuffer(size), conn.SetReadBuffer(size))
}

func within(at uint32, network netip.Prefix) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: at, Len: 4},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: net.CIDRMask(network.Bits(), 32), Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: network.Masked().Addr().AsSlice()},
	}
}
