package snapshots

import (
	"context"
	"errors"

	"github.com/torpor/torpor/snapshot"
)

// Verify reads every byte of each copy of the named VMs, or of all VMs if there are no names.
// It arranges for the node to replace a damaged copy from the other one.
func (s *Store) Verify(ctx context.Context, names []string) ([]Outcome, error) {
	found, err := s.survey(ctx, names)
	if err != nil {
		return nil, err
	}
	var all outcomes
	for _, v := range found {
		localIntact := v.onNode() && s.verifyLocal(ctx, v, &all)
		if v.inRegistry() {
			s.verifyStored(ctx, v, localIntact, &all)
		}
	}
	return all, nil
}

func (s *Store) verifyLocal(ctx context.Context, v vmState, all *outcomes) (intact bool) {
	compared := false
	err := s.withProgress(v.name+" on the node", func(progress func(snapshot.Progress)) (err error) {
		compared, err = snapshot.Verify(ctx, v.local.Dir, progress)
		return err
	})
	o := all.add(v.name, onNode, "ok", v.local.Bytes, err)
	if err == nil && !compared {
		o.Result = "unchecked"
		o.Detail = "it has no index yet, so only the lengths of its files are known to be right"
	} else if err != nil && v.local.Pushed != "" {
		o.Detail += "; the next wake pulls the registry's copy"
	}
	return err == nil
}

func (s *Store) verifyStored(ctx context.Context, v vmState, localIntact bool, all *outcomes) {
	err := v.lookupErr
	if err == nil {
		err = s.withProgress(v.name+" in the registry", func(progress func(snapshot.Progress)) error {
			return s.Remote.For(snapshot.Caller{Progress: progress}).Verify(ctx, v.name, v.stored)
		})
	}
	o := all.add(v.name, inRegistry, "ok", v.stored.Bytes, err)
	// Later snapshots would reuse the damaged blob, so the node must push everything again. It may do that only
	// if it has the same state intact, or a newer one.
	canRepair := v.local != nil && (v.local.RanPast(v.stored.Snapshot) || localIntact && v.stored.ID == v.local.ID)
	if !errors.Is(err, snapshot.ErrDamaged) || !canRepair {
		return
	}
	if err := v.local.Resend(ctx); err != nil {
		o.Detail += "; " + err.Error()
	} else {
		o.Detail += "; the node will push its own copy again"
	}
}
