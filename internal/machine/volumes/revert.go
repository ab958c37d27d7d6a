package volumes

import (
	"context"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// Revert has a stored volume hold what the hibernated guest of q.Snapshot has left on it, as the registry has that. It
// does so only for a volume that is new, that is still as the disk's source says, or whose node is lost and may be given up.
// Any other is left as it is, and Attach then finds that it has changed.
func (m *Manager) Revert(ctx context.Context, q Request, disk state.Disk, giveUpLost bool) error {
	name := spec.StoredName(disk.Volume)
	q.Claim = spec.Claim{Name: disk.Claim, Volume: disk.Volume, Capacity: disk.Bytes}
	slot, err := ownership.ReadVolume(ctx, m.Cluster, name)
	lost := err == nil && giveUpLost && slot.Held() && slot.Node != m.Node
	if lost {
		lost, err = m.Cluster.OutOfService(ctx, slot.Node)
	}
	if err != nil || !lost && disk.From.Snapshot == "" {
		return lifecycle.Because(lifecycle.Cluster, err)
	}
	unlock, err := m.lock(ctx, name, true)
	if err != nil {
		return err
	}
	defer unlock()
	v := m.find(name)
	if v == nil {
		v = m.create(name)
	}
	if len(v.store.Record().Users) > 0 {
		return nil
	}
	defer v.inspect()
	err = v.revert(ctx, q, disk, slot, lost)
	if reason := lifecycle.ReasonOf(err); reason == lifecycle.VolumeInUse || reason == lifecycle.StateElsewhere {
		return nil
	}
	return err
}

// OtherUser names the pod of another VM that has a stored volume, or whose changes to it the registry lacks. That is empty if there is none.
func (m *Manager) OtherUser(ctx context.Context, vm state.Record, volume string) (pod string, err error) {
	name := spec.StoredName(volume)
	if v := m.find(name); v != nil {
		for _, u := range v.view().Record.Users {
			if u.VM != vm.ID {
				return u.Pod.Name, nil
			}
		}
	}
	slot, err := ownership.ReadVolume(ctx, m.Cluster, name)
	if err == nil && slot.OnlyOnNode() && slot.Pod != vm.Pod && m.usedBy(vm.ID, volume) == nil {
		return slot.Pod.Name, nil
	}
	return "", lifecycle.Because(lifecycle.Cluster, err)
}

func (v *stored) revert(ctx context.Context, q Request, disk state.Disk, slot ownership.Slot, lost bool) error {
	if err := v.tidy(ctx); err != nil {
		return err
	}
	in, err := v.intentFor(ctx, q)
	if err != nil {
		return err
	}
	source, missing := checkpoint.VolumeOf(ctx, v.remote(in), q.Snapshot, disk)
	if source.Unanswered() {
		return missing
	}
	if lost && missing == nil {
		if err := v.owner.GoBack(ctx, in, slot, source); err != nil {
			return err
		}
	}
	if err := v.claim(ctx, in); err != nil {
		return err
	}
	switch r := v.store.Record(); {
	case r.Machine.SavedWith == q.Snapshot:
		return nil
	case r.Used() && r.Snapshot.ID != disk.From.Snapshot && (disk.From.Over == "" || r.Machine.SavedWith != disk.From.Over):
		return nil
	case source.Absent():
		return nil
	case missing != nil:
		return missing
	}
	unlock, err := v.store.Dir().Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	machine := v.store.Record().Machine
	machine.Size, machine.SavedWith = source.Machine.Size, q.Snapshot
	if err := v.mover(q.Show).Replace(ctx, in, source, machine); err != nil {
		return err
	}
	v.store.Inspect()
	_ = v.remote(in).At(checkpoint.StagedTag).Remove(ctx, v.name.VM) // Otherwise it goes with the volume.
	_, err = v.owner.Sync(ctx, in)
	return err
}
