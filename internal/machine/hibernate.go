package machine

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// headroom is what a hibernation writes beside a guest's files: device state, an
// index, and memory of its own if it has none. It is set aside while the guest runs, in case the disk fills.
func (i identity) headroom() int64 {
	need := 32<<20 + i.Size.MemoryBytes/64
	if i.Memory.Borrowed {
		need += i.Size.MemoryBytes
	}
	return need
}

// setAside follows what the disk holds, since the index covers that too. It never
// takes the last of the room, and a guest runs whether or not it works.
func (w *worker) setAside() {
	need, held := w.record.Machine.headroom(), int64(0)
	if disk, err := os.Stat(w.path(dataDir, diskFile)); err == nil {
		need += sparse.Allocated(disk) / 64
	}
	if info, err := os.Stat(w.path(headroomFile)); err == nil {
		held = info.Size()
	}
	if _, free, _ := sparse.Space(w.path()); need > held && free > need-held+1<<20 {
		_ = w.Reserve(w.path(headroomFile), need)
	}
}

// toSave is the room that a save needs.
func (i identity) toSave() int64 {
	if i.Size.HugePages && !i.Memory.Borrowed {
		return i.headroom() + i.Size.MemoryBytes
	}
	return i.headroom()
}

// save makes the machine's own files a snapshot. If it cannot, the guest runs on.
func (w *worker) save(ctx context.Context, in Intent) error {
	if w.noDisk {
		return because(lifecycle.StateLost, errors.New(lifecycle.DiskGone))
	}
	// Without room, the guest is not even paused.
	if err := errors.Join(w.Reserve(w.path(headroomFile), w.record.Machine.toSave()), os.Remove(w.path(headroomFile))); err != nil {
		return err
	}
	w.unwatch()
	w.locked(func() { w.settling = false })
	began := time.Now()
	r, err := w.capture(ctx)
	if in.Want == lifecycle.Delete {
		r.Stage = lifecycle.Parting
	}
	if err == nil {
		err = w.storeSaved(r)
	}
	if err != nil {
		return errors.Join(err, w.runOn(ctx))
	}
	w.launch, w.paused = launch{}, began
	w.Metrics.Saved(in.Pod.Namespace, time.Since(began))
	w.tell(in.Pod, false, "Saved", "memory and disk are saved on the node, after %s", time.Since(began).Round(time.Millisecond))
	return nil
}

// storeSaved counts a record that reached the disk in spite of an error, since that forbids running on.
func (w *worker) storeSaved(r record) error {
	err := w.store(r)
	if err == nil {
		return nil
	} else if stored, unread := readRecord(w.path()); unread != nil || stored.Snapshot != r.Snapshot {
		return err
	}
	w.locked(func() { w.record = r })
	return nil
}

// runOn undoes a save that is not to count, also after ctx has ended.
func (w *worker) runOn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stateTimeout)
	defer cancel()
	return w.resume(ctx, Intent{})
}

// capture returns the record of the snapshot that it has made, for the caller to store.
func (w *worker) capture(ctx context.Context) (r record, err error) {
	w.locked(func() { r = w.current() })
	if err := snapshot.Revoke(w.path(dataDir)); err != nil {
		return r, err
	}
	if cards, ok := w.instance.(vm.Hotplugger); ok && r.Machine.Config.System() && w.instance.Pause(ctx) == nil {
		// A prompt may have been cut short. A card that is still being given up is saved too.
		if nic, _, err := w.connect(r, Spec{}); err == nil {
			_ = cards.AddNIC(ctx, nic)
		}
	}
	own, err := w.instance.Save(ctx, w.path(dataDir))
	if err != nil {
		return r, because(lifecycle.Hypervisor, err)
	}
	r.Machine.Memory.Borrowed = false
	machine, err := json.Marshal(r.Machine)
	if err != nil {
		return r, err
	}
	s, err := snapshot.Commit(w.path(dataDir), r.ID, machine, slices.Concat(r.Machine.files(), own))
	if err != nil {
		return r, err
	}
	r.Stage, r.Snapshot, r.Saves = lifecycle.Saved, savedAs{ID: s.ID}, r.Saves+1
	return r, nil
}

// inspect only shows why the local snapshot cannot be read. Every pass reads it again.
func (w *worker) inspect(context.Context, Intent) error { return w.localErr }
