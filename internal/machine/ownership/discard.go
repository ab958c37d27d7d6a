package ownership

import (
	"cmp"
	"context"
	"fmt"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// discarding stands among a discarded entry's copies until its tag is gone, which would pass for saved state once the entry is.
const discarding = "discarding"

// DiscardFor gives up the state under the pod's VM name, if that has the ID which the pod names and no other pod has it.
// Each node removes its copy when it next reads the Lease. Checkpoints stay.
func (o *Owner) DiscardFor(ctx context.Context, in spec.Intent) error {
	c := &Claim{owner: o, in: in}
	if err := c.readCluster(ctx); err != nil {
		return err
	}
	s := c.slot
	switch {
	case !s.hasState() && !s.Mentions(discarding):
		return nil
	case s.Machine != in.Spec.Discard:
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("the saved state of the VM %s has the ID %.64s, and not %.64q; nothing is discarded", o.Name.VM, s.Machine, in.Spec.Discard))
	}
	if taken, err := o.claimedByOther(ctx, in.Pod, s.Entry); err != nil || taken {
		return cmp.Or(err, o.nameInUse(s.Entry))
	}
	return s.discardWithTag(ctx, o.Cluster, o.Remote(in), o.Node)
}

// StillDiscarding reports whether the node has discarded the entry's state, and may not have removed its tag.
func (s Slot) StillDiscarding(node string) bool {
	c, listed := s.copyOf(discarding)
	return s.Discarded && listed && c.Node == node
}

func (s Slot) discardWithTag(ctx context.Context, cluster Cluster, remote *snapshot.Remote, node string) error {
	s, err := s.write(ctx, cluster, s.discard().withCopy(NodeCopy{Node: node, Machine: discarding, Discarded: true}))
	if err != nil {
		return err
	}
	return s.FinishDiscard(ctx, cluster, remote)
}

// FinishDiscard removes the tag of an entry that is StillDiscarding.
func (s Slot) FinishDiscard(ctx context.Context, cluster Cluster, remote *snapshot.Remote) error {
	tag := LookUpTag(ctx, remote, cmp.Or(s.Repository, s.lease.Name))
	if tag.Unanswered() {
		return tag.Failure()
	}
	// Another VM may have had the name since the entry was read.
	if tag.Readable() && (s.MAC == "" || s.MAC == tag.Machine.MAC) {
		discarded := state.Record{Pod: spec.Pod{Namespace: s.lease.Namespace}, Machine: state.Machine{MAC: s.MAC, NamespaceUID: s.NamespaceUID}}
		own, err := tag.SameNamespace(ctx, cluster, discarded)
		if own && err == nil {
			err = lifecycle.Because(lifecycle.Registry, remote.Retire(ctx, tag.Repository, snapshot.Lineage{Parent: tag.ID}))
		}
		if err != nil {
			return err
		}
	}
	_, err := s.write(ctx, cluster, s.without(discarding))
	return err
}
