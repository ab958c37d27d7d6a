// Package subscribers notifies callers when the lease of a NIC changes.
package subscribers

import (
	"net"
	"sync"
)

// Set holds the subscribers of all NICs. Its zero value is ready to use.
type Set struct {
	mu    sync.Mutex
	macOf map[*func()]string
}

// Add implements the Subscribe method of netwatch.Leases.
func (s *Set) Add(mac net.HardwareAddr, changed func()) (cancel func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.macOf == nil {
		s.macOf = map[*func()]string{}
	}
	s.macOf[&changed] = mac.String()
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.macOf, &changed)
	}
}

// Notify calls the subscribers of one NIC.
func (s *Set) Notify(mac string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for changed, of := range s.macOf {
		if of == mac {
			(*changed)()
		}
	}
}
