package ownership

import (
	"cmp"
	"context"
	"fmt"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
)

// DiscardFor gives up the state under the pod's VM name, if that has the ID which the pod names and no other pod has it.
// Each node removes its copy when it next reads the Lease. Checkpoints stay.
func (o *Owner) DiscardFor(ctx context.Context, in spec.Intent) error {
	c := &Claim{owner: o, in: in}
	if err := c.readCluster(ctx); err != nil {
		return err
	}
	s := c.slot
	// This stands among the copies until the tag is gone, which would pass for saved state once the entry is.
	placeholder := NodeCopy{Node: o.Node, Machine: "discarding-" + in.Pod.UID, Discarded: true}
	switch {
	case !s.hasState() && !s.Mentions(placeholder.Machine):
		return nil
	case s.Machine != in.Spec.Discard:
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("the saved state of the VM %s has the ID %.64s, and not %.64q; nothing is discarded", o.Name.VM, s.Machine, in.Spec.Discard))
	}
	if taken, err := o.claimedByOther(ctx, in.Pod, s.Entry); err != nil || taken {
		return cmp.Or(err, o.nameInUse(s.Entry))
	}
	s, err := s.write(ctx, o.Cluster, s.discard().withCopy(placeholder))
	if err != nil {
		return err
	}
	remote, repository := o.Remote(in), cmp.Or(s.Repository, o.Name.VM)
	switch tag := LookUpTag(ctx, remote, repository); {
	case tag.Unanswered():
		return tag.Failure()
	case tag.Readable() && c.ownerOf(tag) == c.namespace.UID && (s.MAC == "" || s.MAC == tag.Machine.MAC):
		if err := remote.Retire(ctx, repository, snapshot.Lineage{Parent: tag.ID}); err != nil {
			return lifecycle.Because(lifecycle.Registry, err)
		}
	}
	_, err = s.write(ctx, o.Cluster, s.without(placeholder.Machine))
	return err
}
