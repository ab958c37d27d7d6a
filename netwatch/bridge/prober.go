package bridge

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"golang.org/x/sys/unix"
)

// fromGuest keeps the ARP frames that the guest itself sent. Those going to the guest may have been
// forged by a neighbour.
var fromGuest = all(when(toGuest, skip), when(is(typeAt, 2, unix.ETH_P_ARP), keep), skip)

// Prober checks a guest's address by ARP, which a guest's firewall does not block. It implements
// netwatch.Prober.
type Prober struct {
	*listener
	bridge  *Bridge
	tap     string
	guest   net.HardwareAddr
	answers chan netip.Addr
}

// Listen returns a Prober for the guest that has the given MAC behind tap.
func (b *Bridge) Listen(tap string, guest net.HardwareAddr) (*Prober, error) {
	p := &Prober{bridge: b, tap: tap, guest: guest, answers: make(chan netip.Addr, 4)}
	var err error
	p.listener, err = listen(tap, fromGuest, maxHeaders, p.take)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// Ask sends one ARP request.
func (p *Prober) Ask(address netip.Addr) error {
	b, err := p.bridge.current(p.tap)
	if err != nil {
		return err
	}
	host := b.link.Attrs().HardwareAddr
	wire, err := arpFrame(arp.OperationRequest, host, b.gateway, p.guest, address)
	if err == nil {
		err = send(p.conn, wire)
	}
	if err != nil {
		return fmt.Errorf("ask the guest by ARP: %w", err)
	}
	return nil
}

// Answers yields the address in each ARP reply that carries the guest's own MAC.
func (p *Prober) Answers() <-chan netip.Addr { return p.answers }

func (p *Prober) take(wire []byte) {
	frame, reply, ok := parseARP(wire)
	if ok && reply.Operation == arp.OperationReply && bytes.Equal(frame.Source, p.guest) && bytes.Equal(reply.SenderHardwareAddr, p.guest) {
		select {
		case p.answers <- reply.SenderIP:
		default:
		}
	}
}

func arpFrame(operation arp.Operation, from net.HardwareAddr, sender netip.Addr, to net.HardwareAddr, target netip.Addr) ([]byte, error) {
	message, err := arp.NewPacket(operation, from, sender, to, target)
	if err != nil {
		return nil, err
	}
	frame := ethernet.Frame{Destination: to, Source: from, EtherType: ethernet.EtherTypeARP}
	frame.Payload, err = message.MarshalBinary()
	if err != nil {
		return nil, err
	}
	return frame.MarshalBinary()
}

func parseARP(wire []byte) (frame ethernet.Frame, message arp.Packet, ok bool) {
	ok = frame.UnmarshalBinary(wire) == nil && frame.EtherType == ethernet.EtherTypeARP && message.UnmarshalBinary(frame.Payload) == nil
	return frame, message, ok
}
