package agent

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// setClock leaves a clock that is about right. A time that was slow to arrive lies
// in the past, so one that is ahead is believed sooner.
func setClock(now time.Time) error {
	if ahead := time.Until(now); ahead < 50*time.Millisecond && ahead > -time.Second {
		return nil
	}
	spec := unix.NsecToTimespec(now.UnixNano())
	return os.NewSyscallError("set the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &spec))
}

func reseed(random int, entropy []byte) error {
	_, err := unix.Write(random, entropy)
	if err == nil {
		err = unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0)
	}
	return os.NewSyscallError("reseed the random generator", err)
}
