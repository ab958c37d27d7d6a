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

	"github.com/torpor/torpor/internal/host/process"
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
	// passOn is 1 if the hypervisor makes its calls itself. Under a hypervisor that an earlier release has started, this
	// and what follows read as zeros.
	passOn byte
	files  [MaxTracked]trackedFile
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
	listener seccomp.Listener
	// memory is all of the shared memory, which begins with shared.
	memory     []byte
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
	s.memory, err = unix.Mmap(ownSharedFD, 0, sharedBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map the shared memory: %w", err)
	}
	s.shared = (*sharedState)(unsafe.Pointer(&s.memory[0]))
	// Reading address zero must fail with EFAULT. Any other result means that the guard may not read
	// the hypervisor's memory.
	if err := s.read(s.chunk[:1], []unix.RemoteIovec{{Len: 1}}); !errors.Is(err, unix.EFAULT) {
		return fmt.Errorf("read the hypervisor's memory (this needs CAP_SYS_PTRACE): %w", err)
	}
	if err := unix.FcntlFlock(ownSharedFD, unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		return fmt.Errorf("another guard runs: %w", err)
	}
	// A package's init function is locked to its thread.
	if _, err := process.LeaveReservedBlocks(); err != nil {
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
