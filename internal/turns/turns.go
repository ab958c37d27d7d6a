// Package turns has goroutines wait for each other: for a named thing, or for one of a few places.
package turns

import (
	"context"
	"sync"
	"time"
)

// Turns lets one at a time work on a named thing. It is ready as it is.
type Turns struct {
	mu   sync.Mutex
	busy map[string]chan struct{}
}

// Take waits until no one else works on the named thing.
func (t *Turns) Take(ctx context.Context, name string) (release func(), err error) {
	for {
		release, done := t.take(name)
		if release != nil {
			return release, nil
		}
		select {
		case <-done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Try is Take without the wait.
func (t *Turns) Try(name string) (release func(), free bool) {
	release, _ = t.take(name)
	return release, release != nil
}

func (t *Turns) take(name string) (release func(), taken <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if done, has := t.busy[name]; has {
		return nil, done
	} else if t.busy == nil {
		t.busy = map[string]chan struct{}{}
	}
	done := make(chan struct{})
	t.busy[name] = done
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.busy, name)
		close(done)
	}, nil
}

// Gate lets so many in at once, in the order in which they come.
type Gate chan struct{}

// Do runs work once it is in.
func (g Gate) Do(ctx context.Context, work func() error) error {
	select {
	case g <- struct{}{}:
		defer func() { <-g }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Within runs work with a time limit that begins once it is in. Were the wait to
// count too, a long enough queue would fail all that is in it, again and again.
func (g Gate) Within(ctx context.Context, limit time.Duration, work func(context.Context) error) error {
	return g.Do(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return work(ctx)
	})
}
