package bridge

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// fromGuest passes the ARP frames that came in through the tap. What leaves
// through it may be a neighbour's forgery.
var fromGuest = []bpf.Instruction{
	bpf.LoadExtension{Num: bpf.ExtType},
	bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.PACKET_OUTGOING, SkipTrue: 3},
	bpf.LoadAbsolute{Off: 12, Size: 2},
	bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.ETH_P_ARP, SkipTrue: 1},
	bpf.RetConstant{Val: 128},
	bpf.RetConstant{Val: 0},
}

// Port asks one guest by ARP, which a guest's firewall does not block. It
// implements netwatch.Port.
type Port struct {
	*listener
	bridge  *Bridge
	tap     string
	guest   net.HardwareAddr
	answers chan netip.Addr
}

// Listen opens the port of the guest that has the given MAC behind tap.
func (b *Bridge) Listen(tap string, guest net.HardwareAddr) (*Port, error) {
	p := &Port{bridge: b, tap: tap, guest: guest, answers: make(chan netip.Addr, 4)}
	var err error
	if p.listener, err = listen(tap, fromGuest, 128, p.take); err != nil {
		return nil, err
	}
	return p, nil
}

// Ask sends one ARP request.
func (p *Port) Ask(address netip.Addr) error {
	b, err := p.bridge.current(p.tap)
	if err != nil {
		return err
	}
	host := b.link.Attrs().HardwareAddr
	request, err := arp.NewPacket(arp.OperationRequest, host, b.gateway, p.guest, address)
	if err != nil {
		return err
	}
	frame := ethernet.Frame{Destination: p.guest, Source: host, EtherType: ethernet.EtherTypeARP}
	if frame.Payload, err = request.MarshalBinary(); err != nil {
		return err
	}
	wire, err := frame.MarshalBinary()
	if err != nil {
		return err
	}
	_ = p.conn.SetWriteDeadline(time.Now().Add(time.Second)) // Fails only once closed, as the write then does.
	// A full queue only means that the guest is not reading yet.
	if _, err := p.conn.WriteTo(wire, &packet.Addr{HardwareAddr: p.guest}); err != nil && !errors.Is(err, unix.ENOBUFS) {
		return fmt.Errorf("ask the guest by ARP: %w", err)
	}
	return nil
}

// Answers yields the address in each ARP reply that carries the guest's own MAC.
func (p *Port) Answers() <-chan netip.Addr { return p.answers }

func (p *Port) take(wire []byte) {
	var frame ethernet.Frame
	var reply arp.Packet
	if frame.UnmarshalBinary(wire) != nil || reply.UnmarshalBinary(frame.Payload) != nil {
		return
	}
	if reply.Operation == arp.OperationReply && bytes.Equal(frame.Source, p.guest) && bytes.Equal(reply.SenderHardwareAddr, p.guest) {
		select {
		case p.answers <- reply.SenderIP:
		default:
		}
	}
}
