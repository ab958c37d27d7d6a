package netpolicy

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/torpor/torpor/netwatch/policy"
)

// sets keeps the sets that the rules name, so that a change of one pod costs only the sets that have it.
type sets struct {
	// endpoints yields every pod that has an address, and namespaceLabels returns nil for an unknown namespace.
	endpoints       func() []*Endpoint
	namespaceLabels func(name string) labels.Set

	known map[string]knownSet
}

type knownSet struct {
	source
	*policy.Set
}

func (s *sets) setOf(from source) *policy.Set {
	if from.networks != nil {
		return from.networks
	}
	if known, has := s.known[from.key]; has {
		return known.Set
	}
	set := &policy.Set{Kind: policy.Addresses}
	if from.port.name != "" {
		set.Kind = policy.AddressesAndPorts
	}
	ofNamespace := map[string]labels.Set{}
	for _, e := range s.endpoints() {
		if _, has := ofNamespace[e.Namespace]; !has {
			ofNamespace[e.Namespace] = s.namespaceLabels(e.Namespace)
		}
		set.Members = append(set.Members, from.members(e, ofNamespace[e.Namespace])...)
	}
	slices.SortFunc(set.Members, netip.AddrPort.Compare)
	set.Members = slices.Compact(set.Members)
	s.known[from.key] = knownSet{from, set}
	return set
}

// podChanged forgets the sets to which a pod now adds something else, and reports whether there were any. Either version may be nil.
func (s *sets) podChanged(before, after *Endpoint) bool {
	pod := cmp.Or(before, after)
	if pod == nil {
		return false
	}
	ofNamespace := s.namespaceLabels(pod.Namespace)
	return s.forget(func(from source) bool {
		return !slices.Equal(from.members(before, ofNamespace), from.members(after, ofNamespace))
	})
}

// namespaceChanged is podChanged for the labels of a namespace, which are nil while it does not exist.
func (s *sets) namespaceChanged(before, after labels.Set) bool {
	return s.forget(func(from source) bool {
		return slices.ContainsFunc(from.pods, func(p podSelector) bool {
			return p.namespaces != nil && (before != nil && p.namespaces.Matches(before)) != (after != nil && p.namespaces.Matches(after))
		})
	})
}

func (s *sets) forget(outdated func(source) bool) (some bool) {
	before := len(s.known)
	maps.DeleteFunc(s.known, func(_ string, known knownSet) bool { return outdated(known.source) })
	return len(s.known) < before
}
