package provider

import (
	"context"
	"net/netip"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/netpolicy"
	"github.com/torpor/torpor/provider/internal/peers"
)

// Peer is another node's subnet.
type Peer = peers.Peer

// Network is the host's side of the cluster's network.
type Network struct {
	// Subnet is that of the node's own bridge. It is invalid if the node has none.
	Subnet netip.Prefix
	// Kernel enforces the rules of network policies.
	Kernel netpolicy.Kernel
	// Route is given the subnets of all other nodes.
	Route func([]Peer) error
	// Proxies reports whether this host translates a Service's address, such as the given one.
	Proxies func(context.Context, netip.AddrPort) bool
}

// clusterNetwork is what the node follows of the cluster for the sake of its guests' network.
type clusterNetwork struct {
	elsewhere apicall.Cache[*netpolicy.Endpoint]
	peers     *peers.Tracker
	policies  *netpolicy.Controller
}

func (p *Provider) newClusterNetwork(n Network) (c clusterNetwork) {
	onOtherNodes := fields.AndSelectors(fields.OneTermNotEqualSelector("spec.nodeName", p.node.Name), fields.OneTermNotEqualSelector("spec.nodeName", ""))
	c.elsewhere = apicall.NewCache(p.client.CoreV1().Pods(metav1.NamespaceAll), &corev1.Pod{}, onOtherNodes.String(), netpolicy.EndpointOf)
	c.peers = peers.New(peers.Config{
		Client: p.client, Node: p.node.Name, Subnet: n.Subnet, Elsewhere: c.elsewhere, Route: n.Route, Log: p.log,
		Changed: func() { p.reporter.Changed() },
	})
	c.policies = netpolicy.New(netpolicy.Config{
		Client: p.client, Kernel: n.Kernel, Elsewhere: c.elsewhere, SubnetProblem: c.peers.AwaitSubnet, Log: p.log,
		Pod: func(pod network.Pod) *corev1.Pod { return p.current(spec.Pod(pod)) },
		Warn: func(pod network.Pod, reason, message string) {
			p.observer.Event(spec.Pod(pod), events.Event{Warning: true, Reason: reason, Message: lifecycle.Clean(message)})
		},
	})
	return c
}

// Admission returns what decides on the taps of the node's guests. It answers once the provider runs.
func (p *Provider) Admission() network.Admission { return p.network.policies }

func (c clusterNetwork) run(ctx context.Context, podsKnown func() bool) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { c.elsewhere.RunWithContext(ctx) })
	tasks.Go(func() { c.peers.Run(ctx) })
	c.policies.Run(ctx, podsKnown)
}
