package ownership

import (
	"cmp"
	"context"
	"errors"
	"fmt"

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

// lifetimeWith returns the lifetime that a pod asks for, as that of its top-level controller in this cluster.
func (o *Owner) lifetimeWith(ctx context.Context, asked spec.Lifetime, top spec.Controller) (_ spec.Lifetime, err error) {
	if asked.Limited() {
		asked.Controller = top
		asked.Cluster, err = o.Cluster.ID(ctx)
	}
	return asked, clusterError(err)
}

// isOver is false for a lifetime of another cluster. A rebuilt cluster has none of the controllers, and has ended none.
func isOver(ctx context.Context, cluster Cluster, namespace string, lifetime spec.Lifetime) (bool, error) {
	if over, err := cluster.LifetimeOver(ctx, namespace, lifetime); err != nil || !over {
		return false, clusterError(err)
	}
	id, err := cluster.ID(ctx)
	return err == nil && id == lifetime.Cluster, clusterError(err)
}

// followLifetime is for a pod whose annotations have changed since its claim, or whose controller has been adopted by another.
func (o *Owner) followLifetime(ctx context.Context, in spec.Intent) error {
	r := o.Store.Record()
	changed, was := r.LifetimeChanged(in), r.Machine.Lifetime
	if !changed && (!r.Lifetime.Limited() || in.Pod != r.Pod || in.Spec.Name == "") {
		return nil
	}
	top, err := o.topController(ctx, in.Spec)
	if err != nil || !changed && top == was.Controller {
		return err
	}
	lifetime, err := o.lifetimeWith(ctx, in.Spec.Lifetime, top)
	if err != nil {
		return err
	}
	// A ReplicaSet that a rollout has removed seems to have no controller, and does not take the place of its Deployment.
	if !changed && top.UID == r.Owner {
		if over, err := isOver(ctx, o.Cluster, o.Name.Namespace, lifetime); err != nil || over {
			return err
		}
	}
	r.Lifetime, r.Machine.Lifetime = in.Spec.Lifetime, lifetime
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
	if over, err := isOver(ctx, o.Cluster, o.Name.Namespace, lifetime); err != nil || !over {
		return false, err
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
	if errors.Is(err, context.Canceled) {
		return
	}
	o.Events.Warning(pod, "ControllerUnknown", "the VM's state is kept until the node can see that its controller has ended: %v", err)
}

// asksForState is true for a pod that someone has made to rescue saved state, even if its controller has ended.
func (c *Claim) asksForState() bool {
	return c.in.Spec.MustRestore || c.in.Spec.Loss == spec.RestoreOlder
}

// outlived reports whether state with the given lifetime was that of another controller than the pod's, which has ended.
func (c *Claim) outlived(ctx context.Context, lifetime spec.Lifetime) (bool, error) {
	if !lifetime.Limited() || lifetime.UID == c.controller.UID || c.asksForState() {
		return false, nil
	}
	return isOver(ctx, c.owner.Cluster, c.namespace.Name, lifetime)
}

// checkLifetime keeps state from passing to a controller that has ended, with which it would go at once.
func (c *Claim) checkLifetime(ctx context.Context) error {
	if !c.Record.Used() || !c.lifetime.Limited() || c.lifetime.UID == c.entry.Lifetime.UID {
		return nil
	}
	// A kind that the node cannot read never ends.
	if over, _ := isOver(ctx, c.owner.Cluster, c.namespace.Name, c.lifetime); over {
		return lifecycle.Because(lifecycle.NameInUse, fmt.Errorf("the VM name %s has saved state, which the pod may not have since %.320s has ended", c.owner.Name.VM, c.lifetime.Name))
	}
	return nil
}

// hasOtherLifetime reports whether the state ends with another controller of this cluster than the pod's.
func (c *Claim) hasOtherLifetime(ctx context.Context) (bool, error) {
	lifetime := c.entry.Lifetime
	if !c.Record.Used() || !lifetime.Limited() || lifetime.UID == c.controller.UID {
		return false, nil
	}
	id, err := c.owner.Cluster.ID(ctx)
	return id == lifetime.Cluster, clusterError(err)
}

func (c *Claim) discardOutlived(ctx context.Context) error {
	for _, s := range c.slot.lease.Slots() {
		if s.Lifetime.UID == c.controller.UID || c.asksForState() {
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
	if over, err := isOver(ctx, cluster, s.lease.Namespace, s.Lifetime); err != nil || !over {
		return err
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
