package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/internal/backoff"
)

const (
	interfaceName = "eth0"
	answerTimeout = 2 * time.Second
	renewRetry    = time.Minute
)

// The cap is low because a request costs nothing and someone is waiting.
var askAgain = backoff.Policy{First: 50 * time.Millisecond, Max: time.Second}

// leaseClient keeps the guest's address.
type leaseClient struct {
	link     netlink.Link
	reserved <-chan netip.Addr
	online   chan struct{} // Closed at the first address.
}

func newLeaseClient(reserved <-chan netip.Addr) (*leaseClient, error) {
	c := &leaseClient{reserved: reserved, online: make(chan struct{})}
	for _, name := range []string{"lo", interfaceName} {
		err := awaitDevice(name, func() bool {
			link, err := netlink.LinkByName(name)
			c.link = link
			return err == nil
		})
		if err != nil {
			return nil, err
		}
		if err := netlink.LinkSetUp(c.link); err != nil {
			return nil, fmt.Errorf("bring up %s: %w", name, err)
		}
	}
	return c, nil
}

func (c *leaseClient) run() {
	announce := sync.OnceFunc(func() { close(c.online) })
	for {
		lease, address := c.acquire()
		announce()
		c.hold(lease, address.IP)
		if err := netlink.AddrDel(c.link, address); err != nil {
			slog.Error("cannot give up the address", "error", err)
		}
	}
}

// acquire asks until it has an address, however long that takes.
func (c *leaseClient) acquire() (*nclient4.Lease, *netlink.Addr) {
	for n := 0; ; n++ {
		lease, err := c.exchange(nil)
		if err == nil {
			var address *netlink.Addr
			if address, err = c.configure(lease.ACK); err == nil {
				return lease, address
			}
		}
		if n%100 == 0 {
			slog.Warn("no address yet; still asking", "error", err)
		}
		time.Sleep(askAgain.Delay(n))
	}
}

// hold renews the lease, and returns when the address is no longer the guest's.
// Silence is not a refusal: the node keeps a lease for as long as its VM exists.
func (c *leaseClient) hold(lease *nclient4.Lease, address net.IP) {
	term := max(lease.ACK.IPAddressLeaseTime(time.Hour)/2, renewRetry)
	renew := time.NewTimer(term)
	defer renew.Stop()
	for {
		select {
		case reserved := <-c.reserved:
			if reserved.IsValid() && !address.Equal(reserved.AsSlice()) {
				return
			}
		case <-renew.C:
			_, err := c.exchange(lease)
			if _, refused := errors.AsType[*nclient4.ErrNak](err); refused {
				return
			}
			if err != nil {
				renew.Reset(renewRetry)
			} else {
				renew.Reset(term)
			}
		}
	}
}

// exchange renews held, or gets a new lease if it is nil. The socket lives only
// that long, because it sees every IP packet.
func (c *leaseClient) exchange(held *nclient4.Lease) (*nclient4.Lease, error) {
	client, err := nclient4.New(interfaceName, nclient4.WithTimeout(answerTimeout), nclient4.WithRetry(1))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if held != nil {
		return client.Renew(context.Background(), held)
	}
	return client.Request(context.Background())
}

func (c *leaseClient) configure(ack *dhcpv4.DHCPv4) (*netlink.Addr, error) {
	address := &netlink.Addr{IPNet: &net.IPNet{IP: ack.YourIPAddr, Mask: ack.SubnetMask()}}
	if err := netlink.AddrReplace(c.link, address); err != nil {
		return nil, fmt.Errorf("set address %s: %w", address, err)
	}
	if routers := ack.Router(); len(routers) > 0 {
		if err := netlink.RouteReplace(&netlink.Route{LinkIndex: c.link.Attrs().Index, Gw: routers[0]}); err != nil {
			return nil, fmt.Errorf("route via %s: %w", routers[0], err)
		}
	}
	return address, nil
}
