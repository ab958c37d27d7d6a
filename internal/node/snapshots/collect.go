package snapshots

import (
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/state"
)

// CollectOptions are the choices of Collect.
type CollectOptions struct {
	// All drops every spare copy, whatever the budget.
	All bool
	// DryRun only reports what would be dropped.
	DryRun bool
}

// Collected is the result of Collect.
type Collected struct {
	Outcomes                   []Outcome
	FreedBytes, RemainingBytes int64
}

// Collect drops spare copies from the node, the oldest first, until it is within its budget.
func (s *Store) Collect(ctx context.Context, options CollectOptions) (Collected, error) {
	copies, err := gc.Copies(state.Root(s.VMDir()))
	if err != nil && len(copies) == 0 {
		return Collected{}, fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	}
	if err != nil {
		s.Warn(err)
	}
	budget, err := s.BudgetBytes()
	if err != nil {
		return Collected{}, err
	}
	if options.All {
		budget = 0
	}
	var all outcomes
	taken := gc.Trim(copies, budget, func(c gc.Copy) bool {
		do, result := c.Drop, "removed"
		if options.DryRun {
			do, result = c.CheckSpare, "spare"
		}
		err := s.withRegistry(ctx, c, do)
		if errors.Is(err, gc.ErrMayBeOnlyCopy) {
			all.add(c.Name, onNode, "kept", c.Bytes, nil).Detail = err.Error()
		} else {
			all.add(c.Name, onNode, result, c.Bytes, err)
		}
		return err == nil
	})
	return Collected{Outcomes: all, FreedBytes: gc.Taken(copies) - taken, RemainingBytes: taken}, nil
}
