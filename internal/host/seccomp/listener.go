package seccomp

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Request is the kernel's struct seccomp_notif, which describes an intercepted system call.
type Request struct {
	ID      uint64
	Thread  uint32
	_       uint32
	Syscall int32
	_       uint32
	_       uint64
	Args    [6]uint64
}

// Response is the kernel's struct seccomp_notif_resp.
type Response struct {
	ID    uint64
	Value int64
	// Errno is negative.
	Errno int32
	Flags uint32
}

// Listener is the descriptor that Intercept has returned.
type Listener int

// Receive reads the next request into r. It fails with ENOENT if the call was interrupted in the meantime.
func (l Listener) Receive(r *Request) error {
	// The kernel requires a zeroed struct.
	*r = Request{}
	_, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(r))
	return err
}

// Pending reports whether the caller still waits for the answer to a received request.
func (l Listener) Pending(id uint64) bool {
	_, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&id))
	return err == nil
}

// Answer completes an intercepted call. It can fail only if the caller no longer waits, so the error is ignored.
func (l Listener) Answer(r Response) {
	_, _ = l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r))
}

// Give copies a descriptor into the process that waits for a request, and returns its number there.
func (l Listener) Give(id uint64, fd uintptr) (int64, error) {
	addition := struct {
		id              uint64
		_, source, _, _ uint32
	}{id: id, source: uint32(fd)}
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&addition))
}

// SwitchDirectly asks Linux 6.6 and later to hand the CPU directly between the caller and the listener.
// It is only an optimisation, so the error is ignored.
func (l Listener) SwitchDirectly() {
	_ = unix.IoctlSetInt(int(l), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
}

func (l Listener) ioctl(operation uintptr, argument unsafe.Pointer) (int64, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), operation, uintptr(argument))
		if errno == 0 {
			return int64(result), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}
