package network

import (
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/snoop"
)

// ears listen for leases on the taps of joined bridges, from before each guest runs.
type ears struct {
	mu    sync.Mutex
	byTap map[string]ear
}

type ear struct {
	io.Closer
	// index tells a tap from an earlier one of its name.
	index int
}

func (e *ears) open(tap string, mac net.HardwareAddr, leases *snoop.Table) error {
	link, err := net.InterfaceByName(tap)
	if err != nil {
		return err
	}
	e.mu.Lock()
	same := e.byTap[tap].index == link.Index
	if e.mu.Unlock(); same {
		return nil
	}
	e.close(tap)
	closer, err := bridge.Overhear(tap, func(message []byte) { leases.Hear(mac, message) })
	if err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.byTap == nil {
		e.byTap = map[string]ear{}
	}
	e.byTap[tap] = ear{closer, link.Index}
	return nil
}

func (e *ears) close(tap string) {
	e.mu.Lock()
	old, has := e.byTap[tap]
	delete(e.byTap, tap)
	if e.mu.Unlock(); has {
		_ = old.Close()
	}
}

func (e *ears) closeAll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, old := range e.byTap {
		_ = old.Close()
	}
	e.byTap = nil
}

// orNone is the address to which a port without a lease is confined.
func orNone(address netip.Addr) netip.Addr {
	if !address.IsValid() {
		return netip.IPv4Unspecified()
	}
	return address
}
