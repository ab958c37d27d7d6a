package machine

import (
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// moveAside keeps a machine whose name has gone on without its state, under a name that
// no pod can ask for. It returns errLookAgain if that has worked.
func (w *worker) moveAside() error {
	r, name := w.record, w.record.Name
	r.Name, r.Repository = fmt.Sprintf("%s%slost-%.8s", shorten(r.Name, snapshot.MaxName-15), qualifier, r.ID), ""
	r.Aside, r.Displaced, r.Snapshot = true, false, r.Snapshot.unpushed()
	if err := w.relocate(r); err != nil {
		return err
	}
	w.tell(r.Pod, true, "Superseded", "another VM has taken the name %s, so this one's state is not pushed, and stays on the node as %s", name, r.Name)
	signal(w.leasesStale)
	signal(w.grown)
	return errLookAgain
}

// displace makes room for a pod that does not continue the machine which the node has kept
// under its VM name. That machine keeps its place in the Lease, and gets a worker of its own.
func (w *worker) displace() error {
	r := w.record
	r.Displaced = true
	// The new machine may have the same MAC.
	if err := w.Network.Release(r.ID); err != nil {
		return because(lifecycle.Network, err)
	}
	return w.relocate(r)
}

// relocate stores the record, and hands it and its pod to the worker that its name calls for.
func (w *worker) relocate(r record) error {
	if err := w.store(r); err != nil {
		return err
	}
	w.locked(func() { w.handTo(w.worker(r.vmName())) })
	return nil
}

// handTo needs the lock. The other worker has no machine, and the goroutine of one of the two is not running.
func (w *worker) handTo(other *worker) {
	pod := w.find(w.record.Pod.UID)
	w.drop(pod.Pod.UID)
	w.assign(pod, other.name)
	other.record, other.localErr, other.ownership, other.upkeep = w.record, w.localErr, w.ownership, upkeep{}
	w.record, w.ownership, w.upkeep = record{}, ownership{}, upkeep{}
	signal(w.wake)
}

// recall takes back a displaced machine that has the entry's newest state, as after a
// hand-over. It returns errLookAgain if there is one.
func (w *worker) recall(e Entry) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, other := range w.byName {
		r := other.record
		if !r.Displaced || r.Stage == lifecycle.Discarded || !e.Mentions(r.ID) || !e.standingOf(r).hasNewest() || other.localErr != nil {
			continue
		}
		switch {
		case other.resting && w.record.Stage == lifecycle.None:
			other.handTo(w)
			return errLookAgain
		case e.Snapshot == "":
			return because(lifecycle.Storage, fmt.Errorf("the node is still working on the VM's files, as %s", other.name))
		}
	}
	return nil
}

// lastKnownInUse returns a time at which a pod had the machine, and so its namespace existed.
func (w *worker) lastKnownInUse() time.Time {
	if !w.record.Launched.IsZero() {
		return w.record.Launched
	}
	s, _, _ := w.record.openSnapshot(w.path(dataDir)) // Without its files, a machine is as old as can be.
	return s.Created
}
