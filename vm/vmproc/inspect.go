package vmproc

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/torpor/torpor/vm"
)

// Usage implements vm.Meter.
func (p *Process) Usage() (vm.Usage, error) {
	proc, err := procfs.NewProc(p.proc.PID())
	if err != nil {
		return vm.Usage{}, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return vm.Usage{}, err
	}
	pages, err := proc.Statm()
	if err == nil && p.exited() {
		err = errExited
	}
	return vm.Usage{
		CPU: time.Duration(stat.CPUTime() * float64(time.Second)), Waited: waited(proc.PID),
		MemoryBytes: int64(stat.ResidentMemory()), OwnBytes: int64(pages.Resident-pages.Shared) * int64(os.Getpagesize()),
	}, err
}

// waited adds up the time that a process's threads have spent in a run queue. A thread that has ended counts for nothing.
func waited(pid int) (sum time.Duration) {
	threads, _ := procfs.AllThreads(pid)
	for _, thread := range threads {
		stat, _ := thread.Schedstat()
		sum += time.Duration(stat.WaitingNanoseconds)
	}
	return sum
}

// ShareTap implements vm.TapSharer.
func (p *Process) ShareTap(name string) (*os.File, error) {
	isTap := func(process, fd string) bool {
		// A descriptor that has been closed reads as empty, and does not match.
		info, _ := os.ReadFile(fmt.Sprintf("/proc/%s/fdinfo/%s", process, fd))
		return strings.Contains(string(info), "\niff:\t"+name+"\n")
	}
	pid := strconv.Itoa(p.proc.PID())
	entries, err := os.ReadDir("/proc/" + pid + "/fdinfo")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && isTap(pid, entry.Name()) {
			tap, err := p.proc.Descriptor(fd, name)
			if err != nil || isTap("self", fmt.Sprint(tap.Fd())) {
				return tap, err
			}
			// The hypervisor has reused the descriptor's number for something else.
			_ = tap.Close()
		}
	}
	return nil, fmt.Errorf("the hypervisor does not have the tap %s open", name)
}
