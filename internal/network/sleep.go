package network

import (
	"net/netip"
	"os"
	"time"

	"github.com/torpor/torpor/netwatch/bridge"
)

// ProbeMark keeps the packets of a probe from counting as activity, and from waking a guest.
const ProbeMark = bridge.NoiseMark

// Connection is one of a guest's, by TCP.
type Connection = bridge.Connection

// Ports is what Networks do for machines that are paused or may sleep.
type Ports interface {
	CloseGate(card Card, queue *os.File) (Gate, error)
	OpenGate(Card) error
	Observe(card Card, address netip.Addr, known []Connection) (Activity, error)
	Hold(card Card, address netip.Addr, tap *os.File, called func(by string)) (Hold, error)
	Lease(Card) (address netip.Addr, ends time.Time)
}

// Activity is as bridge.Activity.
type Activity interface {
	Traffic() (latest string)
	Connections() []Connection
	Challenge()
	Close() error
}

// Hold is as bridge.Hold.
type Hold interface {
	Pad() error
	Shut() error
	Tap() (*os.File, error)
	Close() error
}

// Gate is as bridge.Gate.
type Gate interface {
	Open() error
}

// CloseGate holds back the frames for the card's guest, as bridge.CloseGate does.
func (n *Networks) CloseGate(c Card, queue *os.File) (Gate, error) {
	return bridge.CloseGate(TapName(c.Owner), queue)
}

// OpenGate opens a gate that an earlier daemon may have left closed.
func (n *Networks) OpenGate(c Card) error { return bridge.OpenGate(TapName(c.Owner)) }

// Observe follows what the card's guest does on its tap.
func (n *Networks) Observe(c Card, address netip.Addr, known []Connection) (Activity, error) {
	b, _, err := n.find(c)
	if err != nil {
		return nil, err
	}
	return b.Observe(TapName(c.Owner), c.MAC, address, known)
}

// Hold stands in for the card's guest. It takes over tap, and opens its own if that is nil.
func (n *Networks) Hold(c Card, address netip.Addr, tap *os.File, called func(by string)) (Hold, error) {
	b, _, err := n.find(c)
	if err != nil {
		_ = tap.Close() // It may be nil.
		return nil, err
	}
	return b.Hold(TapName(c.Owner), tap, c.MAC, address, called)
}

// Lease returns the card's address, and when that runs out if it is lent.
func (n *Networks) Lease(c Card) (address netip.Addr, ends time.Time) {
	if n.Lent(c) {
		address, _ = n.Learned.Lookup(c.MAC)
		return address, n.Learned.Expiry(c.MAC)
	} else if n.Pool != nil {
		address, _ = n.Pool.Lookup(c.MAC)
	}
	return address, ends
}
