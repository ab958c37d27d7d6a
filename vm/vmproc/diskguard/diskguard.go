// Package diskguard makes a hypervisor's disk writes wait while the host's disk
// is full, for a hypervisor that would otherwise fail them.
//
// A seccomp filter stops each pwritev and fallocate of the hypervisor before it
// has any effect. A small process beside it, the guard, makes the call in its
// place, repeats it for as long as there is no room, and hands back the result.
// So nothing depends on noticing a full disk in time, or on the daemon.
//
// The hypervisor keeps a copy of the filter's descriptor. If the guard is killed,
// writes therefore wait too, until Ensure has started another.
//
// The guard is the calling program, started again under another name.
package diskguard

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/host/process"
)

// A guarded hypervisor keeps these descriptors without using them, so that any
// later daemon finds them there.
const (
	listenerFD = 16
	sharedFD   = 17
)

// programName is what the guard is called in a list of processes.
const programName = "torpor-disk-guard"

// ErrUnguarded means that the process was started without the filter, or has exited.
var ErrUnguarded = errors.New("the hypervisor has no disk guard")

var poll = backoff.Policy{First: time.Millisecond, Max: 20 * time.Millisecond}

// StartFiltered is process.Start for a hypervisor whose writes go through a
// guard. They wait until Ensure has started one.
func StartFiltered(dir string, cmd *exec.Cmd) (proc *process.Process, err error) {
	shared, err := newSharedFile()
	if err != nil {
		return nil, err
	}
	defer shared.Close()

	done := make(chan struct{})
	go func() {
		defer close(done)
		// A filter binds only the thread that installs it, and that thread's children.
		// The thread stays locked, so that Go retires it with this goroutine.
		runtime.LockOSThread()
		var listener *os.File
		if listener, err = installFilter(); err != nil {
			return
		}
		defer listener.Close()
		const firstFD = process.LockFD + 1
		unused := make([]*os.File, listenerFD-firstFD-len(cmd.ExtraFiles))
		cmd.ExtraFiles = append(append(cmd.ExtraFiles, unused...), listener, shared)
		proc, err = process.Start(dir, cmd)
	}()
	<-done
	return proc, err
}

func newSharedFile() (*os.File, error) {
	fd, err := unix.MemfdCreate(programName, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make the disk guard's shared memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), programName)
	if err := file.Truncate(int64(unsafe.Sizeof(sharedState{}))); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Guard is a handle on the guard of one hypervisor, whether or not it runs.
type Guard struct {
	hypervisor *process.Process
	shared     *os.File
}

// Open returns ErrUnguarded unless StartFiltered started the hypervisor.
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

// Close frees the handle, and leaves the guard as it is.
func (g *Guard) Close() { _ = g.shared.Close() }

// PID is that of the running guard, and zero if there is none.
func (g *Guard) PID() int {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if unix.FcntlFlock(g.shared.Fd(), unix.F_GETLK, &lock) != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return int(lock.Pid)
}

// Waiting reports whether a write is waiting for room.
func (g *Guard) Waiting() bool {
	var flag [1]byte
	_, err := g.shared.ReadAt(flag[:], int64(unsafe.Offsetof(sharedState{}.waiting)))
	return err == nil && flag[0] != 0
}

// Ensure starts the guard unless it runs, in the given cgroup unless that is
// empty, and returns once it is at work. What it says goes to log, unless that is nil.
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
	cmd.Args, cmd.Env, cmd.Dir = []string{programName, strconv.Itoa(g.hypervisor.PID())}, []string{"GOMAXPROCS=1"}, "/"
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{listener, g.shared}, &syscall.SysProcAttr{Setsid: true}
	if log != nil {
		cmd.Stderr = log
	}
	if cgroup != "" {
		// The cache of the guest's disk is charged to whoever writes it.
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
			if g.PID() == 0 { // Otherwise it has given way to one that started at the same time.
				return false, errors.New("the disk guard ended at its start")
			}
		default:
		}
		return g.PID() != 0, nil
	})
}

// AwaitExit waits for the guard of a hypervisor that has exited. No write follows after that.
func (g *Guard) AwaitExit(ctx context.Context) error {
	return poll.Until(ctx, func() (bool, error) { return g.PID() == 0, nil })
}
