package state

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/machine/spec"
)

// maxServed is how many requests a machine remembers. A request that a template still has after so many others is served again.
const maxServed = 1000

// Served has a hash of each request for a rollback or a boot that a machine has served or refused, the oldest first.
type Served []string

// Request is the kind of a request.
type Request string

// The kinds of request that are served once.
const (
	RollbackRequest Request = "rollback"
	RebootRequest   Request = "reboot"
)

func (r Request) hash(text string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(string(r)+" "+text)))
}

// Lacks reports whether a request is still to be served. The empty text is none.
func (s Served) Lacks(kind Request, text string) bool {
	return text != "" && !slices.Contains(s, kind.hash(text))
}

// With returns the list once a request has been served.
func (s Served) With(kind Request, text string) Served {
	if !s.Lacks(kind, text) {
		return s
	}
	return slices.Concat(s[max(len(s)+1-maxServed, 0):], Served{kind.hash(text)})
}

// Rollback is what has become of a request for one.
type Rollback struct {
	Request string `json:"request"`
	Refused bool   `json:"refused,omitempty"`
	Message string `json:"message,omitempty"`
}

// RebootAsked reports whether the pod asks for a boot that the machine has not had.
func (m Machine) RebootAsked(wanted spec.VM) bool {
	return m.Served.Lacks(RebootRequest, wanted.Reboot)
}

// ConcludeRollback records the outcome of a request.
func (m *Machine) ConcludeRollback(outcome Rollback) {
	m.Rollback, m.Served = outcome, m.Served.With(RollbackRequest, outcome.Request)
}
