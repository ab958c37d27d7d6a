package machine

import (
	"context"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// A guest that runs boots again by the steps BeginReboot and Reboot, and a saved one is woken for that. Only a guest
// that cannot resume has no chance to end its containers, and takes the step DropMemory.

// beginReboot is stored before the containers are told to end, so that no later daemon takes their end for that of the pod.
func (w *worker) beginReboot(_ context.Context, in spec.Intent) error {
	r := w.record()
	resized := r.Machine.Resized(in.Spec)
	if err := w.node.admission.checkGrowth(r.Machine, resized); err != nil {
		return err
	}
	asked := r.Machine.RebootAsked(in.Spec)
	r.Machine.Memory.Rebooting = time.Now()
	if err := w.store.Save(r); err != nil {
		return err
	}
	w.mailbox.restartClock(in.Pod.UID)
	if asked {
		w.events.Normal(in.Pod, "Rebooting", "the VM boots again with %s, as the pod asks; it keeps its disks", describeSize(resized.Size))
	} else {
		w.events.Normal(in.Pod, "Resizing", "the VM boots again with %s, as the pod's resizePolicy asks; it keeps its disks", describeSize(resized.Size))
	}
	return nil
}

// rebootingSince returns when a guest's containers were told to end, if a boot is to follow. Containers that were
// terminated with a pod never run again, so a VM that outlives such a pod boots too.
func rebootingSince(memory state.Memory, in spec.Intent) time.Time {
	if !memory.Rebooting.IsZero() || in.Want == lifecycle.Delete || in.Spec.PastDeadline() {
		return memory.Rebooting
	}
	return memory.Terminated
}

// reboot leaves the hypervisor to the step Stop, and the new size to Boot.
func (w *worker) reboot(ctx context.Context, in spec.Intent) error {
	r := w.run.monitor.Status().Apply(w.record())
	w.flush(ctx, guest.Flush{})
	if r.Machine.FullOS() {
		monitor.FlushConsole(w.dir(), r)
	}
	if !r.Machine.Memory.Terminated.IsZero() {
		// The containers have ended only for the earlier pod.
		r.Done, in.Spec.RunOnce = false, nil
		r.Machine.ChangeOthers(func(c *state.Container) { c.Done = false })
	}
	if err := w.store.Advance(afterCrash(r, in.Spec, lifecycle.Killed, true), lifecycle.Cold); err != nil || w.run.instance != nil {
		return err
	}
	return w.unplug()
}

// checkResumable says why this node cannot wake a saved machine for a pod.
func (n *node) checkResumable(wanted spec.VM, machine state.Machine) error {
	wanted.Reboot = ""
	if err := n.Driver(machine.Platform.Hypervisor).CanRestore(machine.Platform); err != nil {
		return state.CannotResume(err)
	}
	return machine.CheckRunnable(wanted, "it")
}

// diskOnly reports whether a Saved VM is to boot from its disks.
func (v *view) diskOnly(wanted spec.VM) bool {
	r := v.record
	if r.Stage != lifecycle.Saved || r.Machine.Memory.DiskOnly {
		return r.Stage == lifecycle.Saved
	}
	return r.Machine.RebootAsked(wanted) && (v.unresumable == r.Snapshot.ID || v.node.checkResumable(wanted, r.Machine) != nil)
}

func (w *worker) bootFromDisks(ctx context.Context, in spec.Intent) error {
	if err := w.giveUpMemory(ctx, in); err != nil {
		return err
	}
	w.events.Warning(in.Pod, "DiskOnly", "the saved guest cannot resume here, so its memory is given up, and the VM boots from its disks")
	return nil
}

func (w *worker) giveUpMemory(ctx context.Context, in spec.Intent) error {
	if err := w.owner.Take(ctx, in); err != nil {
		return err
	}
	return w.store.Advance(afterCrash(w.record(), in.Spec, lifecycle.Killed, true), lifecycle.Cold)
}
