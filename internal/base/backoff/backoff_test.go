package backoff

import (
	"math"
	"testing"
	"time"
)

func TestDelayDoublesToItsCapWithJitter(t *testing.T) {
	p := Policy{First: time.Second, Max: time.Minute}
	for attempt, full := range map[int]time.Duration{0: time.Second, 3: 8 * time.Second, 6: time.Minute, math.MaxInt: time.Minute} {
		seen := map[time.Duration]bool{}
		for range 100 {
			d := p.Delay(attempt)
			seen[d] = true
			if d > full || d < full*3/4 {
				t.Fatalf("attempt %d waits %s, want a little under %s", attempt, d, full)
			}
		}
		if len(seen) == 1 {
			t.Errorf("attempt %d always waits the same", attempt)
		}
	}
}
