package vmproc

import (
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/test/testenv"
)

func TestAProcessThatSharesItsCPUHasWaited(t *testing.T) {
	var one unix.CPUSet
	one.Set(int(testenv.Value(testenv.Value(procfs.Self())(t).Stat())(t).Processor))
	var pid int
	for range 2 {
		busy := exec.CommandContext(t.Context(), "sh", "-c", "while :; do :; done")
		testenv.Must(t, busy.Start())
		t.Cleanup(func() { _ = busy.Wait() })
		pid = busy.Process.Pid
		testenv.Must(t, unix.SchedSetaffinity(pid, &one))
	}
	testenv.Eventually(t, func() error {
		if sum := waited(pid); sum < 100*time.Millisecond {
			return fmt.Errorf("it has waited for %s", sum)
		}
		return nil
	})
}
