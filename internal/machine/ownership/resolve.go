package ownership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// resolve sets the claim's record, or says what the pod waits for. It looks on this node first, and then in the registry.
func (c *Claim) resolve(ctx context.Context) error {
	if err := c.discardDeletedSets(ctx); err != nil {
		return err
	}
	if err := c.discardOutlived(ctx); err != nil {
		return err
	}
	if err := c.findEarlierEntry(ctx); err != nil {
		return err
	}
	if c.entry.hasState() {
		if found, err := c.findOnNode(ctx); found || err != nil {
			return err
		}
	}
	tags := c.lookUpTags(ctx)
	own, err := c.ownTag(ctx, tags)
	switch {
	case err != nil && c.entry.Snapshot == "":
		return err
	case c.entry.hasState():
		return c.findInRegistry(ctx, own, err)
	case own.Readable() && (!c.entry.Discarded || c.in.Spec.Loss == spec.RestoreOlder || c.ownerOf(own) != c.namespace.UID):
		if over, err := c.outlived(ctx, own.Machine.Lifetime); err != nil || !over {
			c.adoptUnrecorded(own)
			return err
		}
	}
	c.startBlank(own, tags)
	return nil
}

func (c *Claim) remote() *snapshot.Remote { return c.owner.Remote(c.in) }

// adoptUnrecorded continues a snapshot of which the cluster has no record, as after the cluster was
// rebuilt, or after someone copied the snapshot into the registry.
func (c *Claim) adoptUnrecorded(tag Tag) {
	copies := c.entry.Copies
	c.entry = tag.entry(c.namespace.UID, c.owner.Node)
	c.entry.Copies = copies
	if owner := c.ownerOf(tag); owner != c.namespace.UID {
		c.entry.HandedFrom = owner
	}
	c.inherit(tag)
}

// discardDeletedSets applies cocoon-operator's way to discard a VM to the entries of other controllers.
func (c *Claim) discardDeletedSets(ctx context.Context) error {
	for _, s := range c.slot.lease.Slots() {
		if s.Owner == c.in.Spec.Owner || c.in.Spec.MustRestore && s.NamespaceUID == c.namespace.UID {
			continue
		}
		// An entry of version 1 does not name its controller.
		s.Controller = cmp.Or(s.Controller, c.controller.Name)
		if err := s.DiscardIfSetDeleted(ctx, c.owner.Cluster, c.remote(), c.owner.Log); err != nil {
			return err
		}
	}
	return nil
}

// findEarlierEntry gives the pod the entry of an earlier namespace, if its own has no state and an administrator allows that.
func (c *Claim) findEarlierEntry(ctx context.Context) error {
	latest := c.slot.lease.find(Entry.hasState)
	if c.entry.hasState() || !latest.Exists() {
		return nil
	}
	if err := c.noteEarlier(ctx, latest.NamespaceUID); err != nil {
		return err
	}
	if handed := c.slot.lease.handed(c.handOver); handed.Exists() {
		c.slot, c.entry = handed, handed.Entry
		c.entry.HandedFrom = handed.NamespaceUID
	}
	return nil
}

// noteEarlier records the first earlier namespace that has state, and asks what has been handed over.
func (c *Claim) noteEarlier(ctx context.Context, uid string) (err error) {
	if c.earlier == "" {
		c.earlier = uid
		c.handOver, err = c.owner.Cluster.HandOver(ctx, c.namespace)
	}
	return clusterError(err)
}

func (c *Claim) describeEarlierState() string {
	return fmt.Sprintf("the saved state of the VM %s belongs to an earlier namespace named %s (UID %.64s), and stays as it is; a cluster administrator can hand it over with `%s`",
		c.owner.Name.VM, c.namespace.Name, c.earlier, c.handOver.Command)
}

// findOnNode sets the record if this node has the entry's newest state.
func (c *Claim) findOnNode(ctx context.Context) (found bool, err error) {
	o, kept := c.owner, c.owner.Store.Record()
	// The pod of the VM that the node has kept is already known to be leaving.
	if c.entry.Pod != kept.Pod {
		taken, err := o.claimedByOther(ctx, c.in.Pod, c.entry)
		if err != nil {
			return false, err
		}
		if taken {
			return false, o.nameInUse(c.entry)
		}
	}
	if !kept.Used() || !c.entry.HasNewestOn(kept) {
		return false, c.local.Recover(c.entry)
	}
	// A snapshot that could not be read may still be whole, and one that was pushed can be pulled.
	localErr := o.Store.Files().Err
	found = kept.Stage != lifecycle.Saved || localErr == nil || state.Unsure(localErr) || o.Store.Pushed() && c.in.Spec.Loss == spec.AwaitState
	if found {
		c.Record = kept
	}
	return found, nil
}

// lookUpTags asks about the entry's repository, or else about every repository that the VM may have.
func (c *Claim) lookUpTags(ctx context.Context) []Tag {
	repositories := c.owner.Name.Repositories(cmp.Or(c.entry.HandedFrom, c.namespace.UID))
	if c.entry.Repository != "" {
		repositories = []string{c.entry.Repository}
	}
	remote, tags := c.remote(), make([]Tag, len(repositories))
	var lookups sync.WaitGroup
	for n, repository := range repositories {
		lookups.Go(func() { tags[n] = LookUpTag(ctx, remote, repository) })
	}
	lookups.Wait()
	return tags
}

// ownerOf returns the UID of the namespace that owns a tag, if that has the same name as the pod's.
func (c *Claim) ownerOf(tag Tag) string {
	if !tag.Readable() || tag.Machine.Namespace != c.namespace.Name {
		return ""
	}
	// An entry is better evidence than the time of a snapshot that has no UID.
	named := c.slot.lease.find(func(e Entry) bool { return e.hasState() && (e.Snapshot == tag.ID || e.MAC == tag.Machine.MAC) })
	if named.Exists() {
		return named.NamespaceUID
	}
	return c.namespace.OwnerOf(tag.Machine.NamespaceUID, tag.Machine.NamespaceSeen)
}

// ownTag returns the tag that the pod's namespace owns or has been handed, or else an absent one.
func (c *Claim) ownTag(ctx context.Context, tags []Tag) (Tag, error) {
	none := Tag{Repository: c.entry.Repository, Err: errNoTag}
	for _, tag := range slices.Backward(tags) {
		// What cannot be read may be the namespace's own, unless the Lease has it as another's.
		others := c.slot.lease.find(func(e Entry) bool { return e.reserves(tag.Repository) }).Exists() && c.entry.Repository != tag.Repository
		if tag.Unanswered() || !tag.Readable() && !tag.Absent() && !others {
			return tag, tag.Failure()
		}
		if owner := c.ownerOf(tag); owner != "" && (owner == c.namespace.UID || owner == c.entry.HandedFrom) {
			return tag, nil
		}
	}
	if c.entry.hasState() {
		return none, nil
	}
	for _, tag := range slices.Backward(tags) {
		owner := c.ownerOf(tag)
		recorded := c.slot.lease.find(func(e Entry) bool { return e.NamespaceUID == owner || e.reserves(tag.Repository) }).Exists()
		if owner == "" || recorded {
			continue
		}
		if err := c.noteEarlier(ctx, owner); err != nil || c.handOver.Covers(owner) {
			return tag, err
		}
	}
	// A hand-over that names its namespace also leads to the repository that only that namespace could have.
	if from := c.handOver.From; from != "" {
		tag := LookUpTag(ctx, c.remote(), c.owner.Name.Repositories(from)[len(tags)-1])
		if tag.Unanswered() {
			return tag, tag.Failure()
		}
		if c.ownerOf(tag) == from {
			return tag, nil
		}
	}
	return none, nil
}

// findInRegistry is for an entry whose state this node does not have. TagErr says why the tag could not be used.
func (c *Claim) findInRegistry(ctx context.Context, own Tag, tagErr error) error {
	e, loss := c.entry, c.in.Spec.Loss
	switch {
	case own.Unanswered():
		return tagErr
	case own.Readable() && own.ID == e.Snapshot:
		if whole, err := c.worthInheriting(ctx, own); whole || err != nil {
			c.inherit(own)
			return err
		}
	case own.Readable() && loss == spec.RestoreOlder:
		c.entry, c.givenUp = e.overruled(own.ID, own.Digest), true
		c.inherit(own)
		return nil
	}
	if found, err := c.findByDigest(ctx, own); found || err != nil {
		return err
	}
	if found, err := c.recoverLost(ctx, own); found || err != nil {
		return err
	}
	if loss == spec.DeclareLost && (tagErr == nil || own.ID != "") {
		c.entry, c.givenUp = e.overruled("", ""), true
		c.startBlank(own, nil)
		return nil
	}
	c.owner.AskForRecheck(ctx, c.slot)
	return cmp.Or(tagErr, c.outOfReach(own.Created))
}

// findByDigest inherits the entry's snapshot if the registry still has it, although its tag is gone or has gone back in time.
func (c *Claim) findByDigest(ctx context.Context, own Tag) (found bool, err error) {
	if c.entry.Digest == "" {
		return false, nil
	}
	newest := lookUp(ctx, c.remote(), c.entry.Repository, c.entry.Digest)
	if newest.Unanswered() {
		return false, newest.Failure()
	}
	// A tag that is newer than the Lease suggests that it is the cluster that has gone back in time, unless
	// a former holder moved the tag after a pod had gone on without that holder's state.
	tagIsWrong := own.Absent() || own.Readable() && (own.Created.Before(newest.Created) || c.entry.hasOverruled(own.Writer))
	if !newest.Readable() || newest.ID != c.entry.Snapshot || !tagIsWrong {
		return false, nil
	}
	whole, err := c.worthInheriting(ctx, newest)
	if whole {
		c.inherit(newest)
	}
	if whole && !newest.Machine.Checkpoint {
		c.overruledTag = &own
	}
	return whole, err
}

// worthInheriting reads the whole snapshot for a pod that would rather start blank than wait for a damaged one.
func (c *Claim) worthInheriting(ctx context.Context, tag Tag) (bool, error) {
	if c.in.Spec.Loss != spec.DeclareLost {
		return true, nil
	}
	err := c.remote().Verify(ctx, tag.Repository, tag.Stored)
	if errors.Is(err, snapshot.ErrDamaged) {
		return false, nil
	}
	return true, lifecycle.Because(lifecycle.Registry, err)
}

// inherit makes the tag's snapshot the pod's VM.
func (c *Claim) inherit(tag Tag) {
	c.Record = state.InheritedRecord(c.in, tag.Machine, c.owner.Store.Remote, tag.Repository, tag.Stored)
	c.entry.Repository = tag.Repository
	c.entry = c.entry.at(tag.ID, tag.Digest)
}

// startBlank gives a blank VM its repository: that of the namespace's outdated tag, or else the first that is free.
func (c *Claim) startBlank(own Tag, tags []Tag) {
	if own.Repository != "" {
		c.Record.SetRepository(own.Repository)
		c.Record.Parent = own.ID
		return
	}
	for n, repository := range c.owner.Name.Repositories(c.namespace.UID) {
		c.Record.SetRepository(repository)
		reserved := c.slot.lease.find(func(e Entry) bool { return e.reserves(repository) }).Exists()
		untagged := n >= len(tags) || tags[n].Absent()
		if !reserved && untagged && (n > 0 || c.mayHavePlainName()) {
			return
		}
	}
}

// mayHavePlainName reports whether the VM may have the repository of its plain name, as far as this
// node knows. It may not take a name that cocoon-operator would give to a VM of another namespace.
func (c *Claim) mayHavePlainName() bool {
	name := c.owner.Name
	if strings.HasPrefix(name.VM, "vk-") && !strings.HasPrefix(name.VM, "vk-"+name.Namespace+"-") {
		return false
	}
	return !c.local.OtherNamespaceUses(name.VM)
}

// outOfReach is the error for a pod whose VM's newest state is neither here nor in the registry.
// Older is the time of the snapshot under the tag, if there is one.
func (c *Claim) outOfReach(older time.Time) error {
	if c.owner.Name.IsVolume() {
		return VolumeOutOfReach(c.whereIsNewest(), c.entry, older)
	}
	choices := fmt.Sprintf(", and there is no older snapshot; the pod waits, unless %s is removed and it is annotated %s=true to start blank",
		spec.RestoreOlderAnnotation, spec.DeclareLostAnnotation)
	if c.in.Spec.Loss != spec.RestoreOlder {
		fallback := "an older snapshot, of which there is none now"
		if !older.IsZero() {
			fallback = "the older snapshot of " + older.UTC().Format(time.RFC3339)
		}
		choices = fmt.Sprintf("; the pod waits for it, unless it is annotated %s=true to start from %s, or %s=true to start blank",
			spec.RestoreOlderAnnotation, fallback, spec.DeclareLostAnnotation)
	}
	if c.in.Spec.CheckpointEvery > 0 && c.entry.OnlyOnNode() && c.entry.Node != c.owner.Node {
		choices += "; it continues from its newest checkpoint, if it has one, once that node is tainted node.kubernetes.io/out-of-service"
	}
	return lifecycle.Because(lifecycle.StateElsewhere, fmt.Errorf("the newest state of the VM %s %s%s", c.owner.Name.VM, c.whereIsNewest(), choices))
}

func (c *Claim) whereIsNewest() string {
	o, e := c.owner, c.entry
	switch node := e.NodeWithNewest(o.Node); {
	case node != "":
		return fmt.Sprintf("is on the node %.253s, and not in the registry", node)
	case e.Held() && e.Machine == o.Store.Record().ID:
		return fmt.Sprintf("is on this node, and cannot be used (%v)", o.Store.Files().Err)
	case e.Held():
		return c.local.DescribeMissing(e.Machine)
	case e.Snapshot != "":
		return "was only in the registry, which no longer has it"
	default:
		return "is lost"
	}
}

// CheckCloneSource says why the VM may not be a copy of the given machine, which the error calls by the
// given name. Unless a machine is a published template, only its own namespace may copy it.
func (o *Owner) CheckCloneSource(ctx context.Context, from state.Machine, name string) error {
	switch {
	case from.Template, slices.Contains(from.TemplateFor, o.Name.Namespace):
		return nil
	case len(from.TemplateFor) > 0:
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("the template %s is not published for the namespace %s", name, o.Name.Namespace))
	case from.Namespace != o.Name.Namespace:
		return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf("%s is another namespace's VM, and not a published template", name))
	case from.NamespaceUID != "" && from.NamespaceUID == o.Store.Record().Machine.NamespaceUID:
		return nil
	}
	namespace, err := o.Cluster.Namespace(ctx, o.Name.Namespace)
	owner := namespace.OwnerOf(from.NamespaceUID, from.NamespaceSeen)
	if err != nil || owner == namespace.UID {
		return clusterError(err)
	}
	handOver, err := o.Cluster.HandOver(ctx, namespace)
	if err != nil || handOver.Covers(owner) {
		return clusterError(err)
	}
	return lifecycle.Because(lifecycle.InvalidPod, fmt.Errorf(
		"%s belongs to an earlier namespace named %s; a cluster administrator can hand it over with `%s`", name, o.Name.Namespace, handOver.Command))
}
