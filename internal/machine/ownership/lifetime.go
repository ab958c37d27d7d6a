package ownership

import (
	"cmp"
	"context"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
)

// A pod may limit its VM's state to the lifetime of its controller. The worker that has the VM then discards it. Without such
// a worker, the collector of the entry's node does, or the claim of the next pod that asks for the name.

func (o *Owner) topController(ctx context.Context, wanted spec.VM) (spec.Controller, error) {
	own := spec.Controller{APIVersion: wanted.Lifetime.APIVersion, Name: wanted.Controller, UID: wanted.Owner}
	top, err := o.Cluster.TopController(ctx, o.Name.Namespace, own)
	return top, clusterError(err)
}

// followLifetime is for a pod whose annotations or controller have changed since its claim.
func (o *Owner) followLifetime(ctx context.Context, in spec.Intent) error {
	r := o.Store.Record()
	if !r.LifetimeChanged(in) {
		return nil
	}
	top, err := o.topController(ctx, in.Spec)
	if err != nil {
		return err
	}
	r.Lifetime, r.Machine.Lifetime = in.Spec.Lifetime, in.Spec.Lifetime.With(top)
	o.Store.Note(r)
	return nil
}

// CheckLifetime reports whether the controller of a leaving pod's VM has ended. S is what Sync has just returned.
// If that leaves a stopped VM to this node to discard, it reaches the verdict DiscardedElsewhere.
func (o *Owner) CheckLifetime(ctx context.Context, s Slot) (over bool, err error) {
	r := o.Store.Record()
	lifetime := r.Machine.Lifetime
	if !lifetime.Limited() {
		return false, nil
	}
	if over, err := o.Cluster.LifetimeOver(ctx, o.Name.Namespace, lifetime); err != nil || !over {
		return false, clusterError(err)
	}
	// Any other copy follows its entry, which another controller may have taken over.
	if o.stopped() && (r.Aside || s.Node == o.Node && s.Lifetime == lifetime && o.status.Standing.HasNewest()) {
		o.Log.Info("discarding a VM whose controller has ended", "vm", o.Name.VM, "controller", lifetime.Name)
		o.status.Verdict = DiscardedElsewhere
	}
	return true, nil
}

// WarnOfUnknownController says that the VM's state would outlast its controller.
func (o *Owner) WarnOfUnknownController(pod spec.Pod, err error) {
	o.Events.Warning(pod, "ControllerUnknown", "the VM's state is kept until the node can see that its controller has ended: %v", err)
}

// outlived reports whether state with the given lifetime was that of another controller than the pod's, which has ended.
func (c *Claim) outlived(ctx context.Context, lifetime spec.Lifetime) (bool, error) {
	if !lifetime.Limited() || lifetime.UID == c.controller.UID {
		return false, nil
	}
	over, err := c.owner.Cluster.LifetimeOver(ctx, c.namespace.Name, lifetime)
	return over, clusterError(err)
}

func (c *Claim) discardOutlived(ctx context.Context) error {
	for _, s := range c.slot.lease.Slots() {
		if s.Lifetime.UID == c.controller.UID {
			continue
		}
		if err := s.DiscardIfOutlived(ctx, c.owner.Cluster, c.remote(), c.owner.Node); err != nil {
			return err
		}
	}
	return nil
}

// DiscardIfOutlived discards the entry's state if its lifetime is over and it has no pod, and then returns lifecycle.ErrStartOver.
func (s Slot) DiscardIfOutlived(ctx context.Context, cluster Cluster, remote *snapshot.Remote, node string) error {
	if !s.hasState() || !s.Lifetime.Limited() {
		return nil
	}
	if over, err := cluster.LifetimeOver(ctx, s.lease.Namespace, s.Lifetime); err != nil || !over {
		return clusterError(err)
	}
	if exists, err := cluster.PodExists(ctx, s.Pod); err != nil || exists {
		return clusterError(err)
	}
	return cmp.Or(s.discardWithTag(ctx, cluster, remote, node), lifecycle.ErrStartOver)
}

// ForgetNodes takes the copies of nodes that are gone out of a discarded entry with a limited lifetime, and reports whether it has.
// A node that returns finds out by itself that the lifetime is over.
func (s Slot) ForgetNodes(ctx context.Context, cluster Cluster, gone func(node string) bool) (written bool, err error) {
	next := s.Entry
	for _, c := range s.Copies {
		if s.Discarded && s.Lifetime.Limited() && c.Discarded && c.Machine != discarding && gone(c.Node) {
			next = next.without(c.Machine)
		}
	}
	_, err = s.write(ctx, cluster, next)
	return len(next.Copies) < len(s.Copies), err
}
