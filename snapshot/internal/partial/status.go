package partial

import (
	"bytes"
	"encoding/json"
	"os"
	"time"
)

const (
	// statusFile keeps its size and its block, so that it can be rewritten on a full disk.
	statusFile  = "status"
	statusBytes = 4096
	maxProblem  = 512
)

// Status is what whoever fills the directory says of that. It stays once the directory is whole.
type Status struct {
	Began time.Time `json:"began"`
	// Ended is zero while pages are absent.
	Ended time.Time `json:"ended,omitzero"`
	// Pages counts the snapshot's non-zero pages, and Absent those that the files lack.
	Pages  int64 `json:"pages"`
	Absent int64 `json:"absent"`
	// Moved is how many bytes have come from the registry.
	Moved int64 `json:"moved"`
	// WaitingSince is when the guest began to wait for a page, if it does.
	WaitingSince time.Time `json:"waitingSince,omitzero"`
	// Waited is when a wait of a second or more last ended.
	Waited time.Time `json:"waited,omitzero"`
	// Problem is why the last download failed, unless one has succeeded since. Damaged is true if the registry's copy is at fault.
	Problem string `json:"problem,omitempty"`
	Damaged bool   `json:"damaged,omitempty"`
}

// ReadStatus returns the zero Status if there is none, or it is just being written.
func ReadStatus(dir string) (s Status) {
	text, _ := os.ReadFile(path(dir, statusFile))
	if json.Unmarshal(text, &s) != nil {
		return Status{}
	}
	return s
}

// Write replaces the status.
func (s Status) Write(dir string) error {
	s.Problem = s.Problem[:min(len(s.Problem), maxProblem)]
	text, err := json.Marshal(s)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path(dir, statusFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.Write(append(text, bytes.Repeat([]byte{' '}, statusBytes-len(text))...))
	return err
}
