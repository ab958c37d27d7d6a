package monitor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/machine/monitor/podlog"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/vm"
)

const (
	// keptConsole is how much of the end of a console's file takes space on the disk.
	keptConsole = 4 << 20
	// consoleBacklog is how much earlier output a new reader of the console gets.
	consoleBacklog = 16 << 10
	// fromEnd has tailConsole skip everything that has been written so far.
	fromEnd = -1
)

// echoPoll is quick enough for someone who types.
var echoPoll = backoff.Policy{First: 5 * time.Millisecond, Max: 25 * time.Millisecond}

// JoinConsole connects in and out to a VM's serial port, and shows the latest output first. It
// needs no monitor, and lasts for as long as the hypervisor, the input and ctx do.
func JoinConsole(ctx context.Context, driver vm.Driver, dir state.Dir, in io.Reader, out io.Writer) error {
	info, err := os.Stat(dir.Console())
	if err != nil {
		return fmt.Errorf("the guest has not run on this node: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	instance, err := driver.Adopt(ctx, dir.Run())
	switch {
	case errors.Is(err, vm.ErrAbsent):
		cancel() // Only the earlier output is shown.
	case err != nil:
		return err
	default:
		defer instance.Release()
		go func() {
			defer cancel()
			typeInto(instance, in)
		}()
		go func() {
			select {
			case <-instance.Done():
				cancel()
			case <-ctx.Done():
			}
		}()
	}
	return tailConsole(ctx, dir.Console(), max(0, info.Size()-consoleBacklog), echoPoll, func(_ int64, text []byte) error {
		_, err := out.Write(text)
		return err
	})
}

// typeInto returns at the end of the input, which it drops if the console takes none.
func typeInto(instance vm.Instance, in io.Reader) {
	if console, has := instance.(vm.Console); has {
		if keyboard, err := console.Keyboard(); err == nil {
			defer keyboard.Close()
			_, _ = io.Copy(keyboard, in)
		}
	}
	_, _ = io.Copy(io.Discard, in)
}

// tailConsole passes on what a console's file holds from an offset on, until take fails or ctx ends.
// It reads once more after ctx has ended.
func tailConsole(ctx context.Context, path string, from int64, poll backoff.Policy, take func(offset int64, text []byte) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	buf := make([]byte, podlog.MaxText)
	var lastRound bool
	for emptyRounds := 0; ; emptyRounds++ {
		size, err := f.Seek(0, io.SeekEnd)
		if err != nil {
			return err
		}
		if from == fromEnd {
			from = size
		}
		// Anything before that may have been trimmed.
		from = max(from, size-keptConsole)
		for from < size {
			n, err := f.ReadAt(buf[:min(int64(len(buf)), size-from)], from)
			if err != nil {
				return err
			}
			if err := take(from, buf[:n]); err != nil {
				return err
			}
			from += int64(n)
			emptyRounds = 0
		}
		if lastRound {
			return nil
		}
		lastRound = poll.Sleep(ctx, emptyRounds) != nil
	}
}

// TrimConsole frees all but the end of a console's file. It moves nothing, so the hypervisor and
// every reader go on undisturbed. A failure is left for the next call.
func TrimConsole(path string) {
	info, err := os.Stat(path)
	if err != nil || sparse.Allocated(info) < 2*keptConsole {
		return
	}
	if f, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
		_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, info.Size()-keptConsole)
		_ = f.Close()
	}
}

// LastWords returns the last line or two of a console's file, where a kernel says why it stopped.
func LastWords(path string) string {
	const length = 128
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	_, _ = f.Seek(-length, io.SeekEnd) // That fails for a shorter file, which is then read whole.
	end, _ := io.ReadAll(io.LimitReader(f, length))
	return string(end)
}
