package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// A fork is the step CaptureForFork in the parent's worker, and the step Clone in the child's.

// clone makes a blank VM a copy of its pod's source, and starts it. Nothing that it writes counts until the VM is Live or Cold.
func (w *worker) clone(ctx context.Context, in spec.Intent) error {
	began, r, from := time.Now(), w.record(), in.Spec.From
	_, elsewhere, err := w.locateParent(ctx, in)
	w.mailbox.showProgress("")
	if err != nil {
		return err
	}
	if elsewhere || from.Checkpoint != "" {
		return w.cloneInRegistry(ctx, in)
	}
	err = w.node.forks.From(ctx, in.Pod.Namespace, from, fork.Request{
		Remote: w.remote(in),
		Pull:   func(work func(*snapshot.Remote) error) (snapshot.Progress, error) { return w.mover.Run(in, work) },
		Waiting: func(why string) error {
			w.mailbox.showProgress(why)
			_, elsewhere, err := w.locateParent(ctx, in)
			if elsewhere {
				return lifecycle.ErrStartOver
			}
			return err
		},
		NotBefore: w.view().find(in.Pod.UID).since,
		Refetch:   from.Refetch,
		Accept:    func(machine state.Machine) error { return w.checkSource(ctx, in, machine) },
		Use: func(source fork.Source) error {
			r.Machine = source.MachineFor(w.record().Machine)
			return source.Branch(ctx, w.dir().Data())
		},
		PullOwn: func(t snapshot.Template, stored snapshot.Stored, source fork.Source) (bool, error) {
			r.Machine = source.MachineFor(w.record().Machine)
			r.Machine.Memory.Shared = false
			return w.pullTemplate(ctx, in, t, stored, r.Machine)
		},
	})
	r.Pin = w.record().Pin
	w.mailbox.showProgress("")
	w.notify()
	if err != nil {
		return err
	}
	if err := w.owner.Take(ctx, in); err != nil {
		return err
	}

	message := describeCopy(from, r.Machine)
	if !r.Machine.Memory.NeedsIdentity {
		return w.keepOnlyDisk(in.Pod, r, message, "only torpor-guest can give a running guest another identity, and it has none")
	}
	if len(in.Spec.Claims) > 0 {
		return w.keepOnlyDisk(in.Pod, r, message, "a guest gets the disks of claims only when it boots")
	}
	ctx, cancel := context.WithTimeout(ctx, lifecycle.StepTimeout)
	defer cancel()
	w.history.launch = launch{memoryClone, began}
	if err := w.startSaved(ctx, r, in.Spec); err != nil {
		return err
	}
	if from.Parent != "" {
		w.events.Normal(in.Pod, "Forked", "%s", message)
	} else {
		w.events.Normal(in.Pod, "Cloned", "%s", message)
	}
	return nil
}

func describeCopy(of spec.Source, copied state.Machine) string {
	size := copied.Size
	return fmt.Sprintf("the guest is a copy of %s, with its %s, %s of memory and %s of disk", of.Name(), units.CPUs(size.CPUs), units.Bytes(size.MemoryBytes), units.Bytes(size.DiskBytes))
}

// pullTemplate pulls a template lazily into the VM's own directory, if the machine is to keep its memory.
func (w *worker) pullTemplate(ctx context.Context, in spec.Intent, t snapshot.Template, stored snapshot.Stored, machine state.Machine) (pulled bool, err error) {
	if !machine.Memory.NeedsIdentity || len(in.Spec.Claims) > 0 {
		return false, nil
	}
	// An earlier attempt may have been for a template that has since been replaced.
	if err := w.owner.Unpin(ctx, in); err != nil {
		return false, transfer.Failed(err)
	}
	pin := state.Pin{Repository: t.Name, Tag: "cloning-" + w.record().ID, Snapshot: stored.ID}
	_, err = w.mover.Run(in, func(remote *snapshot.Remote) (err error) {
		pulled, err = w.mover.Lazily(ctx, in, remote, pin, stored, w.node.lazily(machine))
		return err
	})
	if err != nil || !pulled {
		return false, transfer.Failed(err)
	}
	w.node.Metrics.Attempted(metrics.Pull, true)
	w.node.Metrics.Logical("pull", stored.DataBytes)
	return true, snapshot.Unseal(w.dir().Data())
}

// checkSource says why the pod may not have a copy of the machine, or could not run one yet.
func (w *worker) checkSource(ctx context.Context, in spec.Intent, from state.Machine) error {
	if err := w.owner.CheckCloneSource(ctx, from, in.Spec.From.Name()); err != nil {
		return err
	}
	if err := fork.CheckFits(in.Spec, from, w.node.Driver(from.Platform.Hypervisor)); err != nil {
		return err
	}
	_, err := w.wholePodConfig(ctx, in.Pod, from)
	return err
}

// keepOnlyDisk is for a copy that cannot have the memory of its source.
func (w *worker) keepOnlyDisk(pod spec.Pod, r state.Record, message, why string) error {
	r.Machine.Memory = state.Memory{}
	r.Machine.ChangeOthers(func(c *state.Container) { *c = state.Container{Name: c.Name, Root: c.Root} })
	if err := errors.Join(os.RemoveAll(w.dir().File(state.MemoryFile)), w.store.Advance(r, lifecycle.Cold)); err != nil {
		return err
	}
	message += ", but boots anew from that disk: " + why
	if r.Machine.Config.Boot == image.Firmware {
		message += "; the machine id on the disk stays the same"
	}
	w.events.Warning(pod, "DiskOnly", "%s", message)
	return nil
}

// canBeCaptured is false for a guest that has just woken, until it has a monitor.
func (w *worker) canBeCaptured() bool {
	return w.view().forkable() && (w.record().Stage != lifecycle.Live || w.run.monitor != nil)
}

// captureForFork copies the VM for the forks that wait. A failure is theirs, and leaves no mark on this VM's pod.
func (w *worker) captureForFork(ctx context.Context) {
	if _, wanted := w.parent.DueIn(); !wanted || !w.canBeCaptured() {
		return
	}
	err := w.parent.Capture(ctx, w.store, func(dir string, copyFiles func(deviceState []string) error) error {
		paused, err := w.whilePaused(ctx, func(pausing context.Context) error {
			deviceState, err := w.run.instance.Save(pausing, dir)
			if err != nil {
				return lifecycle.Because(lifecycle.Hypervisor, fmt.Errorf("save the VM %s: %w", w.name.VM, err))
			}
			return copyFiles(deviceState)
		})
		w.events.Normal(w.record().Pod, "Copied", "the guest was paused for %s, to copy it for a fork or a template", paused.Round(time.Millisecond))
		return err
	})
	if errors.Is(err, syscall.ENOSPC) {
		w.node.diskFull.Notify()
	}
}
