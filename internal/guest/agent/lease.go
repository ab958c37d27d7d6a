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

// askAgain is the back-off between DHCP requests. Its cap is low, because a request is cheap and the
// pod is waiting.
var askAgain = backoff.Policy{First: 50 * time.Millisecond, Max: time.Second}

var askMTU = dhcpv4.WithRequestedOptions(dhcpv4.OptionInterfaceMTU)

// leaseClient is the agent's DHCP client. It also gives a forked or cloned guest its new identity.
type leaseClient struct {
	*agent
	link netlink.Link
	// online is closed when the guest first has an address.
	online chan struct{}
	// address is the address that was last set on the NIC.
	address *netlink.Addr
	// wanted is the identity that the node asked for, and taken is the one that the guest has.
	wanted, taken guest.Identity
	// external is true if the DHCP server is not the node's own.
	external bool
	// mtu is the last that was set for the node.
	mtu int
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

// run keeps the guest's address, and never returns. If idle is true, it leaves that to the guest's own
// DHCP client until the guest gets a new identity.
func (c *leaseClient) run(idle bool) {
	announce := sync.OnceFunc(func() { close(c.online) })
	for failures := 0; ; failures++ {
		for idle && c.wanted == c.taken {
			setup := <-c.setups
			c.record(setup)
			if setup.ExternalLease && c.wanted == c.taken {
				c.restartOwnClient(setup.Address)
			}
		}
		select {
		case setup := <-c.setups:
			c.record(setup)
		default:
		}
		err := c.findNIC()
		if err == nil && c.wanted != c.taken {
			err = c.rename()
			idle = err == nil && c.pod == nil && awaitOwnClient(c.link)
			if idle {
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

func (c *leaseClient) record(setup guest.Setup) {
	c.wanted = cmp.Or(setup.Identity, c.wanted)
	c.external = setup.ExternalLease
	if setup.MTU > 0 {
		c.setMTU(setup.MTU)
	}
}

// setMTU sets the MTU that the node names, once. A guest that then chooses another keeps that until the node's changes.
func (c *leaseClient) setMTU(mtu int) {
	if mtu == c.mtu {
		return
	}
	if nic, err := firstNIC(); err == nil && netlink.LinkSetMTU(nic, mtu) == nil {
		c.mtu = mtu
	}
}

// restartOwnClient makes a full-OS guest ask for a new lease, if it holds an address other than the
// one that the node knows.
func (c *leaseClient) restartOwnClient(known netip.Addr) {
	nic, err := firstNIC()
	if err != nil {
		return
	}
	held, _ := netlink.AddrList(nic, netlink.FAMILY_V4)
	if len(held) > 0 && !slices.ContainsFunc(held, func(a netlink.Addr) bool { return a.IP.Equal(known.AsSlice()) }) {
		c.restartNetworkServices()
		awaitOwnClient(nic)
	}
}

// findNIC looks up the NIC of a full-OS guest again, because the node may have swapped it.
func (c *leaseClient) findNIC() (err error) {
	if c.pod != nil {
		return nil
	}
	c.link, err = firstNIC()
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(c.link)
}

func (c *leaseClient) rename() error {
	if err := c.assumeIdentity(c.link, c.wanted); err != nil {
		c.update(func(s *guest.Status) { s.Problem = summary(err) })
		return err
	}
	c.taken, c.address = c.wanted, nil
	c.update(func(s *guest.Status) { s.MachineID, s.Problem = c.taken.MachineID, "" })
	return nil
}

// firstNIC returns the guest's first Ethernet device, whatever its name.
func firstNIC() (netlink.Link, error) {
	links, err := netlink.LinkList()
	for _, link := range links {
		if link.Type() == "device" && link.Attrs().EncapType == "ether" {
			return link, nil
		}
	}
	return nil, errors.Join(errors.New("the guest has no network card"), err)
}

// hold renews the lease, and returns when the address may no longer belong to the guest. An unanswered
// renewal does not end a lease from the node, which keeps it for as long as the VM exists.
func (c *leaseClient) hold(lease *nclient4.Lease) {
	term := max(lease.ACK.IPAddressLeaseTime(time.Hour)/2, renewRetry)
	age := func() time.Duration { return time.Now().Round(0).Sub(lease.CreationTime.Round(0)).Abs() }
	renew := time.NewTimer(term)
	defer renew.Stop()
	for {
		select {
		case setup := <-c.setups:
			c.record(setup)
			mustMatch := setup.Address.IsValid() || setup.ExternalLease
			if c.wanted != c.taken || mustMatch && !c.address.IP.Equal(setup.Address.AsSlice()) {
				return
			}
			// Whether timers run while a guest is saved depends on the hypervisor, so go by the
			// lease's age on the wall clock.
			if c.external && age() > term/2 {
				renew.Reset(0)
			}
		case <-renew.C:
			renewed, err := c.exchange(lease)
			switch _, refused := errors.AsType[*nclient4.ErrNak](err); {
			case refused:
				// This fails if a container has already removed the address.
				_ = netlink.AddrDel(c.link, c.address)
				return
			case err != nil && c.external && age() > term*7/4:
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

// exchange renews held, or gets a new lease if held is nil. The raw socket is open only during the
// exchange, because it receives every IP packet.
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
		// This fails if a container has already removed the address.
		_ = netlink.AddrDel(c.link, c.address)
	}
	if err := netlink.AddrReplace(c.link, address); err != nil {
		return fmt.Errorf("set address %s: %w", address, err)
	}
	c.address = address
	if mtu, err := dhcpv4.GetUint16(dhcpv4.OptionInterfaceMTU, ack.Options); err == nil {
		// The NIC keeps its MTU if it does not support this one.
		_ = netlink.LinkSetMTU(c.link, int(mtu))
	}
	if routers := ack.Router(); len(routers) > 0 {
		// The route is on-link, because a server that leases /32 addresses names a router outside the
		// subnet.
		route := &netlink.Route{LinkIndex: c.link.Attrs().Index, Gw: routers[0], Flags: int(netlink.FLAG_ONLINK)}
		if err := netlink.RouteReplace(route); err != nil {
			return fmt.Errorf("route via %s: %w", routers[0], err)
		}
	}
	return nil
}
