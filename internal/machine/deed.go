package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// Deed says where the newest state under a VM name is. It exists from a machine's
// first start until that machine leaves its node, and the zero one is none.
type Deed struct {
	// Node is empty if the state is lost, and the registry has an older snapshot.
	Node, Machine string
	// Pod is the last that the machine ran for, and Owner the UID of its controller.
	Pod   Pod
	Owner string
	// Snapshot is set while the registry has the newest state, under that ID.
	Snapshot string
	// Version tells one that was read from any that is written later.
	Version string
}

// Deeds is where all nodes keep them.
type Deeds interface {
	// Read returns the zero deed only if it is proven that there is none.
	Read(ctx context.Context, namespace, name string) (Deed, error)
	// Swap replaces one that is still as it was read, and fails otherwise.
	Swap(ctx context.Context, namespace, name string, old, next Deed) error
	// Occupied reports whether the pod exists and is not being deleted.
	Occupied(ctx context.Context, pod Pod) (bool, error)
}

// Loss is a pod's word on state that is out of reach.
type Loss int

const (
	// AwaitState has the pod wait for it.
	AwaitState Loss = iota
	// RestoreOlder has it start from the snapshot that the registry has.
	RestoreOlder
	// DeclareLost has it start blank.
	DeclareLost
)

// The annotations that a pod which waits is told of.
const (
	RestoreOlderAnnotation = "torpor.vm/restore-older-snapshot"
	DeclareLostAnnotation  = "torpor.vm/declare-state-lost"
)

// errSuperseded means that another machine has taken the name, so that this one's state is no longer its newest.
var errSuperseded = errors.New("another VM has taken the name")

func (d Deed) others(r record) bool { return d.Machine != "" && d.Machine != r.ID }

// deeded is false for a machine that has no claim to a name.
func (w *worker) deeded() bool { return w.Deeds != nil && !w.record.Aside }

func (w *worker) readDeed(ctx context.Context) (Deed, error) {
	if !w.deeded() {
		return Deed{}, nil
	}
	d, err := w.Deeds.Read(ctx, w.namespace, w.name)
	// Where the deeds were lost, a node that had kept an ancestor may have been the first to write one.
	if r := w.record; err == nil && d.others(r) && d.Snapshot == r.Parent && r.used() && r.Stage != lifecycle.Discarded && r.ranPast(snapshot.Snapshot{ID: d.Snapshot}) {
		if err = w.Deeds.Swap(ctx, w.namespace, w.name, d, w.ownDeed("")); err == nil {
			d, err = w.Deeds.Read(ctx, w.namespace, w.name)
		}
	}
	return d, because(lifecycle.Cluster, err)
}

func (w *worker) swapDeed(ctx context.Context, old, next Deed) error {
	if next.Version = old.Version; old == next {
		return nil
	}
	return because(lifecycle.Cluster, w.Deeds.Swap(ctx, w.namespace, w.name, old, next))
}

func (w *worker) ownDeed(snapshot string) Deed {
	return Deed{Node: w.Node, Machine: w.record.ID, Pod: w.record.Pod, Owner: w.record.Owner, Snapshot: snapshot}
}

// take must succeed before a guest runs past what other nodes know of. It returns
// false if the name has newer state than the machine, which then has a new record.
func (w *worker) take(ctx context.Context, in Intent) (taken bool, err error) {
	if !w.deeded() || w.held == w.ownDeed("") {
		return true, nil
	}
	d, err := w.readDeed(ctx)
	if err != nil {
		return false, err
	}
	if was := w.record; d.Machine != was.ID {
		r, err := w.resolve(ctx, was, in, d)
		switch {
		case errors.Is(err, errSuperseded):
			return false, w.moveAside()
		case err != nil:
			return false, err
		case r.Snapshot.ID != was.Snapshot.ID && r.Machine.admits(in) != nil:
			return false, because(lifecycle.NameInUse, r.Machine.admits(in))
		case r.Stage != was.Stage || r.Snapshot != was.Snapshot || r.Parent != was.Parent || r.Overruled != was.Overruled:
			return false, w.become(r, in)
		}
	}
	w.locked(func() { w.held = Deed{} }) // The answer may be lost.
	if err := w.swapDeed(ctx, d, w.ownDeed("")); err != nil {
		return false, err
	}
	w.locked(func() { w.held = w.ownDeed("") })
	return true, nil
}

// confirmDeed is for a guest that was taken back. It writes the deed if that is missing.
func (w *worker) confirmDeed(ctx context.Context, in Intent) {
	d, err := w.readDeed(ctx)
	if err == nil && d == (Deed{}) && w.Remote != nil {
		err = w.checkTag(ctx, w.record, in)
	}
	if err == nil && !d.others(w.record) && w.swapDeed(ctx, d, w.ownDeed("")) == nil {
		w.locked(func() { w.held = w.ownDeed("") })
	}
}

// dropDeed leaves one behind if the tag would otherwise pass for the state that goes.
func (w *worker) dropDeed(ctx context.Context, in Intent, d Deed) error {
	r, next := w.record, Deed{}
	if r.Stage = lifecycle.Saved; d.Snapshot == "" && !r.Retire && w.Remote != nil && r.used() {
		held, err := w.remote(in, nil).Lookup(ctx, r.repository(), "")
		if r.ranPast(held.Snapshot) {
			next = Deed{Machine: r.ID, Pod: r.Pod, Owner: r.Owner}
		} else if err != nil && held.ID == "" && !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrUnreadable) {
			return because(lifecycle.Registry, err)
		}
	}
	return w.swapDeed(ctx, d, next)
}

// missTag has the node that pushed the deed's snapshot push it again, if it can.
func (w *worker) missTag(ctx context.Context, d Deed) error {
	unpushed := d
	unpushed.Snapshot = ""
	return w.swapDeed(ctx, d, unpushed)
}

// announced reports whether the deed is known to need no news of the pushed snapshot. It needs the lock.
func (w *worker) announced() bool {
	return !w.deeded() || w.held.Snapshot == w.record.Snapshot.ID && w.held.Pod == w.record.Pod
}

// publishDeed lets other nodes start from the snapshot that the registry has.
func (w *worker) publishDeed(ctx context.Context, in Intent) error {
	d, err := w.readDeed(ctx)
	if err != nil {
		return err
	}
	own := w.ownDeed(w.record.Snapshot.ID)
	next := d
	switch {
	case d.Snapshot == own.Snapshot && in.Want == lifecycle.Hibernate:
		next.Pod, next.Owner = own.Pod, own.Owner // The node that pushed it may have the only other copy.
	case d.Snapshot != own.Snapshot && d.Machine == own.Machine:
		next = own
	case d == Deed{}:
		// The VM may since have run elsewhere, and been deleted there.
		held, err := w.remote(in, nil).Lookup(ctx, w.record.repository(), "")
		if held.ID == own.Snapshot {
			next = own
		} else if err != nil && !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrUnreadable) && held.ID == "" {
			return because(lifecycle.Registry, err)
		}
	}
	w.locked(func() { w.held = Deed{} })
	if err := w.swapDeed(ctx, d, next); err != nil {
		return err
	}
	w.locked(func() { w.held = own })
	return nil
}

// outOfReach is for a pod whose VM's newest state is neither here nor in the registry.
func (w *worker) outOfReach(in Intent, d Deed, older time.Time) error {
	where := fmt.Sprintf("is on the node %.253s, and not in the registry", d.Node)
	switch d.Node {
	case "":
		where = "is lost"
	case w.Node:
		where = "was on this node, which has lost its record"
	}
	if in.Spec.Loss == RestoreOlder {
		return because(lifecycle.StateElsewhere, fmt.Errorf(
			"the newest state of the VM %s %s, and there is no older snapshot; the pod waits, unless %s is removed and it is annotated %s=true to start blank",
			w.name, where, RestoreOlderAnnotation, DeclareLostAnnotation))
	}
	snapshot := "an older snapshot, of which there is none now"
	if !older.IsZero() {
		snapshot = "the older snapshot of " + older.UTC().Format(time.RFC3339)
	}
	return because(lifecycle.StateElsewhere, fmt.Errorf(
		"the newest state of the VM %s %s; the pod waits for it, unless it is annotated %s=true to start from %s, or %s=true to start blank",
		w.name, where, RestoreOlderAnnotation, snapshot, DeclareLostAnnotation))
}

// moveAside keeps a machine that has lost its name, under one that no pod can ask for.
func (w *worker) moveAside() error {
	r := w.record
	r.Name, r.Repository = fmt.Sprintf("%s%slost-%.8s", shorten(r.Name, snapshot.MaxName-15), qualifier, r.ID), ""
	r.Aside, r.Snapshot = true, r.Snapshot.unpushed()
	if err := w.store(r); err != nil {
		return err
	}
	w.tell(r.Pod, true, "Superseded", "another VM has taken the name %s, so this one's state is not pushed, and stays on the node as %s", w.name, r.Name)
	w.locked(func() {
		pod := w.find(r.Pod.UID)
		w.drop(r.Pod.UID)
		aside := w.assign(pod, r.Name)
		aside.record, aside.localErr = r, w.localErr
		w.record, w.held = record{}, Deed{}
	})
	return nil
}
