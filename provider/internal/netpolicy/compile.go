package netpolicy

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"sync/atomic"

	"go4.org/netipx"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/netwatch/policy"
	"github.com/torpor/torpor/provider/internal/apicall"
)

// maxEntries limits the rules, peers, exceptions and ports of one policy together.
const maxEntries = 4096

var protocols = map[corev1.Protocol]byte{corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP}

// compilations numbers every compiled policy.
var compilations atomic.Uint64

type direction int

const (
	ingress direction = iota
	egress
)

// compiled is a NetworkPolicy in the form that is evaluated.
type compiled struct {
	// ObjectMeta has only the policy's identity and generation.
	metav1.ObjectMeta
	serial  uint64
	selects labels.Selector
	// isolates and rules are indexed by direction.
	isolates [2]bool
	rules    [2][]rule
	// namesPorts is true if an ingress rule has a port name, which each selected pod resolves for itself.
	namesPorts bool
	// problem says why the policy has no rules, and so allows nothing.
	problem error
}

// rule allows its peers to use its ports. Without peers or without ports, it allows all.
type rule struct {
	peers []source
	ports []port
}

// port is a range of numbers, a name, or with neither a whole protocol.
type port struct {
	portName
	first, last uint16
}

// source says what one set of addresses is made from. Sources with the same key give the same set.
type source struct {
	key string
	// A source has either networks, pods or a port name. The last stands for every pod's port of that name.
	networks *policy.Set
	pods     []podSelector
	port     portName
}

// podSelector selects pods in one namespace, or else in those that namespaces selects.
type podSelector struct {
	namespace        string
	namespaces, pods labels.Selector
}

// compile never fails. A policy that cannot be understood isolates its pods, and allows nothing.
func compile(from *networkingv1.NetworkPolicy) *compiled {
	c := &compiled{ObjectMeta: apicall.Identity(from.ObjectMeta), serial: compilations.Add(1)}
	c.Generation = from.Generation
	spec := from.Spec
	c.isolates = [2]bool{slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeIngress), slices.Contains(spec.PolicyTypes, networkingv1.PolicyTypeEgress)}
	c.selects, c.problem = metav1.LabelSelectorAsSelector(&spec.PodSelector)
	if c.problem != nil {
		c.selects = labels.Everything()
	}
	entries := 0
	add := func(d direction, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
		entries += 1 + len(peers) + len(ports)
		for _, peer := range peers {
			entries += len(ptr.Deref(peer.IPBlock, networkingv1.IPBlock{}).Except)
		}
		if entries > maxEntries {
			c.problem = cmp.Or(c.problem, fmt.Errorf("it has more than %d rules, peers, exceptions and ports", maxEntries))
		}
		if c.problem != nil {
			return
		}
		var r rule
		var peerErr, portErr error
		r.peers, peerErr = compilePeers(from.Namespace, peers)
		r.ports, portErr = compilePorts(ports)
		c.problem, c.rules[d] = cmp.Or(peerErr, portErr), append(c.rules[d], r)
		c.namesPorts = c.namesPorts || d == ingress && slices.ContainsFunc(r.ports, func(p port) bool { return p.name != "" })
	}
	for _, r := range spec.Ingress {
		add(ingress, r.From, r.Ports)
	}
	for _, r := range spec.Egress {
		add(egress, r.To, r.Ports)
	}
	if c.problem != nil {
		c.rules = [2][]rule{}
	}
	return c
}

// compilePeers returns at most two sources: one for the selectors, and one for the blocks.
func compilePeers(namespace string, peers []networkingv1.NetworkPolicyPeer) (sources []source, err error) {
	selected := source{key: "pods"}
	var blocks *netipx.IPSetBuilder
	for _, peer := range peers {
		if peer.IPBlock != nil {
			block, err := compileBlock(*peer.IPBlock)
			if err != nil {
				return nil, err
			}
			blocks = cmp.Or(blocks, &netipx.IPSetBuilder{})
			blocks.AddSet(block)
			continue
		}
		if peer.PodSelector == nil && peer.NamespaceSelector == nil {
			return nil, errors.New("it has a peer of an unknown kind")
		}
		var s podSelector
		var namespaceErr error
		s.pods, err = metav1.LabelSelectorAsSelector(cmp.Or(peer.PodSelector, &metav1.LabelSelector{}))
		if peer.NamespaceSelector == nil {
			s.namespace = namespace
		} else {
			s.namespaces, namespaceErr = metav1.LabelSelectorAsSelector(peer.NamespaceSelector)
		}
		if err := cmp.Or(err, namespaceErr); err != nil {
			return nil, err
		}
		selected.key += fmt.Sprintf(" %s;%v;%v", s.namespace, s.namespaces, s.pods)
		selected.pods = append(selected.pods, s)
	}
	if len(selected.pods) > 0 {
		sources = append(sources, selected)
	}
	if blocks != nil {
		all, _ := blocks.IPSet() // It is made of valid sets.
		// A guest has no IPv6. A rule with only such blocks gets an empty set, and matches nothing.
		ranges := slices.DeleteFunc(all.Ranges(), func(r netipx.IPRange) bool { return !r.From().Is4() })
		sources = append(sources, source{key: fmt.Sprint("networks ", ranges), networks: &policy.Set{Kind: policy.Networks, Ranges: ranges}})
	}
	return sources, nil
}

func compileBlock(block networkingv1.IPBlock) (*netipx.IPSet, error) {
	var set netipx.IPSetBuilder
	for n, text := range append([]string{block.CIDR}, block.Except...) {
		network, err := netip.ParsePrefix(text)
		switch {
		case err != nil, network.Addr().Is4In6():
			return nil, fmt.Errorf("%.64q is not a plain network such as 10.0.0.0/8", text)
		case n == 0:
			set.AddPrefix(network.Masked())
		default:
			set.RemovePrefix(network.Masked())
		}
	}
	return set.IPSet()
}

func compilePorts(from []networkingv1.NetworkPolicyPort) (ports []port, err error) {
	for _, one := range from {
		p := port{portName: portName{protocol: ptr.Deref(one.Protocol, corev1.ProtocolTCP)}}
		switch {
		case protocols[p.protocol] == 0:
			return nil, fmt.Errorf("the protocol %.20q is not known", p.protocol)
		case one.Port == nil:
		case one.Port.Type == intstr.String && one.Port.StrVal != "":
			p.name = one.Port.StrVal
		default:
			first, last := one.Port.IntVal, ptr.Deref(one.EndPort, one.Port.IntVal)
			if first < 1 || last < first || last > math.MaxUint16 {
				return nil, fmt.Errorf("%d to %d is not a range of ports", first, last)
			}
			p.first, p.last = uint16(first), uint16(last)
		}
		ports = append(ports, p)
	}
	return ports, nil
}

// members returns what a pod adds to the source's set. Its namespace has the given labels, which are nil if it is not known.
func (s source) members(e *Endpoint, ofNamespace labels.Set) (members []netip.AddrPort) {
	if e == nil || !e.Address.IsValid() {
		return nil
	}
	for _, number := range e.numbersOf(s.port) {
		members = append(members, netip.AddrPortFrom(e.Address, number))
	}
	for _, selector := range s.pods {
		inNamespace := selector.namespace == e.Namespace || selector.namespaces != nil && ofNamespace != nil && selector.namespaces.Matches(ofNamespace)
		if inNamespace && selector.pods.Matches(labels.Set(e.Labels)) {
			return []netip.AddrPort{netip.AddrPortFrom(e.Address, 0)}
		}
	}
	return members
}
