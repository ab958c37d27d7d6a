package agent

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A clock that is further behind or ahead than this is stepped instead of slewed. The limits differ
// because a step back harms programs more than a step forward.
const maxBehind, maxAhead = 50 * time.Millisecond, 500 * time.Millisecond

// setClock sets the clock unless it is already about right. A time that was slow to arrive lies in the
// past, so the clock is set back only if it is a whole second ahead.
func setClock(now time.Time) error {
	if behind := time.Until(now); behind < maxBehind && behind > -time.Second {
		return nil
	}
	spec := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("set the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
}

// shiftClock corrects drift, unless a time service in the guest already synchronises the clock.
func shiftClock(shift time.Duration) error {
	if shift == 0 {
		return nil
	}
	var state unix.Timex
	if _, err := unix.Adjtimex(&state); err != nil || state.Status&unix.STA_UNSYNC == 0 {
		return os.NewSyscallError("read the clock's state", err)
	}
	// The kernel applies a small shift gradually, by running the clock up to 0.05% faster or slower.
	change := unix.Timex{Modes: unix.ADJ_OFFSET_SINGLESHOT, Offset: shift.Microseconds()}
	if shift >= maxBehind || shift <= -maxAhead {
		change = unix.Timex{Modes: unix.ADJ_SETOFFSET, Time: unix.NsecToTimeval(shift.Nanoseconds())}
	}
	_, err := unix.Adjtimex(&change)
	return os.NewSyscallError("correct the clock", err)
}
