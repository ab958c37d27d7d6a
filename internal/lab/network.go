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

// The hub is the lab's own network namespace, where the control plane, the registry and every command run.
// Each node has another namespace, which is attached to the hub's bridge and routes for the node's guests.
const (
	hubAddress   = "10.200.0.1"
	hubBridge    = "lab0"
	apiPort      = "6443"
	registryPort = "5000"
	// podCIDRs is the range from which Nodes get their podCIDR. Only a node with an empty --subnet uses that.
	podCIDRs = "10.203.0.0/16"

	registryAddress = hubAddress + ":" + registryPort
	snapshotPrefix  = registryAddress + "/torpor"
	imageReference  = registryAddress + "/lab/token:1"
)

func onHubNetwork(address string) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(address), Mask: net.CIDRMask(24, 32)}}
}

func createHub() error {
	// Without a fixed MAC, the bridge would change its MAC as nodes join.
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
	if err := runQuietly(exec.CommandContext(ctx, "unshare", "--net="+path, "true")); err != nil {
		return err
	}
	space, err := netns.GetFromPath(path)
	if err != nil {
		return err
	}
	defer space.Close()
	nodeLinks, err := netlink.NewHandleAt(space, 0) // Only the routing family is needed.
	if err != nil {
		return err
	}
	defer nodeLinks.Close()
	hub, err := netlink.LinkByName(hubBridge)
	if err != nil {
		return err
	}

	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name = n.name()
	veth.MasterIndex = hub.Attrs().Index
	veth.PeerName = "uplink"
	veth.PeerNamespace = netlink.NsFd(space)
	if err := netlink.LinkAdd(veth); err != nil {
		return err
	}
	uplink, err := nodeLinks.LinkByName("uplink")
	if err != nil {
		return err
	}
	_, guests, err := net.ParseCIDR(n.subnet())
	return errors.Join(err,
		netlink.LinkSetUp(veth),
		nodeLinks.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
		nodeLinks.AddrAdd(uplink, onHubNetwork(n.address())),
		nodeLinks.LinkSetUp(uplink),
		nodeLinks.RouteAdd(&netlink.Route{LinkIndex: uplink.Attrs().Index, Gw: net.ParseIP(hubAddress)}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: hub.Attrs().Index, Dst: guests, Gw: net.ParseIP(n.address())}))
}

// faults are firewall rules in a node's network namespace. The daemon is not told about them.
var faults = map[string]struct{ input, output string }{
	"dhcp":      {input: "udp dport 67 drop"},
	"registry":  {"tcp sport " + registryPort + " tcp flags & rst == 0 drop", "tcp dport " + registryPort + " reject with tcp reset"},
	"apiserver": {"tcp sport " + apiPort + " tcp flags & rst == 0 drop", "tcp dport " + apiPort + " reject with tcp reset"},
}

// Fault turns a fault on or off. A fault cuts nodes off from the registry or the API server, or their guests
// from DHCP. It applies to every node unless some are named. Repeating a call does no harm.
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
		if err := runQuietly(cmd); err != nil {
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

// runQuietly runs cmd, and shows its output only in the error.
func runQuietly(cmd *exec.Cmd) error {
	if said, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, strings.TrimSpace(string(said)))
	}
	return nil
}
