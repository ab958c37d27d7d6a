package pager

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/snapshot"
)

var poll = backoff.Policy{First: time.Millisecond, Max: 50 * time.Millisecond}

// State says whether a directory has a pager.
type State int

const (
	// None means that the last hypervisor was given the files themselves.
	None State = iota
	// Running means that a pager serves the files, or may do so.
	Running
	// Ended means that the pager is gone. A hypervisor that is still there has lost its files.
	Ended
)

// StateOf returns the state of the directory's pager.
func StateOf(dir string) State {
	lock, err := findLock(dir, aliveByte)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return None
	case err == nil && lock.Type == unix.F_UNLCK:
		return Ended
	default:
		return Running
	}
}

func findLock(dir string, at int64) (unix.Flock_t, error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
	f, err := os.Open(filepath.Join(dir, lockFile))
	if err != nil {
		return lock, err
	}
	defer f.Close()
	return lock, unix.FcntlFlock(f.Fd(), unix.F_GETLK, &lock)
}

// PID returns the ID of the process that serves the directory now, or zero.
func PID(dir string) int {
	lock, err := findLock(dir, servingByte)
	if err != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

// AwaitEnd ends the directory's pager, if it has one, and waits for that. A hypervisor that still uses the files loses them.
func AwaitEnd(ctx context.Context, dir string) error {
	return poll.Until(ctx, func() (bool, error) {
		if pid := PID(dir); pid > 0 {
			if group, err := unix.Getpgid(pid); err == nil && PID(dir) == pid {
				_ = unix.Kill(-group, unix.SIGKILL) // It may just have ended by itself.
			}
		}
		return StateOf(dir) != Running, nil
	})
}

// Hurry tells the pager that its guest has woken, so that the rest of the snapshot no longer competes with that.
func Hurry(dir string) {
	if StateOf(dir) == Running {
		_ = os.WriteFile(filepath.Join(dir, hurryFile), nil, 0o600) // The pager begins soon anyway.
	}
}

// Renew gives the directory's pager the credentials and keys that the remote has now.
func Renew(ctx context.Context, dir string, remote *snapshot.Remote) error {
	pid := PID(dir)
	if pid == 0 {
		return nil
	}
	access, err := remote.AccessFor(ctx, dir)
	if err != nil {
		return err
	}
	told, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/%d", pid, jobFD), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer told.Close()
	if PID(dir) != pid {
		return nil
	}
	j, err := readJob(told)
	if err != nil {
		return err
	}
	j.Access = access
	text, err := json.Marshal(j)
	if err == nil {
		// Whatever is left of a longer job comes after the end of this one, where no one reads.
		_, err = told.WriteAt(text, 0)
	}
	return err
}
