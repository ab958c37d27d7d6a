package agent

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/textfile"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// sleepDir is in /dev, because all containers share that, and a full-OS guest has it too.
	sleepDir = "/dev/torpor"
	// awakeName is a FIFO. The guest stays awake while any process has that open for writing.
	awakeName = "awake"
	// wakeAtName is a directory. Each file in it has a time at which the guest is to be awake.
	wakeAtName = "wake-at"

	maxWakeFiles, maxWakeText = 1024, 128
	latestWake                = 100 * 365 * 24 * time.Hour
)

// sleepRequests is where a guest's programs say what they need of a sleep.
type sleepRequests struct {
	dir string
	// awake is the reading end of the FIFO.
	awake int
}

func openSleepRequests(dir string) (r sleepRequests, err error) {
	fifo, times := filepath.Join(dir, awakeName), filepath.Join(dir, wakeAtName)
	if err := os.MkdirAll(times, 0o755); err != nil {
		return r, err
	}
	// The agent of a full-OS guest may have been restarted.
	if err := unix.Mkfifo(fifo, 0); err != nil && !errors.Is(err, unix.EEXIST) {
		return r, os.NewSyscallError("make "+fifo, err)
	}
	r.dir = dir
	r.awake, err = unix.Open(fifo, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	return r, errors.Join(err, unix.Chmod(dir, 0o755), unix.Chmod(fifo, 0o622), unix.Chmod(times, 0o1777))
}

func (r sleepRequests) terms() guest.SleepTerms {
	terms := guest.SleepTerms{Held: r.held()}
	if err := r.addWakeTimes(&terms); err != nil {
		terms.Problem = summary(err)
	}
	return terms
}

// held goes by the end of the file, which a FIFO has only while it has no writer. It drops what has been written.
func (r sleepRequests) held() bool {
	buf := make([]byte, 64<<10)
	n, _ := unix.Read(r.awake, buf)
	if n > 0 {
		n, _ = unix.Read(r.awake, buf)
	}
	return n != 0
}

// addWakeTimes also removes the files whose time has passed.
func (r sleepRequests) addWakeTimes(terms *guest.SleepTerms) error {
	dir := filepath.Join(r.dir, wakeAtName)
	entries, _ := os.ReadDir(dir) // If a program has removed the directory, it has no requests.
	left := len(entries)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if !entry.Type().IsRegular() {
			return fmt.Errorf("%s is not a regular file", path)
		}
		switch at, err := readWakeTime(path); {
		case errors.Is(err, os.ErrNotExist):
		case err != nil:
			return err
		case at.IsZero():
		case time.Until(at) < 0:
			if at.After(terms.Passed) {
				terms.Passed = at
			}
			_ = os.Remove(path) // It means nothing any more.
			left--
		case terms.WakeAt.IsZero() || at.Before(terms.WakeAt):
			terms.WakeAt = at
		}
	}
	if left > maxWakeFiles {
		return fmt.Errorf("%s has more than %d files", dir, maxWakeFiles)
	}
	return nil
}

// readWakeTime returns the zero time for an empty file.
func readWakeTime(path string) (at time.Time, err error) {
	text, err := textfile.Read(path, maxWakeText)
	if text = strings.TrimSpace(text); err != nil || text == "" {
		return at, err
	}
	at, err = time.Parse(time.RFC3339, strings.Replace(text, " ", "T", 1))
	if seconds, notNumber := strconv.ParseFloat(text, 64); notNumber == nil && seconds < math.MaxInt64>>16 {
		at, err = time.UnixMilli(int64(seconds*1000)), nil
	}
	// A small number is more likely meant as a duration.
	if err != nil || at.Year() < 2000 || time.Until(at) > latestWake {
		return at, fmt.Errorf("%s has %q, and not a time within 100 years, as seconds since 1970 or like 2030-01-02T15:04:05Z", path, text)
	}
	return at.UTC(), nil
}
