package node

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/internal/node/kubeproxy"
	"github.com/torpor/torpor/internal/node/statedir"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/netwatch/firewall"
	"github.com/torpor/torpor/netwatch/snoop"
	"github.com/torpor/torpor/provider"
)

// bridgeCheck is how often the node checks that its bridge and its NAT rules are intact.
const bridgeCheck = 5 * time.Second

// followPodCIDR returns the callback that receives the Node's podCIDR. If guests should move to that subnet, the
// callback stores it and restarts the node's services.
func (d *daemon) followPodCIDR(current netip.Prefix) func(netip.Prefix) {
	var refused netip.Prefix
	return func(assigned netip.Prefix) {
		if d.Subnet.IsValid() || assigned == current || !d.ServesDHCP() {
			return
		}
		err := cmp.Or(dhcp.CheckSubnet(assigned), bridge.CheckUnused(d.Bridge, assigned))
		if err == nil {
			err = d.StoreSubnet(assigned)
		}
		if err == nil {
			d.log.Info("guests move to the Node's podCIDR", "subnet", assigned.String())
			d.restart(errRestart)
		} else if assigned != refused {
			refused = assigned
			d.log.Error("cannot use the Node's podCIDR; set --subnet", "subnet", current.String(), "error", err)
		}
	}
}

// openNetworks sets up the node's own bridge with its DHCP server, and tracks addresses on other bridges.
func (d *daemon) openNetworks(ctx context.Context, subnet netip.Prefix) (all *network.Networks, err error) {
	all = &network.Networks{Bridges: map[string]string{}, Default: d.DefaultNetwork}
	joinsOthers := false
	for name, link := range d.Networks {
		if link == d.Bridge {
			link = "" // The empty name stands for the node's own bridge.
		} else {
			joinsOthers = true
		}
		all.Bridges[name] = link
	}
	if joinsOthers {
		d.Leases.Path = filepath.Join(d.StateDir, "lent.json")
		d.Leases.Log = d.log
		all.Learned, err = statedir.OpenOrRebuild(d.Leases.Path, d.log, func() (*snoop.Table, error) { return snoop.Open(d.Leases) })
		if err != nil {
			return nil, err
		}
	} else if os.Getenv("VK_LEASES_PATH") != "" || os.Getenv("VK_COCOON_NET_CONTROL_SOCKET") != "" {
		d.log.Warn("cocoon-net's lease file and socket are not used, because --networks names no bridge to join")
	}
	rules := firewall.Config{Name: d.Bridge, Open: d.OpenToGuests()}
	if !d.ServesDHCP() {
		all.Firewall = firewall.New(rules)
		return all, nil
	}
	rules.Bridge = d.Bridge
	all.Firewall = firewall.New(rules)

	leaseFile := filepath.Join(d.StateDir, "leases.json")
	all.Pool, err = statedir.OpenOrRebuild(leaseFile, d.log, func() (*dhcp.Pool, error) { return dhcp.OpenPool(leaseFile, subnet) })
	if err != nil {
		return nil, err
	}
	all.Bridge, err = bridge.Open(d.Bridge, all.Pool.Gateway())
	if err != nil {
		return nil, fmt.Errorf("--bridge (TORPOR_BRIDGE) or --subnet (TORPOR_SUBNET): %w", err)
	}
	if err := all.Bridge.SetMTU(d.guestMTU()); err != nil {
		return nil, fmt.Errorf("--mtu (TORPOR_MTU): %w", err)
	}
	if !bridge.Netfiltered() {
		d.log.Warn("the kernel module br_netfilter is not loaded, so a pod that a NetworkPolicy selects cannot start, and guests cannot reach each other through a Service")
	}
	d.routing, err = newRouting(d.Settings, all.Bridge)
	if err != nil {
		return nil, err
	}
	server, err := dhcp.Listen(d.Bridge, all.Pool, d.DNS.Default.Servers)
	if err != nil {
		return nil, err
	}
	d.tasks.Go(func() error { return server.Run(ctx, d.log) })
	return all, nil
}

func (d *daemon) guestMTU() int {
	if d.MTU > 0 {
		return d.MTU
	}
	return bridge.UplinkMTU(d.Node.Address)
}

// clusterNetwork returns what the provider needs of the host's network.
func (d *daemon) clusterNetwork(all *network.Networks, subnet netip.Prefix) provider.Network {
	n := provider.Network{Kernel: all, Proxies: kubeproxy.Proxies}
	if all.Bridge != nil {
		n.Subnet, n.Route = subnet.Masked(), d.routing.setPeers
	}
	return n
}

func (d *daemon) setHostPorts(ports []bridge.HostPort) error {
	return bridge.SetHostPorts(d.Node.Name, ports)
}

// maintainNetworks starts the tasks that keep the networks working until ctx ends.
func (d *daemon) maintainNetworks(ctx context.Context, all *network.Networks) {
	d.tasks.Go(func() error {
		d.guardFirewall(ctx, all.Firewall)
		return nil
	})
	if all.Bridge != nil {
		d.tasks.Go(func() error {
			d.guardBridge(ctx, all.Bridge)
			return nil
		})
	}
	if all.Learned != nil {
		d.tasks.Go(func() error {
			all.Learned.Run(ctx)
			return nil
		})
	}
}

// guardFirewall follows the host's links, and repairs the rules that close the host to guests.
func (d *daemon) guardFirewall(ctx context.Context, rules *firewall.Firewall) {
	for wait.For(ctx, bridgeCheck); ctx.Err() == nil; wait.For(ctx, bridgeCheck) {
		if err := rules.Ensure(); err != nil {
			d.log.Error("cannot update the host's firewall; retrying", "error", err)
		}
	}
}

// guardBridge repairs the node's own bridge and its rules if someone removes or changes them, and follows the uplink's MTU.
func (d *daemon) guardBridge(ctx context.Context, b *bridge.Bridge) {
	ticks, netfiltered := time.Tick(bridgeCheck), bridge.Netfiltered()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		switch mtu := d.guestMTU(); {
		case !b.Intact():
			d.log.Warn("the bridge has been removed or changed, and is set up anew", "bridge", d.Bridge)
			d.restart(errRestart)
		case mtu != b.MTU(), bridge.Netfiltered() != netfiltered:
			d.log.Info("the host's network has changed, and guests follow it", "mtu", mtu, "br_netfilter", bridge.Netfiltered())
			d.restart(errRestart)
		case !b.Clamps():
			d.log.Warn("the rules for the MTU have been removed, and are set up anew", "error", b.Clamp())
		}
		if needed, err := d.routing.repairNAT(); needed {
			d.log.Warn("the rules for NAT have been removed or changed, and are set up anew", "error", err)
		}
	}
}
