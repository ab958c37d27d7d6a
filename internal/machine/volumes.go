package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/vm"
)

// A VM has its volumes from the step Attach, before a boot or a wake, until the step Detach, after its hypervisor has ended.
// It keeps them while it sleeps. A Saved VM that has all of its volumes may resume, since Attach has checked each.

func (v *view) volumeFacts(pod *claimant) (f lifecycle.VolumeFacts) {
	r := v.record
	for _, s := range v.seen.volumes {
		f.VolumesHeld = f.VolumesHeld || s.Held
		f.VolumesUnpushed = f.VolumesUnpushed || awaits(pod.Intent, s)
	}
	// A replacement pod on this node waits for the push itself, but only for one attempt.
	if r.Stage == lifecycle.Discarded && len(v.pods) > 1 {
		f.VolumesUnpushed = false
	}
	startsWithClaims := (pod.Want == lifecycle.Run || pod.Want == lifecycle.Hibernate) && !r.Asleep()
	f.VolumesMissing = !hasExactly(v.seen.volumes, r.Machine.Disks) || startsWithClaims && !r.Machine.HasDisksFor(pod.Spec.Claims)
	return f
}

// hasExactly reports whether the volumes that a VM holds are those of the disks, and ready for use.
func hasExactly(all []volumes.Status, disks []state.Disk) bool {
	held := 0
	for _, s := range all {
		if s.Held {
			if held++; !slices.ContainsFunc(disks, func(d state.Disk) bool { return serves(s, d) }) {
				return false
			}
		}
	}
	return held == len(disks)
}

func serves(s volumes.Status, d state.Disk) bool {
	return s.Attached && s.Volume == d.Volume && s.Writes != d.ReadOnly
}

// awaits reports whether the pod waits for a volume's push. Only a leaving pod waits for other nodes to know of that too.
func awaits(in spec.Intent, s volumes.Status) bool {
	if !in.Want.Leaving() {
		return s.Unpushed
	}
	return s.Unannounced && !slices.ContainsFunc(in.Spec.Claims, func(c spec.Claim) bool { return c.Volume == s.Volume && c.Disposable })
}

// attach gives a Cold or Saved VM exactly the volumes of its pod's claims.
func (w *worker) attach(ctx context.Context, in spec.Intent) error {
	r, claims := w.record(), in.Spec.Claims
	var disks []state.Disk
	for _, c := range claims {
		if err := checkClaim(c); err != nil {
			return err
		}
		disks = append(disks, state.DiskFor(c))
	}
	if r.Stage == lifecycle.Saved && !r.Machine.HasDisksFor(claims) {
		return w.dropMemory(ctx, in, errors.New("the pod has other claims or volumes than the guest had when it was saved"))
	}
	for _, s := range w.seen.volumes {
		if s.Held && !slices.ContainsFunc(disks, func(d state.Disk) bool { return serves(s, d) }) {
			if err := w.node.volumes.Detach(ctx, r.ID, s.Volume, savedAt(r)); err != nil {
				return err
			}
		}
	}
	// All pods take volumes in the same order, so that no two wait for each other.
	for _, c := range slices.SortedFunc(slices.Values(claims), func(a, b spec.Claim) int { return cmp.Compare(a.Volume, b.Volume) }) {
		n := slices.IndexFunc(disks, func(d state.Disk) bool { return d.Serial == c.Serial })
		if slices.ContainsFunc(w.seen.volumes, func(s volumes.Status) bool { return serves(s, disks[n]) }) {
			continue
		}
		q := volumes.Request{VM: r.ID, Pod: in.Pod, Claim: c, PullSecrets: in.Spec.PullSecrets, Snapshot: savedAt(r), Show: w.mailbox.showProgress}
		if q.Snapshot != "" {
			q.Saved = r.Machine.Disks[n]
		}
		var err error
		if disks[n].Bytes, err = w.node.volumes.Attach(ctx, q); err != nil {
			err = fmt.Errorf("the claim %s: %w", c.Name, err)
		}
		if errors.Is(err, volumes.ErrChanged) {
			return w.dropMemory(ctx, in, err)
		}
		if err != nil {
			return err
		}
	}
	if r.Stage == lifecycle.Saved {
		return nil
	}
	r.Machine.Disks = disks
	return w.store.Save(r)
}

func checkClaim(c spec.Claim) error {
	if c.Problem == "" {
		return nil
	}
	reason := lifecycle.VolumeUnavailable
	if c.Refused {
		reason = lifecycle.InvalidPod
	}
	return lifecycle.Because(reason, fmt.Errorf("the claim %s: %s", c.Name, c.Problem))
}

// savedAt returns the ID of the snapshot that no guest has run past, if the VM has one.
func savedAt(r state.Record) string {
	if r.Stage != lifecycle.Saved {
		return ""
	}
	return r.Snapshot.ID
}

// dropMemory has a Saved VM boot from its disks, because its memory belongs with other volumes than it can have.
func (w *worker) dropMemory(ctx context.Context, in spec.Intent, why error) error {
	if in.Spec.MustRestore {
		return lifecycle.Because(lifecycle.VolumeChanged, fmt.Errorf("%w; the saved memory cannot resume, so remove restore-from-hibernate to boot from the disks", why))
	}
	if err := w.giveUpMemory(ctx, in); err != nil {
		return err
	}
	w.events.Warning(in.Pod, string(lifecycle.VolumeChanged), "%v; the saved memory is given up, and the VM boots from its disks", why)
	return nil
}

func (w *worker) detach(ctx context.Context, _ spec.Intent) error {
	if err := w.makeRoom(ctx); err != nil {
		return err
	}
	r := w.record()
	return w.node.volumes.DetachAll(ctx, r.ID, savedAt(r))
}

// pushVolumes only waits, since each volume is pushed by a goroutine of its own.
func (w *worker) pushVolumes(ctx context.Context, in spec.Intent) error {
	if err := w.makeRoom(ctx); err != nil {
		return err
	}
	return w.node.volumes.AwaitPushes(ctx, w.record(), func(s volumes.Status) bool { return awaits(in, s) }, w.mailbox.showProgress)
}

// makeRoom erases the files of a discarded VM early, since its volumes may need that room.
func (w *worker) makeRoom(ctx context.Context) error {
	if w.record().Stage != lifecycle.Discarded {
		return nil
	}
	return gc.EraseFiles(ctx, w.store)
}

// trackVolumes notes what a guest that is about to end unsaved has changed of its volumes, so that their pushes read only that.
func (w *worker) trackVolumes(ctx context.Context) {
	if w.seen.presence != lifecycle.Running {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, lifecycle.QueryTimeout)
	defer cancel()
	if w.run.instance.Pause(ctx) == nil {
		_, _ = w.captureVolumes(ctx, w.record(), w.changes()) // Otherwise they read everything.
	}
}

func (w *worker) captureVolumes(ctx context.Context, r state.Record, changes vm.Changes) ([]state.Disk, error) {
	return w.node.volumes.Capture(ctx, r.ID, r.Machine.Disks, func(n int) map[string]sparse.Set { return changedVolume(r.Machine, changes, n) })
}

// flush has a running guest write its caches to its disks. The guest's monitor may be gone afterwards.
func (w *worker) flush(ctx context.Context, how guest.Flush) {
	switch r := w.record(); {
	case w.seen.presence != lifecycle.Running:
	case w.run.monitor != nil && w.run.monitor.AgentConnected():
		w.run.monitor.Flush(ctx, how)
	case r.Machine.HasAgent() && w.history.launch == (launch{}):
		// The guest is not just starting, so its agent is there although this daemon has not heard it yet.
		w.stopMonitor()
		monitor.FlushUnattended(ctx, w.run.instance, r.Pod.UID, how)
	}
}

// nameDisks tells the pod of a full-OS guest where its claims are.
func (w *worker) nameDisks(pod spec.Pod, machine state.Machine) {
	for _, d := range machine.Disks {
		w.events.Normal(pod, "DiskAttached", "the claim %s is the disk /dev/disk/by-id/virtio-%s; a full-OS guest mounts that itself, whatever path the pod names", d.Claim, d.Serial)
	}
}
