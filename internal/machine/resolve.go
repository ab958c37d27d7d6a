package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// resolver works out which state a pod continues.
type resolver struct {
	w  *worker
	in Intent
	// namespace is the pod's, and controller its top-level one.
	namespace  Namespace
	controller string

	// slot is the entry as it was read, and entry what it is to be before the pod takes it.
	slot  slot
	entry Entry
	// machine is the result.
	machine record

	// earlier is the UID of an earlier namespace of the same name that has state under the VM name.
	earlier  string
	handOver HandOver
	// givenUp is true if the pod's annotation has it go on without the newest state.
	givenUp bool
	// overruledTag is set if the tag does not name the snapshot that the pod gets from the registry.
	overruledTag *tag
}

func (w *worker) newResolver(ctx context.Context, in Intent) (*resolver, error) {
	s := &resolver{w: w, in: in, machine: newRecord(in)}
	var err error
	if s.namespace, err = w.Cluster.Namespace(ctx, w.namespace); err != nil {
		return nil, because(lifecycle.Cluster, err)
	}
	if s.namespace.UID == "" || in.Spec.Created.Before(s.namespace.Created) {
		return nil, because(lifecycle.Cluster, fmt.Errorf("the pod's namespace %s has been deleted", w.namespace))
	}
	if s.controller, err = w.Cluster.TopController(ctx, w.namespace, in.Spec.Controller); err != nil {
		return nil, because(lifecycle.Cluster, err)
	}

	// The machine that the node has kept gets its entry first, if that is missing.
	var lease Lease
	if w.record.used() {
		var kept slot
		kept, err = w.syncLease(ctx, Intent{Pod: w.record.Pod, Want: lifecycle.Keep})
		lease = kept.lease
	} else {
		lease, err = w.readLease(ctx, record{})
	}
	s.slot = lease.find(func(e Entry) bool { return e.NamespaceUID == s.namespace.UID })
	s.entry = s.slot.Entry
	return s, err
}

// resolve sets the machine, or says what the pod waits for.
func (s *resolver) resolve(ctx context.Context) error {
	if err := s.discardDeletedSets(ctx); err != nil {
		return err
	}
	if err := s.findEarlierEntry(ctx); err != nil {
		return err
	}
	if s.entry.hasState() {
		if found, err := s.findOnNode(ctx); found || err != nil {
			return err
		}
	}
	tags := s.lookUpTags(ctx)
	own, err := s.ownTag(ctx, tags)
	switch {
	case err != nil && s.entry.Snapshot == "":
		return err
	case s.entry.hasState():
		return s.findInRegistry(ctx, own, err)
	case own.err == nil && (!s.entry.Discarded || s.in.Spec.Loss == RestoreOlder || s.ownerOf(own) != s.namespace.UID):
		// The cluster has no record of the snapshot, as after it was rebuilt, or after someone copied the snapshot here.
		copies := s.entry.Copies
		s.entry = own.entry(s.namespace.UID, s.w.Node)
		if s.entry.Copies = copies; s.ownerOf(own) != s.namespace.UID {
			s.entry.HandedFrom = s.ownerOf(own)
		}
		s.inherit(own)
	default:
		s.startBlank(own, tags)
	}
	return nil
}

// discardDeletedSets applies cocoon-operator's way to discard a VM, and returns errLookAgain if it has.
func (s *resolver) discardDeletedSets(ctx context.Context) error {
	for n, e := range s.slot.lease.Entries {
		if e.Owner == s.in.Spec.Owner || s.in.Spec.MustRestore && e.NamespaceUID == s.namespace.UID {
			continue
		}
		// An entry of version 1 does not name its controller.
		e.Controller = cmp.Or(e.Controller, s.controller)
		if err := s.w.discardIfSetDeleted(ctx, s.w.remoteIfAny(s.in), slot{e, s.slot.lease, n}); err != nil {
			return err
		}
	}
	return nil
}

// findEarlierEntry makes that of an earlier namespace the pod's, if its own has no state and an administrator allows that.
func (s *resolver) findEarlierEntry(ctx context.Context) error {
	latest := s.slot.lease.find(Entry.hasState)
	if s.entry.hasState() || !latest.exists() {
		return nil
	}
	if err := s.noteEarlier(ctx, latest.NamespaceUID); err != nil {
		return err
	}
	if handed := s.slot.lease.find(func(e Entry) bool { return e.hasState() && s.handOver.covers(e.NamespaceUID) }); handed.exists() {
		s.slot, s.entry = handed, handed.Entry
		s.entry.HandedFrom = handed.NamespaceUID
	}
	return nil
}

func (s *resolver) noteEarlier(ctx context.Context, uid string) (err error) {
	if s.earlier == "" {
		s.earlier = uid
		s.handOver, err = s.w.Cluster.HandOver(ctx, s.namespace)
	}
	return because(lifecycle.Cluster, err)
}

func (s *resolver) aboutEarlierState() string {
	return fmt.Sprintf("the saved state of the VM %s belongs to an earlier namespace named %s (UID %.64s), and stays as it is; a cluster administrator can hand it over with `%s`",
		s.w.name, s.namespace.Name, s.earlier, s.handOver.Command)
}

// findOnNode sets the machine if this node has the entry's newest state.
func (s *resolver) findOnNode(ctx context.Context) (found bool, err error) {
	w, e := s.w, s.entry
	// The pod of the machine that the node has kept is known to be going.
	if e.Pod != w.record.Pod {
		if taken, err := w.claimedByOther(ctx, s.in, e); err != nil {
			return false, err
		} else if taken {
			return false, w.nameInUse(e)
		}
	}
	kept := w.record
	if kept.used() && e.Mentions(kept.ID) && e.standingOf(kept).hasNewest() {
		// A snapshot that could not be read may still be whole, and one that was pushed can be pulled.
		if found = kept.Stage != lifecycle.Saved || w.localErr == nil || unsure(w.localErr) || w.pushed() && s.in.Spec.Loss == AwaitState; found {
			s.machine = kept
		}
		return found, nil
	}
	if e.held() && e.Node == w.Node {
		if err := w.loadRepaired(e.Machine); err != nil {
			return false, err
		}
	}
	return false, w.recall(e)
}

// lookUpTags asks about the entry's repository, or else about all that the VM may have.
func (s *resolver) lookUpTags(ctx context.Context) []tag {
	repositories := s.w.repositories(cmp.Or(s.entry.HandedFrom, s.namespace.UID))
	if s.entry.Repository != "" {
		repositories = []string{s.entry.Repository}
	}
	tags := make([]tag, len(repositories))
	var looking sync.WaitGroup
	for n, repository := range repositories {
		looking.Go(func() { tags[n] = s.w.lookUpTag(ctx, s.in, repository) })
	}
	looking.Wait()
	return tags
}

// ownerOf returns the UID of the namespace of the pod's name that owns a tag, if one does.
func (s *resolver) ownerOf(t tag) string {
	if t.err != nil || t.machine.Namespace != s.namespace.Name {
		return ""
	}
	// The entry knows better than the time of a snapshot that has no UID.
	if named := s.slot.lease.find(func(e Entry) bool { return e.hasState() && (e.Snapshot == t.ID || e.MAC == t.machine.MAC) }); named.exists() {
		return named.NamespaceUID
	}
	return s.namespace.ownerOf(t.machine.NamespaceUID, t.machine.NamespaceSeen)
}

// ownTag returns the one that the pod's namespace owns or has been handed, or else one that is absent.
func (s *resolver) ownTag(ctx context.Context, tags []tag) (tag, error) {
	none := tag{repository: s.entry.Repository, err: errNoTag}
	for _, t := range slices.Backward(tags) {
		switch owner := s.ownerOf(t); {
		case t.err != nil && !t.absent():
			return t, t.failure()
		case owner == "":
		case owner == s.namespace.UID, owner == s.entry.HandedFrom:
			return t, nil
		}
	}
	if s.entry.hasState() {
		return none, nil
	}
	for _, t := range slices.Backward(tags) {
		owner := s.ownerOf(t)
		if owner == "" || s.slot.lease.find(func(e Entry) bool { return e.NamespaceUID == owner || e.reserves(t.repository) }).exists() {
			continue // The entry speaks for it.
		}
		if err := s.noteEarlier(ctx, owner); err != nil || s.handOver.covers(owner) {
			return t, err
		}
	}
	if from := s.handOver.From; from != "" {
		if t := s.w.lookUpTag(ctx, s.in, s.w.repositories(from)[len(tags)-1]); t.unanswered() {
			return t, t.failure()
		} else if s.ownerOf(t) == from {
			return t, nil
		}
	}
	return none, nil
}

// findInRegistry is for an entry whose state this node does not have. tagErr is why the tag could not be used.
func (s *resolver) findInRegistry(ctx context.Context, own tag, tagErr error) error {
	w, e, loss := s.w, s.entry, s.in.Spec.Loss
	if own.unanswered() {
		return tagErr
	}
	if own.err == nil && own.ID == e.Snapshot {
		if whole, err := s.worthInheriting(ctx, own); whole || err != nil {
			s.inherit(own)
			return err
		}
	} else if own.err == nil && loss == RestoreOlder {
		s.entry, s.givenUp = e.overruled(own.ID, own.Digest), true
		s.inherit(own)
		return nil
	}
	if e.Digest != "" {
		// A tag that is newer than the Lease suggests that the cluster has gone back in time instead.
		newest := w.lookUp(ctx, s.in, e.Repository, e.Digest)
		if newest.unanswered() {
			return newest.failure()
		} else if newest.err == nil && newest.ID == e.Snapshot && (own.absent() || own.err == nil && own.Created.Before(newest.Created)) {
			if whole, err := s.worthInheriting(ctx, newest); whole || err != nil {
				s.overruledTag = &own
				s.inherit(newest)
				return err
			}
		}
	}
	if loss == DeclareLost && (tagErr == nil || own.ID != "") {
		s.entry, s.givenUp = e.overruled("", ""), true
		s.startBlank(own, nil)
		return nil
	}
	w.askForRecheck(ctx, s.slot)
	return cmp.Or(tagErr, s.outOfReach(own.Created))
}

// worthInheriting reads the whole snapshot for a pod that would rather start blank than wait for a damaged one.
func (s *resolver) worthInheriting(ctx context.Context, t tag) (bool, error) {
	if s.in.Spec.Loss != DeclareLost {
		return true, nil
	}
	err := s.w.remote(s.in, nil).Verify(ctx, t.repository, t.Stored)
	if errors.Is(err, snapshot.ErrDamaged) {
		return false, nil
	}
	return true, because(lifecycle.Registry, err)
}

// inherit makes the machine the given snapshot.
func (s *resolver) inherit(t tag) {
	r := &s.machine
	r.Stage, r.Machine, r.Parent, r.Reserved = lifecycle.Saved, t.machine, t.ID, true
	r.Machine.Template = false
	r.setRepository(t.repository)
	r.Snapshot = s.w.savedAs(*r, t.Stored)
	s.entry.Repository = t.repository
	s.entry = s.entry.at(t.ID, t.Digest)
}

// startBlank gives a blank machine its repository: that of the namespace's outdated tag, or else the first that is free.
func (s *resolver) startBlank(own tag, tags []tag) {
	r := &s.machine
	if own.repository != "" {
		r.setRepository(own.repository)
		r.Parent = own.ID
		return
	}
	for n, repository := range s.w.repositories(s.namespace.UID) {
		r.setRepository(repository)
		recorded := s.slot.lease.find(func(e Entry) bool { return e.reserves(repository) }).exists()
		if !recorded && (n >= len(tags) || tags[n].absent()) && (n > 0 || s.w.entitled()) {
			return
		}
	}
}

// outOfReach is for a pod whose VM's newest state is neither here nor in the registry.
func (s *resolver) outOfReach(older time.Time) error {
	w, e := s.w, s.entry
	where := "is lost"
	switch node := e.nodeWithNewest(w.Node); {
	case node != "":
		where = fmt.Sprintf("is on the node %.253s, and not in the registry", node)
	case e.held() && e.Machine == w.record.ID:
		where = fmt.Sprintf("is on this node, and cannot be used (%v)", w.localErr)
	case e.held():
		where = w.aboutMissingRecord(e.Machine)
	case e.Snapshot != "":
		where = "was only in the registry, which no longer has it"
	}
	if s.in.Spec.Loss == RestoreOlder {
		return because(lifecycle.StateElsewhere, fmt.Errorf(
			"the newest state of the VM %s %s, and there is no older snapshot; the pod waits, unless %s is removed and it is annotated %s=true to start blank",
			w.name, where, RestoreOlderAnnotation, DeclareLostAnnotation))
	}
	fallback := "an older snapshot, of which there is none now"
	if !older.IsZero() {
		fallback = "the older snapshot of " + older.UTC().Format(time.RFC3339)
	}
	return because(lifecycle.StateElsewhere, fmt.Errorf(
		"the newest state of the VM %s %s; the pod waits for it, unless it is annotated %s=true to start from %s, or %s=true to start blank",
		w.name, where, RestoreOlderAnnotation, fallback, DeclareLostAnnotation))
}
