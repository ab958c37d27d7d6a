package bridge

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"time"

	"github.com/mdlayher/ethernet"
	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A gate is a token bucket (the tbf qdisc) in front of a tap's own queue. It stays for the tap's whole
// life and only its settings change, because the kernel drops frames while it adds or removes a qdisc.
const (
	gateHandle = 0x7470 << 16
	// gateBytes is how much may wait at a closed gate. Later frames are dropped.
	gateBytes = 4 << 20

	// virtioHeader is the length of the virtio-net header, which describes a frame's checksum and
	// segmentation offloads.
	virtioHeader = 10
	// maxTapRead covers the largest frame that a tap hands out, with any header.
	maxTapRead = 1 << 17
)

// bucket is the setting of a gate or a shaper.
type bucket struct {
	bytesPerSecond uint64
	// size is the bucket's capacity, as the time that it takes to fill.
	size time.Duration
	// minCost is the least number of bytes that a frame is charged.
	minCost uint16
	// queueBytes is how much may wait. Zero means gateBytes.
	queueBytes uint32
}

var (
	// openBucket fills faster than any tap is read.
	openBucket = bucket{bytesPerSecond: 1 << 37, size: 10 * time.Millisecond}
	// closedBucket holds 48 KiB and charges 64 KiB for each frame, so none ever leaves.
	closedBucket = bucket{bytesPerSecond: 16 << 10, size: 3 * time.Second, minCost: math.MaxUint16}
)

func (b bucket) set(index int, handle, parent uint32, flags int) error {
	const (
		ethernetLayer = 1
		tick          = 64 * time.Nanosecond
	)
	settings := nl.TcTbfQopt{
		Rate:  nl.TcRateSpec{Linklayer: ethernetLayer, Mpu: b.minCost, Rate: uint32(min(b.bytesPerSecond, math.MaxUint32))},
		Limit: cmp.Or(b.queueBytes, gateBytes), Buffer: uint32(b.size / tick),
	}
	options := nl.NewRtAttr(nl.TCA_OPTIONS, nil)
	options.AddRtAttr(nl.TCA_TBF_PARMS, settings.Serialize())
	options.AddRtAttr(nl.TCA_TBF_RATE64, nl.Uint64Attr(b.bytesPerSecond))
	request := nl.NewNetlinkRequest(unix.RTM_NEWQDISC, flags|unix.NLM_F_ACK)
	request.AddData(&nl.TcMsg{Ifindex: int32(index), Handle: handle, Parent: parent})
	request.AddData(nl.NewRtAttr(nl.TCA_KIND, nl.ZeroTerminated("tbf")))
	request.AddData(options)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("set a token bucket (this needs the kernel's sch_tbf): %w", err)
	}
	return nil
}

// addGate gives a tap an open gate, unless it already has a gate.
func addGate(index int) {
	// The error is ignored because a tap works without a gate. CloseGate reports the missing kernel
	// support.
	_ = openBucket.set(index, gateHandle, netlink.HANDLE_ROOT, unix.NLM_F_CREATE|unix.NLM_F_EXCL)
}

// Gate is the closed gate of one tap. Frames for the guest wait at it in order.
type Gate struct {
	index int
	conn  *packet.Conn
	// taken holds the frames that were in the tap's own queue, each prefixed with its virtio header.
	taken [][]byte
}

// CloseGate holds back new frames for the guest behind tap until the gate is opened.
//
// If queue is not nil, it must be a descriptor of that tap which no hypervisor is reading. The frames
// already queued in it are then held back too, ahead of the new ones.
func CloseGate(tap string, queue *os.File) (*Gate, error) {
	g, err := findGate(tap)
	if err != nil {
		return nil, err
	}
	if err := closedBucket.set(g.index, gateHandle, netlink.HANDLE_ROOT, 0); err != nil {
		return nil, errors.Join(err, g.conn.Close())
	}
	if queue == nil {
		return g, nil
	}
	if err := control(queue, g.take); err != nil {
		return nil, errors.Join(fmt.Errorf("read the queue of tap %s: %w", tap, err), g.Open())
	}
	return g, nil
}

// OpenGate opens a gate that an earlier process may have left closed.
func OpenGate(tap string) error {
	g, err := findGate(tap)
	if err != nil {
		return err
	}
	return g.Open()
}

func findGate(tap string) (*Gate, error) {
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return nil, fmt.Errorf("find tap %s: %w", tap, err)
	}
	// With protocol zero, the socket receives nothing and is used only to send.
	conn, err := packet.Listen(&net.Interface{Index: link.Attrs().Index, Name: tap}, packet.Raw, 0, nil)
	if err != nil {
		return nil, fmt.Errorf("open a socket on %s (this needs CAP_NET_RAW): %w", tap, err)
	}
	g := &Gate{index: link.Attrs().Index, conn: conn}
	if err := g.setOption(unix.PACKET_VNET_HDR, 1); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return g, nil
}

func (g *Gate) setOption(name, value int) error {
	return control(g.conn, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_PACKET, name, value) })
}

// take moves the frames in a tap's queue to g.taken. No new ones enter the queue while the gate is
// closed.
func (g *Gate) take(tap int) error {
	// The header's length depends on the hypervisor. Only its first virtioHeader bytes are needed
	// here.
	header, err := unix.IoctlGetUint32(tap, unix.TUNGETVNETHDRSZ)
	if err != nil {
		return err
	}
	for buf := make([]byte, maxTapRead); ; {
		// Poll first, because the descriptor shares its blocking mode with the hypervisor's and a read
		// might block.
		waiting := []unix.PollFd{{Fd: int32(tap), Events: unix.POLLIN}}
		_, err := unix.Poll(waiting, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || waiting[0].Revents&unix.POLLIN == 0 {
			return err
		}
		n, err := unix.Read(tap, buf)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		if n >= int(header)+payloadAt {
			g.taken = append(g.taken, slices.Concat(buf[:virtioHeader], buf[header:n]))
		}
	}
}

// Open delivers all waiting frames in their original order. It may be called only once.
func (g *Gate) Open() error {
	// The frames from the tap's queue bypass the gate, so they stay ahead of those that wait at it.
	err := g.setOption(unix.PACKET_QDISC_BYPASS, 1)
	for _, frame := range g.taken {
		if failed := g.send(frame); err == nil {
			err = failed
		}
	}
	err = errors.Join(err, g.setOption(unix.PACKET_QDISC_BYPASS, 0), openBucket.set(g.index, gateHandle, netlink.HANDLE_ROOT, 0))
	// Send a blank frame, because the kernel notices a changed bucket only when the next frame
	// arrives.
	nudge := slices.Concat(make([]byte, virtioHeader), blankFor(ethernet.Broadcast))
	return errors.Join(err, g.send(nudge), g.conn.Close())
}

// send sends a frame that is prefixed with its virtio header.
func (g *Gate) send(frame []byte) error {
	return sendTo(g.conn, frame[virtioHeader:][toAt:fromAt], frame)
}
