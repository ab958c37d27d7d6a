package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/hostnet"
	"github.com/torpor/torpor/internal/textfile"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/provider"
)

const (
	fallbackSubnet = "10.213.0.0/20"
	// subnetFile keeps the Node's podCIDR for a start while the API server is away.
	subnetFile    = "subnet.json"
	subnetVersion = 1
	maxResolver   = 1 << 20
)

// hostResolvers are tried in order. The second has the servers behind systemd's local one.
var hostResolvers = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

// errNewSubnet has the node start over, which moves running guests as any restart would.
var errNewSubnet = errors.New("the Node has another podCIDR")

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
	return stored.Subnet, err
}

// followPodCIDR returns what hears of the Node's podCIDR, and calls restart once a new one is stored.
func (s *settings) followPodCIDR(current netip.Prefix, restart context.CancelCauseFunc, log *slog.Logger) func(netip.Prefix) {
	var refused netip.Prefix
	return func(assigned netip.Prefix) {
		if s.subnet.IsValid() || assigned == current {
			return
		}
		err := cmp.Or(dhcp.CheckSubnet(assigned), bridge.CheckUnused(s.bridge, assigned))
		if err == nil {
			err = durable.Write(filepath.Join(s.stateDir, subnetFile), storedSubnet{subnetVersion, assigned})
		}
		if err == nil {
			log.Info("guests move to the Node's podCIDR", "subnet", assigned.String())
			restart(errNewSubnet)
		} else if assigned != refused {
			refused = assigned
			log.Error("cannot use the Node's podCIDR; set --subnet", "subnet", current.String(), "error", err)
		}
	}
}

func (s *settings) network(subnet netip.Prefix, names provider.Resolver) (network hostnet.Network, server *dhcp.Server, err error) {
	if network.Pool, err = dhcp.OpenPool(filepath.Join(s.stateDir, "leases.json"), subnet); err != nil {
		return network, nil, err
	}
	if network.Bridge, err = bridge.Open(s.bridge, network.Gateway()); err != nil {
		return network, nil, fmt.Errorf("--bridge (TORPOR_BRIDGE) or --subnet (TORPOR_SUBNET): %w", err)
	}
	if !s.nat {
		_ = network.Bridge.Unmasquerade() // A kernel without the means has no rule to remove.
	} else if err := network.Bridge.Masquerade(s.natExcept); err != nil {
		return network, nil, fmt.Errorf("--nat (TORPOR_NAT): %w", err)
	}
	server, err = dhcp.Listen(s.bridge, network.Pool, names.Servers)
	return network, server, err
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
