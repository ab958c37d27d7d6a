package dhcp

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/server4"
	"golang.org/x/time/rate"
)

const (
	// leaseTime only tells a guest how often to renew; nothing expires here. It
	// is long so that a guest keeps its address while the daemon is down.
	leaseTime = 7 * 24 * time.Hour
	// requestsPerSecond is what one guest is answered. An exchange takes two.
	requestsPerSecond = 20
	maxRequest        = 4096
)

// Server answers the guests on one link from a pool.
type Server struct {
	pool   *Pool
	dns    []net.IP
	conn   net.PacketConn
	limits map[netip.Addr]*rate.Limiter
}

// Listen opens the DHCP port on the named link. Guests are told to use the
// given name servers.
func Listen(link string, pool *Pool, dns []netip.Addr) (*Server, error) {
	conn, err := server4.NewIPv4UDPConn(link, &net.UDPAddr{Port: dhcpv4.ServerPort})
	if err != nil {
		return nil, fmt.Errorf("serve DHCP on %s: %w", link, err)
	}
	s := &Server{pool: pool, conn: conn, limits: map[netip.Addr]*rate.Limiter{}}
	for _, server := range dns {
		s.dns = append(s.dns, server.AsSlice())
	}
	return s, nil
}

// Run serves until ctx ends, and then closes the port.
func (s *Server) Run(ctx context.Context, log *slog.Logger) error {
	defer s.conn.Close()
	defer context.AfterFunc(ctx, func() { _ = s.conn.Close() })()
	buf := make([]byte, maxRequest)
	for {
		n, _, err := s.conn.ReadFrom(buf)
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return fmt.Errorf("read a DHCP request: %w", err)
		}
		request, err := dhcpv4.FromBytes(buf[:n])
		if err != nil {
			continue
		}
		reply := s.answer(request)
		if reply == nil {
			continue
		}
		// A guest that has no address yet, or the wrong one, hears only broadcasts.
		to := &net.UDPAddr{IP: net.IPv4bcast, Port: dhcpv4.ClientPort}
		if request.ClientIPAddr.Equal(reply.YourIPAddr) && reply.MessageType() == dhcpv4.MessageTypeAck {
			to.IP = request.ClientIPAddr
		}
		_, err = s.conn.WriteTo(reply.ToBytes(), to)
		log.Debug("answered a DHCP request", "mac", request.ClientHWAddr.String(), "type", reply.MessageType().String(), "error", err)
		if reply.MessageType() == dhcpv4.MessageTypeAck {
			s.pool.notify(request.ClientHWAddr.String())
		}
	}
}

// answer returns nil for a request that is not this server's to answer.
func (s *Server) answer(request *dhcpv4.DHCPv4) *dhcpv4.DHCPv4 {
	address, known := s.pool.Lookup(request.ClientHWAddr)
	if !known || request.OpCode != dhcpv4.OpcodeBootRequest {
		return nil
	}
	if s.limits[address] == nil {
		s.limits[address] = rate.NewLimiter(requestsPerSecond, requestsPerSecond)
	}
	if !s.limits[address].Allow() {
		return nil
	}

	gateway := net.IP(s.pool.Gateway().Addr().AsSlice())
	grant := []dhcpv4.Modifier{
		dhcpv4.WithYourIP(address.AsSlice()),
		dhcpv4.WithNetmask(net.CIDRMask(s.pool.subnet.Bits(), 32)),
		dhcpv4.WithRouter(gateway),
		dhcpv4.WithOption(dhcpv4.OptIPAddressLeaseTime(leaseTime)),
	}
	if len(s.dns) > 0 {
		grant = append(grant, dhcpv4.WithDNS(s.dns...))
	}
	wanted := request.RequestedIPAddress()
	if wanted == nil {
		wanted = request.ClientIPAddr
	}

	var kind dhcpv4.MessageType
	switch {
	case request.MessageType() == dhcpv4.MessageTypeDiscover:
		kind = dhcpv4.MessageTypeOffer
	case request.MessageType() != dhcpv4.MessageTypeRequest:
		return nil // A release or a decline changes no reservation.
	case wanted.Equal(address.AsSlice()):
		kind = dhcpv4.MessageTypeAck
	default:
		// A guest that woke on another network must hear that its address is gone.
		kind, grant = dhcpv4.MessageTypeNak, nil
	}
	reply, err := dhcpv4.NewReplyFromRequest(request,
		append(grant, dhcpv4.WithMessageType(kind), dhcpv4.WithOption(dhcpv4.OptServerIdentifier(gateway)))...)
	if err != nil {
		return nil
	}
	return reply
}
