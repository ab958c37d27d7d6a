package machine

import (
	"testing"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

func TestTwoStepsThatFailInTurnsAreBothHeldBack(t *testing.T) {
	var a attempt
	steps := []lifecycle.Step{lifecycle.Grow, lifecycle.FallAsleep}
	for _, step := range steps {
		if postponed := a.prepare(task{step: step}, false); postponed != lifecycle.Idle {
			t.Fatalf("%q is held back before it has failed", postponed)
		}
		a.failure = failure{problem: lifecycle.Problem{Step: step}, retryAt: time.Now().Add(time.Hour), failures: 1}
	}
	for _, step := range steps {
		if a.prepare(task{step: step}, false) != step || a.failures != 1 {
			t.Errorf("%q is tried again at once", step)
		}
	}
	a.prepare(task{}, false)
	if a.prepare(task{step: lifecycle.Grow}, false) != lifecycle.Idle {
		t.Error("a failure outlasts a time in which nothing was required")
	}
}
