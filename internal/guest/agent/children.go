package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	ossignal "os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// children tracks the programs that the agent has started. One goroutine reaps them all, and also
// every orphan.
type children struct {
	mu    sync.Mutex
	byPID map[int]*program
}

func reap() *children {
	c := &children{byPID: map[int]*program{}}
	exits := make(chan os.Signal, 1)
	ossignal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			for c.reapOne() {
				continue
			}
		}
	}()
	return c
}

func (c *children) reapOne() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	var status unix.WaitStatus
	pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
	if p := c.byPID[pid]; p != nil {
		p.code = uint8(status.ExitStatus())
		if status.Signaled() {
			p.code = 128 + uint8(status.Signal())
		}
		delete(c.byPID, pid)
		close(p.exited)
	}
	return pid > 0
}

func (c *children) start(w guest.Workload, size guest.TerminalSize) (*program, error) {
	if len(w.Args) == 0 {
		return nil, errors.New("neither the image nor the pod gives a command")
	}
	credential, home, err := lookupUser(w.User, w.Security)
	if err != nil {
		return nil, err
	}
	hostname, _ := os.Hostname()
	env, dir := w.Environment(home, hostname), cmp.Or(w.Dir, "/")
	path, err := lookPath(w.Args[0], dir, env)
	if err != nil {
		return nil, err
	}

	p := &program{exited: make(chan struct{})}
	theirs, err := p.wire(w, int(credential.Uid))
	defer closeAll(theirs[:]...)
	if err == nil {
		p.resize(size)
		c.mu.Lock()
		defer c.mu.Unlock()
		p.pid, err = forkLimited(w.Security, path, w.Args, &syscall.ProcAttr{
			Dir: dir, Env: env, Files: []uintptr{theirs[0].Fd(), theirs[1].Fd(), theirs[2].Fd()},
			Sys: &syscall.SysProcAttr{Setsid: true, Setctty: w.TTY, Credential: credential},
		})
	}
	if err != nil {
		p.hangUp()
		return nil, fmt.Errorf("run %s: %w", path, err)
	}
	c.byPID[p.pid] = p
	return p, nil
}

// forkLimited starts a program with the given security limits. It applies them to a dedicated thread,
// whose child inherits them. The thread is never unlocked, so Go destroys it afterwards.
func forkLimited(limits guest.Security, path string, args []string, attributes *syscall.ProcAttr) (pid int, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if limits.NoEscalation {
			err = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		}
		for capability := range 64 {
			// EINVAL means that this kernel does not have the capability, so there is nothing to drop.
			if limits.Dropped>>capability&1 == 1 {
				if failed := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); !errors.Is(failed, unix.EINVAL) {
					err = cmp.Or(err, failed)
				}
			}
		}
		if err == nil {
			pid, err = syscall.ForkExec(path, args, attributes)
		}
	}()
	<-done
	return pid, err
}

// lookPath finds a program in the PATH of env, rather than in the agent's own.
func lookPath(name, dir string, env []string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, entry := range env {
		if list, is := strings.CutPrefix(entry, "PATH="); is {
			for _, place := range filepath.SplitList(list) {
				if !filepath.IsAbs(place) {
					place = filepath.Join(dir, place)
				}
				if path, err := exec.LookPath(filepath.Join(place, name)); err == nil {
					return path, nil
				}
			}
		}
	}
	return "", &exec.Error{Name: name, Err: exec.ErrNotFound}
}
