// Package diskguard sees every write of a hypervisor to its disks. It notes which blocks change, so that a hibernation
// reads only those. For a hypervisor that would fail a write while the host's disk is full, it makes the write wait.
//
// A seccomp filter stops each such call of the hypervisor before it has any effect. A small helper process, the guard,
// notes it. Then it either lets the call go on, or makes the call itself, retries it for as long as the disk is full,
// and returns the result. This works without the daemon, and without anyone having to notice a full disk in time.
//
// The hypervisor keeps a copy of the filter's descriptor. If the guard is killed, writes therefore
// wait until Ensure has started another guard.
//
// The guard is the calling program, executed again under another name.
package diskguard

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/host/seccomp"
)

// A guarded hypervisor holds these descriptors without using them, so that a restarted daemon can find
// them.
const (
	listenerFD = 16
	sharedFD   = 17
)

// programName is the guard's argv[0].
const programName = "torpor-disk-guard"

// ErrUnguarded means that the process was started without the filter, or has exited.
var ErrUnguarded = errors.New("the hypervisor has no disk guard")

var poll = backoff.Policy{First: time.Millisecond, Max: 20 * time.Millisecond}

// Options say what the guard of a hypervisor does.
type Options struct {
	// Wait makes writes wait while the disk is full.
	Wait bool
	// Tracked lists the files whose changes are noted. The first is the memory file, which keeps its reserved blocks when
	// the hypervisor discards a part of it. An empty path only takes up its position.
	Tracked []string
}

// StartFiltered is like process.Start, but routes the hypervisor's writes through a guard. The writes
// wait until Ensure has started the guard.
func StartFiltered(dir string, cmd *exec.Cmd, o Options, restrictions ...func() error) (*process.Process, error) {
	shared, err := newSharedFile(o)
	if err != nil {
		return nil, err
	}
	defer shared.Close()
	process.Pass(cmd, sharedFD, shared)

	var listener *os.File
	defer func() { _ = listener.Close() }() // Closing a nil file only returns an error.
	return process.Start(dir, cmd, append(restrictions, func() (err error) {
		// The guard cannot see the writes of io_uring and AIO. Without them, both hypervisors change a disk only by these calls.
		rules := []seccomp.Rule{seccomp.When(unix.SYS_IO_URING_SETUP, seccomp.Fail(unix.ENOSYS)), seccomp.When(unix.SYS_IO_SETUP, seccomp.Fail(unix.ENOSYS))}
		for _, call := range []uint32{unix.SYS_PWRITE64, unix.SYS_PWRITEV, unix.SYS_PWRITEV2, unix.SYS_FALLOCATE, unix.SYS_FTRUNCATE} {
			rules = append(rules, seccomp.When(call, seccomp.Notify))
		}
		listener, err = seccomp.Intercept(rules...)
		process.Pass(cmd, listenerFD, listener)
		return err
	})...)
}

func newSharedFile(o Options) (*os.File, error) {
	var state sharedState
	if !o.Wait {
		state.passOn = 1
	}
	if err := state.track(o.Tracked); err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate(programName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make the disk guard's shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), programName)
	_, err = file.Write(state.bytes())
	if err := errors.Join(err, file.Truncate(sharedBytes)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Guard is a handle on the guard of one hypervisor, whether or not it runs.
type Guard struct {
	hypervisor *process.Process
	shared     *os.File
}

// Open returns a handle on the hypervisor's guard. It returns ErrUnguarded unless StartFiltered
// started the hypervisor.
func Open(hypervisor *process.Process) (*Guard, error) {
	link, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", hypervisor.PID(), listenerFD))
	if link != "anon_inode:seccomp notify" {
		return nil, ErrUnguarded
	}
	shared, err := hypervisor.Descriptor(sharedFD, "the disk guard's shared memory")
	if err != nil {
		return nil, err
	}
	return &Guard{hypervisor, shared}, nil
}

// Close frees the handle and leaves the guard running.
func (g *Guard) Close() { _ = g.shared.Close() }

// PID returns the process ID of the guard, or zero if none is running.
func (g *Guard) PID() int {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	err := unix.FcntlFlock(g.shared.Fd(), unix.F_GETLK, &lock)
	if err != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

// Waiting reports whether a write is waiting for free space.
func (g *Guard) Waiting() bool {
	var flag [1]byte
	_, err := g.shared.ReadAt(flag[:], int64(unsafe.Offsetof(sharedState{}.waiting)))
	return err == nil && flag[0] != 0
}

// Ensure starts the guard unless it is running, and returns once it serves writes. The guard starts in
// cgroup and writes its errors to log. Both are optional.
func (g *Guard) Ensure(ctx context.Context, cgroup string, log *os.File) error {
	if g.PID() != 0 {
		return nil
	}
	listener, err := g.hypervisor.Descriptor(listenerFD, "the seccomp listener")
	if err != nil {
		return err
	}
	defer listener.Close()

	cmd := exec.Command("/proc/self/exe") //nolint:noctx // The guard lives as long as the hypervisor.
	cmd.Args = []string{programName, strconv.Itoa(g.hypervisor.PID())}
	cmd.Env = []string{"GOMAXPROCS=1"}
	cmd.Dir = "/"
	cmd.ExtraFiles = []*os.File{listener, g.shared}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if log != nil {
		cmd.Stderr = log
	}
	if cgroup != "" {
		// The kernel charges the page cache of the guest's disk to the writer, so the guard must be in
		// the VM's cgroup.
		dir, err := os.Open(cgroup)
		if err != nil {
			return err
		}
		defer dir.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	}
	exited, err := process.StartUnowned(cmd)
	if err != nil {
		return fmt.Errorf("start the disk guard: %w", err)
	}
	return poll.Until(ctx, func() (bool, error) {
		select {
		case <-exited:
			// A guard also exits if another one started at the same time, which is not a failure.
			if g.PID() == 0 {
				return false, errors.New("the disk guard ended at its start")
			}
		default:
		}
		return g.PID() != 0, nil
	})
}

// AwaitExit waits until the guard of an exited hypervisor has exited too. After that, nothing more is
// written to the VM's disks.
func (g *Guard) AwaitExit(ctx context.Context) error {
	return poll.Until(ctx, func() (bool, error) { return g.PID() == 0, nil })
}
