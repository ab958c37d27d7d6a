package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/torpor/torpor/internal/durable"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// claim gives a pod its machine: the newest state under its VM's name, and a
// blank one only when it is proven that there is none.
func (w *worker) claim(ctx context.Context, in Intent) error {
	if in.Spec.Refusal != "" {
		return because(lifecycle.InvalidPod, errors.New(in.Spec.Refusal))
	}
	r := w.record
	if r.Stage == lifecycle.None {
		if r = newRecord(in); !w.entitled() {
			r.Repository = w.qualified()
		}
	}
	d, err := w.readDeed(ctx)
	if err == nil {
		r, err = w.resolve(ctx, r, in, d)
	}
	switch {
	case errors.Is(err, errSuperseded):
		return w.moveAside()
	case err != nil:
		return err
	case r.Stage == lifecycle.Discarded:
		return w.become(r, in)
	}
	if err := r.Machine.admits(in); err != nil {
		return because(lifecycle.NameInUse, err)
	}
	if r.Stage == lifecycle.Blank && in.Spec.MustRestore && in.Spec.Loss != DeclareLost {
		where := "no registry is set"
		if w.Remote != nil {
			where = w.Remote.Reference(r.repository()) + " does not exist"
		}
		return because(lifecycle.StateLost, fmt.Errorf(
			"the pod must start from a snapshot, but this node has none and %s; put it back, or remove restore-from-hibernate to start blank", where))
	}

	if err := os.MkdirAll(filepath.Join(w.Dir, r.ID), 0o700); err != nil {
		return err
	}
	// A guest tells a new pod what it remembers of its output.
	if err := errors.Join(os.RemoveAll(filepath.Join(w.Dir, r.ID, logDir)), durable.Sync(w.Dir)); err != nil {
		return err
	}
	r.Pod, r.PullSecrets, r.Wait, r.Restarts = in.Pod, in.Spec.PullSecrets, lifecycle.Wait{}, 0
	r.Owner, r.Network = in.Spec.Owner, in.Spec.Network
	r.Machine.Controller, r.Left, r.Sleep = in.Spec.Controller, time.Time{}, sleep{}
	if err := w.become(r, in); err != nil {
		if w.record.Stage == lifecycle.None {
			_ = os.RemoveAll(filepath.Join(w.Dir, r.ID)) // The next attempt has another id.
		}
		return err
	}
	if w.Metrics.Claimed(r.used()); r.Repository != "" && w.Remote != nil {
		w.tellOfRepository(in.Pod)
	}
	if r.used() {
		w.tell(in.Pod, false, "Inherited",
			"the pod continues the saved VM %s, with its %d CPUs, %d MiB and running processes; the pod's own command applies from its next start",
			w.name, r.Machine.Size.CPUs, r.Machine.Size.MemoryBytes>>20)
	}
	return nil
}

// become stores a record that resolve has returned.
func (w *worker) become(r record, in Intent) error {
	was := w.record
	if r.Machine.MAC != was.Machine.MAC {
		if err := w.Network.Release(r.ID); err != nil {
			return because(lifecycle.Network, err)
		}
	}
	if err := w.store(r); err != nil {
		return err
	}
	if r.Stage == lifecycle.Discarded {
		w.tell(in.Pod, false, "LocalCopyDropped", "the VM that the node kept under the pod's VM name has since been deleted or given up")
	} else if r.Overruled != was.Overruled && in.Spec.Loss != AwaitState {
		w.tell(in.Pod, true, "StateGivenUp", "the pod goes on without the newest state of the VM %s, as its annotation asks", w.name)
	}
	return nil
}

// mayBeOutdated reports whether only a claim can tell if a kept machine is its name's newest.
func (w *worker) mayBeOutdated() bool { return w.record.Stage == lifecycle.Saved && w.pushed() }

func (w *worker) savedAs(r record, stored snapshot.Stored) savedAs {
	return savedAs{ID: stored.ID, Reference: w.Remote.Reference(r.repository()), Digest: stored.Digest, Bytes: stored.Bytes}
}

func unusable(err error) error {
	return because(lifecycle.Incompatible, fmt.Errorf("%w; run the pod where the snapshot can be used, or delete the tag and the pod to give it up", err))
}
