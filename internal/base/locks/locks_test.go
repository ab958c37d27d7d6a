package locks

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheWaitAtAGateUsesUpNoOnesTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, began := make(Semaphore, 2), time.Now()
		var all sync.WaitGroup
		for range 100 {
			all.Go(func() {
				if err := gate.Within(t.Context(), 2*time.Second, func(ctx context.Context) error { time.Sleep(time.Second); return ctx.Err() }); err != nil {
					t.Error(err)
				}
			})
		}
		all.Wait()
		if time.Since(began) != 50*time.Second {
			t.Errorf("100 seconds of work took %s, two at a time", time.Since(began))
		}
	})
}
