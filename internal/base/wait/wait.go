// Package wait has small helpers for goroutines that sleep until they have work.
package wait

import (
	"context"
	"sync"
	"time"
)

// Signal wakes the goroutine that receives from it. Notifications that come before it wakes count as one.
type Signal chan struct{}

// NewSignal returns a Signal that has not been notified.
func NewSignal() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// For sleeps until d has passed or ctx ends.
func For(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// Apart calls do on a goroutine of its own, and waits for that. A caller that mostly rests then keeps a small stack,
// where it would otherwise keep the largest that its work has needed.
func Apart(do func()) {
	var task sync.WaitGroup
	task.Go(do)
	task.Wait()
}
