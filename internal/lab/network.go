package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// The control plane, the registry and every command are at the hub. Each node
// hangs off the hub's bridge, and routes for its guests.
const (
	hubAddress   = "10.200.0.1"
	hubBridge    = "lab0"
	apiPort      = "6443"
	registryPort = "5000"
	// podCIDRs are given to the Nodes, and used by one that is started with an empty --subnet.
	podCIDRs = "10.203.0.0/16"

	registryAddress = hubAddress + ":" + registryPort
	snapshotPrefix  = registryAddress + "/torpor"
	imageReference  = registryAddress + "/lab/token:1"
)

func onHubNetwork(address string) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(24, 32)}}
}

func createHub() error {
	// A fixed MAC, or the bridge would change it as nodes join.
	hub := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: hubBridge, HardwareAddr: net.HardwareAddr{2, 0, 10, 200, 0, 1}, TxQLen: -1}}
	if err := netlink.LinkAdd(hub); err != nil {
		return err
	}
	return errors.Join(
		netlink.AddrAdd(hub, onHubNetwork(hubAddress)),
		netlink.LinkSetUp(hub),
		os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
}

// connect gives the node a network namespace, which outlives its daemon.
func (in *Inside) connect(ctx context.Context, n node) error {
	path := in.path(n.name(), "net")
	if err := errors.Join(os.MkdirAll(in.path(n.name()), 0o700), os.WriteFile(path, nil, 0o600)); err != nil {
		return err
	}
	if err := quietly(exec.CommandContext(ctx, "unshare", "--net="+path, "true")); err != nil {
		return err
	}
	space, err := netns.GetFromPath(path)
	if err != nil {
		return err
	}
	defer space.Close()
	there, err := netlink.NewHandleAt(space, 0) // Routing only.
	if err != nil {
		return err
	}
	defer there.Close()
	hub, err := netlink.LinkByName(hubBridge)
	if err != nil {
		return err
	}

	cable := netlink.NewVeth(netlink.NewLinkAttrs())
	cable.Name, cable.MasterIndex, cable.PeerName, cable.PeerNamespace = n.name(), hub.Attrs().Index, "uplink", netlink.NsFd(space)
	if err := netlink.LinkAdd(cable); err != nil {
		return err
	}
	uplink, err := there.LinkByName("uplink")
	if err != nil {
		return err
	}
	_, guests, err := net.ParseCIDR(n.subnet())
	return errors.Join(err,
		netlink.LinkSetUp(cable),
		there.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
		there.AddrAdd(uplink, onHubNetwork(n.address())),
		there.LinkSetUp(uplink),
		there.RouteAdd(&netlink.Route{LinkIndex: uplink.Attrs().Index, Gw: net.ParseIP(hubAddress)}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: hub.Attrs().Index, Dst: guests, Gw: net.ParseIP(n.address())}))
}

// faults are firewall rules in each node's namespace, of which the daemon knows nothing.
var faults = map[string]struct{ input, output string }{
	"dhcp":      {input: "udp dport 67 drop"},
	"registry":  {"tcp sport " + registryPort + " tcp flags & rst == 0 drop", "tcp dport " + registryPort + " reject with tcp reset"},
	"apiserver": {"tcp sport " + apiPort + " tcp flags & rst == 0 drop", "tcp dport " + apiPort + " reject with tcp reset"},
}

// Fault cuts nodes off from the registry or the API server, or their guests from
// DHCP, or ends that. It applies to every node unless some are named, and may be repeated.
func (in *Inside) Fault(ctx context.Context, name string, on bool, only ...string) error {
	rules, known := faults[name]
	if !known {
		return fmt.Errorf("there is no fault %q; choose dhcp, registry or apiserver", name)
	}
	table := "table ip fault_" + name
	script := fmt.Sprintf("add %s\ndelete %s\n", table, table)
	if on {
		script += fmt.Sprintf("%s {\nchain arriving {\ntype filter hook input priority 0\n%s\n}\nchain leaving {\ntype filter hook output priority 0\n%s\n}\n}\n",
			table, rules.input, rules.output)
	}
	for _, node := range only {
		if _, err := in.node(node); err != nil {
			return err
		}
	}
	for n := range in.nodes() {
		if len(only) > 0 && !slices.Contains(only, n.name()) {
			continue
		}
		cmd := in.nft(ctx, n, "-f", "-")
		cmd.Stdin = strings.NewReader(script)
		if err := quietly(cmd); err != nil {
			return err
		}
	}
	return nil
}

func (in *Inside) faulted(ctx context.Context, n node, name string) bool {
	return in.nft(ctx, n, "list", "table", "ip", "fault_"+name).Run() == nil
}

func (in *Inside) nft(ctx context.Context, n node, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "nsenter", append([]string{"--net=" + in.path(n.name(), "net"), "nft"}, args...)...)
}

func quietly(cmd *exec.Cmd) error {
	if said, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, strings.TrimSpace(string(said)))
	}
	return nil
}
