package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/snapshot"
)

// holding is what the node and the registry have under one VM name.
type holding struct {
	name string
	// local is nil if the node does not know the name.
	local *machine.Copy
	// stored is valid if lookup is nil.
	stored snapshot.Stored
	lookup error
	// recorded is nil if the cluster has no entry for the VM, or could not be asked.
	recorded *machine.Recorded
}

func (h holding) onNode() bool {
	return h.local != nil && h.local.Saved && (h.local.Absence == nil || h.local.Bytes > 0)
}

func (h holding) inRegistry() bool { return !errors.Is(h.lookup, snapshot.ErrAbsent) }

// outdated means that the VM on this node has run past the registry's snapshot.
func (h holding) outdated() bool {
	return h.lookup == nil && h.local != nil && h.local.RanPast(h.stored.Snapshot)
}

// elsewhere reports whether the cluster's record has the VM on another node.
func (h holding) elsewhere() bool {
	return h.recorded != nil && h.recorded.Node() != "" && !h.recorded.HeldBy(h.local)
}

// remembered reports whether the cluster knows of saved state that neither this node nor the registry may have.
func (h holding) remembered() bool {
	return h.recorded != nil && (h.recorded.Node() == "" || h.recorded.Newest() != "")
}

// clusterTimeout is how long a command waits for the Leases before it goes on without them.
const clusterTimeout = 10 * time.Second

// readRecords returns what the cluster has recorded, and nothing if it cannot be asked.
func (s *snapshots) readRecords(ctx context.Context) (all []machine.Recorded) {
	ctx, cancel := context.WithTimeout(ctx, clusterTimeout)
	defer cancel()
	client, err := s.client()
	if err == nil {
		cluster := provider.NewCluster(client, s.leaseNamespace)
		if all, err = machine.AllRecorded(ctx, cluster); err == nil {
			s.records = cluster
		}
	}
	s.recordsErr = err
	return all
}

// survey looks up the given names, or else all that the node and the registry
// know. What keeps that list from being whole goes to warn.
func (s *snapshots) survey(ctx context.Context, names []string, warn func(error)) ([]holding, error) {
	for _, name := range names {
		if err := snapshot.CheckName(name); err != nil {
			return nil, fmt.Errorf("give a VM name, as in the first column of `torpor snapshot ls`: %w", err)
		}
	}
	// A machine that is no node can still look at a registry.
	copies, err := machine.Copies(s.machines())
	if errors.Is(err, os.ErrNotExist) {
		err = fmt.Errorf("%s is not a node's state directory (--state-dir), so no node's copies are seen", s.stateDir)
	}
	if err != nil && len(copies) == 0 && s.remote == nil {
		return nil, err
	} else if err != nil {
		warn(err)
	}
	records := s.readRecords(ctx)
	all := len(names) == 0
	if all {
		for _, r := range records {
			names = append(names, r.Name)
		}
		for _, c := range copies {
			names = append(names, c.Name)
		}
	}
	if all && s.remote != nil {
		more, err := s.remote.Names(ctx)
		if names = append(names, more...); err != nil {
			warn(fmt.Errorf("only this node's VMs are listed: %w", err))
		}
	}

	names = slices.Compact(slices.Sorted(slices.Values(names)))
	found := make([]holding, len(names))
	var looking errgroup.Group
	looking.SetLimit(8)
	for n, name := range names {
		h := &found[n]
		h.name, h.lookup = name, snapshot.ErrAbsent
		for at, c := range copies {
			if c.Name == name && (h.local == nil || h.local.Displaced) {
				h.local = &copies[at]
			}
		}
		if s.remote != nil {
			looking.Go(func() error {
				h.stored, h.lookup = s.remote.Lookup(ctx, name, "")
				return ctx.Err()
			})
		}
	}
	if err := looking.Wait(); err != nil {
		return nil, err
	}
	for n, h := range found {
		found[n].recorded = machine.FindRecorded(records, h.name, h.local, h.stored.Snapshot)
		if s.recordsErr != nil && h.local == nil && h.inRegistry() {
			warn(fmt.Errorf("the pods and nodes of other nodes' VMs are not known: %w", s.recordsErr))
			warn = func(error) {}
		}
	}
	var missing []string
	found = slices.DeleteFunc(found, func(h holding) bool {
		// A VM that only runs elsewhere has no snapshot to list, and can still be named.
		nothing := !h.onNode() && !h.inRegistry() && !h.remembered() && (all || !h.elsewhere())
		if nothing {
			missing = append(missing, h.name)
		}
		return nothing
	})
	if !all && len(missing) > 0 {
		return nil, fmt.Errorf("there is no snapshot of %s; `torpor snapshot ls` lists the VM names", strings.Join(missing, ", "))
	}
	return found, nil
}
