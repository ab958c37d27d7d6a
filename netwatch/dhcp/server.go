package dhcp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/server4"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// leaseTime only tells a guest how often to renew, because the pool never expires a lease. It is
	// long so that a guest keeps its address while the daemon is down.
	leaseTime = 7 * 24 * time.Hour
	// requestsPerSecond limits the replies to one guest. Getting a lease takes two.
	requestsPerSecond = 20
	maxRequest        = 4096
	// declineEvery limits how often a guest can have its address changed. RFC 2131 tells clients to
	// wait this long.
	declineEvery = 10 * time.Second
)

// Server answers the guests on one link from a pool.
type Server struct {
	pool   *Pool
	dns    []netip.Addr
	mtu    uint16
	conn   net.PacketConn
	strays strays
	// declines are handled outside the request loop, because they write to the disk.
	declines chan lease

	mu     sync.Mutex
	limits map[string]limits
}

// limits are the rate limits of one NIC.
type limits struct{ requests, declines *rate.Limiter }

// Listen opens the DHCP port on the named link. Guests are told to use the
// given name servers, and the MTU that the link has now.
func Listen(link string, pool *Pool, dns []netip.Addr) (*Server, error) {
	s := &Server{pool: pool, dns: dns, limits: map[string]limits{}, declines: make(chan lease, 16)}
	found, err := net.InterfaceByName(link)
	if err == nil {
		s.mtu = uint16(min(found.MTU, math.MaxUint16))
		s.conn, err = server4.NewIPv4UDPConn(link, &net.UDPAddr{Port: dhcpv4.ServerPort})
	}
	if err == nil {
		s.strays, err = listenForStrays(link, pool.Gateway().Addr())
		if err != nil {
			_ = s.conn.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("serve DHCP on %s: %w", link, err)
	}
	return s, nil
}

// Run serves until ctx ends, and then closes the port.
func (s *Server) Run(ctx context.Context, log *slog.Logger) error {
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return s.serve(ctx, s.conn, log) })
	tasks.Go(func() error { return s.serve(ctx, s.strays, log) })
	for {
		select {
		case l := <-s.declines:
			err := s.pool.decline(l.MAC, l.Address)
			log.Warn("a guest declined its address, as if another host had it", "mac", l.MAC, "address", l.Address, "error", err)
		case <-ctx.Done():
			_ = errors.Join(s.conn.Close(), s.strays.Close())
			return tasks.Wait()
		}
	}
}

func (s *Server) serve(ctx context.Context, from net.PacketConn, log *slog.Logger) error {
	for buf := make([]byte, maxRequest); ; {
		n, _, err := from.ReadFrom(buf)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // Run closed the socket because ctx ended.
		} else if err != nil && !errors.Is(err, unix.ENETDOWN) {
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
		// A guest that has no address yet, or the wrong one, receives only broadcasts.
		to := &net.UDPAddr{IP: net.IPv4bcast, Port: dhcpv4.ClientPort}
		if !reply.ClientIPAddr.IsUnspecified() {
			to.IP = reply.ClientIPAddr
		}
		_, err = s.conn.WriteTo(reply.ToBytes(), to)
		log.Debug("answered a DHCP request", "mac", request.ClientHWAddr.String(), "type", reply.MessageType().String(), "error", err)
		if reply.MessageType() == dhcpv4.MessageTypeAck {
			s.pool.subscribers.Notify(request.ClientHWAddr.String())
		}
	}
}

// answer returns the reply to a request. It returns nil if none is due, or if the NIC has no
// reservation here.
func (s *Server) answer(request *dhcpv4.DHCPv4) *dhcpv4.DHCPv4 {
	held := s.pool.leases()[request.ClientHWAddr.String()]
	if !s.pool.usable(held.Address) || request.OpCode != dhcpv4.OpcodeBootRequest || !s.limitsOf(held.MAC).requests.Allow() {
		return nil
	}
	address, gateway := net.IP(held.Address.AsSlice()), net.IP(s.pool.Gateway().Addr().AsSlice())
	wanted := request.RequestedIPAddress()
	if wanted == nil {
		wanted = request.ClientIPAddr
	}

	kind, content := dhcpv4.MessageTypeAck, s.network(held.Advice)
	if request.ClientIPAddr.Equal(address) {
		content = append(content, dhcpv4.WithClientIP(address))
	}
	switch asked := request.MessageType(); {
	case asked == dhcpv4.MessageTypeDiscover:
		kind, content = dhcpv4.MessageTypeOffer, append(content, grant(held)...)
	case asked == dhcpv4.MessageTypeRequest && wanted.Equal(address):
		content = append(content, grant(held)...)
	case asked == dhcpv4.MessageTypeRequest:
		// A guest that woke on another network must be told that its address is gone.
		kind, content = dhcpv4.MessageTypeNak, nil
	case asked == dhcpv4.MessageTypeInform && wanted.Equal(address):
	case asked == dhcpv4.MessageTypeDecline && wanted.Equal(address) && s.limitsOf(held.MAC).declines.Allow():
		select {
		case s.declines <- held:
		default:
			// The queue is full. The guest is offered the same address, and declines again.
		}
		return nil
	default:
		// A DHCPRELEASE frees nothing, because a VM keeps its address for as long as it exists.
		return nil
	}
	reply, err := dhcpv4.NewReplyFromRequest(request,
		append(content, dhcpv4.WithMessageType(kind), dhcpv4.WithOption(dhcpv4.OptServerIdentifier(gateway)))...)
	if err != nil {
		return nil
	}
	return reply
}

func (s *Server) limitsOf(mac string) limits {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.limits[mac]; !known {
		leases := s.pool.leases()
		maps.DeleteFunc(s.limits, func(other string, _ limits) bool { return leases[other].MAC == "" })
		s.limits[mac] = limits{rate.NewLimiter(requestsPerSecond, requestsPerSecond), rate.NewLimiter(rate.Every(declineEvery), 1)}
	}
	return s.limits[mac]
}

// network returns the DHCP options for the netmask, router, MTU, name servers, search domains and hostname.
func (s *Server) network(advice Advice) []dhcpv4.Modifier {
	content := []dhcpv4.Modifier{dhcpv4.WithNetmask(net.CIDRMask(s.pool.subnet.Bits(), 32)), dhcpv4.WithRouter(s.pool.Gateway().Addr().AsSlice())}
	content = append(content, dhcpv4.WithGeneric(dhcpv4.OptionInterfaceMTU, dhcpv4.Uint16(s.mtu).ToBytes()))
	if len(advice.Servers) == 0 {
		advice.Servers = s.dns
	}
	var servers []net.IP
	for _, server := range advice.Servers {
		if server.Is4() {
			servers = append(servers, server.AsSlice())
		}
	}
	if len(servers) > 0 {
		content = append(content, dhcpv4.WithDNS(servers...))
	}
	var search []string
	for _, domain := range advice.Search {
		domain = strings.TrimSuffix(domain, ".")
		if domain != "" {
			search = append(search, domain)
		}
	}
	if len(search) > 0 {
		content = append(content, dhcpv4.WithDomainSearchList(search...))
	}
	if advice.Hostname != "" {
		content = append(content, dhcpv4.WithOption(dhcpv4.OptHostName(advice.Hostname)))
	}
	return content
}

func grant(l lease) []dhcpv4.Modifier {
	content := []dhcpv4.Modifier{dhcpv4.WithYourIP(l.Address.AsSlice()), dhcpv4.WithOption(dhcpv4.OptIPAddressLeaseTime(leaseTime))}
	if renew := l.Advice.Renew; renew > 0 {
		content = append(content, dhcpv4.WithOption(dhcpv4.OptRenewTimeValue(renew)), dhcpv4.WithOption(dhcpv4.OptRebindingTimeValue(renew*3/2)))
	}
	return content
}
