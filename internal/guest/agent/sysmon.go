package agent

import (
	"fmt"
	"os"
	"time"
)

// sysmonSlack is how late the timers of Go's monitor thread may be. A goroutine can wait that long for another's blocking call.
const sysmonSlack = 2 * time.Millisecond

// calmSysmon keeps that thread from waking every 20 microseconds while the agent is busy. A timer is so dear in a guest that
// this would take a third of the processor. If it fails, the agent is only slower.
func calmSysmon() {
	tasks, err := os.Open("/proc/self/task")
	if err != nil {
		return
	}
	defer tasks.Close()
	// Threads are listed in the order of their creation, and the runtime starts this one first.
	if threads, _ := tasks.Readdirnames(2); len(threads) == 2 {
		_ = os.WriteFile("/proc/"+threads[1]+"/timerslack_ns", fmt.Append(nil, sysmonSlack.Nanoseconds()), 0)
	}
}
