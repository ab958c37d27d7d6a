package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/snapshot"
)

// A rollback is the step CheckRollback, a hibernation, and the step RollBack. That gives the VM a new snapshot with the
// files of a checkpoint, which is then pulled and woken as any other. Its machine names the request, so that no node
// serves that again, and says what each volume is to hold, which the step RevertVolumes brings about on any node.

// rollback is how far a worker has come with a pod's request.
type rollback struct {
	request spec.Rollback
	// accepted is true once nothing is known against it. Until then, problem may say why the last check has failed.
	accepted bool
	problem  string
	retryAt  time.Time
}

// RollbackStatus answers a pod's request for a rollback.
type RollbackStatus struct {
	state.Rollback
	// Done is false while the request is being served, and Message then says what that waits for.
	Done bool
}

// rollbackRefusal is why a rollback will not happen, whatever is tried again.
type rollbackRefusal struct{ error }

func refuseRollback(format string, args ...any) error {
	return rollbackRefusal{fmt.Errorf(format, args...)}
}

func (v *view) rollbackPending(pod *claimant) bool {
	return v.record.Machine.Served.Lacks(state.RollbackRequest, pod.Spec.Rollback.Request) && pod.Pod == v.record.Pod && v.record.Used()
}

func (v *view) rollbackStatus(pod *claimant) RollbackStatus {
	switch request := pod.Spec.Rollback.Request; {
	case request == "":
		return RollbackStatus{}
	case request == v.record.Machine.Rollback.Request:
		return RollbackStatus{v.record.Machine.Rollback, !v.volumesUnchecked(pod)}
	case !v.record.Machine.Served.Lacks(state.RollbackRequest, request):
		return RollbackStatus{state.Rollback{Request: request, Refused: true, Message: "the VM has had this request before; add @ and a new text to ask again"}, true}
	case v.rollback.request.Request == request:
		return RollbackStatus{Rollback: state.Rollback{Request: request, Message: v.rollback.problem}}
	default:
		return RollbackStatus{Rollback: state.Rollback{Request: request}}
	}
}

func (v *view) checkpointFacts(pod *claimant) lifecycle.CheckpointFacts {
	pending, checked := v.rollbackPending(pod), v.rollback.request == pod.Spec.Rollback
	accepted, postponed := checked && v.rollback.accepted, checked && time.Now().Before(v.rollback.retryAt)
	return lifecycle.CheckpointFacts{
		CheckpointWaits:  v.attempt.checkpointWaits,
		RollbackAsked:    pending && !accepted,
		RollbackCheckDue: pending && !accepted && !postponed,
		RollingBack:      pending && accepted,
		AtCheckpoint:     v.record.Machine.Checkpoint,
		VolumesUnchecked: v.volumesUnchecked(pod),
	}
}

// checkRollback accepts or refuses the pod's request, without disturbing the guest.
func (w *worker) checkRollback(ctx context.Context, in spec.Intent) error {
	ctx, cancel := context.WithTimeout(ctx, lifecycle.ResyncPeriod)
	defer cancel()
	_, _, err := w.rollbackTarget(ctx, in)
	w.history.rollback = rollback{request: in.Spec.Rollback, accepted: err == nil}
	if err = w.storeRefusal(in, err); err != nil {
		w.history.rollback.problem, w.history.rollback.retryAt = lifecycle.Clean(err.Error()), time.Now().Add(lifecycle.RetryDelay.Max/4)
	}
	if w.history.rollback.accepted {
		w.mailbox.restartClock(in.Pod.UID)
	}
	return err
}

// storeRefusal returns any other error as it is. The node never serves a refused request, even if its cause goes away.
func (w *worker) storeRefusal(in spec.Intent, err error) error {
	if _, refused := errors.AsType[rollbackRefusal](err); !refused {
		return err
	}
	r := w.record()
	r.Machine.ConcludeRollback(state.Rollback{Request: in.Spec.Rollback.Request, Refused: true, Message: lifecycle.Clean(err.Error())})
	if err := w.store.Save(r); err != nil {
		return err
	}
	w.events.Warning(in.Pod, "RollbackRefused", "%v", err)
	return nil
}

// rollbackTarget returns the snapshot that the pod asks for, and the disks that the VM is to have with it.
func (w *worker) rollbackTarget(ctx context.Context, in spec.Intent) (target ownership.Tag, disks []state.Disk, err error) {
	name, remote := in.Spec.Rollback.Checkpoint, w.remote(in)
	if remote == nil {
		return target, nil, refuseRollback("a rollback needs a registry, and the node has none; see --oci-registry")
	}
	if w.record().Stage == lifecycle.Finished {
		return target, nil, refuseRollback("the pod has ended; start a new one from the checkpoint")
	}
	c, err := w.node.Checkpoints.Get(ctx, in.Pod.Namespace, name)
	switch {
	case errors.Is(err, checkpoint.ErrGone):
		return target, nil, refuseRollback("the namespace has no checkpoint %.253q", name)
	case err != nil:
		return target, nil, lifecycle.Because(lifecycle.Cluster, err)
	case !c.Taken():
		return target, nil, refuseRollback("the checkpoint %s has not been taken yet", name)
	case c.VM != w.name.VM:
		return target, nil, refuseRollback("the checkpoint %s is of the VM %.160s, and not of %s; start a new pod from it", name, c.VM, w.name.VM)
	}
	target = checkpoint.Open(ctx, remote, c)
	if target.Readable() {
		target.Err = remote.Confirm(ctx, target.Repository, target.Stored)
	}
	if target.Unanswered() {
		return target, nil, target.Failure()
	}
	err = target.Err
	if err == nil {
		err = w.owner.CheckCloneSource(ctx, target.Machine, name)
	}
	if err == nil && !w.record().Machine.RebootAsked(in.Spec) {
		err = w.node.checkResumable(in.Spec, target.Machine)
	}
	if had := target.Machine.MainImage(); err == nil && target.Machine.RunsContainers() && had != w.record().Machine.MainImage() && had != image.Redact(in.Spec.Image) {
		return target, nil, refuseRollback("the checkpoint %s has the image %.256q, which the pod's would replace at once; give the pod that image", name, had)
	}
	if err == nil {
		disks, err = w.disksAfterRollback(ctx, remote, target)
	}
	if err != nil && (target.Err != nil || lifecycle.ReasonOf(err).Permanent() || lifecycle.ReasonOf(err) == lifecycle.VolumeChanged) {
		err = refuseRollback("the checkpoint %s: %w", name, err)
	}
	return target, disks, err
}

// disksAfterRollback fails unless each of the VM's volumes either can go back to the target, or is still as it was then.
func (w *worker) disksAfterRollback(ctx context.Context, remote *snapshot.Remote, target ownership.Tag) (disks []state.Disk, err error) {
	r := w.record()
	now := r.Machine.Disks
	if r.Active() {
		if now, err = w.node.volumes.Look(ctx, r.ID, now); err != nil {
			return nil, err
		}
	}
	changed := func(format string, args ...any) error {
		return lifecycle.Because(lifecycle.VolumeChanged, fmt.Errorf(format, args...))
	}
	disks = slices.Clone(target.Machine.Disks)
	if !slices.EqualFunc(disks, now, state.Disk.Same) {
		return nil, changed("its guest had %s, and this one has %s", describeClaims(disks), describeClaims(now))
	}
	for n, disk := range disks {
		switch {
		case disk.Checkpointed():
			if _, err := checkpoint.VolumeOf(ctx, remote, target.ID, disk); err != nil {
				return nil, err
			}
			other, err := w.node.volumes.OtherUser(ctx, r, disk.Volume)
			if err != nil {
				return nil, err
			}
			if other != "" {
				return nil, changed("the pod %.253s has the claim %s, or has left changes on it", other, disk.Claim)
			}
			disks[n].From.Over = r.Snapshot.ID
		case disk.Seen != now[n].Seen || disk.Version != now[n].Version:
			return nil, changed("the claim %s has changed since, and only a claim of the class torpor that the pod writes to can be rolled back", disk.Claim)
		default:
			// The device's Lease still names the snapshot with which it was last detached.
			disks[n].From.Over = cmp.Or(now[n].From.Over, r.Snapshot.ID)
		}
	}
	return disks, nil
}

func describeClaims(disks []state.Disk) string {
	var names []string
	for _, disk := range disks {
		names = append(names, fmt.Sprintf("the claim %s on the volume %s", disk.Claim, disk.Volume))
	}
	return cmp.Or(strings.Join(names, " and "), "no claims")
}

// rollBack replaces a hibernated VM, once that has a checkpoint of its own.
func (w *worker) rollBack(ctx context.Context, in spec.Intent) error {
	target, disks, err := w.rollbackTarget(ctx, in)
	if err != nil {
		return w.storeRefusal(in, err)
	}
	// An attempt that a crash has cut short may have moved the tag.
	if whole, err := w.upkeep.EnsureTagged(ctx, in); !whole {
		return cmp.Or(err, lifecycle.ErrStartOver)
	}
	undo, err := w.checkpointForUndo(ctx, in)
	if err == nil {
		err = w.readBack(ctx, in, undo)
	}
	if err == nil {
		err = checkpoint.Stage(ctx, w.remote(in), target, disks)
	}
	if err != nil {
		return w.storeRefusal(in, err)
	}
	was, machine := w.record().Machine, target.Machine
	machine.Disks, machine.NamespaceUID, machine.Served = disks, was.NamespaceUID, was.Served
	machine.Controller, machine.Lifetime = was.Controller, was.Lifetime
	machine, _ = machine.WithSecrets(was.Secrets)
	machine.ConcludeRollback(state.Rollback{Request: in.Spec.Rollback.Request, Message: fmt.Sprintf(
		"the VM has returned to the checkpoint %s of %s; the checkpoint %s has what that replaced",
		in.Spec.Rollback.Checkpoint, target.Created.Format(time.RFC3339), undo.Name)})
	// The guest tells what it remembers of its output.
	err = os.RemoveAll(w.dir().Logs(guest.Main))
	if err == nil && machine.MAC != was.MAC {
		err = lifecycle.Because(lifecycle.Network, w.node.Network.Release(w.record().ID))
	}
	if err == nil {
		err = w.mover.Replace(ctx, in, target, machine)
	}
	if err != nil {
		return err
	}
	w.history = history{}
	w.events.Normal(in.Pod, "RolledBack", "%s", machine.Rollback.Message)
	return nil
}

func (w *worker) checkpointForUndo(ctx context.Context, in spec.Intent) (checkpoint.Checkpoint, error) {
	r, pod := w.record(), in.Pod
	undo, err := w.node.Checkpoints.Ask(ctx, pod, checkpoint.Checkpoint{
		Namespace: pod.Namespace, Name: checkpoint.NameFor(pod.Name, "undo", r.Snapshot.ID, in.Spec.Rollback.Request), Pod: pod.Name,
		Kind: checkpoint.Undo, Owner: r.Machine.Lifetime.Controller,
	})
	if err != nil || undo.Taken() || undo.Refused {
		return undo, lifecycle.Because(lifecycle.Cluster, err)
	}
	return checkpointJob{w: w, in: in, record: r, remote: w.remote(in)}.take(ctx, undo, callDirectly)
}

// readBack comes before the node gives up its own copy of the state that a rollback replaces.
func (w *worker) readBack(ctx context.Context, in spec.Intent, undo checkpoint.Checkpoint) error {
	if undo.Refused {
		return refuseRollback("it could not be undone: %s", undo.Message)
	}
	_, err := w.mover.Run(in, func(remote *snapshot.Remote) error { return checkpoint.Verify(ctx, remote, undo) })
	if errors.Is(err, snapshot.ErrDamaged) || errors.Is(err, snapshot.ErrAbsent) {
		_ = w.upkeep.Verify(ctx, in) // This has the VM pushed again. Otherwise a later check does.
		return refuseRollback("it could not be undone, since the VM's present state is damaged in the registry; delete the checkpoint %s, and ask again: %w", undo.Name, err)
	}
	return transfer.Failed(err)
}

// adoptCheckpoint gives a VM that has continued from a checkpoint a snapshot of its own, which outlasts that checkpoint.
func (w *worker) adoptCheckpoint(ctx context.Context, in spec.Intent) error {
	found := w.owner.FindSnapshot(ctx, in, ownership.Entry{})
	switch {
	case found.Absent():
		return w.snapshotLost("its checkpoint has left the registry")
	case !found.Readable():
		return found.Failure()
	}
	machine := w.record().Machine
	machine.Disks = slices.Clone(machine.Disks)
	// A volume that the registry lacks is found to have changed when it is attached.
	if err := checkpoint.Stage(ctx, w.remote(in), found, machine.Disks); err != nil && !errors.Is(err, snapshot.ErrAbsent) {
		return err
	}
	return w.mover.Replace(ctx, in, found, machine)
}

// volumesUnchecked reports whether a volume of a hibernated VM may still have to go back to the VM's snapshot.
func (v *view) volumesUnchecked(pod *claimant) bool {
	r := v.record
	return r.Hibernated() && v.node.Remote != nil && !r.Aside && v.volumesChecked != r.Snapshot.ID && slices.ContainsFunc(r.Machine.Disks, func(d state.Disk) bool {
		return d.Checkpointed() && (d.From.Snapshot != "" || pod.Spec.CheckpointEvery > 0)
	})
}

func (w *worker) revertVolumes(ctx context.Context, in spec.Intent) error {
	r := w.record()
	for _, disk := range r.Machine.Disks {
		if !disk.Checkpointed() {
			continue
		}
		q := volumes.Request{VM: r.ID, Pod: in.Pod, PullSecrets: r.PullSecretsFor(in), Snapshot: r.Snapshot.ID, Show: w.mailbox.showProgress}
		if err := w.node.volumes.Revert(ctx, q, disk, in.Spec.CheckpointEvery > 0); err != nil {
			return fmt.Errorf("the claim %s: %w", disk.Claim, err)
		}
	}
	w.history.volumesChecked = r.Snapshot.ID
	return nil
}

// Newest implements ownership.LocalVMs.
func (l localVMs) Newest(ctx context.Context, in spec.Intent, e ownership.Entry, tagged ownership.Tag) (ownership.Tag, error) {
	if l.w.node.Remote == nil {
		return tagged, nil
	}
	return checkpoint.Newest(ctx, l.w.node.Checkpoints, l.w.remote(in), l.w.name, e, tagged)
}
