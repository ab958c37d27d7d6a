package snapshots

import (
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/machine/gc"
)

var errNeedsForce = errors.New("add --force to give up the VM's state for good")

// RemoveOptions are the choices of Remove.
type RemoveOptions struct {
	// Local removes only this node's copy.
	Local bool
	// Force allows the last copy of a VM's state to be removed.
	Force bool
}

// Remove discards the saved state of the named VMs.
func (s *Store) Remove(ctx context.Context, names []string, options RemoveOptions) ([]Outcome, error) {
	found, err := s.survey(ctx, names)
	if err != nil {
		return nil, err
	}
	var all outcomes
	for _, v := range found {
		if options.Local {
			s.removeLocal(ctx, v, options.Force, &all)
		} else {
			s.removeEverywhere(ctx, v, options.Force, &all)
		}
	}
	return all, nil
}

func (s *Store) removeLocal(ctx context.Context, v vmState, force bool, all *outcomes) {
	if !v.onNode() {
		all.add(v.name, onNode, "absent", 0, nil)
		return
	}
	err := s.withRegistry(ctx, *v.local, v.local.Drop)
	switch {
	case !errors.Is(err, gc.ErrMayBeOnlyCopy):
	case v.outdated(), force && v.local.Pushed == "" && v.inRegistry() && v.lookupErr != nil:
		err = errors.New("an older snapshot in the registry could then pass for the newest; leave out --local to remove both")
	case force:
		err = v.local.ForceDrop(ctx)
	default:
		err = fmt.Errorf("%w; %w", err, errNeedsForce)
	}
	all.add(v.name, onNode, "removed", v.local.Bytes, err)
}

// removeEverywhere discards a VM's saved state. If the VM runs on this node, it removes only the outdated tag.
func (s *Store) removeEverywhere(ctx context.Context, v vmState, force bool, all *outcomes) {
	runsHere := v.local != nil && !v.local.Saved
	recorded := v.recorded != nil && !runsHere
	// The Lease is updated first, so that no pod starts from the remaining copies and no node pushes its copy
	// again.
	discard := func() error {
		if recorded {
			if err := v.recorded.Discard(ctx, s.cluster); err != nil {
				return err
			}
		}
		if !v.inRegistry() {
			return nil
		}
		return s.Remote.Remove(ctx, v.name)
	}
	err := s.checkRemovable(ctx, v, force)
	if err == nil && v.local != nil && v.local.Saved {
		err = v.local.Discard(ctx, discard)
	} else if err == nil {
		err = discard()
	}
	if v.onNode() {
		all.add(v.name, onNode, "removed", v.local.Bytes, err)
	}
	if v.inRegistry() {
		all.add(v.name, inRegistry, "removed", v.stored.Bytes, err)
	}
	if recorded {
		all.add(v.name, inCluster, "removed", 0, err)
	}
}

// checkRemovable returns the reason why the state must not be removed, or not with these settings.
func (s *Store) checkRemovable(ctx context.Context, v vmState, force bool) error {
	saved := v.local != nil && v.local.Saved
	switch {
	case s.clusterErr != nil && (v.local == nil || !v.local.Left.IsZero() && v.inRegistry()):
		return fmt.Errorf("a pod on another node may have it, and the cluster cannot be asked: %w", s.clusterErr)
	case v.recorded != nil && !v.recorded.HeldBy(v.local.RecordID()):
		if err := v.recorded.CheckUnused(ctx, s.cluster); err != nil {
			return err
		}
	}
	switch {
	case !force && (saved || !v.outdated()):
		return fmt.Errorf("that would leave no copy; %w", errNeedsForce)
	case s.Remote == nil && saved && v.local.Pushed != "":
		return fmt.Errorf("it is also in %s; set --oci-registry, or add --local", v.local.Pushed)
	case s.Remote == nil && v.recorded != nil && v.recorded.Newest() != "":
		return errors.New("it is also in a registry; set --oci-registry")
	default:
		return nil
	}
}
