// Package turns lets one goroutine at a time work on a named thing.
package turns

import (
	"context"
	"sync"
)

// Turns is ready as it is.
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
