// Package locks has a keyed mutex and a semaphore. Waiting for either can be cancelled with a context.
package locks

import (
	"context"
	"sync"
	"time"
)

// KeyedMutex is a separate mutex for each key. Its zero value is ready to use.
type KeyedMutex struct {
	mu sync.Mutex
	// held has a channel for each locked key, which is closed when the key is unlocked.
	held map[string]chan struct{}
}

// Lock waits until no one else holds the key.
func (m *KeyedMutex) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for {
		unlock, unlocked := m.tryLock(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// TryLock is like Lock, but reports failure instead of waiting.
func (m *KeyedMutex) TryLock(key string) (unlock func(), locked bool) {
	unlock, _ = m.tryLock(key)
	return unlock, unlock != nil
}

func (m *KeyedMutex) tryLock(key string) (unlock func(), unlocked <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if done, has := m.held[key]; has {
		return nil, done
	}
	if m.held == nil {
		m.held = map[string]chan struct{}{}
	}
	done := make(chan struct{})
	m.held[key] = done
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.held, key)
		close(done)
	}, nil
}

// Semaphore admits as many callers at once as its capacity, in the order in which they come.
type Semaphore chan struct{}

// Do runs work once the caller is admitted.
func (s Semaphore) Do(ctx context.Context, work func() error) error {
	select {
	case s <- struct{}{}:
		defer func() { <-s }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Within is like Do, with a time limit that starts at admission. If the wait counted too, every caller
// in a long queue would time out on every retry.
func (s Semaphore) Within(ctx context.Context, limit time.Duration, work func(context.Context) error) error {
	return s.Do(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return work(ctx)
	})
}
