package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// progressEvery is how often a pod hears of a transfer. A short one writes nothing.
const progressEvery = 3 * time.Second

// keychains needs the lock. A pod that is gone still has its secrets in the record.
func (w *worker) keychains(in Intent) (keychains []authn.Keychain) {
	names := in.Spec.PullSecrets
	if len(names) == 0 && in.Pod == w.record.Pod {
		names = w.record.PullSecrets
	}
	known := w.secrets
	w.secrets = map[secret]authn.Keychain{}
	for _, name := range names {
		key := secret{in.Pod.Namespace, name}
		if w.secrets[key] = known[key]; known[key] == nil {
			w.secrets[key] = w.PullSecret(key.namespace, key.name)
		}
		keychains = append(keychains, w.secrets[key])
	}
	return keychains
}

type secret struct{ namespace, name string }

// remote is the registry with the pod's credentials. Progress may be nil.
func (w *worker) remote(in Intent, progress func(snapshot.Progress)) *snapshot.Remote {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.Remote.For(snapshot.Caller{Keychains: w.keychains(in), Progress: progress})
}

// transferring waits for one of the node's turns to move an image or a snapshot.
func (m *Manager) transferring(ctx context.Context, work func() error) error {
	select {
	case m.transfers <- struct{}{}:
		defer func() { <-m.transfers }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// showing runs work, shows its progress on the pod meanwhile, and returns how far it came.
func (w *worker) showing(work func(progress func(snapshot.Progress)) error) (snapshot.Progress, error) {
	var latest atomic.Pointer[snapshot.Progress]
	latest.Store(&snapshot.Progress{})
	var shower sync.WaitGroup
	done := make(chan struct{})
	shower.Go(func() {
		defer w.locked(func() { w.progress = "" })
		for ticks := time.Tick(progressEvery); ; {
			select {
			case <-done:
				return
			case <-ticks:
			}
			if p := latest.Load(); p.Total > 0 {
				w.locked(func() {
					w.progress = fmt.Sprintf("%s, %d%% of %s", p.Phase, 100*p.Done/p.Total, Bytes(p.Total))
					w.announce()
				})
			}
		}
	})
	err := work(func(p snapshot.Progress) { latest.Store(&p) })
	close(done)
	shower.Wait()
	return *latest.Load(), err
}

// transferFailed tells the node's disk from the registry.
func transferFailed(err error) error {
	_, file := errors.AsType[*fs.PathError](err)
	if _, rename := errors.AsType[*os.LinkError](err); file || rename || errors.Is(err, snapshot.ErrUnreadable) {
		return because(lifecycle.Storage, err)
	}
	return because(lifecycle.Registry, err)
}

// index also finds out whether files that were written to are still the snapshot.
func (w *worker) index(ctx context.Context, _ Intent) error {
	_, err := w.showing(func(progress func(snapshot.Progress)) error { return snapshot.Index(ctx, w.path(dataDir), progress) })
	signal(w.grown)
	return err
}

func (w *worker) push(ctx context.Context, in Intent) error {
	began, r := time.Now(), w.record
	d, err := w.readDeed(ctx)
	if err != nil {
		return err
	} else if d.others(r) && d.Snapshot != r.Snapshot.ID {
		return w.moveAside()
	}
	var stored snapshot.Stored
	done, err := w.showing(func(progress func(snapshot.Progress)) (err error) {
		stored, err = w.remote(in, progress).Push(ctx, w.record.repository(), w.path(dataDir), r.lineage())
		return err
	})
	took, paused := time.Since(began), time.Since(w.paused)
	w.Metrics.Changed(done.Changed)
	if err != nil {
		w.Metrics.Interrupted("push", done.Moved)
	}
	if errors.Is(err, snapshot.ErrConflict) {
		return w.settleConflict(ctx, in, d, err)
	} else if err != nil {
		return transferFailed(err)
	}
	w.Metrics.Pushed(in.Pod.Namespace, took, done.Moved)
	w.Metrics.Logical("push", stored.DataBytes)
	if !w.paused.IsZero() {
		w.Metrics.Hibernated(paused)
	}
	r.Snapshot, w.paused = w.savedAs(r, stored), time.Time{}
	if err := errors.Join(w.store(r), os.RemoveAll(filepath.Join(w.path(dataDir), disownedFile))); err != nil {
		return err
	}
	signal(w.grown)
	w.tell(in.Pod, false, "Pushed", "%s holds the snapshot after %s: of %s, %s had changed, and %s was sent",
		r.Snapshot.Reference, took.Round(time.Millisecond), Bytes(stored.DataBytes), Bytes(done.Changed), Bytes(done.Moved))
	return nil
}

// settleConflict finds another way for a snapshot whose tag holds another VM's, if there is one.
func (w *worker) settleConflict(ctx context.Context, in Intent, d Deed, conflict error) error {
	r := w.record
	switch held, err := w.remote(in, nil).Lookup(ctx, r.repository(), ""); {
	case err != nil:
	case w.isOthers(held.Snapshot) && r.Repository == "":
		r.Repository = w.qualified()
		w.tellOfRepository(in.Pod)
		return w.store(r)
	case held.Writer == r.Overruled && d.Machine == r.ID && held.ID != r.Parent:
		r.Parent = held.ID // It was pushed just as it was declared lost.
		return w.store(r)
	case w.deeded() && d.Machine != r.ID:
		return w.moveAside()
	}
	return because(lifecycle.SnapshotConflict, fmt.Errorf("%w; two VMs have this name, and deleting the tag gives up the other", conflict))
}

// pull fetches exactly the snapshot that the record names, and never an older one.
func (w *worker) pull(ctx context.Context, in Intent) error {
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
	began, r, digest := time.Now(), w.record, w.record.Snapshot.Digest
	if w.disowned {
		digest = ""
	}
	stored, err := w.remote(in, nil).Lookup(ctx, w.record.repository(), digest)
	if errors.Is(err, snapshot.ErrAbsent) && digest != "" {
		stored, err = w.remote(in, nil).Lookup(ctx, w.record.repository(), "") // It may have been pushed again.
	}
	if errors.Is(err, snapshot.ErrAbsent) || err == nil && stored.ID != r.Snapshot.ID {
		if d, err := w.readDeed(ctx); err == nil && d.others(r) && d.Snapshot == r.Snapshot.ID {
			_ = w.missTag(ctx, d) // The next attempt does so again.
		}
		return lost("not in " + w.Remote.Reference(w.record.repository()))
	}
	var done snapshot.Progress
	if err == nil {
		done, err = w.showing(func(progress func(snapshot.Progress)) error {
			return w.remote(in, progress).Pull(ctx, w.record.repository(), stored, w.path(dataDir))
		})
	}
	if err != nil {
		w.Metrics.Interrupted("pull", done.Moved)
	}
	switch {
	case errors.Is(err, snapshot.ErrUnreadable):
		return unusable(err)
	case errors.Is(err, syscall.ENOSPC) && !w.couldFit(stored.DataBytes):
		return because(lifecycle.Storage, fmt.Errorf("the snapshot's %s would not fit even without the node's spare copies", Bytes(stored.DataBytes)))
	case err != nil:
		return transferFailed(err)
	}
	if errors.Is(w.localErr, snapshot.ErrUnreadable) {
		w.tell(in.Pod, true, "LocalCopyDamaged", "the registry's copy replaces the node's: %v", w.localErr)
	}
	w.launch = launch{began: began, restored: true, pulled: true}
	w.Metrics.Pulled(time.Since(began), done.Moved)
	w.Metrics.Logical("pull", stored.DataBytes)
	r.Snapshot = w.savedAs(r, stored)
	return w.store(r)
}
