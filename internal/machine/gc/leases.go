package gc

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// periodsPerCollection is how many check periods pass between two looks at all of a node's Leases.
const periodsPerCollection = 10

// LeaseCollector tidies the entries that name this node, and that no worker looks after.
type LeaseCollector struct {
	Node    string
	Root    state.Root
	Cluster ownership.Cluster
	// Remote is nil if the node has no registry.
	Remote  *snapshot.Remote
	Damaged *Damaged
	// Period is the node's check period. Zero turns the collector off.
	Period time.Duration
	// Stale says that an entry may have just become outdated.
	Stale wait.Signal
	Log   *slog.Logger
}

// Run collects until ctx ends.
func (c LeaseCollector) Run(ctx context.Context) {
	if c.Period == 0 {
		return
	}
	// The first look comes soon, since it is a crash that leaves entries behind.
	pace := backoff.Policy{First: c.Period, Max: periodsPerCollection * c.Period}
	for round := 0; ; round++ {
		select {
		case <-ctx.Done():
			return
		case <-c.Stale:
			round = 0
		case <-time.After(pace.Delay(round)):
		}
		if err := c.collect(ctx); err != nil && ctx.Err() == nil {
			c.Log.Debug("cannot tidy the node's Leases", "error", err)
		}
	}
}

func (c LeaseCollector) collect(ctx context.Context) error {
	filter := ownership.LeaseFilter{Node: c.Node}
	if len(c.Damaged.List()) > 0 {
		// A Lease of version 1 has no label for its node, and may be that of a damaged VM.
		filter = ownership.LeaseFilter{}
	}
	leases, err := c.Cluster.ListLeases(ctx, filter)
	if err != nil {
		return err
	}
	if err := c.stopAbandoned(ctx, leases); err != nil {
		return err
	}
	for _, lease := range leases {
		err = errors.Join(err, c.collectLease(ctx, lease))
	}
	return err
}

// stopAbandoned ends the guests of damaged VMs that no pod can come back for.
func (c LeaseCollector) stopAbandoned(ctx context.Context, leases []ownership.Lease) error {
	holders, formerHolders := map[string]bool{}, map[string]bool{}
	for _, lease := range leases {
		for _, e := range lease.Entries {
			holders[e.Machine] = holders[e.Machine] || !e.Released
			for _, former := range e.Copies {
				formerHolders[former.Machine] = true
			}
		}
	}
	return c.Damaged.Stop(ctx, func(id string) bool { return formerHolders[id] || !holders[id] && !c.Root.Has(id) })
}

// collectLease stops after its first write, which outdates the Lease as it was read. The other entries wait for the next look.
func (c LeaseCollector) collectLease(ctx context.Context, lease ownership.Lease) error {
	for _, s := range lease.Slots() {
		// An entry of version 1 is left for its own worker to convert.
		if !s.Exists() {
			continue
		}
		if s.StillDiscarding(c.Node) {
			return s.FinishDiscard(ctx, c.Cluster, c.Remote)
		}
		if written, err := s.Prune(ctx, c.Cluster, c.Node, c.Root.Has, c.isAside); written {
			return err
		}
		// A worker looks after the entry of its VM.
		if s.Node != c.Node || !s.Released && c.Root.Has(s.Machine) {
			continue
		}
		err := s.DiscardIfOutlived(ctx, c.Cluster, c.Remote, c.Node)
		if err == nil && s.Released {
			err = s.DiscardIfSetDeleted(ctx, c.Cluster, c.Remote, c.Log)
		}
		if errors.Is(err, lifecycle.ErrStartOver) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// CollectFor stands in for the nodes that are gone, and discards their VMs whose lifetime is over.
func (c LeaseCollector) CollectFor(ctx context.Context, lease ownership.Lease, gone func(node string) bool) error {
	for _, s := range lease.Slots() {
		if written, err := s.ForgetNodes(ctx, c.Cluster, gone); written {
			return err
		}
		if !s.Lifetime.Limited() || !gone(s.Node) {
			continue
		}
		err := s.DiscardIfOutlived(ctx, c.Cluster, c.Remote, c.Node)
		if errors.Is(err, lifecycle.ErrStartOver) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c LeaseCollector) isAside(id string) bool {
	r, err := c.Root.Dir(id).ReadRecord()
	return err == nil && r.Aside
}
