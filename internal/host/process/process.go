// Package process runs programs that outlive their parent, and finds them again. RunTied is for the
// few that must not outlive it.
//
// Each program owns a directory and inherits a lock on a file in it. The kernel holds that lock from
// before the program starts until it has exited. Whether a program is running therefore never depends
// on a PID, or on a file that is written after its start.
package process

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// LockFD is the descriptor in which a program inherits its lock. The program must keep it open, and
// must not pass it on to its children.
const LockFD = 3

const (
	lockFile = "lock"
	pidFile  = "pid"
)

var (
	// ErrAbsent proves that no program owns the directory.
	ErrAbsent = errors.New("no such process")
	// ErrRunning means that a program already owns the directory.
	ErrRunning = errors.New("already running")
)

// Process is a handle that keeps referring to one process, even if its PID is reused.
type Process struct {
	pid   int
	pidfd *os.File
	done  chan struct{}
}

// Pass has cmd inherit a file as the descriptor fd, which is at least LockFD.
func Pass(cmd *exec.Cmd, fd int, file *os.File) {
	for len(cmd.ExtraFiles) <= fd-LockFD {
		cmd.ExtraFiles = append(cmd.ExtraFiles, nil)
	}
	cmd.ExtraFiles[fd-LockFD] = file
}

// Start runs cmd in a session of its own, as the owner of dir. The restrictions are called on the thread that starts
// the program, which inherits what they do to that thread. The rest of the calling process is not affected.
// If cmd asks for Ptrace, the program is left as StartStopped leaves it.
func Start(dir string, cmd *exec.Cmd, restrictions ...func() error) (*Process, error) {
	lock, err := Lock(dir)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid = true
	Pass(cmd, LockFD, lock)
	start := cmd.Start
	if cmd.SysProcAttr.Ptrace {
		start = func() error { return StartStopped(cmd) }
	}
	if err := OnSpareThread(append(restrictions, start)...); err != nil {
		return nil, err
	}
	// The PID file is only a hint that saves Find a search, so an error is ignored.
	_ = os.WriteFile(filepath.Join(dir, pidFile), []byte(strconv.Itoa(cmd.Process.Pid)), 0o600)

	return reap(cmd)
}

// StartStopped starts a cmd that asks for Ptrace, and leaves it stopped before its first instruction, with no tracer.
// SIGCONT lets it run. The caller must be locked to its thread.
func StartStopped(cmd *exec.Cmd) error {
	if err := cmd.Start(); err != nil {
		return err
	}
	pid, err := cmd.Process.Pid, error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		_, err = unix.Wait4(pid, nil, 0, nil)
	}
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_DETACH, uintptr(pid), 0, uintptr(unix.SIGSTOP), 0, 0); err != nil || errno != 0 {
		return errors.Join(fmt.Errorf("stop a new process: %w", cmp.Or(err, error(errno))), cmd.Process.Kill(), cmd.Wait())
	}
	return nil
}

// OnSpareThread takes the steps until one fails, on a thread that ends afterwards.
func OnSpareThread(steps ...func() error) error {
	result := make(chan error)
	go func() {
		// Go ends a thread whose goroutine exits while it is locked, unless it is the main thread.
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			defer runtime.UnlockOSThread()
			result <- OnSpareThread(steps...)
			return
		}
		var err error
		for n := 0; n < len(steps) && err == nil; n++ {
			err = steps[n]()
		}
		result <- err
	}()
	return <-result
}

// StartUnowned starts a program that has no directory and exits by itself. The channel is closed when
// it exits.
func StartUnowned(cmd *exec.Cmd) (exited <-chan struct{}, err error) {
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p, err := reap(cmd)
	if err != nil {
		return nil, err
	}
	go func() {
		<-p.done
		p.Release()
	}()
	return p.done, nil
}

// reap returns a handle on a child that has just started, and waits for the child in the background.
func reap(cmd *exec.Cmd) (*Process, error) {
	p, err := open(cmd.Process.Pid)
	if err != nil {
		return nil, errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	go func() {
		exited := p.awaitExit()
		// The exit status is not needed, because the child's own log says how it ended.
		_ = cmd.Wait()
		if exited {
			close(p.done)
		}
	}()
	return p, nil
}

// RunTied runs a program that must not outlive the caller, even a killed one.
func RunTied(cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	// Pdeathsig fires when the thread that started the child exits, so keep that thread alive.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return cmd.Run()
}

// Lock makes the caller the owner of dir until it closes the returned file.
func Lock(dir string) (*os.File, error) {
	lock, err := os.OpenFile(filepath.Join(dir, lockFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.FcntlFlock(lock.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); err != nil {
		_ = lock.Close()
		if errors.Is(err, unix.EAGAIN) {
			err = ErrRunning
		}
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return lock, nil
}

// Find returns the program that Start made the owner of dir. After any error other than ErrAbsent, it
// is unknown whether one is running.
func Find(dir string) (*Process, error) {
	lock, err := os.Open(filepath.Join(dir, lockFile))
	if errors.Is(err, os.ErrNotExist) {
		return nil, ErrAbsent
	} else if err != nil {
		return nil, err
	}
	defer lock.Close()

	held := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(lock.Fd(), unix.F_OFD_GETLK, &held); err != nil {
		return nil, fmt.Errorf("test the lock on %s: %w", dir, err)
	}
	if held.Type == unix.F_UNLCK {
		return nil, ErrAbsent
	}
	want, err := lock.Stat()
	if err != nil {
		return nil, err
	}

	hint, _ := os.ReadFile(filepath.Join(dir, pidFile))
	if p := openHolder(string(hint), want); p != nil {
		return p, nil
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		if p := openHolder(entry.Name(), want); p != nil {
			return p, nil
		}
	}
	return nil, fmt.Errorf("%s is locked by a process that is exiting or not visible from here", dir)
}

// openHolder returns the process with the given PID if it was started with the lock, and otherwise
// nil.
func openHolder(number string, lock os.FileInfo) *Process {
	pid, err := strconv.Atoi(number)
	if err != nil || pid == os.Getpid() {
		return nil
	}
	holds := func() bool {
		got, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", pid, LockFD))
		if err != nil || !os.SameFile(got, lock) {
			return false
		}
		// Another caller of Find may have the file open too, but only for reading.
		link, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", pid, LockFD))
		return err == nil && link.Mode()&0o200 != 0
	}
	if !holds() {
		return nil
	}
	p, err := open(pid)
	if err != nil {
		return nil
	}
	// Check again, in case the PID was reused before the pidfd was opened.
	if !holds() {
		p.Release()
		return nil
	}
	go func() {
		if p.awaitExit() {
			close(p.done)
		}
	}()
	return p
}

// Owner returns the process with the given PID and the FileInfo of its lock, even if its directory has
// been moved or deleted. It returns ErrAbsent unless Start ran that process.
func Owner(pid int) (*Process, os.FileInfo, error) {
	info, err := os.ReadFile(fmt.Sprintf("/proc/%d/fdinfo/%d", pid, LockFD))
	if err != nil || !bytes.Contains(info, []byte(" OFDLCK ")) {
		return nil, nil, ErrAbsent
	}
	lock, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", pid, LockFD))
	if err != nil {
		return nil, nil, ErrAbsent
	}
	p := openHolder(strconv.Itoa(pid), lock)
	if p == nil {
		return nil, nil, ErrAbsent
	}
	return p, lock, nil
}

func open(pid int) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("open process %d (Linux 5.10 or later is required): %w", pid, err)
	}
	return &Process{pid: pid, pidfd: os.NewFile(uintptr(fd), "pidfd"), done: make(chan struct{})}, nil
}

// awaitExit waits in the runtime's poller, so it does not occupy a thread. It returns false if the
// handle is released before the process exits.
func (p *Process) awaitExit() bool {
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return false
	}
	return conn.Read(func(fd uintptr) bool {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return n > 0
			}
		}
	}) == nil
}

// PID returns the process ID in the caller's namespace.
func (p *Process) PID() int { return p.pid }

// Done is closed once the process has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Stop sends sig and waits for the exit. Stopping twice succeeds.
func (p *Process) Stop(ctx context.Context, sig syscall.Signal) error {
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	var sent error
	if err := conn.Control(func(fd uintptr) { sent = unix.PidfdSendSignal(int(fd), sig, nil, 0) }); err != nil {
		return err
	}
	if sent != nil && !errors.Is(sent, unix.ESRCH) {
		return fmt.Errorf("signal process %d: %w", p.pid, sent)
	}
	select {
	case <-p.done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for process %d to exit: %w", p.pid, ctx.Err())
	}
}

// Descriptor duplicates one of the process's file descriptors. The name is used for the file and in
// errors.
func (p *Process) Descriptor(number int, name string) (*os.File, error) {
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	closed := conn.Control(func(pidfd uintptr) { fd, err = unix.PidfdGetfd(int(pidfd), number, 0) })
	if closed != nil || err != nil {
		return nil, fmt.Errorf("take %s from process %d (this needs CAP_SYS_PTRACE): %w", name, p.pid, errors.Join(closed, err))
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Release frees the handle and leaves the process running.
func (p *Process) Release() { _ = p.pidfd.Close() }
