package machine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// save makes the machine's own files a snapshot. If it cannot, the guest runs on.
func (w *worker) save(ctx context.Context, in Intent) error {
	w.unwatch()
	w.locked(func() { w.settling = false })
	began := time.Now()
	if err := w.capture(ctx); err != nil {
		// A record that reached the disk in spite of the error forbids running on.
		if stored, unread := readRecord(w.path()); unread == nil && stored.Stage == lifecycle.Saved {
			return err
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stateTimeout)
		defer cancel()
		return errors.Join(err, w.resume(ctx, in))
	}
	w.launch = launch{}
	w.Metrics.Saved(in.Pod.Namespace, time.Since(began))
	w.tell(in.Pod, false, "Saved", "memory and disk are saved on the node, after %s", time.Since(began).Round(time.Millisecond))
	return nil
}

func (w *worker) capture(ctx context.Context) error {
	r := w.record
	if err := snapshot.Revoke(w.path(dataDir)); err != nil {
		return err
	}
	own, err := w.instance.Save(ctx, w.path(dataDir))
	if err != nil {
		return because(lifecycle.Hypervisor, err)
	}
	machine, err := json.Marshal(r.Machine)
	if err != nil {
		return err
	}
	s, err := snapshot.Commit(w.path(dataDir), r.ID, machine, slices.Concat(snapshotFiles, own))
	if err != nil {
		return err
	}
	r.Stage, r.Snapshot = lifecycle.Saved, savedAs{ID: s.ID}
	return w.store(r)
}

// inspect only shows why the local snapshot cannot be read. Every pass reads it again.
func (w *worker) inspect(context.Context, Intent) error { return w.localErr }

// transferFailed tells the node's disk from the registry.
func transferFailed(err error) error {
	if _, local := errors.AsType[*fs.PathError](err); local {
		return because(lifecycle.Storage, err)
	}
	return because(lifecycle.Registry, err)
}

func (w *worker) push(ctx context.Context, in Intent) error {
	began := time.Now()
	stored, err := w.Remote.Push(ctx, w.name, w.path(dataDir), w.record.lineage())
	if errors.Is(err, snapshot.ErrConflict) {
		return because(lifecycle.SnapshotConflict, fmt.Errorf("%w; two VMs have this name, and deleting the tag gives up the other", err))
	} else if err != nil {
		return transferFailed(err)
	}
	r := w.record
	r.Snapshot = w.savedAs(stored)
	if err := w.store(r); err != nil {
		return err
	}
	w.Metrics.Pushed(in.Pod.Namespace, time.Since(began), stored.Bytes)
	w.tell(in.Pod, false, "Pushed", "%s holds the snapshot: %d bytes, after %s", r.Snapshot.Reference, stored.Bytes, time.Since(began).Round(time.Millisecond))
	return nil
}

// pull fetches exactly the snapshot that the record names, and never an older one.
func (w *worker) pull(ctx context.Context, _ Intent) error {
	lost := func(why string) error {
		if unsure(w.localErr) {
			return w.localErr
		}
		return because(lifecycle.StateLost, fmt.Errorf(
			"the VM's snapshot is not on this node (%w) and %s; put either copy back, or replace the pod", w.localErr, why))
	}
	if w.Remote == nil {
		return lost("no registry is set")
	}
	if err := w.driver().CanRestore(w.record.Machine.Platform); err != nil {
		return unusable(err)
	}
	began, r := time.Now(), w.record
	stored, err := w.Remote.Lookup(ctx, w.name, r.Snapshot.Digest)
	if errors.Is(err, snapshot.ErrAbsent) || err == nil && stored.ID != r.Snapshot.ID {
		return lost("not in " + w.Remote.Reference(w.name))
	}
	if err == nil {
		err = w.Remote.Pull(ctx, w.name, stored, w.path(dataDir))
	}
	if errors.Is(err, snapshot.ErrUnreadable) {
		return unusable(err)
	} else if err != nil {
		return transferFailed(err)
	}
	w.launch = launch{began: began, restored: true, pulled: true}
	w.Metrics.Pulled(time.Since(began), stored.Bytes)
	r.Snapshot = w.savedAs(stored)
	return w.store(r)
}
