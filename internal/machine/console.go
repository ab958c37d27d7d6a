package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/vm"
)

// consoleBacklog is how much of what came before a new reader gets.
const consoleBacklog = 16 << 10

// Console returns what joins a VM's serial port, whatever is known of its pod. That wakes a VM
// that sleeps, shows the end of the past first, and lasts as long as the hypervisor, the input and ctx do.
func (m *Manager) Console(which string) (func(ctx context.Context, in io.Reader, out io.Writer) error, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w, pod, err := m.named(which, true)
	if err != nil {
		return nil, err
	} else if w.record.Pod != pod.Pod || !w.record.used() {
		return nil, notRunning(w.report(pod))
	}
	driver, dir, log := w.driver(), w.path(runDir), w.path(runDir, consoleFile)
	return func(ctx context.Context, in io.Reader, out io.Writer) error {
		leave, err := m.visit(ctx, pod.Pod.UID)
		if err != nil {
			return err
		}
		defer leave()
		info, err := os.Stat(log)
		if err != nil {
			return fmt.Errorf("the guest has not run on this node: %w", err)
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		if instance, err := driver.Adopt(ctx, dir); errors.Is(err, vm.ErrAbsent) {
			cancel()
		} else if err != nil {
			return err
		} else {
			defer instance.Release()
			go func() { defer cancel(); typeInto(instance, in) }()
			go func() {
				select {
				case <-instance.Done():
					cancel()
				case <-ctx.Done():
				}
			}()
		}
		return tailConsole(ctx, log, max(0, info.Size()-consoleBacklog), echoPoll, func(_ int64, text []byte) error {
			_, err := out.Write(text)
			return err
		})
	}, nil
}

// typeInto returns at the end of the input, which is dropped if the console takes none.
func typeInto(instance vm.Instance, in io.Reader) {
	if console, has := instance.(vm.Console); has {
		if keyboard, err := console.Keyboard(); err == nil {
			defer keyboard.Close()
			_, _ = io.Copy(keyboard, in)
		}
	}
	_, _ = io.Copy(io.Discard, in)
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
