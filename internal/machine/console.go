package machine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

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
