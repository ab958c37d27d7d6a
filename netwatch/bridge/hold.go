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
)

const (
	// blanks is how many hypervisors may each lose a frame before one that matters is next.
	blanks = 16
	// blankType is set aside for local experiments, so a guest ignores it.
	blankType = 0x88b5
)

// Hold stands in for a guest that has no hypervisor. It answers ARP, and keeps the tap
// open. So frames wait in the tap's own queue, for the next hypervisor to read in order.
// The queue is as long as the link's, and a frame that finds it full is dropped.
type Hold struct {
	// They are two, so that a flood of one kind crowds out none of the other.
	asks, calls *listener
	tap         *os.File
	guest       net.HardwareAddr
	address     netip.Addr
	shut        bool
}

// Hold takes over the hypervisor's descriptor of the tap. Without one, it opens the tap, and
// pads and shuts it. Called describes packets that wait for the guest, and must not block.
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
		if h.tap, err = openTap(tap); err == nil {
			err = h.Shut()
		}
	}
	if err == nil {
		h.calls, err = listen(tap, all(when(toGuest, calling), skip), maxHeaders, func(wire []byte) { called(headingOf(wire, h.guest).String()) })
	}
	if err == nil {
		// A tap that has just been opened has no queueing discipline yet.
		err = control(h.calls.conn, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1) })
	}
	if err == nil && anew {
		err = h.Pad()
	}
	if err == nil {
		asking := when(toGuest, when(is(typeAt, 2, unix.ETH_P_ARP), when(has(arpTargetAt, h.address.AsSlice()), keep)))
		h.asks, err = listen(tap, all(asking, skip), maxHeaders, func(wire []byte) {
			if _, request, ok := parseARP(wire); ok && request.Operation == arp.OperationRequest {
				_ = h.answer(request) // Whoever gets no answer asks again.
			}
		})
	}
	return err
}

func openTap(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	// The kernel would look for the filter of a holder that died at the same address in this process.
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR | unix.IFF_NOFILTER)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (h *Hold) answer(request arp.Packet) error {
	reply, err := arpFrame(arp.OperationReply, h.guest, h.address, request.SenderHardwareAddr, request.SenderIP)
	if err != nil {
		return err
	}
	return control(h.tap, func(fd int) error {
		// Each hypervisor chooses the length of the header, which as zeros asks for no offload.
		header, err := unix.IoctlGetUint32(fd, unix.TUNGETVNETHDRSZ)
		if err == nil {
			_, err = unix.Write(fd, append(make([]byte, header), reply...))
		}
		return err
	})
}

// Pad queues frames that mean nothing, for hypervisors that read one while their guest is
// paused. Nothing that comes later is lost to those.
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

// Shut keeps all but calls and blanks out of the queue. No hypervisor may have the tap.
func (h *Hold) Shut() error {
	blank := when(is(typeAt, 2, blankType), when(has(fromAt, gatewayMAC), keep))
	raw, err := bpf.Assemble(all(blank, calling))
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

// Tap undoes Shut, and returns the tap for a hypervisor to share.
func (h *Hold) Tap() (*os.File, error) {
	if h.shut {
		if err := control(h.tap, func(fd int) error { return unix.IoctlSetInt(fd, unix.TUNDETACHFILTER, 0) }); err != nil {
			return nil, fmt.Errorf("stop filtering the tap's queue: %w", err)
		}
		h.shut = false
	}
	return h.tap, nil
}

// Close drops the frames that wait, unless a hypervisor has the tap.
func (h *Hold) Close() error {
	_, err := h.Tap()
	for _, l := range []*listener{h.calls, h.asks} {
		if l != nil {
			err = errors.Join(err, l.Close())
		}
	}
	if h.tap != nil {
		err = errors.Join(err, h.tap.Close())
	}
	return err
}
