package monitor

import (
	"context"
	"strconv"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/internal/machine/state"
)

const (
	// drainTime is how long the end of a command waits for the last of its output.
	drainTime = 20 * time.Second
	// consoleSource is how a stored log says that it was copied from the serial console.
	consoleSource = "console.log"
)

var consolePoll = backoff.Policy{First: 20 * time.Millisecond, Max: 500 * time.Millisecond}

// collectLog stores the command's output, or the console of a full-OS guest. It returns how soon the wait for that ends.
func (m *Monitor) collectLog(r state.Record, now Status) time.Duration {
	if m.fullOS {
		m.ensure(logTask, strconv.Itoa(r.Restarts+r.Reruns), func(ctx context.Context) { copyConsole(ctx, m.config.Dir, r) })
		return lifecycle.ResyncPeriod
	}

	// A guest that has no new output is not asked for any, which spares a wake that work.
	key := keyIf(true, now.Agent.BootID)
	if m.tasks[logTask].key != key && now.LogBehind() {
		m.stopTask(logTask)
		log := podlog.Resume(m.config.Dir.Logs(), now.Agent.BootID)
		m.noteLogged(log.Offset())
		if log.Offset() < now.Agent.Logged {
			m.ensure(logTask, key, func(ctx context.Context) { m.copyOutput(ctx, log, r.Restarts) })
		}
	}
	if left := drainTime - time.Since(now.exited); left > 0 {
		return left
	}
	return lifecycle.ResyncPeriod
}

// noteLogged prompts the worker only when the last output of a command that has exited is in.
func (m *Monitor) noteLogged(offset uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.status.logged = offset
	if !m.status.exited.IsZero() && !m.status.LogBehind() {
		m.config.Changed.Notify()
	}
}

func (m *Monitor) copyOutput(ctx context.Context, log *podlog.Writer, firstRun int) {
	// The stream is opened again whenever it breaks, until ctx ends.
	_ = lifecycle.RetryDelay.Until(ctx, func() (bool, error) {
		_ = m.link.Logs(ctx, log.Offset(), func(c guest.Chunk) error {
			err := log.Append(ctx, firstRun+int(min(c.Run, maxRestarts)), c.Offset, time.Unix(0, c.UnixNano), c.Data)
			m.noteLogged(log.Offset())
			return err
		})
		return false, nil
	})
}

// FlushConsole stores what the console of a full-OS guest holds beyond the pod's log.
func FlushConsole(dir state.Dir, r state.Record) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	copyConsole(ended, dir, r)
}

// copyConsole copies until ctx ends, and then once more.
func copyConsole(ctx context.Context, dir state.Dir, r state.Record) {
	log := podlog.Resume(dir.Logs(), consoleSource)
	_ = tailConsole(ctx, dir.Console(), int64(log.Offset()), consolePoll, func(offset int64, text []byte) error {
		return log.Append(context.WithoutCancel(ctx), r.Restarts+r.Reruns, uint64(offset), time.Now(), text)
	})
}
