package netpolicy

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/policy"
)

// These limit what all policies of a node put into the kernel. Guests with the same policies share rules, and
// rules with the same peers share members.
const (
	maxRules   = 100_000
	maxMembers = 1_000_000
)

// cluster is what rules are rendered from.
type cluster interface {
	policiesIn(namespace string) []*compiled
	// setOf returns the same pointer for as long as the set is the same.
	setOf(source) *policy.Set
}

// guest is a VM with a tap, and what is known of its pod.
type guest struct {
	network.Guest
	// pod is nil if the pod was gone before this daemon saw it.
	pod       *Endpoint
	bandwidth bridge.Bandwidth
	// badBandwidth says why the pod's annotations for that cannot be followed.
	badBandwidth error
	// refused is true if the guest has a tap, and its last admission has failed.
	refused bool
	// warned is the last problem that the pod was told of.
	warned string
}

// verdict says what is wrong with one guest's rules.
type verdict struct {
	// blocked keeps a guest from starting, and cuts off one that runs. With a lesser problem, it gets less than its policies allow.
	blocked, problem error
}

// rendering is one computation of a node's rules.
type rendering struct {
	cluster
	network.Rules
	verdicts map[string]verdict

	policies       map[string][]*compiled
	lists          map[string]*policy.Allowlist
	rules, members int
}

// render returns the rules for the guests, and a verdict on each by the id of its VM.
func render(from cluster, guests map[string]*guest) (network.Rules, map[string]verdict) {
	r := &rendering{cluster: from, verdicts: map[string]verdict{}, policies: map[string][]*compiled{}, lists: map[string]*policy.Allowlist{}}
	r.Guests, r.Sets, r.Taps = map[netip.Addr]policy.Isolation{}, map[string]*policy.Set{}, map[string]network.TapRules{}
	// The order decides who goes without when a limit is reached, and so must not change by chance.
	for _, owner := range slices.Sorted(maps.Keys(guests)) {
		r.verdicts[owner] = r.isolate(guests[owner])
	}
	for owner, g := range guests {
		tap := network.TapRules{Bandwidth: g.bandwidth, KeepBandwidth: g.pod == nil || g.badBandwidth != nil}
		if r.verdicts[owner].blocked != nil {
			tap.Guard = bridge.Blocked
		} else if len(r.Guests) > 0 && g.Unenforceable == "" {
			tap.Guard = bridge.Sealed
		}
		r.Taps[owner] = tap
	}
	return r.Rules, r.verdicts
}

// selecting returns the policies that select a guest's pod. If that pod is not known, any of its namespace may.
func (r *rendering) selecting(g *guest) (selected []*compiled) {
	all, listed := r.policies[g.Pod.Namespace]
	if !listed {
		all = r.policiesIn(g.Pod.Namespace)
		slices.SortFunc(all, func(a, b *compiled) int { return cmp.Compare(a.Name, b.Name) })
		r.policies[g.Pod.Namespace] = all
	}
	for _, p := range all {
		if g.pod == nil || p.selects.Matches(labels.Set(g.pod.Labels)) {
			selected = append(selected, p)
		}
	}
	return selected
}

func (r *rendering) isolate(g *guest) (v verdict) {
	selected := r.selecting(g)
	if len(selected) == 0 {
		return v
	}
	if g.Unenforceable != "" {
		return verdict{blocked: fmt.Errorf("the NetworkPolicy %s selects the pod, and cannot be enforced because %s", selected[0].Name, g.Unenforceable)}
	}
	var lists [2]*policy.Allowlist
	for _, d := range []direction{ingress, egress} {
		applying := slices.DeleteFunc(slices.Clone(selected), func(p *compiled) bool { return !p.isolates[d] })
		if len(applying) == 0 {
			continue
		}
		if g.pod != nil {
			lists[d] = r.allowlist(d, applying, g.pod)
			if lists[d] == nil {
				v.problem = fmt.Errorf("the pod's NetworkPolicies allow nothing, because the node's policies need more than %d rules or %d addresses", maxRules, maxMembers)
			}
		}
		lists[d] = cmp.Or(lists[d], &policy.Allowlist{Key: "nothing"})
	}
	if n := slices.IndexFunc(selected, func(p *compiled) bool { return p.problem != nil }); n >= 0 {
		v.problem = fmt.Errorf("the NetworkPolicy %s allows nothing, because %w", selected[n].Name, selected[n].problem)
	}
	if g.Address.IsValid() {
		r.Guests[g.Address] = policy.Isolation{Ingress: lists[ingress], Egress: lists[egress]}
	}
	return v
}

// allowlist returns nil if the policies' rules are beyond the node's limits.
func (r *rendering) allowlist(d direction, policies []*compiled, pod *Endpoint) *policy.Allowlist {
	identity, namesPorts := []byte{byte(d)}, false
	for _, p := range policies {
		identity, namesPorts = binary.AppendUvarint(identity, p.serial), namesPorts || p.namesPorts
	}
	if namesPorts && d == ingress {
		identity = fmt.Append(append(identity, 0), pod.ports)
	}
	key := fmt.Sprintf("%x", sha256.Sum256(identity))
	if list, made := r.lists[key]; made {
		return list
	}
	r.lists[key] = nil

	list, sets, members := &policy.Allowlist{Key: key}, map[string]*policy.Set{}, r.members
	use := func(s source) string {
		if r.Sets[s.key] == nil && sets[s.key] == nil && members <= maxMembers {
			sets[s.key] = r.setOf(s)
			members += len(sets[s.key].Members) + len(sets[s.key].Ranges)
		}
		return s.key
	}
	for _, p := range policies {
		for _, one := range p.rules[d] {
			list.Rules = append(list.Rules, one.expand(d, pod, use)...)
			if r.rules+len(list.Rules) > maxRules || members > maxMembers {
				return nil
			}
		}
	}
	maps.Copy(r.Sets, sets)
	r.lists[key], r.rules, r.members = list, r.rules+len(list.Rules), members
	return list
}

// expand returns a kernel rule for each pair of a peer and a port. Use returns the name of a source's set.
func (r rule) expand(d direction, pod *Endpoint, use func(source) string) (rules []policy.Rule) {
	var ports []policy.Rule
	if len(r.ports) == 0 {
		ports = []policy.Rule{{}}
	}
	for _, p := range r.ports {
		protocol := protocols[p.protocol]
		switch {
		case p.name == "":
			ports = append(ports, policy.Rule{Protocol: protocol, FirstPort: p.first, LastPort: p.last})
		case d == egress:
			// The name is the server's to resolve, and each may give it another number.
			ports = append(ports, policy.Rule{Protocol: protocol, Servers: use(source{key: fmt.Sprint("port ", p.portName), port: p.portName})})
		default:
			for _, number := range pod.numbersOf(p.portName) {
				ports = append(ports, policy.Rule{Protocol: protocol, FirstPort: number, LastPort: number})
			}
		}
	}
	if len(r.peers) == 0 {
		return ports
	}
	for _, peers := range r.peers {
		for _, one := range ports {
			one.Peers = use(peers)
			rules = append(rules, one)
		}
	}
	return rules
}
