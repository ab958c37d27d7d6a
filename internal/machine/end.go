package machine

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// stop ends a hypervisor whose guest is saved, finished, discarded or broken.
func (w *worker) stop(ctx context.Context, _ Intent) error {
	w.unwatch()
	if err := w.instance.Stop(ctx); err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	if w.locked(func() { w.arrival = arrival{} }); w.record.asleep() {
		return nil
	}
	if err := w.unplug(); err != nil {
		return err
	}
	return w.shed()
}

// unplug removes the machine's tap, and all that attends to it.
func (w *worker) unplug() error {
	w.letGoOfPort()
	return because(lifecycle.Network, w.Network.Unplug(w.record.ID))
}

// shed frees what a finished machine does not need. Its disk stays until its pod goes.
func (w *worker) shed() error {
	if w.record.Stage != lifecycle.Finished {
		return nil
	}
	unneeded := w.path(dataDir, memoryFile)
	if w.record.Removed {
		unneeded = w.path(dataDir)
	}
	return errors.Join(os.RemoveAll(unneeded), os.RemoveAll(w.path(headroomFile)), w.Network.Release(w.record.ID))
}

func (w *worker) finish(context.Context, Intent) error {
	var r record
	w.locked(func() {
		r = w.current()
		r.Cause = lifecycle.Clean(w.heard.agent.Problem)
	})
	r.Stage, r.Ended = lifecycle.Finished, time.Now()
	return w.store(r)
}

// discard goes on even if it cannot be recorded, because deleting is what
// frees a full disk.
func (w *worker) discard(ctx context.Context, in Intent) error {
	r := w.record
	if r.Stage == lifecycle.Live {
		// A guest that has not resumed yet is still its snapshot, and is dealt with as one.
		if unused := w.checkLocal(); unused == nil {
			r.Stage = lifecycle.Saved
			w.note(r)
			return nil
		} else if unsure(unused) {
			return unused
		}
	}
	// Once a successor has taken the name, the tags are its own.
	ours, named := r.Stage == lifecycle.Saved && w.pushed(), false
	if ours {
		d, err := w.readDeed(ctx)
		if err != nil {
			return err
		}
		ours, named = !d.others(r) || d.Snapshot == r.Snapshot.ID, d != Deed{} || !w.deeded()
	}
	// That it was pushed once does not prove that the local copy is a spare.
	if ours && (w.localErr == nil || unsure(w.localErr)) {
		held, err := w.remote(in, nil).Lookup(ctx, w.record.repository(), "")
		if err == nil && held.ID == r.Snapshot.ID {
			err = w.remote(in, nil).Confirm(ctx, w.record.repository(), held)
		}
		w.Metrics.Attempted(metrics.Verify, err == nil)
		resend := r.ranPast(held.Snapshot) || err == nil && w.isOthers(held.Snapshot)
		if errors.Is(err, snapshot.ErrDamaged) && held.ID != "" {
			resend, err = resend || held.ID == r.Snapshot.ID, nil
		}
		if resend || errors.Is(err, snapshot.ErrAbsent) || errors.Is(err, snapshot.ErrUnreadable) {
			r.Snapshot = r.Snapshot.unpushed()
			return w.store(r)
		} else if err != nil {
			return because(lifecycle.Registry, err)
		}
	} else if ours && named {
		// The node may be the last to know of a snapshot whose tag has gone. With no deed, it was deleted elsewhere.
		if err := w.putTagBack(ctx, in); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
			return because(lifecycle.Registry, err)
		}
	}
	if ours && in.Spec.Archive && in.Want != lifecycle.Keep {
		if err := w.archiveHibernated(ctx, in); err != nil {
			return err
		}
	}
	w.locked(func() {
		if pod := w.find(in.Pod.UID); w.heard.agent.Command == guest.Exited && !r.Machine.Config.System() {
			w.observer.Ended(pod.Pod, w.status(pod))
		}
	})
	r.Stage, r.Retire = lifecycle.Discarded, (r.Snapshot.ID != "" || r.Parent != "" && r.used()) && (r.Stage != lifecycle.Saved || r.asleep())
	_ = os.Remove(w.path(headroomFile)) // That makes room for the record, if it is there.
	w.note(r)
	return nil
}

// erase removes the record last, so that whatever is left always has an owner.
func (w *worker) erase(ctx context.Context, in Intent) error {
	r := w.record
	entries, err := os.ReadDir(w.path())
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	// On a full disk, each part makes room to say why it has gone. The state goes last, since
	// a record that still counts on it would keep a successor waiting.
	for _, state := range []bool{false, true} {
		for _, entry := range entries {
			if entry.Name() != recordFile && state == (entry.Name() == dataDir) {
				if err := os.RemoveAll(w.path(entry.Name())); err != nil {
					return err
				}
			}
		}
		if stored, err := readRecord(w.path()); err == nil && stored.Stage != r.Stage {
			w.note(r)
		}
	}
	if err := errors.Join(w.unplug(), w.Network.Release(r.ID)); err != nil {
		return because(lifecycle.Network, err)
	}
	if err := w.Cgroups.Remove(r.ID); err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	d, err := w.readDeed(ctx)
	if err != nil {
		return err
	}
	// A successor may be hibernated on another node, with nothing but the tag.
	inherited := d.Snapshot != "" && d.Pod != r.Pod
	if r.Retire && w.Remote != nil && !r.Aside && !d.others(r) && !inherited {
		if err := w.remote(in, nil).Retire(ctx, w.record.repository(), r.lineage()); err != nil {
			return because(lifecycle.Registry, err)
		}
	}
	if d.Machine == r.ID {
		if err := w.dropDeed(ctx, in, d); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(w.path()); err != nil {
		return err
	}
	w.Log.Info("removed a VM", "vm", w.name, "id", r.ID)
	w.locked(func() { w.record, w.settling, w.held = record{}, false, Deed{} })
	w.crashes, w.launch, w.paused = 0, launch{}, time.Time{}
	return nil
}

// pressAgain covers a system that was not yet listening for its power button.
const pressAgain = 15 * time.Second

// terminate asks the guest of a deleted pod to end. The worker ends it when its time is up.
func (w *worker) terminate(in Intent) {
	t := w.watch
	t.keep("terminate", keyIf(in.Want == lifecycle.Delete && !w.archives(in.Spec)), func(ctx context.Context) {
		t.askToEnd(ctx, guest.Stop{Final: true, Grace: in.Spec.Grace})
	})
}

// askToEnd returns once an agent has heard. A system is asked until ctx ends.
func (t *watch) askToEnd(ctx context.Context, stop guest.Stop) {
	if !t.system {
		_ = retryDelay.Until(ctx, func() (bool, error) { return t.link.Tell(ctx, guest.Call{Stop: &stop}) == nil, nil })
		return
	}
	for button, has := t.instance.(vm.PowerButton); ctx.Err() == nil; pause(ctx, pressAgain) {
		if has {
			_ = button.PressPower(ctx)
		}
	}
}
