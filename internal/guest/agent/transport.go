package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// connector waits for the node's next stream.
type connector func() (*os.File, error)

func findTransport() (connect connector, err error) {
	err = awaitDevice("the agent's port", func() bool {
		connect = serialPort()
		if connect == nil {
			connect = vsockListener()
		}
		return connect != nil
	})
	return connect, err
}

// serialPort returns a connector for the agent's virtio-serial port, or nil if there is none. The port
// is a single stream that lasts as long as the guest.
func serialPort() connector {
	names, _ := filepath.Glob("/sys/class/virtio-ports/*/name")
	for _, path := range names {
		if name, _ := os.ReadFile(path); strings.TrimSpace(string(name)) != guest.PortName {
			continue
		}
		// The port is polled, because the runtime would hand its processor to another thread at every blocking call.
		device := "/dev/" + filepath.Base(filepath.Dir(path))
		if fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0); err == nil {
			once := make(chan *os.File, 1)
			once <- os.NewFile(uintptr(fd), device)
			return func() (*os.File, error) { return <-once, nil }
		}
	}
	return nil
}

// awaitNode waits for the node to come back to a stream that has ended, as a serial port has for as long as no node is
// connected. It gives up after a while, so that the caller reads again. It returns false for a socket, which stays ended.
func awaitNode(stream *os.File, atMost time.Duration) bool {
	info, closed := stream.Stat()
	raw, err := stream.SyscallConn()
	if closed != nil || err != nil || info.Mode().Type() == os.ModeSocket {
		return false
	}
	// Both of these fail only for a stream that is closed.
	_ = stream.SetReadDeadline(time.Now().Add(atMost))
	defer func() { _ = stream.SetReadDeadline(time.Time{}) }()
	_ = raw.Read(func(fd uintptr) (connected bool) {
		port := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		_, err := unix.Poll(port, 0)
		return err != nil || port[0].Revents&unix.POLLHUP == 0
	})
	return true
}

// vsockListener returns a connector for vsock, or nil if the guest has no such device. A hibernation
// resets the connections, but the listener survives it.
func vsockListener() connector {
	if devices, _ := filepath.Glob("/sys/bus/virtio/drivers/vmw_vsock_virtio_transport/virtio*"); len(devices) == 0 {
		return nil
	}
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	address := &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: guest.VsockPort}
	if err := errors.Join(unix.Bind(listener, address), unix.Listen(listener, 16)); err != nil {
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
