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

// ReserveRepository makes the VM's repository its own before the first push, since a registry has
// no compare-and-swap. It writes its choice and then reads everyone else's. So of two VMs that
// want the same repository at once, at least one sees the other and moves on.
func (o *Owner) ReserveRepository(ctx context.Context, in spec.Intent, s Slot) error {
	r := o.Store.Record()
	if r.Reserved && s.Repository == r.Repository() {
		return nil
	}
	next := s.Entry
	next.Repository = r.Repository()
	if _, err := s.write(ctx, o.Cluster, next); err != nil || r.Reserved {
		return err
	}
	leases, err := o.Cluster.ListLeases(ctx, LeaseFilter{Name: r.Name})
	if err != nil {
		return clusterError(err)
	}
	for _, lease := range leases {
		if lease.find(func(e Entry) bool { return e.reserves(r.Repository()) && !e.Mentions(r.ID) }).Exists() {
			return o.yieldRepository(in.Pod)
		}
	}
	r.Reserved = true
	return o.Store.Save(r)
}

// yieldRepository leaves the VM's repository to another namespace, and moves on to the next.
func (o *Owner) yieldRepository(pod spec.Pod) error {
	r := o.Store.Record()
	repositories, next := r.Repositories(), r.RepositoryRank()+1
	if next == len(repositories) {
		return lifecycle.Because(lifecycle.SnapshotConflict, fmt.Errorf("%s holds another namespace's VM, which is not overwritten", o.Store.Remote.Reference(r.Repository())))
	}
	r.SetRepository(repositories[next])
	r.Reserved = false
	r.Snapshot = r.Snapshot.Unpushed()
	if err := o.Store.Save(r); err != nil {
		return err
	}
	o.warnOfRepository(pod)
	return lifecycle.ErrStartOver
}

func (o *Owner) warnOfRepository(pod spec.Pod) {
	r := o.Store.Record()
	o.Events.Warning(pod, "NameShared", "the VM name %s is another namespace's in the registry, so this VM's snapshots go to %s, where cocoon-operator does not look for them",
		r.Name, o.Store.Remote.Reference(r.Repository()))
}

// SettleConflict is for a push that was refused, because the tag holds a snapshot that the VM does
// not descend from. It returns lifecycle.ErrStartOver if another push can succeed.
func (o *Owner) SettleConflict(ctx context.Context, in spec.Intent, conflict error) error {
	tag := LookUpTag(ctx, o.Remote(in), o.Store.Record().Repository())
	switch {
	case tag.Unanswered():
		return tag.Failure()
	case tag.Absent():
		return lifecycle.ErrStartOver
	case !tag.Readable():
		return lifecycle.Because(lifecycle.SnapshotConflict, fmt.Errorf("%w; two VMs have this name, and deleting the tag gives up the other", conflict))
	}
	// The Lease is read after the tag, so the tag cannot hold a newer snapshot than the Lease.
	if _, err := o.Sync(ctx, in); err != nil {
		return err
	}
	if !o.status.Standing.HasNewest() {
		return lifecycle.ErrStartOver
	}
	r := o.Store.Record()
	same, err := tag.SameNamespace(ctx, o.Cluster, r)
	if err != nil {
		return err
	}
	if !same {
		return o.yieldRepository(in.Pod)
	}
	r.Parent = tag.ID
	if err := o.Store.Save(r); err != nil {
		return err
	}
	if tag.ID != r.Snapshot.ID {
		o.warnOfOverruledTag(in.Pod, tag)
	}
	return lifecycle.ErrStartOver
}

// FindSnapshot looks for the record's snapshot under the tag, and then by the digest with which it was last known to be
// pushed. The tag comes first, because a push that has repaired a damaged one moves the tag before the Lease hears of it.
func (o *Owner) FindSnapshot(ctx context.Context, in spec.Intent, e Entry) Tag {
	r := o.Store.Record()
	repository, digest := r.Repository(), r.Snapshot.Digest
	if e.Snapshot == r.Snapshot.ID {
		repository, digest = cmp.Or(e.Repository, repository), cmp.Or(e.Digest, digest)
	}
	found := LookUpTag(ctx, o.Remote(in), repository)
	tagged := found.ID == r.Snapshot.ID
	if settled := found.Unanswered() || tagged && found.Readable(); !settled && digest != "" && !o.Store.Files().Disowned {
		if named := lookUp(ctx, o.Remote(in), repository, digest); !tagged || !named.Absent() {
			found = named
		}
	}
	if found.Readable() && found.ID != r.Snapshot.ID {
		found.Err = errNoTag
	}
	return found
}

// Unpin removes the tag of the VM's lazy pull, if it has one.
func (o *Owner) Unpin(ctx context.Context, in spec.Intent) error {
	pin := o.Store.Record().Pin
	if pin == (state.Pin{}) || o.Store.Remote == nil {
		return nil
	}
	return o.Remote(in).Unpin(ctx, pin.Repository, pin.Tag, pin.Snapshot)
}

// removeTag is for the holder of a name whose state is discarded.
func (o *Owner) removeTag(ctx context.Context, in spec.Intent, r state.Record) error {
	tag := LookUpTag(ctx, o.Remote(in), r.Repository())
	switch {
	case tag.Absent():
		return nil
	case tag.Unanswered():
		return tag.Err
	}
	lineage, err := tag.Replacing(ctx, o.Cluster, r)
	if err != nil {
		return err
	}
	return o.Remote(in).Retire(ctx, r.Repository(), lineage)
}

// removeLateTag undoes a push that was under way while the name's state was discarded.
// Otherwise the tag would pass for saved state once the entry is gone.
func (o *Owner) removeLateTag(ctx context.Context, in spec.Intent, e Entry) error {
	r := o.Store.Record()
	if !e.Discarded || r.Snapshot.ID == "" || o.Store.Remote == nil {
		return nil
	}
	return lifecycle.Because(lifecycle.Registry, o.Remote(in).Retire(ctx, r.Repository(), snapshot.Lineage{Parent: r.Snapshot.ID}))
}

// CheckTagAfterWake warns the pod if someone had pointed the tag at another snapshot, since a
// wake from the node's copy never looks at the tag. Any goroutine may call it.
func (o *Owner) CheckTagAfterWake(ctx context.Context, remote *snapshot.Remote, r state.Record) {
	digest, err := remote.TagDigest(ctx, r.Repository())
	if err != nil || digest == r.Snapshot.Digest {
		return
	}
	if tag := LookUpTag(ctx, remote, r.Repository()); tag.Readable() && tag.ID != r.Snapshot.ID {
		o.warnOfOverruledTag(r.Pod, tag)
	}
}

func (o *Owner) warnOfOverruledTag(pod spec.Pod, tag Tag) {
	o.Events.Warning(pod, "TagOverruled", "%s %s; the VM goes on from its newest state, which the cluster remembers", o.Store.Remote.Reference(tag.Repository), tag.Describe())
}

// UntagForOperator removes the tag of a woken VM in a registry that cannot delete by tag. After a
// wake, cocoon-operator deletes the tag and waits until that has worked. Any goroutine may call it.
func (o *Owner) UntagForOperator(ctx context.Context, remote *snapshot.Remote, r state.Record) {
	if can, err := remote.DeletesByTag(ctx, r.Repository()); can || err != nil {
		return
	}
	o.Events.Warning(r.Pod, "RegistryKeepsTags",
		"the registry does not delete by tag, which cocoon-operator needs; the node removes the tag, which lets a migration finish, but a released set stays Waking")
	_ = remote.Retire(ctx, r.Repository(), r.Lineage()) // The warning is right whether or not this works.
}
