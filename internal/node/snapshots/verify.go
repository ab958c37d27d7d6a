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
		whole := false
		if v.onNode() {
			compared := false
			err := s.withProgress(v.name+" on the node", func(progress func(snapshot.Progress)) (err error) {
				compared, err = snapshot.Verify(ctx, v.local.Dir, progress)
				return err
			})
			if o := all.add(v.name, onNode, "ok", v.local.Bytes, err); err == nil && !compared {
				o.Result, o.Detail = "unchecked", "it has no index yet, so only the lengths of its files are known to be right"
			} else if err != nil && v.local.Pushed != "" {
				o.Detail += "; the next wake pulls the registry's copy"
			}
			whole = err == nil
		}
		if !v.inRegistry() {
			continue
		}
		if err = v.lookup; err == nil {
			err = s.withProgress(v.name+" in the registry", func(progress func(snapshot.Progress)) error {
				return s.Remote.For(snapshot.Caller{Progress: progress}).Verify(ctx, v.name, v.stored)
			})
		}
		o := all.add(v.name, inRegistry, "ok", v.stored.Bytes, err)
		// Later snapshots would reuse the damaged blob. Another node's snapshot is not this one's to mend.
		if errors.Is(err, snapshot.ErrDamaged) && v.local != nil && (v.local.RanPast(v.stored.Snapshot) || whole && v.stored.ID == v.local.ID) {
			if err := v.local.Resend(ctx); err != nil {
				o.Detail += "; " + err.Error()
			} else {
				o.Detail += "; the node will push its own copy again"
			}
		}
	}
	return all, nil
}
