package bridge

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/mdlayher/arp"
	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// readPause bounds what a guest that floods its port with ARP costs the node.
const readPause = 5 * time.Millisecond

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
	bridge  *Bridge
	guest   net.HardwareAddr
	conn    *packet.Conn
	answers chan netip.Addr
	closed  chan struct{}
}

// Listen opens the port of the guest that has the given MAC behind tap.
func (b *Bridge) Listen(tap string, guest net.HardwareAddr) (*Port, error) {
	link, err := net.InterfaceByName(tap)
	if err != nil {
		return nil, fmt.Errorf("find tap %s: %w", tap, err)
	}
	filter, err := bpf.Assemble(fromGuest)
	if err != nil {
		return nil, err
	}
	// The bridge takes a port's frames before any one protocol sees them.
	conn, err := packet.Listen(link, packet.Raw, unix.ETH_P_ALL, &packet.Config{Filter: filter})
	if err != nil {
		return nil, fmt.Errorf("listen on %s (this needs CAP_NET_RAW): %w", tap, err)
	}
	p := &Port{bridge: b, guest: guest, conn: conn, answers: make(chan netip.Addr, 4), closed: make(chan struct{})}
	go p.read()
	return p, nil
}

// Ask sends one ARP request.
func (p *Port) Ask(address netip.Addr) error {
	host := p.bridge.link.Attrs().HardwareAddr
	request, err := arp.NewPacket(arp.OperationRequest, host, p.bridge.gateway, p.guest, address)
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

// Close stops listening.
func (p *Port) Close() error {
	err := p.conn.Close()
	<-p.closed
	return err
}

func (p *Port) read() {
	defer close(p.closed)
	buf := make([]byte, 128)
	for ; ; time.Sleep(readPause) {
		n, _, err := p.conn.ReadFrom(buf)
		// Any other error comes from the link, and passes when it is up again.
		if errors.Is(err, unix.EBADF) || errors.Is(err, os.ErrClosed) || errors.Is(err, net.ErrClosed) {
			return
		}
		var frame ethernet.Frame
		var reply arp.Packet
		if err != nil || frame.UnmarshalBinary(buf[:n]) != nil || reply.UnmarshalBinary(frame.Payload) != nil {
			continue
		}
		if reply.Operation == arp.OperationReply && bytes.Equal(frame.Source, p.guest) && bytes.Equal(reply.SenderHardwareAddr, p.guest) {
			select {
			case p.answers <- reply.SenderIP:
			default:
			}
		}
	}
}
