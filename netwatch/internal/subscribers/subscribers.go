// Package subscribers tells those who follow a card's lease that it has changed.
package subscribers

import (
	"net"
	"sync"
)

// Set is ready as it is.
type Set struct {
	mu    sync.Mutex
	macOf map[*func()]string
}

// Add is netwatch.Leases' Subscribe.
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

// Notify calls those of one card.
func (s *Set) Notify(mac string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for changed, of := range s.macOf {
		if of == mac {
			(*changed)()
		}
	}
}
