package ownership

import (
	"cmp"
	"context"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// An administrator who declares a Node out of service says that nothing runs there any more. A pod with scheduled
// checkpoints then goes on from the newest state that the registry has. That node keeps what it has if it returns.

// OnlyOnNode reports whether only the holder has the entry's newest state.
func (e Entry) OnlyOnNode() bool { return e.Held() && e.Snapshot == "" }

// mayNeedHolder reports whether a pod may have to wait for the holder. That is also so after an interrupted rollback, which
// can leave the tag and the Lease naming different snapshots. Only the holder repairs that.
func (e Entry) mayNeedHolder(tagged Tag) bool {
	return e.OnlyOnNode() || e.Held() && tagged.Readable() && tagged.Writer == e.Machine
}

// recoverLost inherits the newest pushed state of a VM whose node is out of service, if the pod allows that.
func (c *Claim) recoverLost(ctx context.Context, tagged Tag) (found bool, err error) {
	o, e := c.owner, c.entry
	if c.in.Spec.CheckpointEvery == 0 || c.in.Spec.Loss != spec.AwaitState || !e.mayNeedHolder(tagged) || e.Node == o.Node {
		return false, nil
	}
	if lost, err := o.Cluster.OutOfService(ctx, e.Node); err != nil || !lost {
		return false, clusterError(err)
	}
	newest, err := c.local.Newest(ctx, c.in, e, tagged)
	if err != nil || !newest.Readable() || c.ownerOf(newest) != e.NamespaceUID {
		return false, err
	}
	c.entry, c.lostNode = e.overruled(newest.ID, newest.Digest), e.Node
	c.inherit(newest)
	c.Record.Parent = cmp.Or(tagged.ID, c.Record.Parent)
	return true, nil
}

// CheckNotSuperseded returns lifecycle.ErrStartOver if a pod has gone on without the record's state, as one may during a
// long upload. Any goroutine may call it.
func (o *Owner) CheckNotSuperseded(ctx context.Context, r state.Record) error {
	lease, err := o.Cluster.ReadLease(ctx, o.Name.Namespace, o.Name.VM)
	if err == nil && lease.StandingOf(r) == lifecycle.Superseded {
		return lifecycle.ErrStartOver
	}
	return clusterError(err)
}

// mayPredateImage reports whether the VM may be from before its pod got another image, which then replaces the container again.
// An entry that names the pod is that of a claim which was cut short.
func (c *Claim) mayPredateImage() bool {
	return c.Record.Machine.RunsContainers() && (c.lostNode != "" || c.slot.Pod == c.in.Pod)
}

func (o *Owner) warnOfLostNode(pod spec.Pod, node string, pushed time.Time) {
	o.Events.Warning(pod, "NodeLost", "the node %.253s is out of service, so %s continues from its state of %s, which is %s old; what it did after that is lost",
		node, o.subject(), pushed.UTC().Format(time.RFC3339), time.Since(pushed).Round(time.Second))
}

// GoBack makes an older snapshot the newest state of a volume whose holder is out of service, unless a pod can have the
// one that the Lease names. A newer one under the volume's tag takes its place, since only an administrator may give that up.
func (o *Owner) GoBack(ctx context.Context, in spec.Intent, s Slot, to Tag) error {
	tagged := LookUpTag(ctx, o.Remote(in), to.Repository)
	switch {
	case tagged.Unanswered():
		return tagged.Failure()
	case to.Repository != o.Name.VM, !s.mayNeedHolder(tagged), !s.OnlyOnNode() && tagged.ID == s.Snapshot:
		return nil
	case !tagged.Absent() && tagged.ID != to.ID && !tagged.Created.Before(to.Created):
		if !tagged.Readable() {
			return nil
		}
		to = tagged
	}
	if s.Digest != "" {
		named := lookUp(ctx, o.Remote(in), to.Repository, s.Digest)
		if named.Unanswered() {
			return named.Failure()
		}
		if named.Readable() && tagged.Created.Before(named.Created) {
			return nil
		}
	}
	next := s.overruled(to.ID, to.Digest)
	next.Repository, s.lease.WrittenFor = to.Repository, in.Pod.Name
	if _, err := s.write(ctx, o.Cluster, next); err != nil {
		return err
	}
	o.warnOfLostNode(in.Pod, s.Node, to.Created)
	return nil
}
