package bridge

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/mdlayher/packet"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// readPause is the delay between reads after a burst. It limits the CPU that a guest can cost the
	// node by flooding its tap.
	readPause, readBurst = 5 * time.Millisecond, 16
	// maxHeaders is enough for ARP, and for an IP header with every option followed by the TCP flags.
	maxHeaders = 128
)

// listener reads the frames on a tap that match a filter.
type listener struct {
	conn   *packet.Conn
	closed chan struct{}
}

// sniff returns a socket that gets a copy of each frame on a tap that the filter keeps.
func sniff(tap string, only program) (*packet.Conn, error) {
	link, err := netlink.LinkByName(tap)
	if err != nil {
		return nil, fmt.Errorf("find tap %s: %w", tap, err)
	}
	filter, err := bpf.Assemble(only)
	if err != nil {
		return nil, err
	}
	// Listen for all protocols, because the bridge takes a port's frames before sockets of a single
	// protocol see them.
	conn, err := packet.Listen(&net.Interface{Index: link.Attrs().Index, Name: tap, HardwareAddr: link.Attrs().HardwareAddr}, packet.Raw, unix.ETH_P_ALL, &packet.Config{Filter: filter})
	if err != nil {
		return nil, fmt.Errorf("listen on %s (this needs CAP_NET_RAW): %w", tap, err)
	}
	return conn, nil
}

// send writes a frame to the socket's tap. A full queue is not an error, because it only means that
// the guest is not reading yet.
func send(conn *packet.Conn, frame []byte) error { return sendTo(conn, frame[toAt:fromAt], frame) }

func sendTo(conn *packet.Conn, to net.HardwareAddr, frame []byte) error {
	// This fails only on a closed socket, and then the write fails too.
	_ = conn.SetWriteDeadline(time.Now().Add(time.Second))
	if _, err := conn.WriteTo(frame, &packet.Addr{HardwareAddr: to}); !errors.Is(err, unix.ENOBUFS) {
		return err
	}
	return nil
}

// control calls do with the descriptor of a socket or a file.
func control(of syscall.Conn, do func(fd int) error) error {
	raw, err := of.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = do(int(fd)) })
	return errors.Join(closed, err)
}

func listen(tap string, only program, size int, take func(frame []byte)) (*listener, error) {
	conn, err := sniff(tap, only)
	if err != nil {
		return nil, err
	}
	l := &listener{conn, make(chan struct{})}
	pace := rate.NewLimiter(rate.Every(readPause), readBurst)
	go func() {
		defer close(l.closed)
		for buf := make([]byte, size); ; time.Sleep(pace.Reserve().Delay()) {
			n, _, err := conn.ReadFrom(buf)
			// Stop only when the socket is closed. Other errors come from the link, and end when it is
			// up again.
			if errors.Is(err, unix.EBADF) || errors.Is(err, os.ErrClosed) || errors.Is(err, net.ErrClosed) {
				return
			} else if err == nil {
				take(buf[:n])
			}
		}
	}()
	return l, nil
}

// Close stops listening.
func (l *listener) Close() error {
	err := l.conn.Close()
	<-l.closed
	return err
}
