package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/snapshot"
)

const (
	onNode     = "node"
	inRegistry = "registry"
	failed     = "failed"
)

// outcome is what became of one copy. Its JSON is a promise.
type outcome struct {
	Name   string `json:"name"`
	Copy   string `json:"copy"`
	Result string `json:"result"`
	Bytes  int64  `json:"bytes"`
	Detail string `json:"detail,omitempty"`
}

type outcomes []outcome

// add records result, or the error in its place.
func (o *outcomes) add(name, where, result string, bytes int64, err error) *outcome {
	one := outcome{Name: name, Copy: where, Result: result, Bytes: bytes}
	if err != nil {
		one.Result, one.Detail = failed, err.Error()
	}
	*o = append(*o, one)
	return &(*o)[len(*o)-1]
}

func (s *snapshots) report(all outcomes) error {
	rows, failures := [][]string{{"NAME", "COPY", "SIZE", "RESULT", "DETAIL"}}, 0
	for _, o := range all {
		rows = append(rows, []string{o.Name, o.Copy, machine.Bytes(o.Bytes), o.Result, o.Detail})
		if o.Result == failed {
			failures++
		}
	}
	err := show(s.output, append(outcomes{}, all...), rows)
	if failures > 0 {
		err = errors.Join(err, fmt.Errorf("%d of %d failed", failures, len(all)))
	}
	return err
}

// following draws a bar while do runs.
func (s *snapshots) following(label string, do func(func(snapshot.Progress)) error) error {
	move, end := s.bar(label)
	defer end()
	return do(func(p snapshot.Progress) { move(p.Done, p.Total) })
}

// withRegistry draws a bar while do reads the registry's copy. It gives do nil if there is no registry.
func (s *snapshots) withRegistry(ctx context.Context, c machine.Copy, do func(context.Context, *snapshot.Remote) error) error {
	if s.remote == nil {
		return do(ctx, nil)
	}
	return s.following(c.Name+" in the registry", func(progress func(snapshot.Progress)) error {
		return do(ctx, s.remote.For(snapshot.Caller{Progress: progress}))
	})
}

func (s *snapshots) verify(ctx context.Context, names []string) error {
	if s.local {
		s.remote = nil
	}
	found, err := s.survey(ctx, names, s.warn)
	if err != nil {
		return err
	}
	var all outcomes
	for _, h := range found {
		whole := false
		if h.onNode() {
			compared := false
			err := s.following(h.name+" on the node", func(progress func(snapshot.Progress)) (err error) {
				compared, err = snapshot.Verify(ctx, h.local.Dir, progress)
				return err
			})
			if o := all.add(h.name, onNode, "ok", h.local.Bytes, err); err == nil && !compared {
				o.Result, o.Detail = "unchecked", "it has no index yet, so only the lengths of its files are known to be right"
			} else if err != nil && h.local.Pushed != "" {
				o.Detail += "; the next wake pulls the registry's copy"
			}
			whole = err == nil
		}
		if !h.inRegistry() {
			continue
		}
		if err = h.lookup; err == nil {
			err = s.following(h.name+" in the registry", func(progress func(snapshot.Progress)) error {
				return s.remote.For(snapshot.Caller{Progress: progress}).Verify(ctx, h.name, h.stored)
			})
		}
		o := all.add(h.name, inRegistry, "ok", h.stored.Bytes, err)
		// Later snapshots would reuse the damaged blob. Another node's snapshot is not this one's to mend.
		if errors.Is(err, snapshot.ErrDamaged) && h.local != nil && (h.local.RanPast(h.stored.Snapshot) || whole && h.stored.ID == h.local.ID) {
			if err := h.local.Resend(ctx); err != nil {
				o.Detail += "; " + err.Error()
			} else {
				o.Detail += "; the node will push its own copy again"
			}
		}
	}
	return s.report(all)
}

func (s *snapshots) collect(ctx context.Context, _ []string) error {
	copies, err := machine.Copies(s.machines())
	if err != nil && len(copies) == 0 {
		return fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	} else if err != nil {
		s.warn(err)
	}
	budget, err := s.budgetBytes()
	if err != nil {
		return err
	} else if s.all {
		budget = 0
	}
	var all outcomes
	taken := machine.Trim(copies, budget, func(c machine.Copy) bool {
		do, result := c.Drop, "removed"
		if s.dryRun {
			do, result = c.CheckSpare, "spare"
		}
		err := s.withRegistry(ctx, c, do)
		if errors.Is(err, machine.ErrMayBeOnlyCopy) {
			all.add(c.Name, onNode, "kept", c.Bytes, nil).Detail = err.Error()
		} else {
			all.add(c.Name, onNode, result, c.Bytes, err)
		}
		return err == nil
	})
	err = s.report(all)
	summary := "Freed %s; saved VMs take %s.\n"
	if s.dryRun {
		summary = "This would free %s, and leave %s of saved VMs.\n"
	}
	fmt.Fprintf(s.aside, summary, machine.Bytes(machine.Taken(copies)-taken), machine.Bytes(taken))
	return err
}
