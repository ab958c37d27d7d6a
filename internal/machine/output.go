package machine

import (
	"context"
	"strconv"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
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
	if run := first + w.record.Reruns; w.record.Machine.Config.System() {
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
