package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/lifecycle"
)

// claim gives a pod its machine: the newest state under its VM's name, and a blank one only
// when it is proven that there is none. The Lease names the pod before it inherits anything.
func (w *worker) claim(ctx context.Context, in Intent) error {
	if in.Spec.Refusal != "" {
		return because(lifecycle.InvalidPod, errors.New(in.Spec.Refusal))
	}
	s, err := w.newResolver(ctx, in)
	if err == nil {
		err = s.resolve(ctx)
	}
	if err == nil {
		err = s.check(ctx)
	}
	if err != nil {
		return err
	}
	r := s.machine
	r.Pod, r.PullSecrets, r.Wait, r.Restarts = in.Pod, in.Spec.PullSecrets, lifecycle.Wait{}, 0
	r.Owner, r.Network, r.Left, r.Sleep, r.Displaced = in.Spec.Owner, in.Spec.Network, time.Time{}, sleep{}, false
	r.Machine.Controller, r.Machine.NamespaceUID = s.controller, s.namespace.UID
	if err := w.install(ctx, s, r); err != nil {
		if r.ID != w.record.ID {
			_ = os.RemoveAll(w.pathOf(r)) // The next attempt has another id.
		}
		return err
	}
	w.tellOfClaim(s)
	return nil
}

// install writes the Lease and the record.
func (w *worker) install(ctx context.Context, s *resolver, r record) error {
	// With its directory in place, the machine is not taken for one that the node has lost.
	if err := os.MkdirAll(w.pathOf(r), 0o700); err != nil {
		return err
	}
	// A guest tells a new pod what it remembers of its output.
	if err := errors.Join(os.RemoveAll(filepath.Join(w.Dir, r.ID, logDir)), durable.Sync(w.Dir)); err != nil {
		return err
	}
	if err := w.stopDamaged(ctx, s.entry.Mentions); err != nil {
		return err
	}
	// Nothing is inherited before the Lease allows it. A blank machine is stored first, since an entry
	// that names one with no record would have the next pod wait for state that never was.
	if !r.used() {
		if err := w.storeClaimed(r); err != nil {
			return err
		}
	}
	w.setOwnership(ownership{})
	if !s.entry.exists() {
		return nil // A blank machine takes a name that has no entry only when it boots.
	}
	taken, err := w.writeEntry(ctx, s.slot, s.entry.heldBy(w.Node, r))
	if err == nil && r.used() {
		err = w.storeClaimed(r)
	}
	if err == nil {
		w.setOwnership(ownership{standing: holder, pod: r.Pod, snapshot: taken.Snapshot, digest: taken.Digest, mayRun: taken.Snapshot == ""})
	}
	return err
}

// storeClaimed makes r the worker's machine, in place of any that the node has kept under the name.
func (w *worker) storeClaimed(r record) error {
	if w.record.Stage != lifecycle.None && w.record.ID != r.ID {
		if err := w.displace(); err != nil {
			return err
		}
	}
	w.locked(func() { w.upkeep = upkeep{} })
	return w.store(r)
}

// check says why the pod may not have the machine that was found for it.
func (s *resolver) check(ctx context.Context) error {
	r, in := s.machine, s.in
	if !r.used() && in.Spec.MustRestore && in.Spec.Loss != DeclareLost {
		where := "no registry is set"
		if s.earlier != "" {
			where = s.aboutEarlierState()
		} else if s.w.Remote != nil {
			where = s.w.Remote.Reference(r.repository()) + " does not exist"
		}
		return because(lifecycle.StateLost, fmt.Errorf(
			"the pod must start from a snapshot, but this node has none and %s; put it back, or remove restore-from-hibernate to start blank", where))
	}
	if err := r.Machine.admits(in); err != nil {
		return because(lifecycle.NameInUse, err)
	}
	last := r.Machine.Controller
	if last == "" || last == s.controller || last == in.Spec.Controller || in.Spec.MustRestore {
		return nil
	}
	// What was stored may be a ReplicaSet or a Job of the same top-level controller.
	if top, err := s.w.Cluster.TopController(ctx, in.Pod.Namespace, last); err != nil || top == s.controller {
		return because(lifecycle.Cluster, err)
	}
	return because(lifecycle.NameInUse, fmt.Errorf(
		"the VM name %s has saved state that belongs to %.320q; set restore-from-hibernate to take it over, or choose another name", in.Spec.Name, last))
}

func (w *worker) tellOfClaim(s *resolver) {
	r, pod := w.record, s.in.Pod
	w.Metrics.Claimed(r.used())
	if s.earlier != "" && !r.used() {
		w.tell(pod, true, "EarlierNamespace", "the pod starts blank: %s", s.aboutEarlierState())
	}
	if r.Repository != "" && w.Remote != nil {
		w.tellOfRepository(pod)
	}
	if s.givenUp {
		w.tell(pod, true, "StateGivenUp", "the pod goes on without the newest state of the VM %s, as its annotation asks", w.name)
	}
	if s.overruledTag != nil {
		w.tellOfOverruledTag(pod, *s.overruledTag)
	}
	if r.used() {
		w.tell(pod, false, "Inherited",
			"the pod continues the saved VM %s, with its %d CPUs, %d MiB and running processes; the pod's own command applies from its next start",
			w.name, r.Machine.Size.CPUs, r.Machine.Size.MemoryBytes>>20)
	}
}

func unusable(err error) error {
	return because(lifecycle.Incompatible, fmt.Errorf("%w; run the pod where the snapshot can be used, or give that up with `torpor snapshot rm --force`", err))
}
