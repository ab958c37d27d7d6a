package process_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/test/testenv"
)

func TestAProcessIsFoundByItsLockAndNotItsNumber(t *testing.T) {
	sleep := func(dir string) (*process.Process, error) {
		return process.Start(dir, exec.CommandContext(t.Context(), "sleep", "600"))
	}
	dir := t.TempDir()
	ours, bystander := testenv.Value(sleep(dir))(t), testenv.Value(sleep(t.TempDir()))(t)
	if _, err := sleep(dir); !errors.Is(err, process.ErrRunning) {
		t.Fatalf("a second start: %v", err)
	}

	testenv.Must(t, os.WriteFile(filepath.Join(dir, "pid"), []byte(strconv.Itoa(bystander.PID())), 0o600))
	found := testenv.Value(process.Find(dir))(t)
	if found.PID() != ours.PID() {
		t.Fatalf("found process %d, want %d", found.PID(), ours.PID())
	}
	for range 2 {
		testenv.Must(t, found.Stop(t.Context(), syscall.SIGKILL))
	}
	<-ours.Done()
	if _, err := process.Find(dir); !errors.Is(err, process.ErrAbsent) {
		t.Errorf("after the exit: %v", err)
	}
}
