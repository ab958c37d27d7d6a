package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/netwatch/snoop"
	"github.com/torpor/torpor/provider"
)

const (
	fallbackSubnet = "10.213.0.0/20"
	// subnetFile keeps the Node's podCIDR for a start while the API server is away.
	subnetFile    = "subnet.json"
	subnetVersion = 1
	maxResolver   = 1 << 20
	bridgeCheck   = 5 * time.Second
)

// hostResolvers are tried in order. The second has the servers behind systemd's local one.
var hostResolvers = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

// errStartOver has the node do so, which plugs running guests in anew as any restart would.
var errStartOver = errors.New("the node's network has changed")

type storedSubnet struct {
	Version int          `json:"version"`
	Subnet  netip.Prefix `json:"subnet"`
}

// guestSubnet is the setting, else the podCIDR last seen, else the fallback.
func (s *settings) guestSubnet() (netip.Prefix, error) {
	if s.subnet.IsValid() {
		return s.subnet, nil
	}
	stored, err := durable.Read[storedSubnet](filepath.Join(s.stateDir, subnetFile), subnetVersion)
	if errors.Is(err, os.ErrNotExist) {
		return netip.ParsePrefix(fallbackSubnet)
	}
	if isDamage(err) || err == nil && dhcp.CheckSubnet(stored.Subnet) != nil {
		return s.subnetOfBridge()
	}
	return stored.Subnet, err
}

// subnetOfBridge stands in for a damaged subnet file. The bridge outlives the daemon, and has the subnet that its guests are in.
func (s *settings) subnetOfBridge() (netip.Prefix, error) {
	var addresses []net.Addr
	if link, err := net.InterfaceByName(s.bridge); err == nil {
		addresses, _ = link.Addrs() // With none, the Node's podCIDR soon replaces the fallback.
	}
	for _, address := range addresses {
		if gateway, err := netip.ParsePrefix(address.String()); err == nil && dhcp.CheckSubnet(gateway.Masked()) == nil {
			return gateway.Masked(), nil
		}
	}
	return netip.ParsePrefix(fallbackSubnet)
}

// followPodCIDR returns what hears of the Node's podCIDR, and calls restart once a new one is stored.
func (s *settings) followPodCIDR(current netip.Prefix, restart context.CancelCauseFunc, log *slog.Logger) func(netip.Prefix) {
	var refused netip.Prefix
	return func(assigned netip.Prefix) {
		if s.subnet.IsValid() || assigned == current || !s.servesDHCP() {
			return
		}
		err := cmp.Or(dhcp.CheckSubnet(assigned), bridge.CheckUnused(s.bridge, assigned))
		if err == nil {
			err = durable.Write(filepath.Join(s.stateDir, subnetFile), storedSubnet{subnetVersion, assigned})
		}
		if err == nil {
			log.Info("guests move to the Node's podCIDR", "subnet", assigned.String())
			restart(errStartOver)
		} else if assigned != refused {
			refused = assigned
			log.Error("cannot use the Node's podCIDR; set --subnet", "subnet", current.String(), "error", err)
		}
	}
}

func networks(text string) (map[string]string, error) {
	pairs, err := list(plain)(text)
	if err != nil {
		return nil, err
	}
	bridges := map[string]string{}
	for _, pair := range pairs {
		name, link, has := strings.Cut(pair, "=")
		if _, twice := bridges[name]; !has || name == "" || twice {
			return nil, fmt.Errorf("%.64q is not name=bridge, or repeats a name", pair)
		}
		if bridges[name], err = linkName(link); err != nil {
			return nil, fmt.Errorf("the bridge of %.64q: %w", name, err)
		}
	}
	return bridges, nil
}

func (s *settings) setDefaultNetwork(name string) error {
	if s.defaultNetwork = name; s.networks[name] == "" {
		return errors.New("it is not among --networks")
	}
	return nil
}

// servesDHCP reports whether any pod can be on the node's own bridge.
func (s *settings) servesDHCP() bool {
	return s.defaultNetwork == "" || slices.Contains(slices.Collect(maps.Values(s.networks)), s.bridge)
}

// network opens the node's networks, and has tasks serve them.
func (s *settings) network(ctx context.Context, tasks *errgroup.Group, subnet netip.Prefix, log *slog.Logger) (all *network.Networks, err error) {
	all = &network.Networks{Bridges: map[string]string{}, Default: s.defaultNetwork}
	joins := false
	for name, link := range s.networks {
		if all.Bridges[name] = ""; link != s.bridge {
			all.Bridges[name], joins = link, true
		}
	}
	if joins {
		s.leases.Path, s.leases.Log = filepath.Join(s.stateDir, "lent.json"), log
		if all.Learned, err = openOrRebuild(s.leases.Path, log, func() (*snoop.Table, error) { return snoop.Open(s.leases) }); err != nil {
			return nil, err
		}
	}
	if !joins && os.Getenv("VK_LEASES_PATH")+os.Getenv("VK_COCOON_NET_CONTROL_SOCKET") != "" {
		log.Warn("cocoon-net's lease file and socket are not used, because --networks names no bridge to join")
	}
	if !s.servesDHCP() {
		return all, nil
	}

	table := filepath.Join(s.stateDir, "leases.json")
	if all.Pool, err = openOrRebuild(table, log, func() (*dhcp.Pool, error) { return dhcp.OpenPool(table, subnet) }); err != nil {
		return nil, err
	}
	if all.Bridge, err = bridge.Open(s.bridge, all.Pool.Gateway()); err != nil {
		return nil, fmt.Errorf("--bridge (TORPOR_BRIDGE) or --subnet (TORPOR_SUBNET): %w", err)
	}
	if err := s.applyNAT(all.Bridge); err != nil {
		return nil, fmt.Errorf("--nat (TORPOR_NAT): %w", err)
	}
	server, err := dhcp.Listen(s.bridge, all.Pool, s.dns.Default.Servers)
	if err == nil {
		tasks.Go(func() error { return server.Run(ctx, log) })
	}
	return all, err
}

// applyNAT adds or removes the bridge's rules for NAT, as the setting says.
func (s *settings) applyNAT(b *bridge.Bridge) error {
	if s.nat {
		return b.Masquerade(s.natExcept)
	}
	err := b.Unmasquerade()
	// A kernel without netfilter's netlink socket, or without nftables for IPv4, has no rule to remove.
	if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		return nil
	}
	return err
}

// guardBridge puts back what someone removes of the node's own network.
func (s *settings) guardBridge(ctx context.Context, b *bridge.Bridge, restart context.CancelCauseFunc, log *slog.Logger) {
	for ticks := time.Tick(bridgeCheck); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		if !b.Intact() {
			log.Warn("the bridge has been removed or changed, and is set up anew", "bridge", s.bridge)
			restart(errStartOver)
		} else if s.nat && !b.Masquerades(len(s.natExcept)) {
			log.Warn("the rules for NAT have been removed or changed, and are set up anew", "error", b.Masquerade(s.natExcept))
		}
	}
}

// guestResolver is the setting, or else the host's without the servers that guests cannot reach.
func (s *settings) guestResolver(files []string) provider.Resolver {
	for _, path := range files {
		text, _ := textfile.Read(path, maxResolver) // One that cannot be read has no servers.
		host := provider.ParseResolver(text)
		host.Servers = slices.DeleteFunc(host.Servers, func(a netip.Addr) bool { return !a.Is4() || a.IsLoopback() })
		if len(s.guestDNS) == 0 && len(host.Servers) > 0 {
			return host
		}
	}
	return provider.Resolver{Servers: s.guestDNS}
}
