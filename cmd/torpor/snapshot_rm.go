package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/machine"
)

const inCluster = "cluster"

var errNeedsForce = errors.New("add --force to give up the VM's state for good")

func (s *snapshots) remove(ctx context.Context, names []string) error {
	found, err := s.survey(ctx, names, s.warn)
	if err != nil {
		return err
	}
	var all outcomes
	for _, h := range found {
		if s.local {
			s.removeLocal(ctx, h, &all)
		} else {
			s.removeEvery(ctx, h, &all)
		}
	}
	return s.report(all)
}

func (s *snapshots) removeLocal(ctx context.Context, h holding, all *outcomes) {
	if !h.onNode() {
		all.add(h.name, onNode, "absent", 0, nil)
		return
	}
	err := s.withRegistry(ctx, *h.local, h.local.Drop)
	switch {
	case !errors.Is(err, machine.ErrMayBeOnlyCopy):
	case h.outdated(), s.force && h.local.Pushed == "" && h.inRegistry() && h.lookup != nil:
		err = errors.New("an older snapshot in the registry could then pass for the newest; leave out --local to remove both")
	case s.force:
		err = h.local.ForceDrop(ctx)
	default:
		err = fmt.Errorf("%w; %w", err, errNeedsForce)
	}
	all.add(h.name, onNode, "removed", h.local.Bytes, err)
}

// removeEvery discards a VM's saved state. Of a VM that runs on this node it removes only the outdated tag.
func (s *snapshots) removeEvery(ctx context.Context, h holding, all *outcomes) {
	runsHere := h.local != nil && !h.local.Saved
	recorded := h.recorded != nil && !runsHere
	// The cluster's record goes first, so that no pod starts from the rest, and no node pushes its copy again.
	discard := func() error {
		if recorded {
			if err := h.recorded.Discard(ctx, s.records); err != nil {
				return err
			}
		}
		if !h.inRegistry() {
			return nil
		}
		return s.remote.Remove(ctx, h.name)
	}
	err := s.checkRemovable(ctx, h)
	if err == nil && h.local != nil && h.local.Saved {
		err = h.local.Discard(ctx, discard)
	} else if err == nil {
		err = discard()
	}
	if h.onNode() {
		all.add(h.name, onNode, "removed", h.local.Bytes, err)
	}
	if h.inRegistry() {
		all.add(h.name, inRegistry, "removed", h.stored.Bytes, err)
	}
	if recorded {
		all.add(h.name, inCluster, "removed", 0, err)
	}
}

// checkRemovable says why the state may not go, or not from here.
func (s *snapshots) checkRemovable(ctx context.Context, h holding) error {
	saved := h.local != nil && h.local.Saved
	switch {
	case s.recordsErr != nil && (h.local == nil || !h.local.Left.IsZero() && h.inRegistry()):
		return fmt.Errorf("a pod on another node may have it, and the cluster cannot be asked: %w", s.recordsErr)
	case h.recorded != nil && !h.recorded.HeldBy(h.local):
		if err := h.recorded.CheckUnused(ctx, s.records); err != nil {
			return err
		}
	}
	switch {
	case !s.force && (saved || !h.outdated()):
		return fmt.Errorf("that would leave no copy; %w", errNeedsForce)
	case s.remote == nil && saved && h.local.Pushed != "":
		return fmt.Errorf("it is also in %s; set --oci-registry, or add --local", h.local.Pushed)
	case s.remote == nil && h.recorded != nil && h.recorded.Newest() != "":
		return errors.New("it is also in a registry; set --oci-registry")
	default:
		return nil
	}
}
