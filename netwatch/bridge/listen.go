package bridge

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// readPause bounds what a guest that floods its port costs the node, after a burst.
	readPause, readBurst = 5 * time.Millisecond, 16
	// maxHeaders covers ARP, and IP with every option up to the flags of TCP.
	maxHeaders = 128
)

// listener reads some of the frames that pass a tap.
type listener struct {
	conn   *packet.Conn
	closed chan struct{}
}

// sniff returns a socket that gets a copy of some of the frames that pass a tap.
func sniff(tap string, only program) (*packet.Conn, error) {
	link, err := net.InterfaceByName(tap)
	if err != nil {
		return nil, fmt.Errorf("find tap %s: %w", tap, err)
	}
	filter, err := bpf.Assemble(only)
	if err != nil {
		return nil, err
	}
	// The bridge takes a port's frames before any one protocol sees them.
	conn, err := packet.Listen(link, packet.Raw, unix.ETH_P_ALL, &packet.Config{Filter: filter})
	if err != nil {
		return nil, fmt.Errorf("listen on %s (this needs CAP_NET_RAW): %w", tap, err)
	}
	return conn, nil
}

// send puts a frame into the socket's tap. A full queue only means that the guest is not reading yet.
func send(conn *packet.Conn, frame []byte) error { return sendTo(conn, frame[toAt:fromAt], frame) }

func sendTo(conn *packet.Conn, to net.HardwareAddr, frame []byte) error {
	_ = conn.SetWriteDeadline(time.Now().Add(time.Second)) // Fails only once closed, as the write then does.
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
	l, pace := &listener{conn, make(chan struct{})}, rate.NewLimiter(rate.Every(readPause), readBurst)
	go func() {
		defer close(l.closed)
		for buf := make([]byte, size); ; time.Sleep(pace.Reserve().Delay()) {
			n, _, err := conn.ReadFrom(buf)
			// Any other error comes from the link, and passes when it is up again.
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
