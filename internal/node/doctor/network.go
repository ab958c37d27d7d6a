package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/node/admin"
	"github.com/torpor/torpor/netwatch/bridge"
)

func (d *doctor) checkNetwork() {
	subnet, err := d.GuestSubnet()
	if err == nil && d.ServesDHCP() {
		err = bridge.CheckUnused(d.Bridge, subnet)
	}
	if link, absent := netlink.LinkByName(d.Bridge); err == nil && absent == nil && link.Type() != "bridge" {
		err = fmt.Errorf("the link %s is a %s", d.Bridge, link.Type())
	}
	if err != nil {
		d.fail("bridge", err, "choose another TORPOR_SUBNET or TORPOR_BRIDGE")
	} else if err := d.rehearse(subnet); err != nil {
		d.fail("bridge", err, "as root, run: modprobe -a tun bridge sch_ingress sch_tbf cls_bpf nf_tables nft_masq")
	} else {
		d.pass("bridge", "the kernel has bridges, taps and filters, and %s is free for %s", subnet, d.Bridge)
	}
	for name, link := range d.Networks {
		if _, err := bridge.Join(link); err != nil && link != d.Bridge {
			d.warn("network "+name, err, "start whatever makes that bridge, or correct TORPOR_NETWORKS; its pods wait until then")
		}
	}
	if d.ServesDHCP() {
		d.checkFirewall()
		d.checkPolicies()
		d.checkForwarding()
	}
}

// checkForwarding looks for a host that routes for everyone. Only its owner knows whether something needs that.
func (d *doctor) checkForwarding() {
	if setting, _ := os.ReadFile("/proc/sys/net/ipv4/ip_forward"); strings.HasPrefix(string(setting), "1") {
		d.warn("forwarding", errors.New("net.ipv4.ip_forward is 1, so the host routes for others too, and not only for its guests"),
			"unless a CNI plugin, Docker or the like needs that, run: sysctl net.ipv4.ip_forward=0")
		return
	}
	d.pass("forwarding", "the host routes only for its guests")
}

// rehearse sets up a bridge and a tap as the node would, in a network namespace of its own.
func (d *doctor) rehearse(subnet netip.Prefix) error {
	result := make(chan error)
	go func() {
		// The thread is never unlocked, so it ends with the goroutine, and the namespace with it.
		runtime.LockOSThread()
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			result <- fmt.Errorf("make a network namespace to try it in: %w", err)
			return
		}
		result <- d.setUpTap(subnet)
	}()
	return <-result
}

func (d *doctor) setUpTap(subnet netip.Prefix) error {
	const tap = "rehearsal"
	gateway := subnet.Addr().Next()
	b, err := bridge.Open(d.Bridge, netip.PrefixFrom(gateway, subnet.Bits()))
	if err != nil {
		return err
	}
	if d.NAT {
		err = b.Masquerade(d.NATExcept)
	}
	mac := net.HardwareAddr{2, 0, 0, 0, 0, 1}
	return errors.Join(err, b.Plug(tap), b.Confine(tap, mac, gateway.Next()), bridge.OpenGate(tap))
}

func (d *doctor) checkPolicies() {
	if bridge.Netfiltered() {
		d.pass("policies", "the kernel can filter traffic between guests")
		return
	}
	d.warn("policies", errors.New("br_netfilter is not loaded, so a pod that a NetworkPolicy selects cannot start"),
		"as root, run: modprobe br_netfilter; torpor.service does that when it starts")
}

// checkFirewall looks for chains that drop packets by default, in tables that have no rule for the bridge.
func (d *doctor) checkFirewall() {
	fix := fmt.Sprintf("accept forwarding from and to %[1]s, and UDP port 67 from it: iptables -I FORWARD -i %[1]s -j ACCEPT; "+
		"iptables -I FORWARD -o %[1]s -j ACCEPT; iptables -I INPUT -i %[1]s -p udp --dport 67 -j ACCEPT, or the same in the host's own firewall", d.Bridge)
	conn := new(nftables.Conn)
	chains, err := conn.ListChains()
	if err != nil {
		d.warn("firewall", fmt.Errorf("its rules cannot be read: %w", err), fix)
		return
	}
	var dropping []string
	hasFirewalld := false
	mentionsBridge := map[nftables.Table]bool{}
	for _, chain := range chains {
		rules, _ := conn.GetRules(chain.Table, chain) // Rules that cannot be read count as absent.
		mentionsBridge[*chain.Table] = mentionsBridge[*chain.Table] || slices.ContainsFunc(rules, d.namesBridge)
	}
	for _, chain := range chains {
		hasFirewalld = hasFirewalld || chain.Table.Name == "firewalld" && !mentionsBridge[*chain.Table]
		forIPv4 := chain.Table.Family == nftables.TableFamilyIPv4 || chain.Table.Family == nftables.TableFamilyINet
		if forIPv4 && chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop && !mentionsBridge[*chain.Table] &&
			(*chain.Hooknum == *nftables.ChainHookForward || *chain.Hooknum == *nftables.ChainHookInput) {
			dropping = append(dropping, chain.Table.Name+" "+chain.Name)
		}
	}
	legacy, _ := os.ReadFile("/proc/thread-self/net/ip_tables_names") // The file is absent without iptables-legacy.
	switch {
	case hasFirewalld:
		// Its chains accept by default, and end with a rule that rejects.
		d.warn("firewall", fmt.Errorf("firewalld runs, and has no zone for %s", d.Bridge),
			fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-interface=%s, add a policy that accepts forwarding to that zone, and firewall-cmd --reload", d.Bridge))
	case len(dropping) > 0:
		d.warn("firewall", fmt.Errorf("these chains drop by default, and have no rule for %s: %s", d.Bridge, strings.Join(dropping, ", ")), fix)
	case strings.Contains(string(legacy), "filter"):
		d.warn("firewall", errors.New("the host has rules of iptables-legacy, which this check cannot read"), "if they drop by default, "+fix)
	default:
		d.pass("firewall", "no chain drops guests' traffic by default")
	}
}

func (d *doctor) namesBridge(rule *nftables.Rule) bool {
	return slices.ContainsFunc(rule.Exprs, func(e expr.Any) bool {
		compared, ok := e.(*expr.Cmp)
		return ok && strings.TrimRight(string(compared.Data), "\x00") == d.Bridge
	})
}

func (d *doctor) checkPorts(ctx context.Context) {
	asking, cancel := context.WithTimeout(ctx, askTimeout/3)
	defer cancel()
	_, err := admin.Client{StateDir: d.StateDir}.List(asking)
	if err == nil {
		d.pass("daemon", "it runs")
		return
	}
	if asking.Err() != nil {
		d.fail("daemon", errors.New("it runs, and does not answer"), "run `systemctl restart torpor`; guests keep running")
		return
	}
	for _, port := range []struct{ variable, address string }{
		{"VK_METRICS_ADDR", d.MetricsAddress},
		{"VK_KUBELET_PORT", fmt.Sprint(":", d.Kubelet.Port)},
	} {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", port.address)
		if err != nil {
			d.fail("ports", err, "stop what has that port, such as a kubelet, or set "+port.variable)
			return
		}
		_ = listener.Close()
	}
	d.pass("ports", "the daemon does not run, and its ports are free")
}
