package machine

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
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

// discard is for a machine whose state is given up, or that has none on this node.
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
	w.locked(func() {
		if pod := w.find(in.Pod.UID); w.heard.agent.Command == guest.Exited && !r.Machine.Config.System() {
			w.observer.Ended(pod.Pod, w.status(pod))
		}
	})
	return w.dropCopy(ctx, in, grounds{discarded: !r.hibernated() || w.files.discarded})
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
	if err := w.leaveLease(ctx, in); err != nil {
		return err
	}
	if err := os.RemoveAll(w.path()); err != nil {
		return err
	}
	w.Log.Info("removed a VM", "vm", w.name, "id", r.ID)
	w.locked(func() { w.record, w.settling, w.ownership, w.upkeep = record{}, false, ownership{}, upkeep{} })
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
