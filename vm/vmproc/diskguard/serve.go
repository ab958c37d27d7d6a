package diskguard

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/seccomp"
)

const (
	// The guard inherits these descriptors.
	ownListenerFD, ownSharedFD = 3, 4
	// retryInterval is how often a write is retried while the disk is full.
	retryInterval = 500 * time.Millisecond
	// chunkBytes is the size of the buffer through which the guard copies a write.
	chunkBytes = 256 << 10
	// maxSegments is the kernel's limit for one pwritev.
	maxSegments = 1024
)

// sharedState lives in a memfd, which outlives a guard and needs no disk space. The running guard
// holds a lock on it.
type sharedState struct {
	// current is the request being served. The kernel delivers each request only once and writes it
	// directly here, so a new guard can finish the request of one that was killed.
	current seccomp.Request
	// waiting is 1 while the current request waits for free space.
	waiting byte
}

// init runs the guard in place of main, so every program that can start a hypervisor can also act as
// its guard.
func init() {
	if len(os.Args) != 2 || os.Args[0] != programName {
		return
	}
	if err := serve(os.Args[1]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", programName, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// server is the state of the guard process. It uses only the hypervisor's own descriptors and memory,
// so it gives the hypervisor no additional privileges.
type server struct {
	listener   seccomp.Listener
	shared     *sharedState
	pid, pidfd int
	segments   [maxSegments]unix.RemoteIovec
	chunk      [chunkBytes]byte
}

// serve performs the writes of the hypervisor with the given PID, until that exits.
func serve(hypervisor string) (err error) {
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM)
	// Without a name, ps would list the guard as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte("disk-guard"), 0)

	s := &server{listener: ownListenerFD}
	s.pid, err = strconv.Atoi(hypervisor)
	if err != nil {
		return err
	}
	s.pidfd, err = unix.PidfdOpen(s.pid, 0)
	if err != nil {
		return fmt.Errorf("open the hypervisor's process: %w", err)
	}
	memory, err := unix.Mmap(ownSharedFD, 0, int(unsafe.Sizeof(sharedState{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the shared memory: %w", err)
	}
	s.shared = (*sharedState)(unsafe.Pointer(&memory[0]))
	// Reading address zero must fail with EFAULT. Any other result means that the guard may not read
	// the hypervisor's memory.
	if err := s.read(s.chunk[:1], []unix.RemoteIovec{{Len: 1}}); !errors.Is(err, unix.EFAULT) {
		return fmt.Errorf("read the hypervisor's memory (this needs CAP_SYS_PTRACE): %w", err)
	}
	if err := unix.FcntlFlock(ownSharedFD, unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return fmt.Errorf("another guard runs: %w", err)
	}
	if err := leaveReservedBlocks(); err != nil {
		return fmt.Errorf("give up the disk's reserved blocks: %w", err)
	}
	s.listener.SwitchDirectly()

	if s.listener.Pending(s.shared.current.ID) {
		s.handle(s.shared.current)
	}
	s.shared.waiting = 0
	for {
		events := []unix.PollFd{{Fd: int32(s.pidfd), Events: unix.POLLIN}, {Fd: ownListenerFD, Events: unix.POLLIN}}
		_, err := unix.Poll(events, -1)
		if events[0].Revents != 0 || events[1].Revents&unix.POLLHUP != 0 {
			return nil
		}
		if err == nil && events[1].Revents&unix.POLLIN != 0 {
			err = s.listener.Receive(&s.shared.current)
			if err == nil {
				s.handle(s.shared.current)
			}
		}
		if err != nil && !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("wait for the hypervisor's writes: %w", err)
		}
	}
}

// leaveReservedBlocks has the disk be full for the guard when it is for the hypervisor, which is not root. If the guard
// wrote into the blocks that ext4 reserves for root, the room that the node frees for a save would only refill those.
// It acts on the calling thread, to which a package's init function is locked.
func leaveReservedBlocks() error {
	const nobody = 65534
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := errors.Join(unix.Setfsuid(nobody), unix.Capget(&header, &sets[0])); err != nil {
		return err
	}
	sets[0].Effective &^= 1 << unix.CAP_SYS_RESOURCE
	return unix.Capset(&header, &sets[0])
}

func (s *server) handle(r seccomp.Request) {
	if unix.Tgkill(s.pid, int(r.Thread), 0) != nil {
		// The caller is a child process that inherited the filter. Let it make the call itself.
		s.listener.Answer(seccomp.Response{ID: r.ID, Flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
		return
	}
	written, err := s.perform(r)
	s.shared.waiting = 0
	if errno, failed := errors.AsType[unix.Errno](err); failed {
		s.listener.Answer(seccomp.Response{ID: r.ID, Errno: -int32(errno)})
	} else {
		s.listener.Answer(seccomp.Response{ID: r.ID, Value: written})
	}
}

// perform makes the intercepted call on the hypervisor's behalf. Every error is a unix.Errno.
func (s *server) perform(r seccomp.Request) (written int64, err error) {
	fd, err := unix.PidfdGetfd(s.pidfd, int(r.Args[0]), 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if r.Syscall == unix.SYS_FALLOCATE {
		return 0, s.untilRoom(r, func() error { return unix.Fallocate(fd, uint32(r.Args[1]), int64(r.Args[2]), int64(r.Args[3])) })
	}

	list, count, offset := uintptr(r.Args[1]), r.Args[2], int64(r.Args[3])
	if count > maxSegments {
		return 0, unix.EINVAL
	}
	segments := s.segments[:count]
	raw := unsafe.Slice((*byte)(unsafe.Pointer(&s.segments)), uintptr(count)*unsafe.Sizeof(s.segments[0]))
	if err := s.read(raw, []unix.RemoteIovec{{Base: list, Len: len(raw)}}); err != nil {
		return 0, err
	}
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
