package monitor

import (
	"context"
	"strconv"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

const (
	// drainTime is how long the end of a pod waits for the last of its output.
	drainTime = 20 * time.Second
	// consoleSource is how a stored log says that it was copied from the serial console.
	consoleSource = "console.log"
)

var consolePoll = backoff.Policy{First: 20 * time.Millisecond, Max: 500 * time.Millisecond}

// collectLogs stores each container's output, or the console of a full-OS guest. It returns how soon the wait for that ends.
func (m *Monitor) collectLogs(wanted spec.VM, r state.Record, now Status) time.Duration {
	if m.fullOS {
		m.ensure(taskName{kind: logTask}, strconv.Itoa(r.Restarts+r.Reruns), func(ctx context.Context) { copyConsole(ctx, m.config.Dir, r) })
		return lifecycle.ResyncPeriod
	}
	for _, c := range wanted.Containers() {
		m.collectLog(c.Name, r.Container(c.Name).Restarts, now)
	}
	if left := drainTime - time.Since(now.exited); left > 0 {
		return left
	}
	return lifecycle.ResyncPeriod
}

// collectLog does not ask a container that has no new output for any, which spares a wake that work.
func (m *Monitor) collectLog(container string, firstRun int, now Status) {
	task, key := taskName{logTask, container}, keyIf(true, now.Agent.BootID)
	if m.tasks[task].key == key || !now.LogBehind(container) {
		return
	}
	m.stopTask(task)
	log := podlog.Resume(m.config.Dir.Logs(container), now.Agent.BootID)
	m.noteLogged(container, log.Offset())
	if log.Offset() < now.Agent.Container(container).Logged {
		m.ensure(task, key, func(ctx context.Context) { m.copyOutput(ctx, container, log, firstRun) })
	}
}

// noteLogged prompts the worker only when the last output of a pod that has ended is in.
func (m *Monitor) noteLogged(container string, offset uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.status.note(container, func(f *findings) { f.logged = offset })
	if !m.status.exited.IsZero() && !m.status.LogBehind(container) {
		m.config.Changed.Notify()
	}
}

func (m *Monitor) copyOutput(ctx context.Context, container string, log *podlog.Writer, firstRun int) {
	// The stream is opened again whenever it breaks, until ctx ends.
	_ = lifecycle.RetryDelay.Until(ctx, func() (bool, error) {
		_ = m.link.Logs(ctx, container, log.Offset(), func(c guest.Chunk) error {
			err := log.Append(ctx, firstRun+int(min(c.Run, maxRestarts)), c.Offset, time.Unix(0, c.UnixNano), c.Data)
			m.noteLogged(container, log.Offset())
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
	log := podlog.Resume(dir.Logs(guest.Main), consoleSource)
	_ = tailConsole(ctx, dir.Console(), int64(log.Offset()), consolePoll, func(offset int64, text []byte) error {
		return log.Append(context.WithoutCancel(ctx), r.Restarts+r.Reruns, uint64(offset), time.Now(), text)
	})
}
