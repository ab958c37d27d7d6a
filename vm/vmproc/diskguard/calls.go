package diskguard

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/seccomp"
)

// errPassOn means that the caller is to make its call itself.
var errPassOn = errors.New("passed on")

func (s *server) handle(r seccomp.Request) {
	// A child process may have inherited the filter.
	written, err := int64(0), errPassOn
	if unix.Tgkill(s.pid, int(r.Thread), 0) == nil {
		written, err = s.perform(r)
	}
	s.shared.waiting = 0
	answer := seccomp.Response{ID: r.ID}
	switch errno, failed := errors.AsType[unix.Errno](err); {
	case failed:
		answer.Errno = -int32(errno)
	case err != nil:
		answer.Flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	default:
		answer.Value = written
	}
	s.listener.Answer(answer)
}

// perform notes the intercepted call, and makes it on the hypervisor's behalf. Every error is errPassOn or a unix.Errno.
func (s *server) perform(r seccomp.Request) (written int64, err error) {
	fd, err := unix.PidfdGetfd(s.pidfd, int(r.Args[0]), 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	file, err := s.identify(fd)
	if err != nil {
		return 0, err
	}
	switch r.Syscall {
	case unix.SYS_FTRUNCATE:
		size := int64(r.Args[1])
		s.mark(file, size, max(file.size-size, 0))
		return 0, errPassOn
	case unix.SYS_FALLOCATE:
		return 0, s.allocate(r, file)
	}
	segments, err := s.segmentsOf(r)
	if err != nil {
		return 0, err
	}
	offset, length := int64(r.Args[3]), int64(0)
	for _, segment := range segments {
		length += int64(segment.Len)
	}
	s.mark(file, offset, length)
	if s.shared.passOn != 0 || r.Syscall == unix.SYS_PWRITEV2 {
		return 0, errPassOn
	}
	return s.write(r, fd, segments, offset)
}

func (s *server) allocate(r seccomp.Request, file target) error {
	mode, offset, length := uint32(r.Args[1]), int64(r.Args[2]), int64(r.Args[3])
	if mode&(unix.FALLOC_FL_COLLAPSE_RANGE|unix.FALLOC_FL_INSERT_RANGE) != 0 {
		return unix.EOPNOTSUPP
	}
	s.mark(file, offset, length)
	// A hole in the memory file would need space when the guest is saved.
	if file.index == 0 && mode&unix.FALLOC_FL_PUNCH_HOLE != 0 && unix.Fallocate(file.fd, unix.FALLOC_FL_ZERO_RANGE|unix.FALLOC_FL_KEEP_SIZE, offset, length) == nil {
		return nil
	}
	if s.shared.passOn != 0 {
		return errPassOn
	}
	return s.untilRoom(r, func() error { return unix.Fallocate(file.fd, mode, offset, length) })
}

// segmentsOf returns where the data of a write is in the hypervisor's memory.
func (s *server) segmentsOf(r seccomp.Request) ([]unix.RemoteIovec, error) {
	at, count := uintptr(r.Args[1]), r.Args[2]
	if r.Syscall == unix.SYS_PWRITE64 {
		return append(s.segments[:0], unix.RemoteIovec{Base: at, Len: int(count)}), nil
	}
	if count > maxSegments {
		return nil, unix.EINVAL
	}
	raw := unsafe.Slice((*byte)(unsafe.Pointer(&s.segments)), uintptr(count)*unsafe.Sizeof(s.segments[0]))
	return s.segments[:count], s.read(raw, []unix.RemoteIovec{{Base: at, Len: len(raw)}})
}

func (s *server) write(r seccomp.Request, fd int, segments []unix.RemoteIovec, offset int64) (written int64, err error) {
	for len(segments) > 0 {
		var data []byte
		data, segments, err = s.nextChunk(segments)
		if err != nil {
			return 0, err
		}
		// Write everything, because Cloud Hypervisor would treat a short write as a complete one.
		for len(data) > 0 {
			var n int
			err := s.untilRoom(r, func() (err error) {
				n, err = unix.Pwrite(fd, data, offset+written)
				return err
			})
			if err != nil {
				return 0, err
			}
			data = data[n:]
			written += int64(n)
		}
	}
	return written, nil
}

// nextChunk copies up to chunkBytes from the start of segments, and returns the segments that remain.
func (s *server) nextChunk(segments []unix.RemoteIovec) (data []byte, rest []unix.RemoteIovec, err error) {
	size, whole := 0, 0
	for ; whole < len(segments) && size < chunkBytes; whole++ {
		if segments[whole].Len < 0 {
			return nil, nil, unix.EINVAL
		} else if segments[whole].Len > chunkBytes-size {
			break
		}
		size += segments[whole].Len
	}
	rest = segments[whole:]
	if len(rest) == 0 || size == chunkBytes {
		return s.chunk[:size], rest, s.read(s.chunk[:size], segments[:whole])
	}
	// The chunk ends within a segment.
	err = s.read(s.chunk[:], segments[:whole+1])
	rest[0].Base += uintptr(chunkBytes - size)
	rest[0].Len -= chunkBytes - size
	return s.chunk[:], rest, err
}

// read fills data from the hypervisor's memory.
func (s *server) read(data []byte, from []unix.RemoteIovec) error {
	if len(data) == 0 {
		return nil
	}
	n, err := unix.ProcessVMReadv(s.pid, []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, from, 0)
	if err == nil && n < len(data) {
		return unix.EFAULT
	}
	return err
}

// untilRoom retries call while the disk or a quota is full and the hypervisor still waits for the
// result.
func (s *server) untilRoom(r seccomp.Request, call func() error) error {
	for s.listener.Pending(r.ID) {
		err := call()
		switch {
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
			s.shared.waiting = 1
			// The hypervisor's exit ends the wait early.
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s.pidfd), Events: unix.POLLIN}}, int(retryInterval.Milliseconds()))
		default:
			return err
		}
	}
	return unix.ECANCELED
}
