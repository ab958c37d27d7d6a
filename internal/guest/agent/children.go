package agent

import (
	"os"
	ossignal "os/signal"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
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

// start gives a new program its streams, and has launch start its process.
func (c *children) start(w guest.Workload, size guest.TerminalSize, launch func(container.Stdio, container.Fork) error) (*program, error) {
	p := &program{exited: make(chan struct{})}
	theirs, err := p.wire(w)
	defer closeAll(theirs[:]...)
	if err == nil {
		p.resize(size)
		err = launch(theirs, c.forkFor(p))
	}
	if err != nil {
		p.hangUp()
		return nil, err
	}
	return p, nil
}

// exec runs a program in the container of the given process, or beside the agent if that is zero.
func (c *children) exec(beside int, w guest.Workload, size guest.TerminalSize) (*program, error) {
	return c.start(w, size, func(stdio container.Stdio, fork container.Fork) error { return container.Exec(beside, w, stdio, fork) })
}

// forkFor returns a function that starts the process of p. That is not reaped before it is known.
func (c *children) forkFor(p *program) container.Fork {
	return func(path string, args []string, attributes *syscall.ProcAttr) (pid int, err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		p.pid, err = syscall.ForkExec(path, args, attributes)
		if err == nil {
			c.byPID[p.pid] = p
		}
		return p.pid, err
	}
}
