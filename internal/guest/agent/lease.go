package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	interfaceName = "eth0"
	answerTimeout = 2 * time.Second
	renewRetry    = time.Minute
)

// The cap is low because a request costs nothing and someone is waiting.
var askAgain = backoff.Policy{First: 50 * time.Millisecond, Max: time.Second}

var askMTU = dhcpv4.WithRequestedOptions(dhcpv4.OptionInterfaceMTU)

// leaseClient keeps the guest's card: its address, and in a copy its MAC.
type leaseClient struct {
	*agent
	link   netlink.Link
	online chan struct{} // Closed at the first address.
	// address is what the card was last given.
	address *netlink.Addr
	// wanted is the node's word, and taken what the guest has.
	wanted, taken guest.Identity
	// lent means that the server is not the node.
	lent bool
}

func newLeaseClient(a *agent) (*leaseClient, error) {
	c := &leaseClient{agent: a, online: make(chan struct{})}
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

// run never returns. If idle, it does nothing until the guest is to be another.
func (c *leaseClient) run(idle bool) {
	announce := sync.OnceFunc(func() { close(c.online) })
	for failures := 0; ; failures++ {
		for idle && c.wanted == c.taken {
			setup := <-c.setups
			if c.hear(setup); setup.Lent && c.wanted == c.taken {
				c.remindSystem(setup.Address)
			}
		}
		select {
		case setup := <-c.setups:
			c.hear(setup)
		default:
		}
		err := c.findCard()
		if err == nil && c.wanted != c.taken {
			err = c.rename()
			if idle = err == nil && c.command == nil && leaveToSystem(c.link); idle {
				continue
			}
		}
		var lease *nclient4.Lease
		if err == nil {
			lease, err = c.exchange(nil)
		}
		if err == nil {
			err = c.configure(lease.ACK)
		}
		if err == nil {
			announce()
			c.hold(lease)
			failures = -1
			continue
		}
		if failures%100 == 0 {
			slog.Warn("no address yet; still asking", "error", err)
		}
		time.Sleep(askAgain.Delay(failures))
	}
}

func (c *leaseClient) hear(setup guest.Setup) {
	c.wanted, c.lent = cmp.Or(setup.Identity, c.wanted), setup.Lent
}

// remindSystem has one that clings to another address than the node knows of ask anew.
func (c *leaseClient) remindSystem(known netip.Addr) {
	card, err := firstCard()
	if err != nil {
		return
	}
	held, _ := netlink.AddrList(card, netlink.FAMILY_V4)
	if len(held) > 0 && !slices.ContainsFunc(held, func(a netlink.Addr) bool { return a.IP.Equal(known.AsSlice()) }) {
		c.restartNetworkServices()
		leaveToSystem(card)
	}
}

// findCard is for a system, whose card the node may swap.
func (c *leaseClient) findCard() (err error) {
	if c.command == nil {
		if c.link, err = firstCard(); err == nil {
			err = netlink.LinkSetUp(c.link)
		}
	}
	return err
}

func (c *leaseClient) rename() error {
	if err := c.become(c.link, c.wanted); err != nil {
		c.update(func(s *guest.Status) { s.Problem = summary(err) })
		return err
	}
	c.taken, c.address = c.wanted, nil
	c.update(func(s *guest.Status) { s.MachineID, s.Problem = c.taken.MachineID, "" })
	return nil
}

// firstCard finds a system's, whatever that has named it.
func firstCard() (netlink.Link, error) {
	links, err := netlink.LinkList()
	for _, link := range links {
		if link.Type() == "device" && link.Attrs().EncapType == "ether" {
			return link, nil
		}
	}
	return nil, errors.Join(errors.New("the guest has no network card"), err)
}

// hold renews the lease, and returns when the address may no longer be the guest's.
// The node's silence is not a refusal, since it keeps a lease for as long as its VM exists.
func (c *leaseClient) hold(lease *nclient4.Lease) {
	term := max(lease.ACK.IPAddressLeaseTime(time.Hour)/2, renewRetry)
	age := func() time.Duration { return time.Now().Round(0).Sub(lease.CreationTime.Round(0)).Abs() }
	renew := time.NewTimer(term)
	defer renew.Stop()
	for {
		select {
		case setup := <-c.setups:
			c.hear(setup)
			if c.wanted != c.taken || (setup.Address.IsValid() || setup.Lent) && !c.address.IP.Equal(setup.Address.AsSlice()) {
				return
			}
			// Whether the timer ran while the guest was saved depends on the hypervisor, so the lease's age decides.
			if c.lent && age() > term/2 {
				renew.Reset(0)
			}
		case <-renew.C:
			renewed, err := c.exchange(lease)
			switch _, refused := errors.AsType[*nclient4.ErrNak](err); {
			case refused:
				_ = netlink.AddrDel(c.link, c.address) // The command may have done so.
				return
			case err != nil && c.lent && age() > term*7/4:
				return
			case err != nil:
				renew.Reset(renewRetry)
			default:
				lease = renewed
				renew.Reset(term)
			}
		}
	}
}

// exchange renews held, or gets a new lease if it is nil. The socket lives only
// that long, because it sees every IP packet.
func (c *leaseClient) exchange(held *nclient4.Lease) (*nclient4.Lease, error) {
	client, err := nclient4.New(c.link.Attrs().Name, nclient4.WithTimeout(answerTimeout), nclient4.WithRetry(1))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	if held != nil {
		return client.Renew(context.Background(), held)
	}
	return client.Request(context.Background(), askMTU)
}

func (c *leaseClient) configure(ack *dhcpv4.DHCPv4) error {
	address := &netlink.Addr{IPNet: &net.IPNet{IP: ack.YourIPAddr, Mask: ack.SubnetMask()}}
	if c.address != nil && !c.address.Equal(*address) {
		_ = netlink.AddrDel(c.link, c.address) // The command may have done so.
	}
	if err := netlink.AddrReplace(c.link, address); err != nil {
		return fmt.Errorf("set address %s: %w", address, err)
	}
	c.address = address
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, ack.Options); err == nil {
		_ = netlink.LinkSetMTU(c.link, int(mtu)) // The card keeps its own if it cannot have that.
	}
	if routers := ack.Router(); len(routers) > 0 {
		// A server that gives out single addresses names a router outside them.
		route := &netlink.Route{LinkIndex: c.link.Attrs().Index, Gw: routers[0], Flags: int(netlink.FLAG_ONLINK)}
		if err := netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("route via %s: %w", routers[0], err)
		}
	}
	return nil
}
