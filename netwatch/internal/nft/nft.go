// Package nft has the pieces of nftables rules that several of the node's tables share.
package nft

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// These are the offsets of the addresses in an IPv4 header, and of the destination port in a TCP, UDP or SCTP header.
const (
	SourceAt      = 12
	DestinationAt = 16
	PortAt        = 2
)

// Part is a match or an action. A rule is a sequence of parts.
type Part = []expr.Any

// Open returns a connection that can send large transactions.
func Open(options ...nftables.ConnOption) (*nftables.Conn, error) {
	return nftables.New(append(options, nftables.WithSockOptions(enlargeBuffers))...)
}

// enlargeBuffers makes room for a transaction of thousands of rules, which goes in one message and is echoed rule by rule.
// The kernel takes only the memory that is used.
func enlargeBuffers(conn *netlink.Conn) error {
	const size = 256 << 20
	// These fall back to the host's maximum where the process may not exceed that.
	return errors.Join(conn.SetWriteBuffer(size), conn.SetReadBuffer(size))
}

// ReplaceTable deletes a table and runs fill, which may add it again, in one transaction.
func ReplaceTable(table *nftables.Table, fill func(*nftables.Conn, *nftables.Table)) error {
	conn, err := Open()
	if err != nil {
		return err
	}
	conn.DelTable(conn.AddTable(table))
	fill(conn, table)
	return conn.Flush()
}

// RemoveTable succeeds if there is no such table, also in a kernel without nftables.
func RemoveTable(table *nftables.Table) error {
	err := ReplaceTable(table, func(*nftables.Conn, *nftables.Table) {})
	if lacksNftables(err) {
		return nil
	}
	return err
}

func lacksNftables(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)
}

// HasRules reports whether a chain has the given number of rules. It returns true if that cannot be found out.
func HasRules(table *nftables.Table, chain string, count int) bool {
	rules, err := new(nftables.Conn).GetRules(table, &nftables.Chain{Table: table, Name: chain})
	return err != nil && !errors.Is(err, unix.ENOENT) || len(rules) == count
}

// AddRule appends a rule to a chain.
func AddRule(conn *nftables.Conn, chain *nftables.Chain, parts ...Part) {
	conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(parts...)})
}

// Equals matches if what load puts in the first register is value.
func Equals(load expr.Any, value []byte) Part {
	return Part{load, &expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: value}}
}

// HasBits matches if what load puts in the first register has any of the bits.
func HasBits(load expr.Any, bits []byte) Part {
	zero := make([]byte, len(bits))
	return Part{
		load, &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: zero},
		&expr.Cmp{Register: 1, Op: expr.CmpOpNeq, Data: zero},
	}
}

// Address loads the address at an offset in the IPv4 header into the first register.
func Address(at uint32) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: at, Len: 4}
}

// Within matches if the address at an offset in the IPv4 header is in the network.
func Within(at uint32, network netip.Prefix) Part {
	return Part{
		Address(at), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: net.CIDRMask(network.Bits(), 32), Xor: make([]byte, 4)},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: network.Masked().Addr().AsSlice()},
	}
}

// Protocol matches packets of an IP protocol.
func Protocol(number byte) Part {
	return Equals(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, []byte{number})
}

// ToPort matches packets for a port of TCP, UDP or SCTP.
func ToPort(protocol byte, port uint16) Part {
	load := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: PortAt, Len: 2}
	return append(Protocol(protocol), Equals(load, binary.BigEndian.AppendUint16(nil, port))...)
}

// ArrivesOn matches packets that have come in through the named link.
func ArrivesOn(link string) Part {
	return Equals(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, []byte(link+"\x00"))
}

// LeavesOn matches packets that go out through the named link.
func LeavesOn(link string) Part {
	return Equals(&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, []byte(link+"\x00"))
}

// GuestsGroup is the device group of every node's own bridge, by which the rules of one node know the guests of another
// on the same host, and those of a bridge that had another name.
const GuestsGroup = 0x746f7270

// FromGuests matches packets that have come in through a link in GuestsGroup, and ToGuests those that go out through one.
var (
	FromGuests = Equals(&expr.Meta{Key: expr.MetaKeyIIFGROUP, Register: 1}, binary.NativeEndian.AppendUint32(nil, GuestsGroup))
	ToGuests   = Equals(&expr.Meta{Key: expr.MetaKeyOIFGROUP, Register: 1}, binary.NativeEndian.AppendUint32(nil, GuestsGroup))
)

// Verdict ends a rule.
func Verdict(kind expr.VerdictKind) Part { return Part{&expr.Verdict{Kind: kind}} }

// Redirected matches the packets of a connection whose destination has been translated.
func Redirected() Part {
	const destinationNAT = 1 << 5
	return HasBits(&expr.Ct{Key: expr.CtKeySTATUS, Register: 1}, binary.NativeEndian.AppendUint32(nil, destinationNAT))
}
