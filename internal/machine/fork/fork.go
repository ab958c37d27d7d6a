// Package fork finds what a new VM is copied from: a parent on this node, or a template in the
// registry or in a directory.
//
// A parent is paused only while it is captured, and one capture serves all the forks that wait at
// the time. A fork sees everything that its parent did before the fork's pod came.
package fork

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
)

// parentPoll is how often a fork that waits looks at its parent again.
const parentPoll = time.Second

// VMs is what forking needs to know of the node's VMs.
type VMs interface {
	// Parent returns the named VM's machine, and reports whether that exists and can be forked now.
	Parent(spec.Name) (machine state.Machine, exists, forkable bool)
	// PendingForks returns the arrival time of each pod that is still to be copied from the named VM.
	PendingForks(parent spec.Name) []time.Time
	// Wake has the named VM's worker look for work.
	Wake(spec.Name)
}

// Config is what Sources work with.
type Config struct {
	VMs VMs
	// Templates is on the same file system as the VMs, which link to its files.
	Templates *templates.Cache
	// CloneDirs are the directories below which pods may name a template.
	CloneDirs []string
	// Downloads limits how many templates are fetched at once.
	Downloads locks.Semaphore
	Metrics   *metrics.Metrics
}

// Request asks for the use of a Source.
type Request struct {
	// Remote is the registry with the caller's credentials, or nil if the node has none.
	Remote *snapshot.Remote
	// Pull has the remote fetch something, and shows the progress.
	Pull func(work func(*snapshot.Remote) error) (snapshot.Progress, error)
	// Waiting is told why a parent is not at hand. If it returns an error, the request ends.
	Waiting func(why string) error
	// NotBefore is when the request was made. A parent's state, or a refetched template, is no older than that.
	NotBefore time.Time
	Refetch   bool
	// Accept is asked before anything is fetched or paused.
	Accept func(state.Machine) error
	// Use may link to the source's files, and must not change them.
	Use func(Source) error
	// PullOwn, unless nil, may take the place of Use for a template that the node does not have. It reports whether it has.
	PullOwn func(snapshot.Template, snapshot.Stored, Source) (bool, error)
}

// capture is a parent as it was at one moment.
type capture struct {
	Source
	parent spec.Name
	taken  time.Time
	// inRegistry stands in for the files of a hibernated parent that has none on the node.
	inRegistry snapshot.Template
	users      int
}

func (c *capture) serves(parent spec.Name, notBefore time.Time) bool {
	return c.parent == parent && !c.taken.Before(notBefore)
}

// waiter is a request that waits for a capture.
type waiter struct {
	parent    spec.Name
	notBefore time.Time
	// answer yields nil when there may be a capture, or else why none could be made.
	answer chan error
}

// Sources serves all the forks and clones of one node. Any goroutine may use it.
type Sources struct {
	config Config
	// released is notified when a request has finished with a capture.
	released wait.Signal

	mu       sync.Mutex
	captures []*capture
	waiters  []*waiter
}

// NewSources returns Sources, whose Run must be called to remove old captures.
func NewSources(config Config) *Sources { return &Sources{config: config, released: wait.NewSignal()} }

// FromParent serves the request from a capture of the named VM, which that VM's worker makes.
func (s *Sources) FromParent(ctx context.Context, parent spec.Name, q Request) error {
	c, err := s.awaitCapture(ctx, parent, q)
	if err != nil {
		return err
	}
	defer s.release(c)
	if c.Dir == "" {
		return s.fromRegistry(ctx, c.inRegistry, q)
	}
	if err := q.Accept(c.Machine); err != nil {
		return err
	}
	return q.Use(c.Source)
}

func (s *Sources) release(c *capture) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.users--
	// A capture without files cost nothing, and the parent may since have woken and lost that snapshot.
	if c.Dir == "" {
		s.captures = slices.DeleteFunc(s.captures, func(other *capture) bool { return other == c })
	}
	s.released.Notify()
}

func (s *Sources) awaitCapture(ctx context.Context, parent spec.Name, q Request) (*capture, error) {
	w := &waiter{parent, q.NotBefore, make(chan error, 1)}
	defer s.removeWaiter(w)
	for {
		if c := s.acquire(parent, q.NotBefore); c != nil {
			return c, nil
		}
		if err := s.askParent(w, q); err != nil {
			return nil, err
		}
		select {
		case err := <-w.answer:
			if err != nil {
				return nil, err
			}
		case <-time.After(parentPoll):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// acquire returns the newest capture that is new enough, if there is one.
func (s *Sources) acquire(parent spec.Name, notBefore time.Time) *capture {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(s.captures) {
		if c.serves(parent, notBefore) {
			c.users++
			return c
		}
	}
	return nil
}

// askParent asks for a capture, or tells the request why it must wait.
func (s *Sources) askParent(w *waiter, q Request) error {
	machine, exists, forkable := s.config.VMs.Parent(w.parent)
	switch {
	case !exists:
		return q.Waiting(fmt.Sprintf("the pod's namespace has no VM %s; fork-from takes a VM name, such as vk-NAMESPACE-POD, and without a registry a fork must run on its parent's node", w.parent.VM))
	case !forkable:
		return q.Waiting(fmt.Sprintf("the VM %s is neither ready nor hibernated", w.parent.VM))
	}
	// A parent is not paused for a fork that could not use it.
	if err := q.Accept(machine); err != nil {
		return err
	}
	s.mu.Lock()
	if !slices.Contains(s.waiters, w) {
		s.waiters = append(s.waiters, w)
	}
	s.mu.Unlock()
	s.config.VMs.Wake(w.parent)
	return nil
}

func (s *Sources) removeWaiter(w *waiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiters = slices.DeleteFunc(s.waiters, func(other *waiter) bool { return other == w })
}

// firstWaiting returns when the earliest request was made that needs a new capture of the parent.
func (s *Sources) firstWaiting(parent spec.Name) (first time.Time, waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, w := range s.waiters {
		served := slices.ContainsFunc(s.captures, func(c *capture) bool { return c.serves(w.parent, w.notBefore) })
		if w.parent == parent && !served && len(w.answer) == 0 && (first.IsZero() || w.notBefore.Before(first)) {
			first = w.notBefore
		}
	}
	return first, !first.IsZero()
}

// deliver gives the parent's waiters a new capture, or the error that prevented it.
func (s *Sources) deliver(c *capture, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.captures = append(s.captures, c)
	}
	for _, w := range s.waiters {
		if w.parent == c.parent && len(w.answer) == 0 {
			w.answer <- err
		}
	}
}

// Run removes each capture soon after its last use, until ctx ends. A fork's start does not wait for that.
func (s *Sources) Run(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-s.released:
			wait.For(ctx, parentPoll)
		case <-time.After(lifecycle.ResyncPeriod):
		case <-ctx.Done():
		}
		s.mu.Lock()
		captures := slices.Clone(s.captures)
		s.mu.Unlock()
		for _, c := range captures {
			if s.dropUnneeded(c, s.config.VMs.PendingForks(c.parent)) && c.Dir != "" {
				_ = os.RemoveAll(c.Dir) // The next start of the daemon tries again.
			}
		}
	}
}

// dropUnneeded forgets a capture, unless it is in use, or is its parent's newest and serves a fork that is still to come.
func (s *Sources) dropUnneeded(c *capture, pending []time.Time) (dropped bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := slices.Index(s.captures, c)
	if n < 0 || c.users > 0 {
		return false
	}
	newest := !slices.ContainsFunc(s.captures[n+1:], func(later *capture) bool { return later.parent == c.parent })
	wanted := slices.ContainsFunc(pending, func(came time.Time) bool { return c.serves(c.parent, came) }) ||
		slices.ContainsFunc(s.waiters, func(w *waiter) bool { return c.serves(w.parent, w.notBefore) })
	if newest && wanted {
		return false
	}
	s.captures = slices.Delete(s.captures, n, n+1)
	return true
}
