// Package transfer pushes and pulls the snapshots of VMs and volumes. It also has what all uploads and
// downloads share: limits on how many run at once, the pod's registry credentials, and progress reports.
package transfer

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
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

const (
	// maxOfOneKind is how many transfers of each kind a node runs at once.
	maxOfOneKind = 4
	// progressEvery is how often a pod hears of a transfer. A shorter transfer reports nothing.
	progressEvery = 3 * time.Second
)

// Slots limits each kind of transfer separately, so that a slow download never holds up a hibernation or a wake.
type Slots struct {
	// Images limits the downloads of images and of templates.
	Images                                    locks.Semaphore
	pushes, pulls, verifications, checkpoints locks.Semaphore
	// byImage has the pods of one image wait for each other before they take a slot.
	byImage locks.KeyedMutex
}

// NewSlots returns the slots of one node.
func NewSlots() *Slots {
	slots := func() locks.Semaphore { return make(locks.Semaphore, maxOfOneKind) }
	return &Slots{Images: slots(), pushes: slots(), pulls: slots(), verifications: slots(), checkpoints: slots()}
}

// Run waits for a slot if the step is a transfer, and then does its work.
func (s *Slots) Run(ctx context.Context, step lifecycle.Step, image string, work func() error) error {
	switch step {
	case lifecycle.Build:
		unlock, err := s.byImage.Lock(ctx, image)
		if err != nil {
			return err
		}
		defer unlock()
		return s.Images.Do(ctx, work)
	case lifecycle.Push, lifecycle.Precopy, lifecycle.Archive, lifecycle.Index:
		return s.pushes.Do(ctx, work)
	case lifecycle.Checkpoint:
		return s.checkpoints.Do(ctx, work)
	case lifecycle.Pull:
		return s.pulls.Do(ctx, work)
	case lifecycle.Verify:
		return s.verifications.Do(ctx, work)
	default:
		return work()
	}
}

// Credentials keeps the keychains of one VM's pull secrets, so that they outlast the Secrets. Any goroutine may use it.
type Credentials struct {
	// Open returns the keychain of the named Secret, without calling the API server yet.
	Open func(secret string) authn.Keychain

	mu    sync.Mutex
	known map[string]authn.Keychain
}

// Keychains returns those of the named Secrets, and forgets all others.
func (c *Credentials) Keychains(secrets []string) (keychains []authn.Keychain) {
	c.mu.Lock()
	defer c.mu.Unlock()
	wanted := map[string]authn.Keychain{}
	for _, name := range secrets {
		wanted[name] = c.known[name]
		if wanted[name] == nil {
			wanted[name] = c.Open(name)
		}
		keychains = append(keychains, wanted[name])
	}
	c.known = wanted
	return keychains
}

// Work is a transfer that reports how far it has come.
type Work func(report func(snapshot.Progress)) error

// WithProgress runs work, and returns how far it came. Meanwhile it passes a description
// of the progress to show now and then, and the empty text at the end.
func WithProgress(show func(string), work Work) (snapshot.Progress, error) {
	var latest atomic.Pointer[snapshot.Progress]
	latest.Store(&snapshot.Progress{})
	var reporter sync.WaitGroup
	done := make(chan struct{})
	reporter.Go(func() {
		defer show("")
		ticks := time.Tick(progressEvery)
		for {
			select {
			case <-done:
				return
			case <-ticks:
			}
			if p := latest.Load(); p.Total > 0 {
				show(fmt.Sprintf("%s, %d%% of %s", p.Phase, 100*p.Done/p.Total, units.Bytes(p.Total)))
			}
		}
	})
	err := work(func(p snapshot.Progress) { latest.Store(&p) })
	close(done)
	reporter.Wait()
	return *latest.Load(), err
}

// Failed gives the error of a transfer its reason, which is either the node's disk or the registry.
func Failed(err error) error {
	_, onFile := errors.AsType[*fs.PathError](err)
	_, onRename := errors.AsType[*os.LinkError](err)
	if onFile || onRename || errors.Is(err, snapshot.ErrUnreadable) {
		return lifecycle.Because(lifecycle.Storage, err)
	}
	return lifecycle.Because(lifecycle.Registry, err)
}
