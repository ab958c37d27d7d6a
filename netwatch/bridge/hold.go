package bridge

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"unsafe"

	"github.com/mdlayher/arp"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	hosttap "github.com/torpor/torpor/internal/host/tap"
)

const (
	// blanks is the number of frames that Pad queues. Each hypervisor that starts may lose one.
	blanks = 16
	// blankType is an EtherType reserved for local experiments, which a guest ignores.
	blankType = 0x88b5
)

// Hold keeps the tap of a sleeping guest open, and answers ARP for the guest. Frames therefore wait in
// the tap's own queue, and the next hypervisor reads them in order. The queue has the link's
// txqueuelen, and drops frames when it is full.
type Hold struct {
	// ARP and other packets have separate listeners, so that a flood of one kind cannot crowd out the
	// other.
	arpRequests, calls *listener
	tap                *os.File
	guest              net.HardwareAddr
	address            netip.Addr
	shut               bool
}

// Hold takes ownership of open, a descriptor of the tap. If that is nil, it opens the tap itself and
// calls Shut and Pad. It passes a description of packets that arrive for the guest to called, which
// must not block.
func (b *Bridge) Hold(tap string, open *os.File, guest net.HardwareAddr, address netip.Addr, called func(by string)) (*Hold, error) {
	h := &Hold{tap: open, guest: guest, address: address}
	if err := h.open(tap, called); err != nil {
		return nil, errors.Join(fmt.Errorf("hold tap %s: %w", tap, err), h.Close())
	}
	return h, nil
}

func (h *Hold) open(tap string, called func(by string)) (err error) {
	anew := h.tap == nil
	if anew {
		h.tap, err = hosttap.Open(tap)
		if err == nil {
			err = h.Shut()
		}
	}
	if err == nil {
		h.calls, err = listen(tap, all(when(toGuest, wantsReply), skip), maxHeaders, func(wire []byte) { called(parseHeaders(wire, h.guest).String()) })
	}
	if err == nil {
		// Bypass the qdisc, because that of a tap which has just been opened is not active yet.
		err = control(h.calls.conn, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1) })
	}
	if err == nil && anew {
		err = h.Pad()
	}
	if err == nil {
		asking := when(toGuest, when(is(typeAt, 2, unix.ETH_P_ARP), when(has(arpTargetAt, h.address.AsSlice()), keep)))
		h.arpRequests, err = listen(tap, all(asking, skip), maxHeaders, func(wire []byte) {
			if _, request, ok := parseARP(wire); ok && request.Operation == arp.OperationRequest {
				// A peer that gets no ARP reply asks again.
				_ = h.answer(request)
			}
		})
	}
	return err
}

func (h *Hold) answer(request arp.Packet) error {
	reply, err := arpFrame(arp.OperationReply, h.guest, h.address, request.SenderHardwareAddr, request.SenderIP)
	if err != nil {
		return err
	}
	return control(h.tap, func(fd int) error {
		// The header's length depends on the hypervisor. A header of zeros requests no offloads.
		header, err := unix.IoctlGetUint32(fd, unix.TUNGETVNETHDRSZ)
		if err == nil {
			_, err = unix.Write(fd, append(make([]byte, header), reply...))
		}
		return err
	})
}

// Pad queues blank frames. A hypervisor may read and lose a frame while its guest is paused, and the
// blanks keep that from being a real one.
func (h *Hold) Pad() error {
	for range blanks {
		if err := send(h.calls.conn, blankFor(h.guest)); err != nil {
			return err
		}
	}
	return nil
}

func blankFor(to net.HardwareAddr) []byte {
	return slices.Concat(to, gatewayMAC, binary.BigEndian.AppendUint16(nil, blankType), make([]byte, 46))
}

// Shut filters the tap's queue, so that only blanks and packets that expect a reply enter it. It must
// not be called while a hypervisor has the tap.
func (h *Hold) Shut() error {
	blank := when(is(typeAt, 2, blankType), when(has(fromAt, gatewayMAC), keep))
	raw, err := bpf.Assemble(all(blank, wantsReply))
	if err != nil {
		return err
	}
	filter := unix.SockFprog{Len: uint16(len(raw)), Filter: (*unix.SockFilter)(unsafe.Pointer(&raw[0]))}
	err = control(h.tap, func(fd int) error {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TUNATTACHFILTER, uintptr(unsafe.Pointer(&filter))); errno != 0 {
			return fmt.Errorf("filter the tap's queue: %w", errno)
		}
		return nil
	})
	h.shut = h.shut || err == nil
	return err
}

// Tap removes the filter that Shut added, and returns the tap for a hypervisor to use.
func (h *Hold) Tap() (*os.File, error) {
	if h.shut {
		if err := control(h.tap, func(fd int) error { return unix.IoctlSetInt(fd, unix.TUNDETACHFILTER, 0) }); err != nil {
			return nil, fmt.Errorf("stop filtering the tap's queue: %w", err)
		}
		h.shut = false
	}
	return h.tap, nil
}

// Close releases the tap. The queued frames are dropped unless a hypervisor has the tap open.
func (h *Hold) Close() error {
	_, err := h.Tap()
	for _, l := range []*listener{h.calls, h.arpRequests} {
		if l != nil {
			err = errors.Join(err, l.Close())
		}
	}
	if h.tap != nil {
		err = errors.Join(err, h.tap.Close())
	}
	return err
}
