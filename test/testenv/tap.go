package testenv

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// Tap opens a tap device as a hypervisor would, and creates it if needed.
// The test plays the guest: each read and each write is one Ethernet frame.
func Tap(t testing.TB, name string) *os.File {
	t.Helper()
	fd := Value(unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0))(t)
	request := Value(unix.NewIfreq(name))(t)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	Must(t, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	f := os.NewFile(uintptr(fd), name)
	t.Cleanup(func() { _ = f.Close() })
	return f
}
