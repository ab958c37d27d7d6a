package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// connector waits for the node's next stream.
type connector func() (*os.File, error)

func findTransport() (connect connector, err error) {
	err = awaitDevice("the agent's port", func() bool {
		if connect = serialPort(); connect == nil {
			connect = vsockListener()
		}
		return connect != nil
	})
	return connect, err
}

// serialPort is one stream that lasts for ever.
func serialPort() connector {
	names, _ := filepath.Glob("/sys/class/virtio-ports/*/name")
	for _, path := range names {
		if name, _ := os.ReadFile(path); strings.TrimSpace(string(name)) != guest.PortName {
			continue
		}
		// Opened in blocking mode: to a poller, a port without a node looks closed.
		device := "/dev/" + filepath.Base(filepath.Dir(path))
		if fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
			once := make(chan *os.File, 1)
			once <- os.NewFile(uintptr(fd), device)
			return func() (*os.File, error) { return <-once, nil }
		}
	}
	return nil
}

// vsockListener outlasts a hibernation, which resets its connections.
func vsockListener() connector {
	if devices, _ := filepath.Glob("/sys/bus/virtio/drivers/vmw_vsock_virtio_transport/virtio*"); len(devices) == 0 {
		return nil
	}
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	if errors.Join(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: guest.VsockPort}), unix.Listen(listener, 16)) != nil {
		_ = unix.Close(listener)
		return nil
	}
	return func() (*os.File, error) {
		for {
			fd, from, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			if errors.Is(err, unix.EBADF) || errors.Is(err, unix.EINVAL) {
				return nil, fmt.Errorf("listen for the node: %w", err)
			} else if err != nil {
				continue
			}
			if peer, ok := from.(*unix.SockaddrVM); ok && peer.CID == unix.VMADDR_CID_HOST {
				return os.NewFile(uintptr(fd), "vsock"), nil
			}
			_ = unix.Close(fd)
		}
	}
}
