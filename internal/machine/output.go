package machine

import (
	"bytes"
	"context"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/podlog"
	"github.com/torpor/torpor/internal/sparse"
)

const (
	// drainTime is how long the end of a command waits for the last of its output.
	drainTime = 20 * time.Second
	// keptConsole is how much of a console's file takes space.
	keptConsole = 4 << 20
)

var consolePoll = backoff.Policy{First: 20 * time.Millisecond, Max: 500 * time.Millisecond}

// collect stores the command's output, or else the console's. It returns how soon
// a wait for that ends.
func (w *worker) collect(now heard) time.Duration {
	t, dir, first := w.watch, w.path(logDir), w.record.Restarts
	if run := first + w.record.Reruns; w.record.Machine.logsConsole() {
		t.keep("logs", strconv.Itoa(run), func(ctx context.Context) { copyConsole(ctx, t.console, dir, run) })
		return lookAgain
	}

	// A guest that has nothing new is not asked, which spares a wake that work.
	key := keyIf(true, now.agent.BootID)
	if t.chores["logs"].key != key && now.logged < now.agent.Logged {
		t.keep("logs", "", nil)
		log := podlog.Resume(dir, now.agent.BootID)
		w.locked(func() { w.heard.logged = log.Offset() })
		t.keep("logs", keyIf(log.Offset() < now.agent.Logged, now.agent.BootID), func(ctx context.Context) { w.copyOutput(ctx, t, log, first) })
		if !now.exited.IsZero() {
			signal(w.wake)
		}
	}
	if left := drainTime - time.Since(now.exited); left > 0 {
		return left
	}
	return lookAgain
}

// logsConsole reports whether the command's input and output are the serial port's.
func (i identity) logsConsole() bool { return i.Config.System() || i.Version == 1 }

// copyConsole makes one more pass when ctx has ended.
func copyConsole(ctx context.Context, console, dir string, run int) {
	log := podlog.Resume(dir, consoleFile)
	_ = tailConsole(ctx, console, int64(log.Offset()), consolePoll, func(offset int64, text []byte) error {
		return log.Append(context.WithoutCancel(ctx), run, uint64(offset), time.Now(), text)
	})
}

func (w *worker) copyOutput(ctx context.Context, t *watch, log *podlog.Writer, firstRun int) {
	_ = retryDelay.Until(ctx, func() (bool, error) {
		_ = t.link.Logs(ctx, log.Offset(), func(c guest.Chunk) error {
			err := log.Append(ctx, firstRun+int(min(c.Run, maxRestarts)), c.Offset, time.Unix(0, c.UnixNano), c.Data)
			w.locked(func() {
				if w.heard.logged = log.Offset(); !w.heard.exited.IsZero() && w.heard.logged == w.heard.agent.Logged {
					signal(w.wake)
				}
			})
			return err
		})
		return false, nil
	})
}

// tailConsole passes on what a console's file holds from an offset on, until take
// fails or ctx ends. A negative offset is the file's end.
func tailConsole(ctx context.Context, path string, from int64, poll backoff.Policy, take func(offset int64, text []byte) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	for buf, idle, last := make([]byte, podlog.MaxText), 0, false; ; idle++ {
		size, err := f.Seek(0, io.SeekEnd)
		if from < 0 {
			from = size
		}
		for from = max(from, size-keptConsole); err == nil && from < size; idle = 0 {
			var n int
			if n, err = f.ReadAt(buf[:min(int64(len(buf)), size-from)], from); err == nil {
				err, from = take(from, buf[:n]), from+int64(n)
			}
		}
		if err != nil || last {
			return err
		}
		last = poll.Sleep(ctx, idle) != nil
	}
}

// trimConsole frees all but the end of the file, and moves nothing, so the hypervisor
// and every reader go on undisturbed. A failure leaves it for the next pass.
func trimConsole(path string) {
	if info, err := os.Stat(path); err != nil || sparse.Allocated(info) < 2*keptConsole {
		return
	} else if f, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
		_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, info.Size()-keptConsole)
		_ = f.Close()
	}
}

// ending is how a VM ended by itself.
type ending struct {
	code    uint8
	reboot  bool
	message string
}

// ending goes by the last words of a system's kernel, since a hypervisor exits alike in every case.
func (w *worker) ending() ending {
	var unhealthy bool
	w.locked(func() { unhealthy = w.unhealthy })
	var words []byte
	if w.record.Machine.Config.System() {
		words = lastBytes(w.path(runDir, consoleFile), 128)
	}
	switch {
	case unhealthy:
		return ending{Killed, false, "the VM was ended for failing its probe; its disk is kept"}
	case bytes.Contains(words, []byte("reboot: Power down")):
		return ending{0, false, "the guest powered off"}
	case bytes.Contains(words, []byte("reboot: Restarting system")):
		return ending{0, true, "the guest rebooted"}
	default:
		return ending{Killed, false, "the VM ended unexpectedly; its memory is lost and its disk is kept"}
	}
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
