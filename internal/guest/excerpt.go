package guest

import (
	"bytes"
	"fmt"
	"sync"
	"time"
)

const maxExcerpt = 256

// Excerpt keeps the start of what a probe's or a hook's program says. It slows one
// that goes on, which must not keep its reader busy.
type Excerpt struct {
	mu   sync.Mutex
	text []byte
}

func (e *Excerpt) Write(p []byte) (int, error) {
	e.mu.Lock()
	full := len(e.text) == maxExcerpt
	e.text = append(e.text, p[:min(len(p), maxExcerpt-len(e.text))]...)
	if e.mu.Unlock(); full {
		time.Sleep(time.Millisecond)
	}
	return len(p), nil
}

// Failure describes an exit with a code other than zero.
func (e *Excerpt) Failure(code uint8) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if said := bytes.TrimSpace(e.text); len(said) > 0 {
		return fmt.Errorf("exit code %d: %s", code, said)
	}
	return fmt.Errorf("exit code %d", code)
}
