// Package ownership makes sure that only one node runs a VM, and only from its newest state.
//
// Each VM name has a Lease in the API server, which has the compare-and-swap that registries lack.
// The Lease names the pod before that pod inherits anything, and says that a snapshot is outdated
// before a guest runs past it. It lasts for as long as the name has state.
package ownership

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// ErrDiscarded is why a pod whose saved state has been discarded cannot run.
var ErrDiscarded = lifecycle.Because(lifecycle.StateLost,
	errors.New("someone has discarded the VM's saved state, with torpor snapshot rm; replace the pod to start blank"))

// errForgotten means that neither the cluster nor the registry knows a kept VM whose Lease listed no copies.
var errForgotten = errors.New("the VM has since run elsewhere and been deleted, as far as anyone knows")

// Verdict is a finding that the VM's worker must act on, with a step of its own.
type Verdict int

const (
	// NoVerdict means that there is nothing to act on.
	NoVerdict Verdict = iota
	// NameTaken means that a VM with no state has lost its name to one that has.
	NameTaken
	// NameLost means that the name has gone on without the state of this stopped VM.
	NameLost
	// DiscardedElsewhere means that someone has discarded the state of this stopped VM, which has no pod, or that its lifetime is over.
	DiscardedElsewhere
)

// Status is what is known of a VM's entry, as of the last write. The zero value knows nothing.
type Status struct {
	Standing lifecycle.Standing
	Verdict  Verdict
	// pod, snapshot and digest are what the record had when the entry was last brought up to date.
	pod              spec.Pod
	snapshot, digest string
	// exclusive is true if the entry says that only this node has the newest state.
	exclusive bool
}

// Announced reports whether the Lease is known to need no news of the record's pushed snapshot.
func (s Status) Announced(r state.Record) bool {
	return r.Aside || !s.exclusive && s.pod == r.Pod && s.snapshot == r.Snapshot.ID && s.digest == r.Snapshot.Digest
}

// MayRun reports whether the Lease is known to let the VM's guest run.
func (s Status) MayRun(r state.Record) bool { return r.Aside || s.exclusive && s.pod == r.Pod }

// Owner keeps the Lease of one VM name in step with the record of that name's worker. Only that
// worker's goroutine uses it. A method that reaches a Verdict returns lifecycle.ErrStartOver.
type Owner struct {
	Name spec.Name
	// Node is this node's name in Leases.
	Node    string
	Cluster Cluster
	Store   *state.Store
	// Remote returns the registry with a pod's credentials, or nil if the node has none.
	Remote func(spec.Intent) *snapshot.Remote
	// HypervisorGone reports whether it is proven that the VM has no hypervisor.
	HypervisorGone func() bool
	Events         *events.Recorder
	Log            *slog.Logger

	status Status
	// claimant is the name of the pod for which a claim brings a kept VM's entry up to date, while it does.
	claimant string
}

// Status returns what is known of the VM's entry.
func (o *Owner) Status() Status { return o.status }

// Replace is for a worker that has switched to another VM, or to none.
func (o *Owner) Replace(status Status) { o.status = status }

func (o *Owner) conclude(verdict Verdict) error {
	o.status.Verdict = verdict
	return lifecycle.ErrStartOver
}

func (o *Owner) stopped() bool { return o.HypervisorGone() && !o.Store.Record().Asleep() }

// readLease returns the name's Lease, with a namespace UID in every entry.
func (o *Owner) readLease(ctx context.Context, r state.Record) (Lease, error) {
	lease, err := o.Cluster.ReadLease(ctx, o.Name.Namespace, cmp.Or(r.Name, o.Name.VM))
	if err != nil || lease.Created.IsZero() {
		return lease, clusterError(err)
	}
	// A Lease of version 1 has no namespace UID.
	namespace, err := o.Cluster.Namespace(ctx, o.Name.Namespace)
	lease.Entries = slices.Clone(lease.Entries)
	for n, e := range lease.Entries {
		uid := namespace.OwnerOf(e.NamespaceUID, lease.Created)
		if e.Machine == r.ID {
			uid = cmp.Or(r.Machine.NamespaceUID, uid)
		}
		lease.Entries[n].NamespaceUID = uid
	}
	return lease, clusterError(err)
}

// readSlot returns the VM's entry, and its record with a namespace UID.
func (o *Owner) readSlot(ctx context.Context, in spec.Intent) (Slot, state.Record, error) {
	r := o.Store.Record()
	if r.Machine.NamespaceUID == "" {
		uid, err := o.findNamespaceUID(ctx, in)
		if err != nil {
			return Slot{}, r, err
		}
		r.Machine.NamespaceUID = uid
	}
	lease, err := o.readLease(ctx, r)
	lease.WrittenFor = cmp.Or(o.claimant, in.Pod.Name)
	return lease.slotOf(r), r, err
}

// findNamespaceUID is for a record that has none. It goes by a time at which the VM's namespace existed.
func (o *Owner) findNamespaceUID(ctx context.Context, in spec.Intent) (string, error) {
	r := o.Store.Record()
	local, _, _ := o.Store.Dir().OpenSnapshot(r) // Without a local snapshot, its time is zero.
	seen := cmp.Or(r.Machine.NamespaceSeen, local.Created)
	if in.Pod == r.Pod && in.Spec.Created.After(seen) {
		seen = in.Spec.Created
	}
	// A VM that has never run on this node can go only by what it was inherited from.
	if seen.IsZero() {
		lease, err := o.readLease(ctx, r)
		s := lease.find(func(e Entry) bool { return e.Pod == r.Pod || e.Snapshot != "" && e.Snapshot == r.Snapshot.ID })
		if err != nil || s.Exists() {
			return s.NamespaceUID, err
		}
		tag := LookUpTag(ctx, o.Remote(in), r.Repository())
		if tag.Unanswered() {
			return "", tag.Failure()
		}
		seen = tag.Machine.NamespaceSeen
	}
	namespace, err := o.Cluster.Namespace(ctx, o.Name.Namespace)
	return namespace.OwnerOf("", seen), clusterError(err)
}

// Sync makes the Lease and a VM that has state agree, and returns the VM's entry.
func (o *Owner) Sync(ctx context.Context, in spec.Intent) (Slot, error) {
	return o.sync(ctx, in, false)
}

// sync is Sync. If resuming is true, it also records that a guest is about to run past its snapshot.
func (o *Owner) sync(ctx context.Context, in spec.Intent, resuming bool) (Slot, error) {
	if o.Store.Record().Aside {
		return Slot{}, nil
	}
	if err := o.followLifetime(ctx, in); err != nil {
		return Slot{}, err
	}
	stored := o.Store.Record()
	s, r, err := o.readSlot(ctx, in)
	if err != nil {
		return s, err
	}
	if s.Held() && s.Machine == r.ID && r.Saves < s.Saves {
		return s, o.yieldToNewer(ctx, s)
	}
	next, err := o.entryOrTag(ctx, in, s, r)
	if errors.Is(err, errForgotten) {
		return s, o.conclude(NameLost)
	}
	if err != nil {
		return s, err
	}
	r.Machine.NamespaceUID = cmp.Or(next.NamespaceUID, r.Machine.NamespaceUID)
	standing, err := o.standingAfterTaking(ctx, in, r, next)
	if err != nil {
		return s, err
	}
	next = o.placeIn(next, in, r, standing)
	if standing.HasNewest() {
		r, next = o.agreeOnSnapshot(ctx, in, r, next, resuming && standing == lifecycle.Holder)
	}
	// A node that has not been upgraded refuses a Lease of version 2, so a node that only keeps a copy leaves version 1 as it is.
	if !s.lease.Created.IsZero() && in.Want.Leaving() && next.Machine == s.Machine && next.Snapshot == s.Snapshot {
		r, next = stored, s.Entry
	}

	// The write may take effect even if its answer is lost.
	o.status = Status{}
	s, err = s.write(ctx, o.Cluster, next)
	if err != nil {
		return s, err
	}
	if r.Machine.NamespaceUID != stored.Machine.NamespaceUID || r.Snapshot != stored.Snapshot {
		o.Store.Note(r)
	}
	o.status = Status{
		Standing: standing, pod: r.Pod, snapshot: r.Snapshot.ID, digest: r.Snapshot.Digest,
		exclusive: standing == lifecycle.Holder && next.Snapshot == "",
	}
	return s, o.judge(ctx, in, next)
}

// judge reaches a verdict on a stopped VM whose state is superseded or discarded.
func (o *Owner) judge(ctx context.Context, in spec.Intent, e Entry) error {
	switch {
	case !o.stopped():
		return nil
	case o.status.Standing == lifecycle.Superseded:
		if err := o.removeLateTag(ctx, in, e); err != nil {
			return err
		}
		return o.conclude(NameLost)
	case o.status.Standing == lifecycle.GivenUp && in.Want.Leaving():
		o.Log.Info("a kept VM has been discarded elsewhere", "vm", o.Name.VM)
		return o.conclude(DiscardedElsewhere)
	default:
		return nil
	}
}

// placeIn returns the entry with the VM as its holder or among its copies, as its standing has it.
func (o *Owner) placeIn(e Entry, in spec.Intent, r state.Record, standing lifecycle.Standing) Entry {
	switch standing {
	case lifecycle.Holder:
		// A leaving pod does not speak for one that has claimed the name since.
		if in.Want.Leaving() && e.Held() && e.Machine == r.ID && e.Pod != r.Pod {
			return e
		}
		e = e.heldBy(o.Node, r)
		e.Pulling = ""
		if r.Pin.Tag == state.WakeTag && snapshot.IsPartial(o.Store.Dir().Data()) {
			e.Pulling = r.Pin.Snapshot
		}
		return e
	case lifecycle.Spare, lifecycle.Ancestor:
		return e.withCopy(NodeCopy{Node: o.Node, Machine: r.ID, Snapshot: r.Snapshot.ID})
	default:
		return e
	}
}

// yieldToNewer gives up the name of a VM whose files are older than what it has told the
// cluster, as after the node's disk was restored from a backup.
func (o *Owner) yieldToNewer(ctx context.Context, s Slot) error {
	if !o.stopped() {
		return lifecycle.Because(lifecycle.StateElsewhere, errors.New("the VM's record is older than the cluster's, and its guest runs"))
	}
	next := s.withCopy(NodeCopy{Node: o.Node, Machine: s.Machine})
	next.Released = true
	if _, err := s.write(ctx, o.Cluster, next); err != nil {
		return err
	}
	return o.conclude(NameLost)
}

// standingAfterTaking returns the VM's standing, which is Holder if it may take the name now.
func (o *Owner) standingAfterTaking(ctx context.Context, in spec.Intent, r state.Record, e Entry) (lifecycle.Standing, error) {
	standing := e.StandingOf(r)
	switch {
	case standing == lifecycle.Unrecorded:
		return lifecycle.Holder, nil
	case standing != lifecycle.Spare || in.Want.Leaving():
		return standing, nil
	}
	if taken, err := o.claimedByOther(ctx, in.Pod, e); err != nil || taken {
		return lifecycle.Spare, err
	}
	return lifecycle.Holder, nil
}

// claimedByOther reports whether the name belongs to another pod, which is not being deleted.
func (o *Owner) claimedByOther(ctx context.Context, pod spec.Pod, e Entry) (bool, error) {
	// A volume is anyone's once it is in the registry, even if the pod that last had it is only hibernated.
	if e.Pod.UID == "" || e.Pod.UID == pod.UID || o.Name.IsVolume() && e.Snapshot != "" {
		return false, nil
	}
	exists, err := o.Cluster.PodExists(ctx, e.Pod)
	return exists, clusterError(err)
}

// agreeOnSnapshot makes the entry and the record of a VM that has the newest state name the same snapshot.
func (o *Owner) agreeOnSnapshot(ctx context.Context, in spec.Intent, r state.Record, e Entry, resuming bool) (state.Record, Entry) {
	known := r.Hibernated() && e.Snapshot == r.Snapshot.ID
	switch {
	case resuming:
		return r, e.at("", "")
	case known && o.Store.Files().Err != nil && e.Digest != "" && !o.knowsLaterPush(ctx, in, r, e):
		// Another node that has the files may have pushed them again, so the record follows the entry.
		if o.Store.Pushed() {
			r.SetRepository(cmp.Or(e.Repository, r.Repository()))
			r.Snapshot.Reference = o.Store.Remote.Reference(r.Repository())
			r.Snapshot.Digest = e.Digest
		}
		return r, e
	case r.Hibernated() && o.Store.Pushed():
		if !known || !o.status.Announced(o.Store.Record()) {
			e.Repository = r.Repository()
			e = e.at(r.Snapshot.ID, r.Snapshot.Digest)
		}
		if e.Machine == r.ID {
			e.Saves = r.Saves
		}
		return r, e
	case known:
		// The cluster goes on remembering a snapshot that is to be pushed again.
		return r, e
	default:
		return r, e.at("", "")
	}
}

// knowsLaterPush reports whether the record has another push of its snapshot than the entry, and the tag names that one.
// If the registry does not answer, the next check of the tag finds the push again.
func (o *Owner) knowsLaterPush(ctx context.Context, in spec.Intent, r state.Record, e Entry) bool {
	if !o.Store.Pushed() || e.Digest == r.Snapshot.Digest || cmp.Or(e.Repository, r.Repository()) != r.Repository() {
		return false
	}
	digest, err := o.Remote(in).TagDigest(ctx, r.Repository())
	return err == nil && digest == r.Snapshot.Digest
}

// entryOrTag returns the slot's entry. If that is missing and the tag has state that the VM does
// not descend from, it returns an entry made from the tag. Otherwise it returns the zero Entry.
func (o *Owner) entryOrTag(ctx context.Context, in spec.Intent, s Slot, r state.Record) (Entry, error) {
	if s.Exists() || o.Store.Remote == nil {
		return s.Entry, nil
	}
	tag := LookUpTag(ctx, o.Remote(in), r.Repository())
	earlierRun := tag.Machine.MAC == r.Machine.MAC && tag.Created.Before(r.Launched)
	switch {
	case tag.Absent() && o.Store.Record().Machine.NamespaceUID == "" && r.Hibernated() && o.Store.Pushed() && in.Want.Leaving():
		return Entry{}, errForgotten
	case tag.Unanswered():
		return Entry{}, tag.Failure()
	case !tag.Readable(), tag.ID == r.Snapshot.ID, r.RanPast(tag.Snapshot), earlierRun:
		return Entry{}, nil
	}
	if same, err := tag.SameNamespace(ctx, o.Cluster, r); err != nil || !same {
		return Entry{}, err
	}
	return tag.entry(r.Machine.NamespaceUID, o.Node), nil
}

// AskForRecheck has the nodes that have a copy of the newest snapshot compare it with the registry's.
func (o *Owner) AskForRecheck(ctx context.Context, s Slot) {
	if s.Snapshot != "" && s.NodeWithNewest(o.Node) != "" || s.Pulling != "" && len(s.Copies) > 0 {
		next := s.Entry
		next.Recheck = true
		_, _ = s.write(ctx, o.Cluster, next) // The caller fails, and asks again at its next attempt.
	}
}

// AcceptRecheck withdraws another node's request for a recheck, which this node is about to make.
func (o *Owner) AcceptRecheck(ctx context.Context, s Slot) error {
	next := s.Entry
	next.Recheck = false
	_, err := s.write(ctx, o.Cluster, next)
	return err
}
