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

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// vmState is what the node, the registry and the cluster know about one VM name.
type vmState struct {
	name string
	// local is this node's copy. It is nil if the node does not know the name.
	local *gc.Copy
	// stored is the registry's snapshot. It is valid only if lookupErr is nil.
	stored    snapshot.Stored
	lookupErr error
	// recorded is the VM's entry in its ownership Lease. It is nil if there is none, or the cluster could not be
	// asked.
	recorded *ownership.Recorded
}

// onNode reports whether this node has saved state of the VM.
func (v vmState) onNode() bool {
	return v.local != nil && v.local.Saved && (v.local.Absence == nil || v.local.Bytes > 0)
}

// inRegistry reports true unless the registry has said that it has no snapshot.
func (v vmState) inRegistry() bool { return !errors.Is(v.lookupErr, snapshot.ErrAbsent) }

// outdated reports whether the VM on this node has run since the registry's snapshot was taken.
func (v vmState) outdated() bool {
	return v.lookupErr == nil && v.local != nil && v.local.RanPast(v.stored.Snapshot)
}

// elsewhere reports whether the ownership Lease says that another node has the VM.
func (v vmState) elsewhere() bool {
	return v.recorded != nil && v.recorded.Node() != "" && !v.recorded.HeldBy(v.local.RecordID())
}

// remembered reports whether the ownership Lease records saved state, which this node and the registry may both
// lack.
func (v vmState) remembered() bool {
	return v.recorded != nil && (v.recorded.Node() == "" || v.recorded.Newest() != "")
}

// clusterTimeout is how long a command waits for the Leases before it goes on without them.
const clusterTimeout = 10 * time.Second

// readLeases returns the entries of all ownership Leases. If the cluster cannot be asked, it sets clusterErr.
func (s *Store) readLeases(ctx context.Context) (all []ownership.Recorded) {
	ctx, cancel := context.WithTimeout(ctx, clusterTimeout)
	defer cancel()
	s.cluster, s.clusterErr = s.Cluster()
	if s.clusterErr == nil {
		all, s.clusterErr = ownership.AllRecorded(ctx, s.cluster)
	}
	return all
}

// survey returns the state of the named VMs, or of all that have saved state if there are no names. Problems that
// make the list incomplete go to s.Warn.
func (s *Store) survey(ctx context.Context, names []string) ([]vmState, error) {
	for _, name := range names {
		if err := snapshot.CheckName(name); err != nil {
			return nil, fmt.Errorf("give a VM name and not a pod, as in the first column of `torpor snapshot ls`: %w", err)
		}
	}
	// A host that is not a node can still list a registry.
	copies, err := gc.Copies(state.Root(s.VMDir()))
	if errors.Is(err, os.ErrNotExist) {
		err = fmt.Errorf("%s is not a node's state directory (--state-dir), so no node's copies are seen", s.StateDir)
	}
	if err != nil && len(copies) == 0 && s.Remote == nil {
		return nil, err
	}
	if err != nil {
		s.Warn(err)
	}
	records := s.readLeases(ctx)
	all := len(names) == 0
	if all {
		names = s.allNames(ctx, copies, records)
	}
	found, err := s.lookUp(ctx, slices.Compact(slices.Sorted(slices.Values(names))), copies, records)
	if err != nil {
		return nil, err
	}
	if s.clusterErr != nil && slices.ContainsFunc(found, func(v vmState) bool { return v.local == nil && v.inRegistry() }) {
		s.Warn(fmt.Errorf("the pods and nodes of other nodes' VMs are not known: %w", s.clusterErr))
	}
	var missing []string
	found = slices.DeleteFunc(found, func(v vmState) bool {
		// A VM that only runs on another node has no snapshot to list, but a command may still name it.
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

// allNames returns every VM name that the cluster, the node or the registry knows, with duplicates.
func (s *Store) allNames(ctx context.Context, copies []gc.Copy, records []ownership.Recorded) (names []string) {
	for _, r := range records {
		names = append(names, r.Name)
	}
	for _, c := range copies {
		names = append(names, c.Name)
	}
	if s.Remote == nil {
		return names
	}
	stored, err := s.Remote.Names(ctx)
	if err != nil {
		s.Warn(fmt.Errorf("only this node's VMs are listed: %w", err))
	}
	return append(names, stored...)
}

// lookUp asks the registry about each name, and matches the answer with the node's copy and the Lease's entry.
func (s *Store) lookUp(ctx context.Context, names []string, copies []gc.Copy, records []ownership.Recorded) ([]vmState, error) {
	found := make([]vmState, len(names))
	var lookups errgroup.Group
	lookups.SetLimit(8)
	for n, name := range names {
		lookups.Go(func() error {
			v := vmState{name: name, lookupErr: snapshot.ErrAbsent}
			for at, c := range copies {
				if c.Name == name && (v.local == nil || v.local.Displaced) {
					v.local = &copies[at]
				}
			}
			if s.Remote != nil {
				v.stored, v.lookupErr = s.Remote.Lookup(ctx, name, "")
			}
			v.recorded = ownership.FindRecorded(records, name, v.local.RecordID(), v.stored.Snapshot)
			found[n] = v
			return ctx.Err()
		})
	}
	err := lookups.Wait()
	return found, err
}
