package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// A fork of a checkpoint, or of a parent on another node, is a snapshot of its own in the registry from the start. It is
// then pulled and woken as any other. A parent that runs is asked for a checkpoint, which its own node takes.

// forkPoll is how often a fork looks at the checkpoint that it waits for.
var forkPoll = backoff.Policy{First: 20 * time.Millisecond, Max: 500 * time.Millisecond}

// outdatedParentPoll is how often a fork looks at a parent whose copy on this node is outdated.
var outdatedParentPoll = backoff.Policy{First: 100 * time.Millisecond, Max: 10 * time.Second}

// locateParent returns the entry of the pod's parent, and reports whether the fork must go through the registry.
// It waits for as long as the fork would otherwise be made from an outdated copy on this node.
func (w *worker) locateParent(ctx context.Context, in spec.Intent) (e ownership.Entry, remote bool, err error) {
	parent := spec.Name{Namespace: in.Pod.Namespace, VM: in.Spec.From.Parent}
	if parent.VM == "" {
		return e, false, nil
	}
	err = outdatedParentPoll.Until(ctx, func() (located bool, err error) {
		lease, err := w.node.Cluster.ReadLease(ctx, parent.Namespace, parent.VM)
		if err != nil {
			return false, lifecycle.Because(lifecycle.Cluster, err)
		}
		var local state.Record
		parentsWorker := w.node.workers.named(parent)
		if parentsWorker != nil {
			local = parentsWorker.mailbox.view().record
		}
		e = lease.EntryOf(w.record().Machine.NamespaceUID)
		remote = w.node.Remote != nil && e.Exists() &&
			(!e.Held() || e.Node != w.node.Node || parentsWorker == nil && e.Snapshot != "" || len(local.Machine.Disks) > 0)
		if remote || !local.Used() || !lease.StandingOf(local).Outdated() {
			return true, nil
		}
		w.mailbox.showProgress(describeOutdated(parent))
		return false, nil
	})
	return e, remote, err
}

func describeOutdated(name spec.Name) string {
	return fmt.Sprintf("the VM %s has been deleted or has gone on elsewhere, and this node's copy of it is outdated", name.VM)
}

// awaitSource returns the snapshot that the pod starts from, once the registry has it, and the checkpoint if it is that of one.
func (w *worker) awaitSource(ctx context.Context, in spec.Intent) (source ownership.Tag, c checkpoint.Checkpoint, err error) {
	remote, from := w.remote(in), in.Spec.From
	if remote == nil {
		return source, c, lifecycle.Because(lifecycle.InvalidPod, errors.New("a checkpoint is in a registry, and the node has none; see --oci-registry"))
	}
	defer w.mailbox.showProgress("")
	err = forkPoll.Until(ctx, func() (found bool, err error) {
		if from.Checkpoint != "" {
			c, err = w.node.Checkpoints.Get(ctx, in.Pod.Namespace, from.Checkpoint)
		} else if e, elsewhere, unknown := w.locateParent(ctx, in); !elsewhere || unknown != nil {
			return false, cmp.Or(unknown, lifecycle.ErrStartOver)
		} else if e.Snapshot != "" {
			source = ownership.LookUpSnapshot(ctx, remote, cmp.Or(e.Repository, from.Parent), e.Snapshot)
			return true, nil
		} else {
			c, err = w.node.Checkpoints.Ask(ctx, in.Pod, forkCheckpoint(in.Pod, e.Pod.Name))
		}
		switch {
		case errors.Is(err, checkpoint.ErrGone):
			return false, lifecycle.Because(lifecycle.ImagePull, fmt.Errorf("the namespace has no checkpoint %.253q; `kubectl get vmcheckpoints` lists them", cmp.Or(from.Checkpoint, c.Name)))
		case err != nil:
			return false, lifecycle.Because(lifecycle.Cluster, err)
		case c.Refused:
			return false, lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("the checkpoint %s was refused: %s", c.Name, c.Message))
		case c.Taken():
			source = checkpoint.Open(ctx, remote, c)
		default:
			w.mailbox.showProgress(fmt.Sprintf("waiting for the checkpoint %s of the pod %.253s%s", c.Name, c.Pod, textIf(c.Message != "", ", which has failed so far: "+c.Message)))
		}
		return c.Taken(), nil
	})
	if err == nil && !source.Readable() {
		err = source.Failure()
	}
	return source, c, err
}

func forkCheckpoint(fork spec.Pod, parentPod string) checkpoint.Checkpoint {
	return checkpoint.Checkpoint{Namespace: fork.Namespace, Name: checkpoint.NameFor(fork.Name, "fork", fork.UID, parentPod), Pod: parentPod, Kind: checkpoint.ForFork}
}

// cloneInRegistry makes a blank VM a hibernated copy of its pod's source.
func (w *worker) cloneInRegistry(ctx context.Context, in spec.Intent) error {
	source, asked, err := w.awaitSource(ctx, in)
	if err != nil {
		return err
	}
	bare := source.Machine
	bare.Disks = nil
	if bare.RebootAsked(in.Spec) {
		bare.Memory.DiskOnly = true
	}
	if err := w.checkSource(ctx, in, bare); err != nil {
		return err
	}
	machine := fork.Source{Machine: bare}.MachineFor(w.record().Machine)
	machine.Memory.Shared, machine.Memory.DiskOnly = false, !machine.Memory.NeedsIdentity
	if machine.Disks, err = disksOfFork(in.Spec, source.Machine); err != nil {
		return err
	}
	if err := checkpoint.Stage(ctx, w.remote(in), source, machine.Disks); err != nil {
		return err
	}
	if err := w.mover.Replace(ctx, in, source, machine); err != nil {
		return err
	}
	w.events.Normal(in.Pod, "Forked", "%s", describeCopy(in.Spec.From, machine))
	if in.Spec.From.Parent != "" && asked.UID != "" {
		_ = w.node.Checkpoints.Delete(ctx, in.Pod, asked) // Otherwise it goes with the pod.
	}
	return nil
}

// disksOfFork puts the pod's own volumes in the place of the source's stored ones. Those that are still empty will get the source's content.
func disksOfFork(wanted spec.VM, source state.Machine) ([]state.Disk, error) {
	disks := slices.Clone(source.Disks)
	for n, disk := range disks {
		var own state.Disk
		if at := slices.IndexFunc(wanted.Claims, func(c spec.Claim) bool { return c.Serial == disk.Serial }); at >= 0 {
			if err := checkClaim(wanted.Claims[at]); err != nil {
				return nil, err
			}
			own = state.DiskFor(wanted.Claims[at])
		}
		if own.Volume == "" || disk.Checkpointed() && (!own.Checkpointed() || own.Volume == disk.Volume) {
			return nil, lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf(
				"%s has the claim %s as its volume %s; give this pod a new claim like that, under that volume's name", wanted.From.Name(), disk.Claim, disk.Serial))
		}
		if disks[n].From.Over = ""; disk.Checkpointed() {
			disks[n].Claim, disks[n].Volume = own.Claim, own.Volume
		}
	}
	return disks, nil
}
