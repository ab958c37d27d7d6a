package idle

import (
	"time"

	"github.com/torpor/torpor/internal/machine/state"
)

// Alarm returns the first time at which a sleeping guest has to be woken, and by what. That time is zero if there is none.
func Alarm(s state.Sleep) (at time.Time, by string) {
	for _, alarm := range []struct {
		at time.Time
		by string
	}{{s.WakeBy, ByLease}, {s.Asked, "the time that it has asked for"}, {s.Due, "its pod's schedule"}} {
		if !alarm.at.IsZero() && (at.IsZero() || alarm.at.Before(at)) {
			at, by = alarm.at, alarm.by
		}
	}
	return at, by
}
