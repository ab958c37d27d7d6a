package volumes

import (
	"context"
	"errors"
	"fmt"

	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
)

// ErrAnothers means that another node is to delete a volume, since only that one may change its Lease.
var ErrAnothers = errors.New("another node had the volume last")

// Delete gives up the state of a stored volume for good, as its reclaim policy asks. Every node that has a copy
// removes that when it next reads the Lease.
func (m *Manager) Delete(ctx context.Context, volume string) error {
	name := spec.StoredName(volume)
	unlock, err := m.lock(ctx, name, true)
	if err != nil {
		return err
	}
	defer unlock()
	remote, v := m.Remote, m.find(name)
	if v != nil {
		r := v.store.Record()
		if len(r.Users) > 0 {
			return ownership.InUse(r.Users[0].Pod, m.Node)
		}
		remote = v.remote(keeperOf(r))
	}
	if err := m.discardEntry(ctx, name); err != nil {
		return err
	}
	if v != nil && v.store.Record().Used() {
		v.upkeep.CheckLease(ctx, keeperOf(v.store.Record()))
	}
	if remote == nil {
		return nil
	}
	for _, tagged := range []*snapshot.Remote{remote, remote.At(checkpoint.StagedTag)} {
		if err := tagged.Remove(ctx, name.VM); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
			return err
		}
	}
	return nil
}

// discardEntry comes before the tag goes, so that no node pushes its copy again.
func (m *Manager) discardEntry(ctx context.Context, name spec.Name) error {
	slot, err := ownership.ReadVolume(ctx, m.Cluster, name)
	switch {
	case err != nil || !slot.Exists() || slot.Discarded:
		return err
	case slot.Node == m.Node:
		return slot.Discard(ctx, m.Cluster)
	case !m.storage.NodeIsGone(ctx, slot.Node):
		return fmt.Errorf("%w: %.253s", ErrAnothers, slot.Node)
	}
	if err := slot.Discard(ctx, m.Cluster); err != nil {
		return fmt.Errorf("its Lease names the node %.253s, which is gone; as an administrator, run `torpor snapshot rm --force %s`: %w", slot.Node, name.VM, err)
	}
	return nil
}
