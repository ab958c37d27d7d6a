package network

import (
	"net/netip"
	"os"
	"time"

	"github.com/torpor/torpor/netwatch/bridge"
)

// ProbeMark keeps the packets of a probe from counting as activity, and from waking a guest.
const ProbeMark = bridge.NoiseMark

// Connection is a TCP connection of a guest.
type Connection = bridge.Connection

// Taps are the operations of Networks on the taps of VMs that are paused or may sleep.
type Taps interface {
	CloseGate(nic NIC, queue *os.File) (Gate, error)
	OpenGate(NIC) error
	Observe(nic NIC, address netip.Addr, known []Connection) (Activity, error)
	Hold(nic NIC, address netip.Addr, tap *os.File, called func(by string)) (Hold, error)
	Lease(NIC) (address netip.Addr, ends time.Time)
}

// Activity tracks a running guest's traffic. See bridge.Activity.
type Activity interface {
	Traffic() (latest string)
	Connections() []Connection
	Challenge()
	Close() error
}

// Hold keeps the tap of a sleeping guest. See bridge.Hold.
type Hold interface {
	Pad() error
	Shut() error
	Tap() (*os.File, error)
	Close() error
}

// Gate holds back frames for a waking guest. See bridge.Gate.
type Gate interface {
	Open() error
}

// CloseGate holds back the frames for the NIC's guest. See bridge.CloseGate.
func (n *Networks) CloseGate(c NIC, queue *os.File) (Gate, error) {
	return bridge.CloseGate(TapName(c.Owner), queue)
}

// OpenGate opens a gate that an earlier daemon may have left closed.
func (n *Networks) OpenGate(c NIC) error { return bridge.OpenGate(TapName(c.Owner)) }

// Observe starts to track the traffic and connections on the NIC's tap.
func (n *Networks) Observe(c NIC, address netip.Addr, known []Connection) (Activity, error) {
	b, _, err := n.find(c)
	if err != nil {
		return nil, err
	}
	return b.Observe(TapName(c.Owner), c.MAC, address, known, func() bool { return n.enforcement.isolates(address) })
}

// Hold keeps the NIC's tap while its guest sleeps. It takes ownership of tap, or opens the tap itself
// if that is nil.
func (n *Networks) Hold(c NIC, address netip.Addr, tap *os.File, called func(by string)) (Hold, error) {
	b, _, err := n.find(c)
	if err != nil {
		// Closing a nil file only returns an error.
		_ = tap.Close()
		return nil, err
	}
	return b.Hold(TapName(c.Owner), tap, c.MAC, address, called)
}

// Lease returns the NIC's address. If an external server leased it, Lease also returns when it
// expires.
func (n *Networks) Lease(c NIC) (address netip.Addr, ends time.Time) {
	if n.ExternalDHCP(c) {
		address, _ = n.Learned.Lookup(c.MAC)
		return address, n.Learned.Expiry(c.MAC)
	} else if n.Pool != nil {
		address, _ = n.Pool.Lookup(c.MAC)
	}
	return address, ends
}
