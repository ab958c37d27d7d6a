package machine

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// moveAside keeps a machine whose name has gone on without its state, under a name that
// no pod can ask for. It returns errLookAgain if that has worked.
func (w *worker) moveAside() error {
	r, name, pod := w.record, w.record.Name, w.record.Pod
	// A pod that stays must not wake with state that is not its name's newest, so it is left to claim the name anew.
	w.locked(func() {
		if !w.find(pod.UID).Want.Leaving() {
			r.Pod.UID += "-" + r.ID
		}
	})
	r.Name, r.Repository = fmt.Sprintf("%s%slost-%.8s", shorten(r.Name, snapshot.MaxName-15), qualifier, r.ID), ""
	r.Aside, r.Displaced, r.Snapshot = true, false, r.Snapshot.unpushed()
	if err := w.relocate(r); err != nil {
		return err
	}
	w.tell(pod, true, "Superseded", "another VM has taken the name %s, so this one's state is not pushed, and stays on the node as %s", name, r.Name)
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
	if err := durable.Write(w.pathOf(r, recordFile), r); err != nil {
		return err
	}
	w.locked(func() {
		if w.record = r; w.find(r.Pod.UID) == nil {
			w.assign(&claimant{Intent: Intent{Pod: r.Pod, Want: lifecycle.Keep}, since: time.Now()}, w.name)
		}
		w.handTo(w.worker(r.vmName()))
	})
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
	var found, recalled bool
	w.locked(func() {
		for _, other := range w.byName {
			r := other.record
			if r.Displaced && r.Stage != lifecycle.Discarded && e.Mentions(r.ID) && e.standingOf(r).hasNewest() && other.localErr == nil {
				if found, recalled = true, other.resting && w.record.Stage == lifecycle.None; recalled {
					other.handTo(w)
				}
				return
			}
		}
	})
	switch {
	case recalled:
		return errLookAgain
	case !found, e.Snapshot != "":
		return nil // The registry serves as well.
	case w.record.Stage != lifecycle.None:
		return cmp.Or(w.displace(), errLookAgain)
	default:
		return because(lifecycle.Storage, errors.New("the node is still working on the VM's files"))
	}
}
