package bridge

import (
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// readPause bounds what a guest that floods its port costs the node.
const readPause = 5 * time.Millisecond

// listener reads some of the frames that pass a tap.
type listener struct {
	conn   *packet.Conn
	closed chan struct{}
}

func listen(tap string, only program, size int, take func(frame []byte)) (*listener, error) {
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
	l := &listener{conn, make(chan struct{})}
	go func() {
		defer close(l.closed)
		for buf := make([]byte, size); ; time.Sleep(readPause) {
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
