package machine

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// stop ends a hypervisor whose guest is saved, finished, discarded or broken.
func (w *worker) stop(ctx context.Context, _ spec.Intent) error {
	if stage := w.record().Stage; stage != lifecycle.Saved && stage != lifecycle.Parting && len(w.record().Machine.Disks) > 0 {
		// Whoever gets the volumes next finds all that the guest has written.
		w.flush(ctx, guest.Flush{Final: true})
		w.trackVolumes(ctx)
	}
	w.stopMonitor()
	if err := w.stopInstance(ctx, w.run.instance); err != nil {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	if w.record().Asleep() {
		return nil
	}
	if err := w.unplug(); err != nil {
		return err
	}
	return w.freeIfFinished()
}

// freeIfFinished frees what a finished VM does not need. Its disk stays until its pod goes, unless an administrator has removed it.
func (w *worker) freeIfFinished() error {
	r, dir := w.record(), w.dir()
	if r.Stage != lifecycle.Finished {
		return nil
	}
	unneeded := dir.File(state.MemoryFile)
	if r.Removed {
		unneeded = dir.Data()
	}
	return errors.Join(os.RemoveAll(unneeded), os.RemoveAll(dir.Headroom()), w.node.Network.Release(r.ID))
}

// finish records that every container has ended for good, or that the pod's time is up.
func (w *worker) finish(_ context.Context, in spec.Intent) error {
	status := w.run.monitor.Status()
	r := status.Apply(w.record())
	r.Cause = lifecycle.Clean(status.Agent.Problem)
	if len(in.Spec.Others) > 0 {
		r.PodExitCode = lifecycle.ExitCodeOf(status.Containers(r, in.Spec))
	}
	switch {
	case in.Spec.PastDeadline():
		r.Interrupted = lifecycle.DeadlineExceeded
		w.events.Normal(in.Pod, string(r.Interrupted), "the pod has been active for longer than its activeDeadlineSeconds, and is ended")
	case status.Agent.Evicted != "":
		r.Interrupted, r.Cause = lifecycle.Evicted, lifecycle.Clean(status.Agent.Evicted)
		w.events.Warning(in.Pod, string(r.Interrupted), "%s", r.Cause)
	}
	if r.Interrupted != "" {
		r.PodExitCode = lifecycle.Killed
	}
	r.Ended = time.Now()
	if err := w.store.Advance(r, lifecycle.Finished); err != nil || w.run.instance != nil {
		return err
	}
	return errors.Join(w.unplug(), w.freeIfFinished())
}

// recover deals with a hypervisor that has ended by itself.
func (w *worker) recover(_ context.Context, in spec.Intent) error {
	r := w.record()
	facts := lifecycle.ExitFacts{FailedProbe: r.Machine.Memory.Unhealthy.Failed, Policy: in.Spec.Restart}
	if r.Machine.FullOS() {
		// The daemon may not have been running when the guest wrote its last lines.
		monitor.FlushConsole(w.dir(), r)
		facts.Console = monitor.LastWords(w.dir().Console())
	}
	notWhole := w.store.CheckSnapshot()
	if state.Unsure(notWhole) {
		return notWhole
	}
	facts.SnapshotWhole = notWhole == nil

	outcome := lifecycle.AfterExit(in.Want, facts)
	if outcome.Stage != lifecycle.Saved {
		r = afterCrash(r, in.Spec, outcome.ExitCode, outcome.Stage == lifecycle.Cold)
	}
	if outcome.Stage == lifecycle.Finished {
		r.PodExitCode, r.Ended = outcome.ExitCode, time.Now()
	}
	if err := errors.Join(w.unplug(), w.store.Advance(r, outcome.Stage)); err != nil {
		return err
	}
	if time.Since(r.Launched) > lifecycle.HealthyRun {
		w.history.crashes = 0
	}
	w.mailbox.restartClock(in.Pod.UID)
	if outcome.Problem.Reason != "" {
		w.fail(in.Pod, outcome.Problem, lifecycle.RestartDelay.Delay(w.history.crashes))
	}
	w.history.crashes++
	return w.freeIfFinished()
}

// discard takes the VM to the stage Discarded, with the permit that only gc.Copy.MayGo gives.
func (w *worker) discard(ctx context.Context, in spec.Intent) error {
	r, files := w.record(), w.store.Files()
	if permit := w.upkeep.Status().Permit; permit.Covers(r, files) {
		return permit.Discard(w.store)
	}
	if r.Stage == lifecycle.Live {
		// A guest that has not resumed yet is still its snapshot, and is dealt with as one.
		switch notWhole := w.store.CheckSnapshot(); {
		case notWhole == nil:
			return w.store.AdvanceAnyway(r, lifecycle.Saved)
		case state.Unsure(notWhole):
			return notWhole
		}
	}
	if v := w.view(); v.guest.Agent.Ended() && !r.Machine.FullOS() {
		w.node.observer.Ended(in.Pod, v.status(v.find(in.Pod.UID)))
	}
	// Deleting the pod of a VM that is not hibernated gives up its state.
	givenUp := !r.Hibernated() || files.Discarded || w.upkeep.Known().StateDiscarded(in.Want)
	permit, err := w.permitToRemove(ctx, in, givenUp)
	if err != nil {
		return err
	}
	return permit.Discard(w.store)
}

func (w *worker) permitToRemove(ctx context.Context, in spec.Intent, givenUp bool) (gc.Permit, error) {
	return gc.CopyOf(w.dir(), w.record()).MayGo(ctx, w.remote(in), gc.Grounds{GivenUp: givenUp})
}

// erase removes everything of a discarded VM. The record goes last, so that whatever is left always has an owner.
func (w *worker) erase(ctx context.Context, in spec.Intent) error {
	id := w.record().ID
	if err := gc.EraseFiles(ctx, w.store); err != nil {
		return err
	}
	if err := errors.Join(w.unplug(), w.node.Network.Release(id)); err != nil {
		return lifecycle.Because(lifecycle.Network, err)
	}
	if err := w.node.Cgroups.Remove(id); err != nil {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	if err := w.node.settleCheckpoint(ctx, w.remote(in), w.record()); err != nil {
		return err
	}
	if err := w.owner.Leave(ctx, in); err != nil {
		return err
	}
	if err := os.RemoveAll(string(w.dir())); err != nil {
		return err
	}
	w.node.Log.Info("removed a VM", "vm", w.name.VM, "id", id)
	w.node.observer.Removed(w.name)
	w.forgetVM()
	return nil
}
