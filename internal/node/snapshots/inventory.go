package snapshots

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

// vmState is what the node and the registry have under one VM name.
type vmState struct {
	name string
	// local is nil if the node does not know the name.
	local *machine.Copy
	// stored is valid if lookup is nil.
	stored snapshot.Stored
	lookup error
	// recorded is nil if the cluster has no entry for the VM, or could not be asked.
	recorded *machine.Recorded
}

func (v vmState) onNode() bool {
	return v.local != nil && v.local.Saved && (v.local.Absence == nil || v.local.Bytes > 0)
}

func (v vmState) inRegistry() bool { return !errors.Is(v.lookup, snapshot.ErrAbsent) }

// outdated means that the VM on this node has run past the registry's snapshot.
func (v vmState) outdated() bool {
	return v.lookup == nil && v.local != nil && v.local.RanPast(v.stored.Snapshot)
}

// elsewhere reports whether the cluster's record has the VM on another node.
func (v vmState) elsewhere() bool {
	return v.recorded != nil && v.recorded.Node() != "" && !v.recorded.HeldBy(v.local)
}

// remembered reports whether the cluster knows of saved state that neither this node nor the registry may have.
func (v vmState) remembered() bool {
	return v.recorded != nil && (v.recorded.Node() == "" || v.recorded.Newest() != "")
}

// clusterTimeout is how long a command waits for the Leases before it goes on without them.
const clusterTimeout = 10 * time.Second

// readLeases returns what the cluster has recorded, and nothing if it cannot be asked.
func (s *Store) readLeases(ctx context.Context) (all []machine.Recorded) {
	ctx, cancel := context.WithTimeout(ctx, clusterTimeout)
	defer cancel()
	client, err := s.Client()
	if err == nil {
		cluster := provider.NewCluster(client, s.LeaseNamespace)
		if all, err = machine.AllRecorded(ctx, cluster); err == nil {
			s.cluster = cluster
		}
	}
	s.clusterErr = err
	return all
}

// survey looks up the given names, or else all that the node and the registry
// know. What keeps that list from being whole goes to warn.
func (s *Store) survey(ctx context.Context, names []string) ([]vmState, error) {
	for _, name := range names {
		if err := snapshot.CheckName(name); err != nil {
			return nil, fmt.Errorf("give a VM name, as in the first column of `torpor snapshot ls`: %w", err)
		}
	}
	// A machine that is no node can still look at a registry.
	copies, err := machine.Copies(s.VMDir())
	if errors.Is(err, os.ErrNotExist) {
		err = fmt.Errorf("%s is not a node's state directory (--state-dir), so no node's copies are seen", s.StateDir)
	}
	if err != nil && len(copies) == 0 && s.Remote == nil {
		return nil, err
	} else if err != nil {
		s.Warn(err)
	}
	records := s.readLeases(ctx)
	all := len(names) == 0
	if all {
		for _, r := range records {
			names = append(names, r.Name)
		}
		for _, c := range copies {
			names = append(names, c.Name)
		}
	}
	if all && s.Remote != nil {
		more, err := s.Remote.Names(ctx)
		if names = append(names, more...); err != nil {
			s.Warn(fmt.Errorf("only this node's VMs are listed: %w", err))
		}
	}

	names = slices.Compact(slices.Sorted(slices.Values(names)))
	found := make([]vmState, len(names))
	var looking errgroup.Group
	looking.SetLimit(8)
	for n, name := range names {
		v := &found[n]
		v.name, v.lookup = name, snapshot.ErrAbsent
		for at, c := range copies {
			if c.Name == name && (v.local == nil || v.local.Displaced) {
				v.local = &copies[at]
			}
		}
		if s.Remote != nil {
			looking.Go(func() error {
				v.stored, v.lookup = s.Remote.Lookup(ctx, name, "")
				return ctx.Err()
			})
		}
	}
	if err := looking.Wait(); err != nil {
		return nil, err
	}
	for n, v := range found {
		found[n].recorded = machine.FindRecorded(records, v.name, v.local, v.stored.Snapshot)
	}
	if s.clusterErr != nil && slices.ContainsFunc(found, func(v vmState) bool { return v.local == nil && v.inRegistry() }) {
		s.Warn(fmt.Errorf("the pods and nodes of other nodes' VMs are not known: %w", s.clusterErr))
	}
	var missing []string
	found = slices.DeleteFunc(found, func(v vmState) bool {
		// A VM that only runs elsewhere has no snapshot to list, and can still be named.
		nothing := !v.onNode() && !v.inRegistry() && !v.remembered() && (all || !v.elsewhere())
		if nothing {
			missing = append(missing, v.name)
		}
		return nothing
	})
	if !all && len(missing) > 0 {
		return nil, fmt.Errorf("there is no snapshot of %s; `torpor snapshot ls` lists the VM names", strings.Join(missing, ", "))
	}
	return found, nil
}
