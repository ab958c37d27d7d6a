package checkpoint

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

// Copy makes a checkpoint of a state that the registry has already, as that of a hibernated VM or of another checkpoint.
// The writer is the ID of the VM's record.
func Copy(ctx context.Context, remote *snapshot.Remote, vm ownership.Tag, c Checkpoint, writer string) (Status, error) {
	set := newSet(c, vm.Machine, writer, vm.Created)
	for n, disk := range vm.Machine.Disks {
		if !disk.Checkpointed() {
			continue
		}
		volume, err := VolumeOf(ctx, remote, vm.ID, disk)
		if err != nil {
			return c.Status, err
		}
		err = set.addVolume(n, volume.Machine, func(repository string, label snapshot.Label) (snapshot.Stored, error) {
			return remote.At(c.Tag()).Derive(ctx, volume.Repository, volume.Stored, repository, label, snapshot.Lineage{Any: true})
		})
		if err != nil {
			return c.Status, err
		}
	}
	return set.finish(func(repository string, label snapshot.Label) (snapshot.Stored, error) {
		return remote.At(c.Tag()).Derive(ctx, vm.Repository, vm.Stored, repository, label, snapshot.Lineage{Any: true})
	})
}

// VolumeOf looks up the snapshot of a stored volume that belongs with the VM's snapshot of the given ID.
// It returns snapshot.ErrAbsent if the registry has none.
func VolumeOf(ctx context.Context, remote *snapshot.Remote, vm string, disk state.Disk) (ownership.Tag, error) {
	found := ownership.LookUpTag(ctx, remote, spec.StoredName(disk.Volume).VM)
	if found.Readable() && found.Machine.SavedWith != vm {
		found.Err = snapshot.ErrAbsent
	}
	if from := disk.From; found.Absent() && from.Snapshot != "" {
		found = ownership.LookUpSnapshot(ctx, remote.At(from.Tag), spec.StoredName(from.Volume).VM, from.Snapshot)
	}
	switch {
	case found.Absent():
		return found, lifecycle.Because(lifecycle.VolumeChanged, fmt.Errorf("the registry has %w of the claim %s as the saved guest has left it", snapshot.ErrAbsent, disk.Claim))
	case !found.Readable():
		return found, found.Failure()
	default:
		return found, nil
	}
}

// StagedTag keeps what a volume is to go back to, until the volume has that. So its source may be deleted meanwhile.
const StagedTag = "reverting"

// Stage puts the content of each of the source's stored volumes under the StagedTag of the volume that is in its place among
// the given disks, and has those name it.
func Stage(ctx context.Context, remote *snapshot.Remote, source ownership.Tag, disks []state.Disk) error {
	for n, disk := range source.Machine.Disks {
		if !disk.Checkpointed() {
			continue
		}
		volume, err := VolumeOf(ctx, remote, source.ID, disk)
		if err != nil {
			return err
		}
		label := snapshot.Label{ID: volume.ID, Writer: volume.Writer, Created: volume.Created, Machine: volume.Stored.Machine}
		to := &disks[n]
		if _, err := remote.At(StagedTag).Derive(ctx, volume.Repository, volume.Stored, spec.StoredName(to.Volume).VM, label, snapshot.Lineage{Any: true}); err != nil {
			return transfer.Failed(err)
		}
		to.From.Volume, to.From.Tag, to.From.Snapshot = to.Volume, StagedTag, volume.ID
	}
	return nil
}

// Repositories returns the Status field of that name for a VM with the given record.
func Repositories(r state.Record) []string {
	names := []string{r.Repository()}
	for _, disk := range r.Machine.Disks {
		if disk.Checkpointed() {
			names = append(names, spec.StoredName(disk.Volume).VM)
		}
	}
	return names
}

// set is the snapshots of one checkpoint, while they are being stored. Those of the volumes come first, since the VM's names them.
type set struct {
	Checkpoint
	machine state.Machine
	label   snapshot.Label
}

// store puts a snapshot with the given label under the checkpoint's tag.
type store func(repository string, label snapshot.Label) (snapshot.Stored, error)

func newSet(c Checkpoint, machine state.Machine, writer string, taken time.Time) *set {
	machine.Checkpoint, machine.Disks, machine.Memory.Shared = true, slices.Clone(machine.Disks), false
	c.Bytes = 0
	return &set{c, machine, snapshot.Label{ID: snapshot.NewID(), Writer: writer, Created: taken}}
}

// addVolume stores the volume of the machine's disk with the given index.
func (s *set) addVolume(index int, volume state.Machine, store store) error {
	disk, label := &s.machine.Disks[index], s.label
	volume.SavedWith = s.label.ID
	label.ID, label.Machine = snapshot.NewID(), volume.Encode()
	stored, err := store(spec.StoredName(disk.Volume).VM, label)
	if err != nil {
		return transfer.Failed(fmt.Errorf("the claim %s: %w", disk.Claim, err))
	}
	disk.From = state.DiskSource{Volume: disk.Volume, Tag: s.Tag(), Snapshot: stored.ID}
	s.Bytes += stored.Bytes
	return nil
}

// finish stores the VM, and returns the status of the checkpoint.
func (s *set) finish(store store) (Status, error) {
	s.label.Machine = s.machine.Encode()
	stored, err := store(s.Repositories[0], s.label)
	if err != nil {
		return s.Status, transfer.Failed(err)
	}
	s.Snapshot, s.Time, s.Bytes, s.Message = stored.ID, stored.Created, s.Bytes+stored.Bytes, ""
	if s.MAC = s.machine.MAC; s.machine.RunsContainers() {
		s.Image = s.machine.MainImage()
	}
	return s.Status, nil
}
