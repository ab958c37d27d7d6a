package provider

import (
	"context"

	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/checkpoints"
	"github.com/torpor/torpor/provider/internal/savedvms"
)

// NewCatalog returns the cluster's checkpoints as the workers see them.
func NewCatalog(client *api.Client) checkpoint.Catalog { return checkpoints.Catalog{Client: client} }

func (p *Provider) newCheckpoints(c Config) *checkpoints.Controller {
	config := checkpoints.Config{Client: c.API, Node: p.node.Name, Asked: p.syncPod, Log: p.log}
	if !c.NoRegistry {
		config.Untag = p.machines.UntagCheckpoint
	}
	return checkpoints.New(config)
}

func (p *Provider) newSavedVMs(c Config) *savedvms.Mirror {
	return savedvms.New(savedvms.Config{
		Client: c.API, Cluster: c.Cluster, Summarize: p.machines.Summarize, PodKnown: p.podKnown, Leads: p.network.peers.IsFirst,
		Collect: p.collectForGoneNodes, Log: p.log,
	})
}

func (p *Provider) collectForGoneNodes(ctx context.Context, leases []ownership.Lease) {
	asked := map[string]bool{}
	gone := func(node string) bool {
		if _, known := asked[node]; !known {
			asked[node] = p.storage.NodeIsGone(ctx, node)
		}
		return asked[node]
	}
	for _, lease := range leases {
		// The cluster refuses this until an administrator has removed that node's identity.
		if err := p.machines.CollectFor(ctx, lease, gone); err != nil {
			p.log.Debug("cannot discard a VM of a node that is gone", "namespace", lease.Namespace, "vm", lease.Name, "error", err)
		}
	}
}

// podKnown reports whether a pod exists on any node, as far as the caches say.
func (p *Provider) podKnown(id spec.Pod) bool {
	if own, err := p.pods.Lister().Pods(id.Namespace).Get(id.Name); err == nil {
		return string(own.UID) == id.UID
	}
	other, found := p.network.elsewhere.Get(id.Namespace, id.Name)
	return found && string(other.UID) == id.UID
}
