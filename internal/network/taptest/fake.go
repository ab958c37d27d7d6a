package taptest

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/network"
)

// Fake implements network.Taps with values in memory, so it works under a fake clock.
type Fake struct {
	// Lookup returns the address of a MAC.
	Lookup func(net.HardwareAddr) (netip.Addr, bool)
	// Step is optional. It is called before each operation on a hold, and can make that fail.
	Step func(what string) error

	mu        sync.Mutex
	listeners []*listener
	// open holds the connections that each guest really has.
	open map[string][]network.Connection
	ends time.Time
	// gated holds the VMs whose gate is closed.
	gated map[string]bool
}

// listener is an Activity or a Hold.
type listener struct {
	*Fake
	owner, latest string
	known         []network.Connection
	called        func(by string)
}

func (f *Fake) step(what string) error {
	if f.Step == nil {
		return nil
	}
	return f.Step(what)
}

func (f *Fake) each(owner string, do func(*listener)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, l := range f.listeners {
		if l.owner == owner {
			do(l)
		}
	}
}

func (f *Fake) add(l *listener) *listener {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.listeners = append(f.listeners, l)
	return l
}

// Send sends a datagram to the VM with the given id, and reports whether its tap is held.
func (f *Fake) Send(owner string) (held bool) {
	const datagram = "UDP from a test to port 9"
	f.each(owner, func(l *listener) {
		l.latest = datagram
		if l.called != nil {
			l.called(datagram)
			held = true
		}
	})
	return held
}

// Held reports whether the node holds the VM's tap in place of its guest.
func (f *Fake) Held(owner string) (held bool) {
	f.each(owner, func(l *listener) { held = held || l.called != nil })
	return held
}

// Connect opens a connection to the VM.
func (f *Fake) Connect(owner string) (c network.Connection, end func()) {
	f.mu.Lock()
	if f.open == nil {
		f.open = map[string][]network.Connection{}
	}
	c = network.Connection{Peer: netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(1+len(f.open[owner]))), Port: 80}
	f.open[owner] = append(f.open[owner], c)
	f.mu.Unlock()
	f.each(owner, func(l *listener) { l.known = append(l.known, c) })
	return c, func() {
		ended := func(other network.Connection) bool { return other == c }
		f.each(owner, func(l *listener) { l.known = slices.DeleteFunc(l.known, ended) })
		f.mu.Lock()
		defer f.mu.Unlock()
		f.open[owner] = slices.DeleteFunc(f.open[owner], ended)
	}
}

// ExpireLeasesAt makes every lease expire at the given time, as an external server's would.
func (f *Fake) ExpireLeasesAt(ends time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ends = ends
}

// Listeners counts the activities and holds that have not been closed.
func (f *Fake) Listeners() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.listeners)
}

// Gated reports whether frames for the VM are held back.
func (f *Fake) Gated(owner string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.gated[owner]
}

type gate struct {
	ports *Fake
	nic   network.NIC
}

func (g gate) Open() error { return g.ports.OpenGate(g.nic) }

// CloseGate implements network.Taps.
func (f *Fake) CloseGate(nic network.NIC, _ *os.File) (network.Gate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.gated == nil {
		f.gated = map[string]bool{}
	}
	f.gated[nic.Owner] = true
	return gate{f, nic}, nil
}

// OpenGate implements network.Taps.
func (f *Fake) OpenGate(nic network.NIC) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.gated, nic.Owner)
	return nil
}

// Observe implements network.Taps.
func (f *Fake) Observe(nic network.NIC, _ netip.Addr, known []network.Connection) (network.Activity, error) {
	return f.add(&listener{Fake: f, owner: nic.Owner, known: slices.Clone(known)}), nil
}

// Hold implements network.Taps.
func (f *Fake) Hold(nic network.NIC, _ netip.Addr, _ *os.File, called func(by string)) (network.Hold, error) {
	if err := f.step("holds the port"); err != nil {
		return nil, err
	}
	return f.add(&listener{Fake: f, owner: nic.Owner, called: called}), nil
}

// Lease implements network.Taps.
func (f *Fake) Lease(nic network.NIC) (netip.Addr, time.Time) {
	address, _ := f.Lookup(nic.MAC)
	f.mu.Lock()
	defer f.mu.Unlock()
	return address, f.ends
}

func (l *listener) Traffic() (latest string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	latest, l.latest = l.latest, ""
	return latest
}

func (l *listener) Connections() []network.Connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.known)
}

func (l *listener) Challenge() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.known = slices.DeleteFunc(l.known, func(c network.Connection) bool { return !slices.Contains(l.open[l.owner], c) })
}

func (l *listener) Pad() error             { return l.step("pads the queue") }
func (l *listener) Shut() error            { return l.step("shuts the port") }
func (l *listener) Tap() (*os.File, error) { return nil, l.step("hands over the tap") }

func (l *listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.listeners = slices.DeleteFunc(l.listeners, func(other *listener) bool { return other == l })
	return nil
}
