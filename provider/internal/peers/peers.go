// Package peers follows the cluster's other nodes. It says which routes lead to their pods, and whether this
// node's subnet is its own to hand out.
package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/netpolicy"
	"github.com/torpor/torpor/provider/internal/nodestatus"
	"github.com/torpor/torpor/provider/keys"
)

const (
	// recheck is how often the routes are written again, and other nodes' pods are looked at.
	recheck = 10 * time.Second
	// calicoAnnotation is on the Nodes where Calico runs, which routes their pods without regard to podCIDRs.
	calicoAnnotation = "projectcalico.org/IPv4Address"
	// widestSubnet keeps one Node from drawing a large part of a host's traffic to itself.
	widestSubnet = 16
)

// Peer is another node's subnet.
type Peer struct {
	bridge.Route
	// Torpor is true if the node is one of ours, and so routes back to this node's guests.
	Torpor bool
}

// Config is what a Tracker needs.
type Config struct {
	Client kubernetes.Interface
	Node   string
	// Subnet is invalid if the node has no bridge of its own.
	Subnet netip.Prefix
	// Elsewhere has the pods of all other nodes. The caller runs it.
	Elsewhere apicall.Cache[*netpolicy.Endpoint]
	// Route is given all peers after each change, and every few seconds.
	Route func([]Peer) error
	// Changed is called when Conflict has changed.
	Changed func()
	Log     *slog.Logger
}

// Tracker follows the cluster's Nodes.
type Tracker struct {
	Config
	nodes   apicall.Cache[*node]
	changed wait.Signal

	mu       sync.Mutex
	conflict error
	// announced is closed once the Node names the subnet, and conflict has been worked out since.
	announced chan struct{}
}

// node is what the tracker keeps of a Node.
type node struct {
	metav1.ObjectMeta
	facts
	ready bool
}

type facts struct {
	address netip.Addr
	// subnet is that of a Torpor node's guests.
	podCIDR, subnet netip.Prefix
	torpor, calico  bool
}

// pods returns the subnet from which the node's pods get their addresses, as far as the Node says.
func (f facts) pods() netip.Prefix {
	if f.torpor {
		return f.subnet
	}
	return f.podCIDR
}

func trim(from *corev1.Node) *node {
	n := &node{ObjectMeta: apicall.Identity(from.ObjectMeta)}
	n.CreationTimestamp = from.CreationTimestamp
	n.torpor, n.calico = from.Annotations[keys.HostAnnotation] != "", from.Annotations[calicoAnnotation] != ""
	n.ready = nodestatus.IsReady(from)
	n.subnet = firstSubnet(from.Annotations[keys.SubnetAnnotation])
	n.podCIDR = firstSubnet(from.Spec.PodCIDRs...)
	for _, a := range slices.Backward(from.Status.Addresses) {
		if address, err := netip.ParseAddr(a.Address); err == nil && address.Is4() && a.Type == corev1.NodeInternalIP {
			n.address = address
		}
	}
	return n
}

func firstSubnet(texts ...string) netip.Prefix {
	for _, text := range texts {
		if subnet, err := netip.ParsePrefix(text); err == nil && subnet.Addr().Is4() && subnet.Addr().IsGlobalUnicast() && subnet.Bits() >= widestSubnet {
			return subnet.Masked()
		}
	}
	return netip.Prefix{}
}

// New returns a tracker that does nothing until it is run.
func New(c Config) *Tracker {
	t := &Tracker{Config: c, changed: wait.NewSignal(), announced: make(chan struct{})}
	t.nodes = apicall.NewCache(c.Client.CoreV1().Nodes(), &corev1.Node{}, "", trim)
	t.nodes.OnChange(func(before, after *node) {
		if before == nil || after == nil || before.facts != after.facts {
			t.changed.Notify()
		}
	})
	return t
}

// IsFirst reports whether this node knows of no other Torpor node that is ready and comes before it by name.
func (t *Tracker) IsFirst() bool {
	return !slices.ContainsFunc(t.nodes.All(), func(n *node) bool { return n.torpor && n.ready && n.Name < t.Node })
}

// Run follows the Nodes until ctx ends. A node without a subnet has nothing to follow.
func (t *Tracker) Run(ctx context.Context) {
	if !t.Subnet.IsValid() {
		return
	}
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { t.nodes.RunWithContext(ctx) })
	if !cache.WaitForCacheSync(ctx.Done(), t.nodes.HasSynced, t.Elsewhere.HasSynced) {
		return
	}
	announce := sync.OnceFunc(func() { close(t.announced) })
	for lastFailure := ""; ; {
		nodes := t.nodes.All()
		slices.SortFunc(nodes, byClaim)
		if own := slices.IndexFunc(nodes, func(n *node) bool { return n.Name == t.Node && n.subnet == t.Subnet }); own >= 0 {
			t.setConflict(conflictOf(nodes, own, t.Elsewhere.All()))
			announce()
		}
		err := t.Route(peersOf(nodes, t.Node, t.Subnet))
		if err != nil && err.Error() != lastFailure {
			t.Log.Warn("cannot route to the pods of other nodes; retrying", "error", err)
		}
		lastFailure = fmt.Sprint(err)
		select {
		case <-ctx.Done():
			return
		case <-t.changed:
		case <-time.After(recheck):
		}
	}
}

// byClaim puts first the node that keeps a subnet which two have: one that the cluster has given it, or else the older.
func byClaim(a, b *node) int {
	chosen := func(n *node) int {
		if n.pods() == n.podCIDR {
			return 0
		}
		return 1
	}
	return cmp.Or(cmp.Compare(chosen(a), chosen(b)), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
}

// conflictOf says why the node at the index own may not hand out its subnet. The nodes are sorted by byClaim.
func conflictOf(nodes []*node, own int, elsewhere []*netpolicy.Endpoint) error {
	const fix = "give this node a subnet of its own with --subnet"
	subnet := nodes[own].subnet
	for _, other := range nodes[:own] {
		if other.pods().Overlaps(subnet) {
			return fmt.Errorf("the node's subnet %s overlaps %s of the Node %s; %s, or delete that Node if it is gone", subnet, other.pods(), other.Name, fix)
		}
	}
	podCIDRs := map[string]netip.Prefix{}
	for _, n := range nodes {
		if !n.torpor {
			podCIDRs[n.Name] = n.podCIDR
		}
	}
	nearby, _ := subnet.Addr().Prefix(widestSubnet) // The address is IPv4.
	var stray string
	for _, pod := range elsewhere {
		// The first by name is reported, so that the message stays the same.
		podCIDR := podCIDRs[pod.Node]
		ignoresPodCIDRs := subnet == nodes[own].podCIDR && podCIDR.IsValid() && !podCIDR.Contains(pod.Address) && nearby.Contains(pod.Address)
		if (subnet.Contains(pod.Address) || ignoresPodCIDRs) && (stray == "" || pod.Node < stray) {
			stray = pod.Node
		}
	}
	if stray != "" {
		return fmt.Errorf("pods of the Node %s have addresses in or next to the node's subnet %s, outside any subnet that is theirs alone; %s", stray, subnet, fix)
	}
	return nil
}

// peersOf leaves out a subnet that overlaps this node's, or that of a node with a better claim.
func peersOf(nodes []*node, self string, own netip.Prefix) (peers []Peer) {
	for _, n := range nodes {
		subnet := n.pods()
		overlaps := func(p Peer) bool { return p.Subnet.Overlaps(subnet) }
		if n.Name != self && !n.calico && subnet.IsValid() && n.address.IsValid() && !subnet.Overlaps(own) && !slices.ContainsFunc(peers, overlaps) {
			peers = append(peers, Peer{bridge.Route{Subnet: subnet, Via: n.address}, n.torpor})
		}
	}
	return peers
}

func (t *Tracker) setConflict(now error) {
	t.mu.Lock()
	changed := fmt.Sprint(now) != fmt.Sprint(t.conflict)
	t.conflict = now
	t.mu.Unlock()
	if changed && now != nil {
		t.Log.Error("new pods wait, because their addresses might be another node's", "error", now)
	}
	if changed {
		t.Changed()
	}
}

// Conflict says why the node may not hand out addresses, if it is known that it may not.
func (t *Tracker) Conflict() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.conflict
}

// AwaitSubnet is Conflict, once the node has told the cluster its subnet and compared that with the others.
func (t *Tracker) AwaitSubnet(ctx context.Context) error {
	select {
	case <-t.announced:
		return t.Conflict()
	case <-ctx.Done():
		return errors.New("the node has not compared its subnet with those of the other Nodes yet; if this lasts, apply deploy/rbac.yaml")
	}
}
