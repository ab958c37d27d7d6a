package machine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/locks"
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

// remoteIfAny returns nil if the node has no registry.
func (w *worker) remoteIfAny(in Intent) *snapshot.Remote {
	if w.Remote == nil {
		return nil
	}
	return w.remote(in, nil)
}

// maxTransfers bounds those of each kind that are under way at once.
const maxTransfers = 4

// transferSlots keeps the kinds apart, so that a slow download never holds up a hibernation or a wake.
type transferSlots struct {
	// images serves templates too.
	images, pushes, pulls, verifications locks.Semaphore
	// byImage has the pods of one image wait for each other before they take a slot.
	byImage locks.KeyedMutex
}

func newTransferSlots() *transferSlots {
	gate := func() locks.Semaphore { return make(locks.Semaphore, maxTransfers) }
	return &transferSlots{images: gate(), pushes: gate(), pulls: gate(), verifications: gate()}
}

// run waits for a slot if the task is a transfer, and then does its work.
func (s *transferSlots) run(ctx context.Context, t task, work func() error) error {
	switch t.step {
	case lifecycle.Build:
		release, err := s.byImage.Lock(ctx, t.Spec.Image)
		if err != nil {
			return err
		}
		defer release()
		return s.images.Do(ctx, work)
	case lifecycle.Push, lifecycle.Archive, lifecycle.Index:
		return s.pushes.Do(ctx, work)
	case lifecycle.Pull:
		return s.pulls.Do(ctx, work)
	case lifecycle.Verify:
		return s.verifications.Do(ctx, work)
	default:
		return work()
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
