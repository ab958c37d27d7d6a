package node

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider"
)

// routing keeps the routes to other nodes' pods, and the NAT for everything else.
type routing struct {
	*config.Settings
	bridge *bridge.Bridge

	mu sync.Mutex
	// torporSubnets see a guest's own address, because their nodes route back to it.
	torporSubnets []netip.Prefix
}

// newRouting sets up NAT. Until the Nodes are known, those that an earlier daemon has exempted stay so.
func newRouting(s *config.Settings, b *bridge.Bridge) (*routing, error) {
	r := &routing{Settings: s, bridge: b, torporSubnets: b.ExemptPeers()}
	if err := r.writeNAT(); err != nil {
		return nil, fmt.Errorf("--nat (TORPOR_NAT): %w", err)
	}
	return r, nil
}

// writeNAT adds or removes the rules for NAT, as the setting says. The caller must hold mu, or be the only user.
func (r *routing) writeNAT() error {
	if r.NAT {
		return r.bridge.Masquerade(r.NATExcept, r.torporSubnets...)
	}
	return r.bridge.Unmasquerade()
}

// repairNAT reports whether someone had removed or changed the rules.
func (r *routing) repairNAT() (needed bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.NAT || r.bridge.Masquerades(len(r.NATExcept)+len(r.torporSubnets)) {
		return false, nil
	}
	return true, r.writeNAT()
}

func (r *routing) setPeers(peers []provider.Peer) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var routes []bridge.Route
	var subnets []netip.Prefix
	for _, peer := range peers {
		if r.Routes {
			routes = append(routes, peer.Route)
		}
		if peer.Torpor {
			subnets = append(subnets, peer.Subnet)
		}
	}
	if earlier := r.torporSubnets; !slices.Equal(subnets, earlier) {
		r.torporSubnets = subnets
		if err = r.writeNAT(); err != nil {
			r.torporSubnets = earlier
		}
	}
	return errors.Join(err, bridge.SetRoutes(routes))
}
