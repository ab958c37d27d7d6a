package ownership

import (
	"context"
	"fmt"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
)

// A VM takes its name before its guest runs, and leaves it when its files are gone.

// Take must succeed before a guest runs past what other nodes know of.
func (o *Owner) Take(ctx context.Context, in spec.Intent) error {
	if o.status.MayRun(o.Store.Record()) {
		return nil
	}
	if !o.Store.Record().Used() {
		return o.takeVacantName(ctx, in)
	}
	s, err := o.sync(ctx, in, true)
	switch {
	case err != nil:
		return err
	case o.status.Standing == lifecycle.GivenUp:
		return ErrDiscarded
	case !o.status.MayRun(o.Store.Record()):
		return o.nameInUse(s.Entry)
	default:
		return nil
	}
}

func (o *Owner) nameInUse(e Entry) error {
	if o.Name.IsVolume() {
		return InUse(e.Pod, e.Node)
	}
	return lifecycle.Because(lifecycle.NameInUse, fmt.Errorf("the pod %.253s on the node %.253s has the VM name %s; choose another name", e.Pod.Name, e.Node, o.Name.VM))
}

// takeVacantName is Take for a VM that has no state. The name may have gained some since the claim.
func (o *Owner) takeVacantName(ctx context.Context, in spec.Intent) error {
	s, r, err := o.readSlot(ctx, in)
	if err != nil {
		return err
	}
	other, err := o.entryOrTag(ctx, in, s, r)
	if err != nil {
		return err
	}
	if !other.Exists() {
		if other, err = o.handedEntry(ctx, s.lease); err != nil {
			return err
		}
	}
	if other.Exists() && (!other.Held() || other.Machine != r.ID) {
		return o.conclude(NameTaken)
	}
	if _, err := s.write(ctx, o.Cluster, s.heldBy(o.Node, r)); err != nil {
		return err
	}
	o.status = Status{Standing: lifecycle.Holder, pod: r.Pod, exclusive: true}
	return nil
}

// handedEntry returns the entry of an earlier namespace whose state has been handed over, if there is one.
// A claim that could not write the Lease leaves a blank VM, and that entry as it was.
func (o *Owner) handedEntry(ctx context.Context, lease Lease) (Entry, error) {
	if !lease.find(Entry.hasState).Exists() {
		return Entry{}, nil
	}
	namespace, err := o.namespace(ctx)
	if err != nil {
		return Entry{}, clusterError(err)
	}
	handOver, err := o.Cluster.HandOver(ctx, namespace)
	return lease.handed(handOver).Entry, clusterError(err)
}

// Leave takes a VM whose files are gone out of the Lease. If its state was discarded, the
// tag and the entry go too. Otherwise the entry goes on naming the newest snapshot.
func (o *Owner) Leave(ctx context.Context, in spec.Intent) error {
	if err := o.Unpin(ctx, in); err != nil {
		return lifecycle.Because(lifecycle.Registry, err)
	}
	if o.Store.Record().Aside {
		return nil
	}
	s, r, err := o.readSlot(ctx, in)
	if err != nil {
		return err
	}
	holds := s.Held() && s.Machine == r.ID
	// A pod on another node may count on the snapshot, with nothing but the tag.
	claimedElsewhere := holds && s.Snapshot != "" && s.Pod != r.Pod
	lastCopy := s.hasState() && s.Released && s.Snapshot != "" && s.Snapshot == r.Snapshot.ID
	stateEnds := r.Retire || r.Snapshot.ID == ""
	next := s.Entry
	switch {
	case stateEnds && (holds && !claimedElsewhere || lastCopy):
		// After this write, no other node starts from the tag that is about to go.
		s, err = s.write(ctx, o.Cluster, s.heldBy(o.Node, r).at("", ""))
		if err != nil {
			return err
		}
		if r.Retire || s.Repository != "" {
			err = o.removeTag(ctx, in, r)
		}
		next = s.discard()
	case holds:
		next.Released = true
	case o.Store.Remote == nil:
	case !s.Exists() && r.Retire && r.Used():
		err = o.Remote(in).Retire(ctx, r.Repository(), r.Lineage())
	default:
		err = o.removeLateTag(ctx, in, s.Entry)
	}
	if err != nil {
		return lifecycle.Because(lifecycle.Registry, err)
	}
	_, err = s.write(ctx, o.Cluster, next.without(r.ID))
	return err
}
