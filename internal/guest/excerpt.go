package guest

import (
	"bytes"
	"fmt"
	"sync"
	"time"
)

const maxExcerpt = 256

// Excerpt keeps the start of the output of a probe or a hook. Once it is full it slows down writes, so
// that a program which prints without end cannot keep its reader busy.
type Excerpt struct {
	mu   sync.Mutex
	text []byte
}

func (e *Excerpt) Write(p []byte) (int, error) {
	e.mu.Lock()
	full := len(e.text) == maxExcerpt
	e.text = append(e.text, p[:min(len(p), maxExcerpt-len(e.text))]...)
	e.mu.Unlock()
	if full {
		time.Sleep(time.Millisecond)
	}
	return len(p), nil
}

// Failure returns an error with a non-zero exit code and the output that was kept.
func (e *Excerpt) Failure(code uint8) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if said := bytes.TrimSpace(e.text); len(said) > 0 {
		return fmt.Errorf("exit code %d: %s", code, said)
	}
	return fmt.Errorf("exit code %d", code)
}
