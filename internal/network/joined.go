package network

import (
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/snoop"
)

// snoopers listen for DHCP replies on the taps of joined bridges. Each starts before its guest runs,
// so that it misses no reply.
type snoopers struct {
	mu    sync.Mutex
	byTap map[string]snooper
}

type snooper struct {
	io.Closer
	// index is the tap's interface index, which distinguishes it from an earlier tap of the same name.
	index int
}

func (s *snoopers) open(tap string, mac net.HardwareAddr, leases *snoop.Table) error {
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return err
	}
	s.mu.Lock()
	same := s.byTap[tap].index == link.Attrs().Index
	s.mu.Unlock()
	if same {
		return nil
	}
	s.close(tap)
	closer, err := bridge.SnoopDHCP(tap, func(message []byte) { leases.HandleReply(mac, message) })
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byTap == nil {
		s.byTap = map[string]snooper{}
	}
	s.byTap[tap] = snooper{closer, link.Attrs().Index}
	return nil
}

func (s *snoopers) close(tap string) {
	s.mu.Lock()
	old, has := s.byTap[tap]
	delete(s.byTap, tap)
	s.mu.Unlock()
	if has {
		_ = old.Close()
	}
}

func (s *snoopers) closeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, old := range s.byTap {
		_ = old.Close()
	}
	s.byTap = nil
}

// orNone returns 0.0.0.0 in place of a missing address. A tap is confined to that until its guest has
// a lease.
func orNone(address netip.Addr) netip.Addr {
	if !address.IsValid() {
		return netip.IPv4Unspecified()
	}
	return address
}
