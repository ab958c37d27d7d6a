package diskguard

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// request is the kernel's struct seccomp_notif, which describes an intercepted system call.
type request struct {
	id      uint64
	thread  uint32
	_       uint32
	syscall int32
	_       uint32
	_       uint64
	args    [6]uint64
}

// response is the kernel's struct seccomp_notif_resp.
type response struct {
	id    uint64
	value int64
	// errno is negative.
	errno int32
	flags uint32
}

// installFilter installs the filter on the calling thread, and returns the descriptor on which
// intercepted calls arrive.
//
// The filter is not a sandbox. It disables io_uring and AIO only because it cannot see their writes.
// Cloud Hypervisor then falls back to pwritev.
func installFilter() (*os.File, error) {
	const loadSyscallNumber = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
	filter := []unix.SockFilter{{Code: loadSyscallNumber}}
	on := func(syscall, action uint32) {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: syscall, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action})
	}
	on(unix.SYS_PWRITEV, unix.SECCOMP_RET_USER_NOTIF)
	on(unix.SYS_FALLOCATE, unix.SECCOMP_RET_USER_NOTIF)
	on(unix.SYS_IO_URING_SETUP, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))
	on(unix.SYS_IO_SETUP, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})

	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("prepare the disk guard's seccomp filter: %w", err)
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	switch errno {
	case 0:
		return os.NewFile(fd, "the seccomp listener"), nil
	case unix.EBUSY:
		return nil, errors.New("install the disk guard's seccomp filter: the node runs in a container whose manager already intercepts system calls")
	default:
		return nil, fmt.Errorf("install the disk guard's seccomp filter: %w", errno)
	}
}

// listener is the descriptor that installFilter returned.
type listener int

// receive reads the next request into r. It fails with ENOENT if the call was interrupted in the
// meantime.
func (l listener) receive(r *request) error {
	// The kernel requires a zeroed struct.
	*r = request{}
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(r))
}

// pending reports whether the caller still waits for the answer to a received request.
func (l listener) pending(id uint64) bool {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&id)) == nil
}

// answer completes an intercepted call. It can fail only if the caller no longer waits, so the error
// is ignored.
func (l listener) answer(r response) {
	_ = l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r))
}

// switchDirectly asks Linux 6.6 and later to hand the CPU directly between the hypervisor and the
// guard. It is only an optimisation, so the error is ignored.
func (l listener) switchDirectly() {
	_ = unix.IoctlSetInt(int(l), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
}

func (l listener) ioctl(operation uintptr, argument unsafe.Pointer) error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), operation, uintptr(argument))
		if errno == 0 {
			return nil
		} else if errno != unix.EINTR {
			return errno
		}
	}
}
