// Package destination describes the places that are closed to pods: the host itself, and link-local addresses.
package destination

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// FetchMark is the socket mark (SO_MARK) of a connection that the node makes for a pod, to a place that the pod has named.
const FetchMark = 0x70

// LinkLocal is the IPv4 network in which clouds have their metadata services.
var LinkLocal = netip.MustParsePrefix("169.254.0.0/16")

// Range is one TCP and UDP port in a network, or everything in it if Port is zero.
type Range struct {
	Network netip.Prefix
	Port    uint16
}

// One returns the range of a single address.
func One(address netip.Addr, port uint16) Range {
	return Range{netip.PrefixFrom(address, address.BitLen()), port}
}

// Parse reads an IPv4 range, which is written ADDRESS[/BITS][:PORT].
func Parse(text string) (Range, error) {
	place, digits, hasPort := strings.Cut(text, ":")
	if !strings.Contains(place, "/") {
		place += "/32"
	}
	network, err := netip.ParsePrefix(place)
	port, _ := strconv.ParseUint(digits, 10, 32) // What is no number gives a port that is out of range.
	if err != nil || hasPort && (port < 1 || port > 65535) {
		return Range{}, errors.New("want an IPv4 address or network with an optional port, such as 10.0.0.7:5432 or 10.0.0.0/24")
	}
	return Range{network.Masked(), uint16(port)}, nil
}

// Covers reports whether one of the ranges has the address and port.
func Covers(ranges []Range, to netip.AddrPort) bool {
	return slices.ContainsFunc(ranges, func(r Range) bool {
		return r.Network.Contains(to.Addr().Unmap()) && (r.Port == 0 || r.Port == to.Port())
	})
}

// IsHost reports whether a connection to the address would stay on this host. It returns true if that cannot be found out.
func IsHost(address netip.Addr) bool {
	address = address.Unmap().WithZone("")
	if address.IsLoopback() || address.IsUnspecified() {
		return true
	}
	own, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, bad := netip.ParsePrefix(a.String())
		return bad == nil && prefix.Addr() == address
	})
}
