// Package backoff computes delays between retries. It never gives up by itself, because that is the
// caller's decision.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Policy doubles a delay from First up to Max.
type Policy struct {
	First, Max time.Duration
}

// Delay returns the pause after attempt n, counted from zero. Up to a quarter is subtracted at random,
// so that callers which failed together do not retry together.
func (p Policy) Delay(n int) time.Duration {
	d := p.First
	for ; n > 0 && d < p.Max; n-- {
		d *= 2
	}
	d = min(d, p.Max)
	return d - rand.N(d/4+1)
}

// Sleep waits out the delay after attempt n, or returns the context's error.
func (p Policy) Sleep(ctx context.Context, n int) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(p.Delay(n)):
		return nil
	}
}

// Until calls done until it returns true or an error, or the context ends.
func (p Policy) Until(ctx context.Context, done func() (bool, error)) error {
	for n := 0; ; n++ {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if err := p.Sleep(ctx, n); err != nil {
			return err
		}
	}
}

// UntilNext returns the time until the next multiple of period that is more than a tenth of a period
// away. Timers that use it fire together, and so wake an idle process only once.
func UntilNext(period time.Duration) time.Duration {
	return time.Until(time.Now().Add(period + period/10).Truncate(period))
}
