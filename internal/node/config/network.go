package config

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/internal/node/statedir"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/provider"
)

const (
	fallbackSubnet = "10.213.0.0/20"
	// subnetFile stores the Node's podCIDR, so that the node can start while the API server is down.
	subnetFile    = "subnet.json"
	subnetVersion = 1
	maxResolver   = 1 << 20
)

// hostResolvers are tried in order. The second lists the real servers behind systemd's local stub.
var hostResolvers = []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"}

type storedSubnet struct {
	Version int          `json:"version"`
	Subnet  netip.Prefix `json:"subnet"`
}

// GuestSubnet returns --subnet if that is set, or else the podCIDR that was last stored, or else a fallback.
func (s *Settings) GuestSubnet() (netip.Prefix, error) {
	if s.Subnet.IsValid() {
		return s.Subnet, nil
	}
	stored, err := durable.Read[storedSubnet](filepath.Join(s.StateDir, subnetFile), subnetVersion)
	if errors.Is(err, os.ErrNotExist) {
		return netip.ParsePrefix(fallbackSubnet)
	}
	if statedir.IsDamage(err) || err == nil && dhcp.CheckSubnet(stored.Subnet) != nil {
		return s.subnetOfBridge()
	}
	return stored.Subnet, err
}

// StoreSubnet records the Node's podCIDR, which GuestSubnet returns from then on.
func (s *Settings) StoreSubnet(subnet netip.Prefix) error {
	return durable.Write(filepath.Join(s.StateDir, subnetFile), storedSubnet{subnetVersion, subnet})
}

// subnetOfBridge recovers the subnet when its file is damaged. The bridge outlives the daemon, so it still has the
// subnet that running guests are in.
func (s *Settings) subnetOfBridge() (netip.Prefix, error) {
	var addresses []net.Addr
	if link, err := net.InterfaceByName(s.Bridge); err == nil {
		addresses, _ = link.Addrs() // If this fails, the Node's podCIDR soon replaces the fallback.
	}
	for _, address := range addresses {
		if gateway, err := netip.ParsePrefix(address.String()); err == nil && dhcp.CheckSubnet(gateway.Masked()) == nil {
			return gateway.Masked(), nil
		}
	}
	return netip.ParsePrefix(fallbackSubnet)
}

// networks parses a list of name=bridge pairs.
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
		bridges[name], err = linkName(link)
		if err != nil {
			return nil, fmt.Errorf("the bridge of %.64q: %w", name, err)
		}
	}
	return bridges, nil
}

func (s *Settings) setDefaultNetwork(name string) error {
	s.DefaultNetwork = name
	if s.Networks[name] == "" {
		return errors.New("it is not among --networks")
	}
	return nil
}

// ServesDHCP reports whether any pod can be on the node's own bridge, where the node is the DHCP server.
func (s *Settings) ServesDHCP() bool {
	return s.DefaultNetwork == "" || slices.Contains(slices.Collect(maps.Values(s.Networks)), s.Bridge)
}

// GuestResolver returns the resolver of pods that do not use the cluster's DNS.
func (s *Settings) GuestResolver() provider.Resolver { return s.resolverFrom(hostResolvers) }

// resolverFrom returns --guest-dns if that is set. Otherwise it returns the first of the resolv.conf files that
// has a server which guests can reach.
func (s *Settings) resolverFrom(files []string) provider.Resolver {
	for _, path := range files {
		text, _ := textfile.Read(path, maxResolver) // A file that cannot be read counts as empty.
		host := provider.ParseResolver(text)
		host.Servers = slices.DeleteFunc(host.Servers, func(a netip.Addr) bool { return !a.Is4() || a.IsLoopback() })
		if len(s.GuestDNS) == 0 && len(host.Servers) > 0 {
			return host
		}
	}
	return provider.Resolver{Servers: s.GuestDNS}
}

// OpenToGuests lists what guests may reach on the host and among link-local addresses: --open-destinations, the name
// servers that the node gives them, and the API server.
func (s *Settings) OpenToGuests() []destination.Range {
	const dnsPort = 53
	open := slices.Clone(s.OpenDestinations)
	for _, server := range slices.Concat(s.DNS.Cluster, s.GuestResolver().Servers) {
		open = append(open, destination.One(server, dnsPort))
	}
	if cluster, err := s.Server(); err == nil {
		if server, err := netip.ParseAddrPort(strings.Trim(strings.TrimPrefix(cluster.Host, "https:"), "/")); err == nil && server.Addr().Is4() {
			open = append(open, destination.One(server.Addr(), server.Port()))
		}
	}
	return open
}

// Fence says where the images of pods may not come from.
func (s *Settings) Fence(guests netip.Prefix) *registry.Fence {
	fence := &registry.Fence{Open: s.OpenDestinations, Registries: slices.Clone(s.Registry.Insecure)}
	if s.ServesDHCP() {
		fence.Guests = guests
	}
	if s.Remote != nil {
		fence.Registries = append(fence.Registries, s.Remote.Host())
	}
	return fence
}
