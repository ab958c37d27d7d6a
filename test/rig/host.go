package rig

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/test/testenv"
)

// NetNS returns the path of a node's network namespace.
func (r *Rig) NetNS(node string) string { return filepath.Join(string(r.Lab), node, "net") }

// Links returns a netlink handle in a node's network namespace.
func (r *Rig) Links(node string) *netlink.Handle {
	space := testenv.Value(netns.GetFromPath(r.NetNS(node)))(r)
	defer space.Close()
	links := testenv.Value(netlink.NewHandleAt(space, 0))(r)
	r.Cleanup(links.Close)
	return links
}

// Node2Taps lists the tap devices of node-2.
func (r *Rig) Node2Taps() []netlink.Link {
	return slices.DeleteFunc(testenv.Value(r.Links("node-2").LinkList())(r), func(link netlink.Link) bool { return link.Type() != "tuntap" })
}

// FlushARP empties a node's neighbour table, so that it asks by ARP before its next packet to a guest.
func (r *Rig) FlushARP(node string) {
	links := r.Links(node)
	for _, known := range testenv.Value(links.NeighList(0, netlink.FAMILY_V4))(r) {
		_ = links.NeighDel(&known) // The entry may have just expired.
	}
}

// PID returns the process ID of the daemon or hypervisor that owns the directory.
func (r *Rig) PID(dir string) int {
	r.Helper()
	found := testenv.Value(process.Find(dir))(r)
	defer found.Release()
	return found.PID()
}

// Hypervisors counts the hypervisor processes of the whole lab.
func (r *Rig) Hypervisors() (count int) {
	for _, path := range testenv.Value(filepath.Glob("/proc/[0-9]*/cmdline"))(r) {
		if line, _ := os.ReadFile(path); strings.Contains(string(line), "memory-backend-file") || strings.Contains(string(line), "--api-socket") {
			count++
		}
	}
	return count
}

// NFT runs nft on a node's host, and returns its output.
func (r *Rig) NFT(node string, args ...string) string {
	r.Helper()
	return r.Run("nsenter", append([]string{"--net=" + r.NetNS(node), "nft"}, args...)...)
}

// FlushFirewall removes every nftables rule of a node's host, as a reload of its firewall does. It puts back those
// of kube-proxy, which would notice only at its next change.
func (r *Rig) FlushFirewall(node string) {
	r.Helper()
	script := filepath.Join(r.TempDir(), "reload.nft")
	testenv.Must(r, os.WriteFile(script, []byte("flush ruleset\n"+r.NFT(node, "list", "table", "ip", "kube-proxy")), 0o600))
	r.NFT(node, "--file", script)
}
