package machine

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
)

const (
	// Killed is the exit code of a command whose VM ended under it.
	Killed = 137
	// A run this long resets the delay between restarts, as on a kubelet.
	healthyRun = 10 * time.Minute
)

var rebootDelay = backoff.Policy{First: time.Second, Max: 5 * time.Minute}

// recover deals with a hypervisor that ended by itself. The disk is always kept.
func (w *worker) recover(ctx context.Context, in Intent) error {
	if w.record.Machine.Config.System() {
		// The daemon may have been away for its last words.
		once, cancel := context.WithCancel(ctx)
		cancel()
		copyConsole(once, w.path(runDir, consoleFile), w.path(logDir), w.record.Restarts+w.record.Reruns)
	}
	r := w.record
	end := w.ending()
	problem := lifecycle.Problem{Step: lifecycle.Boot, Reason: lifecycle.VMExited, Message: end.message}
	exit := guest.Exit{Started: r.Launched, Ended: time.Now()}
	switch unused := w.checkLocal(); {
	case unused == nil:
		r.Stage, problem.Step, problem.Message = lifecycle.Saved, lifecycle.Restore, "the hypervisor ended before its guest ran; the snapshot is whole"
	case unsure(unused):
		return unused
	case end.reboot || in.Spec.Restart.Restarts(int(end.code)) || in.Want.Leaving():
		// A leaving pod's policy does not speak for its successor.
		r.Stage, r.Restarts, r.Reruns, r.ExitCode, r.Exit = lifecycle.Cold, r.Restarts+r.Reruns+1, 0, end.code, exit
	default:
		r.Stage, r.Ended, r.ExitCode, r.Exit = lifecycle.Finished, exit.Ended, end.code, exit
	}
	if err := errors.Join(w.unplug(), w.store(r)); err != nil {
		return err
	}
	if time.Since(r.Launched) > healthyRun {
		w.crashes = 0
	}
	w.locked(func() { w.find(in.Pod.UID).since = time.Now() })
	if r.Stage != lifecycle.Finished || r.ExitCode != 0 {
		w.fail(in.Pod, problem, rebootDelay.Delay(w.crashes))
	}
	w.crashes++
	return w.shed()
}

// ending goes by the last words of a system's kernel, since a hypervisor exits alike in every case.
func (w *worker) ending() ending {
	var words []byte
	if w.record.Machine.Config.System() {
		words = lastBytes(w.path(runDir, consoleFile), 128)
	}
	switch {
	case w.record.Machine.Memory.Unhealthy.Failed:
		return ending{Killed, false, "the VM was ended for failing its probe; its disk is kept"}
	case bytes.Contains(words, []byte("reboot: Power down")):
		return ending{0, false, "the guest powered off"}
	case bytes.Contains(words, []byte("reboot: Restarting system")):
		return ending{0, true, "the guest rebooted"}
	default:
		return ending{Killed, false, "the VM ended unexpectedly; its memory is lost and its disk is kept"}
	}
}

// ending is how a VM ended by itself.
type ending struct {
	code    uint8
	reboot  bool
	message string
}

func lastBytes(path string, n int64) []byte {
	f, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	_, _ = f.Seek(-n, io.SeekEnd) // A shorter file is read whole.
	end, _ := io.ReadAll(io.LimitReader(f, n))
	return end
}
