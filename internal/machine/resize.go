package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/vm"
)

// Disks grow, and CPU limits change, while the guest runs. More CPUs and other memory take a boot, because a snapshot
// fits only the devices that its guest has booted with.

// ResizeStatus says how far a VM has followed a change of its pod's resources. It is zero once the VM has.
type ResizeStatus struct {
	// Pending says what the change waits for. Infeasible is true if it never comes about on this node.
	Pending    string
	Infeasible bool
	// InProgress is true while the VM is being ended for it.
	InProgress bool
}

func (v *view) resizeStatus(wanted spec.VM) ResizeStatus {
	machine := v.record.Machine
	was, resize := machine.LastAsked(wanted), machine.ResizeFor(wanted)
	switch {
	case !v.record.Used():
		return ResizeStatus{}
	case wanted.NoResize != "" && (was.CPUs != wanted.Asked.CPUs || was.MemoryBytes != wanted.Asked.MemoryBytes):
		return ResizeStatus{Pending: wanted.NoResize, Infeasible: true}
	case !machine.Memory.Rebooting.IsZero() && (resize.Reboot || resize.NeedsBoot):
		return ResizeStatus{InProgress: true}
	case resize.NeedsBoot:
		return ResizeStatus{Pending: fmt.Sprintf("the VM has %s, and gets %s at its next boot, which the resizePolicy RestartContainer asks for",
			describeSize(machine.Size), describeSize(resize.Size))}
	default:
		return ResizeStatus{}
	}
}

func describeSize(s spec.Size) string {
	return fmt.Sprintf("%s and %s of memory", units.CPUs(s.CPUs), units.Bytes(s.MemoryBytes))
}

func (v *view) resizeFacts(pod *claimant) (f lifecycle.ResizeFacts) {
	r := v.record
	if since := rebootingSince(r.Machine.Memory, pod.Intent); r.Stage == lifecycle.Live && !since.IsZero() {
		// A guest that was saved meanwhile gets its whole grace period again.
		waited := min(time.Since(since), time.Since(r.Launched))
		resizing := since.Equal(r.Machine.Memory.Rebooting) && !r.Machine.RebootAsked(pod.Spec)
		return lifecycle.ResizeFacts{Rebooting: true, Resizing: resizing, RebootOverdue: waited > pod.Spec.Grace+afterGrace}
	}
	f.DiskOnly = v.diskOnly(pod.Spec)
	if pod.Want != lifecycle.Run || pod.Pod != r.Pod || !r.Active() {
		return f
	}
	resize := r.Machine.ResizeFor(pod.Spec)
	grows := r.Machine.Growing || resize.Size.DiskBytes > r.Machine.Size.DiskBytes ||
		slices.ContainsFunc(pod.Spec.Claims, func(c spec.Claim) bool { return outgrown(r.Machine, c) >= 0 })
	listens := v.run.monitor != nil && (r.Machine.FullOS() || v.guest.Agent.Supplied.Digest != "")
	f.GrowDue, f.RebootDue = grows && listens, resize.Reboot || r.Machine.RebootAsked(pod.Spec)
	return f
}

// outgrown returns the index of the claim's disk if that is to grow, and otherwise -1.
func outgrown(machine state.Machine, c spec.Claim) int {
	return slices.IndexFunc(machine.Disks, func(d state.Disk) bool { return d.Volume == c.Volume && !d.ReadOnly && d.Bytes < c.Bytes })
}

// grow tries every disk, so that one which cannot grow holds up no other.
func (w *worker) grow(ctx context.Context, in spec.Intent) error {
	err := w.growRoot(ctx, in)
	for _, c := range in.Spec.Claims {
		if n := outgrown(w.record().Machine, c); n >= 0 {
			if failed := w.growClaim(ctx, in.Pod, c, n); failed != nil {
				err = errors.Join(err, fmt.Errorf("grow the claim %s: %w", c.Name, failed))
			}
		}
	}
	return err
}

// growRoot stores the new size first, since no snapshot may have a larger disk than its machine.
func (w *worker) growRoot(ctx context.Context, in spec.Intent) error {
	r := w.record()
	if bytes := r.Machine.ResizeFor(in.Spec).Size.DiskBytes; bytes > r.Machine.Size.DiskBytes {
		asked := r.Machine.LastAsked(in.Spec)
		asked.DiskBytes = in.Spec.Asked.DiskBytes
		r.Machine.Size.DiskBytes, r.Machine.Asked, r.Machine.Growing = bytes, &asked, true
		if err := w.store.Save(r); err != nil {
			return err
		}
	}
	if !r.Machine.Growing {
		return nil
	}
	bytes := r.Machine.Size.DiskBytes
	if err := os.Truncate(w.dir().File(state.DiskFile), bytes); err != nil {
		return err
	}
	if err := w.tellOfGrowth(ctx, 0, guest.Grow{Bytes: bytes}); err != nil {
		return fmt.Errorf("grow the VM's disk: %w", err)
	}
	r.Machine.Growing = false
	w.events.Normal(in.Pod, "DiskGrown", "the VM's disk has %s", units.Bytes(bytes))
	return w.store.Save(r)
}

func (w *worker) growClaim(ctx context.Context, pod spec.Pod, c spec.Claim, n int) error {
	r := w.record()
	bytes, err := w.node.volumes.Grow(ctx, r.ID, c)
	if err != nil {
		return err
	}
	if err := w.tellOfGrowth(ctx, len(ownDisks(r.Machine))+n, guest.Grow{Serial: c.Serial, Bytes: bytes}); err != nil {
		return err
	}
	r.Machine.Disks = slices.Clone(r.Machine.Disks)
	r.Machine.Disks[n].Bytes = c.Bytes
	w.events.Normal(pod, "DiskGrown", "the claim %s has %s", c.Name, units.Bytes(bytes))
	return w.store.Save(r)
}

// tellOfGrowth tells the hypervisor, and then the agent of a container guest. A full-OS guest grows its own file systems.
func (w *worker) tellOfGrowth(ctx context.Context, index int, call guest.Grow) error {
	grower, can := w.run.instance.(vm.Grower)
	if !can {
		return lifecycle.Because(lifecycle.Hypervisor, errors.ErrUnsupported)
	}
	if err := grower.GrowDisk(ctx, index, call.Bytes); err != nil || w.record().Machine.FullOS() {
		return lifecycle.Because(lifecycle.Hypervisor, err)
	}
	return w.run.monitor.Grow(ctx, call)
}

func hostLimits(machine state.Machine, wanted spec.VM) cgroup.Limits {
	return cgroup.Limits{MilliCPURequest: wanted.MilliCPURequest, MilliCPULimit: wanted.MilliCPULimit, MemoryBytes: memoryLimit(machine)}
}

// followResources applies the changes of a running guest's pod that take no step.
func (w *worker) followResources(in spec.Intent) {
	r, wanted := w.record(), in.Spec
	resize := r.Machine.ResizeFor(wanted)
	if in.Want != lifecycle.Run || wanted.Refusal != "" || wanted.NoResize != "" || resize.Reboot || !r.Machine.Memory.Rebooting.IsZero() {
		return
	}
	if limits := hostLimits(r.Machine, wanted); limits != w.run.limits {
		if _, err := w.node.Cgroups.Ensure(r.ID, limits); err == nil {
			w.run.limits = limits
		}
	}
	asked := r.Machine.LastAsked(wanted)
	asked.RestartCPU, asked.RestartMemory = wanted.Asked.RestartCPU, wanted.Asked.RestartMemory
	if has := r.Machine.Size.DiskBytes; asked.DiskBytes != wanted.Asked.DiskBytes && resize.Size.DiskBytes == has {
		asked.DiskBytes = wanted.Asked.DiskBytes
		if asked.DiskBytes != 0 && asked.DiskBytes < has {
			w.events.Warning(in.Pod, "ShrinkRefused", "the pod asks for %s of disk, and a disk never shrinks, so the VM keeps its %s", units.Bytes(asked.DiskBytes), units.Bytes(has))
		}
	}
	if r.Machine.Asked == nil || *r.Machine.Asked != asked {
		r.Machine.Asked = &asked
		w.store.Note(r)
	}
}
