package statedir

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/torpor/torpor/internal/host/process"
)

// lockWait is how long Lock waits for another holder. A child that a killed daemon had just
// forked has the daemon's lock until it executes its program.
const lockWait = 5 * time.Second

// Lock makes the directory, and keeps other daemons out of it until the file is closed.
func Lock(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(lockWait); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if lock, err := process.Lock(dir); !errors.Is(err, process.ErrRunning) {
			return lock, err
		}
	}
	return nil, fmt.Errorf("another node uses %s; stop it, or choose another directory", dir)
}
