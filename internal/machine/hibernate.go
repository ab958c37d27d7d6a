package machine

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// A hibernation is the steps Save, Stop, Push and Announce. Without a registry, Index takes the place of the last two.
// If the pod is leaving, Confirm and Verify follow.

// save makes the VM's own files a snapshot. If that fails, the guest runs on.
func (w *worker) save(ctx context.Context, in spec.Intent) error {
	if w.seen.noDisk {
		return lifecycle.Because(lifecycle.StateLost, errors.New(lifecycle.DiskGone))
	}
	// Growing the headroom file and removing it proves that there is room. Without room, the guest is not even paused.
	headroom := w.dir().Headroom()
	if err := errors.Join(w.node.Reserve(headroom, roomToSave(w.record().Machine)), os.Remove(headroom)); err != nil {
		return err
	}
	// If the save fails, the guest's next monitor gets no extra time to hear from it.
	w.run.phase = w.run.phase.afterSettling()
	// The disks then hold all that the guest has written, for an export or a boot without its memory.
	// A guest that is saved for want of memory is held back by the kernel, and wakes here again.
	if in.Want != lifecycle.Run || len(w.record().Machine.Disks) > 0 {
		w.flush(ctx, guest.Flush{})
	}
	w.stopMonitor()

	began, stage := time.Now(), lifecycle.Saved
	if in.Want == lifecycle.Delete {
		stage = lifecycle.Parting
	}
	r, err := w.writeSnapshot(ctx)
	if err == nil {
		err = w.store.AdvanceToSnapshot(r, stage)
	}
	if err != nil {
		return errors.Join(err, w.runOn(ctx))
	}
	w.history.launch, w.history.pausedAt = launch{}, began
	w.node.Metrics.Saved(in.Pod.Namespace, time.Since(began))
	w.events.Normal(in.Pod, "Saved", "memory and disk are saved on the node, after %s", time.Since(began).Round(time.Millisecond))
	return nil
}

// writeSnapshot pauses and saves the guest, and returns the record for the caller to store.
func (w *worker) writeSnapshot(ctx context.Context) (state.Record, error) {
	r, data := w.run.monitor.Status().Apply(w.record()), w.dir().Data()
	// Until the commit, these files must not pass for a snapshot, even after a crash.
	if err := snapshot.Revoke(data); err != nil {
		return r, err
	}
	w.putBackNIC(ctx, r)
	deviceState, err := w.run.instance.Save(ctx, data)
	if err != nil {
		return r, lifecycle.Because(lifecycle.Hypervisor, err)
	}
	changes := w.changes()
	r.Machine.Disks, err = w.captureVolumes(ctx, r, changes)
	if err := errors.Join(err, snapshot.Track(data, changedFiles(r.Machine, changes))); err != nil {
		return r, err
	}
	r.Machine.Memory.Shared = false
	saved, err := snapshot.Commit(data, r.ID, r.Machine.Encode(), slices.Concat(r.Machine.Files(), deviceState))
	if err != nil {
		return r, err
	}
	r.Snapshot = state.Snapshot{ID: saved.ID}
	r.Saves++
	w.history.volumesChecked = saved.ID
	return r, nil
}

// changes returns what the paused guest has changed, as far as its hypervisor knows.
func (w *worker) changes() vm.Changes {
	if tracker, can := w.run.instance.(vm.Tracker); can {
		return tracker.Changes()
	}
	return vm.Changes{}
}

// changedFiles has the changes of those of a machine's files for which they are known.
func changedFiles(machine state.Machine, changes vm.Changes) map[string]sparse.Set {
	changed := map[string]sparse.Set{}
	for _, name := range machine.Files() {
		change := vm.Change{Known: state.Immutable(name)}
		if name == state.MemoryFile {
			change = changes.Memory
		} else if n := slices.Index(ownDisks(machine), name); n >= 0 && !change.Known {
			change = changes.Disk(n)
		}
		if change.Known {
			changed[name] = change.Extents
		}
	}
	return changed
}

// putBackNIC is for a full-OS guest whose NIC the monitor may have taken out, to make it ask for a DHCP lease.
func (w *worker) putBackNIC(ctx context.Context, r state.Record) {
	hotplugger, can := w.run.instance.(vm.Hotplugger)
	if !can || !r.Machine.FullOS() {
		return
	}
	if err := w.run.instance.Pause(ctx); err != nil {
		return // The save meets the same error.
	}
	if nic, _, err := w.connect(r, spec.VM{}); err == nil {
		_ = hotplugger.AddNIC(ctx, nic) // That fails for a NIC that is still there, which is then saved too.
	}
}

// headroomFor returns what a save writes beside a guest's files: device state, a page index, and the memory of a guest that shares another's.
func headroomFor(machine state.Machine) int64 {
	need := 32<<20 + machine.Size.MemoryBytes/64
	if machine.Memory.Shared {
		need += machine.Size.MemoryBytes
	}
	return need
}

// roomToSave also counts memory in huge pages, which has no file until it is saved.
func roomToSave(machine state.Machine) int64 {
	if machine.Size.HugePages && !machine.Memory.Shared {
		return headroomFor(machine) + machine.Size.MemoryBytes
	}
	return headroomFor(machine)
}

// keepHeadroom sets space aside while the guest runs, so that it can be saved even if the disk fills. It never takes the last of the room.
func (w *worker) keepHeadroom() {
	dir := w.dir()
	need, held := headroomFor(w.record().Machine), int64(0)
	// The page index covers the guest's disk too.
	if disk, err := os.Stat(dir.File(state.DiskFile)); err == nil {
		need += sparse.Allocated(disk) / 64
	}
	if info, err := os.Stat(dir.Headroom()); err == nil {
		held = info.Size()
	}
	if _, free, _ := sparse.Space(string(dir)); need > held && free > need-held+1<<20 {
		_ = w.node.Reserve(dir.Headroom(), need) // The guest runs whether or not this works.
	}
}

// inspect only shows why the local snapshot cannot be read. Every pass reads it again.
func (w *worker) inspect(context.Context, spec.Intent) error { return w.store.Files().Err }

func (w *worker) index(ctx context.Context, _ spec.Intent) error { return w.mover.Index(ctx) }

func (w *worker) push(ctx context.Context, in spec.Intent) error {
	summary, err := w.mover.Push(ctx, in)
	if err != nil {
		return err
	}
	if paused := w.history.pausedAt; !paused.IsZero() {
		w.node.Metrics.Hibernated(time.Since(paused))
	}
	w.history.pausedAt = time.Time{}
	w.events.Normal(in.Pod, "Pushed", "%s", summary)
	return nil
}

// announceSnapshot writes the pushed snapshot into the Lease, which lets other nodes start from it.
func (w *worker) announceSnapshot(ctx context.Context, in spec.Intent) error {
	// A new fork whose pod asks to hibernate is from now on kept like any other VM.
	if r := w.record(); r.IsNewFork() {
		r.NewFork = state.NewFork{}
		if err := w.store.Save(r); err != nil {
			return err
		}
	}
	_, err := w.owner.Sync(ctx, in)
	return err
}

func (w *worker) confirm(ctx context.Context, in spec.Intent) error { return w.upkeep.Confirm(ctx, in) }

func (w *worker) verify(ctx context.Context, in spec.Intent) error { return w.upkeep.Verify(ctx, in) }
