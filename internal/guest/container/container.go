// Package container runs programs in Linux containers inside a guest.
//
// A container has its own root, cgroup, and mount, PID and cgroup namespaces. It shares the guest's
// network, hostname, IPC and devices with the other containers of its pod. The VM is the security
// boundary, so there are no seccomp filters, user namespaces or masked paths.
//
// The caller reaps every process that this package starts.
package container

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// The agent runs itself under these names, and its main function must then call Init or Pause.
const (
	InitName  = "torpor-container"
	PauseName = "/pause"
)

// self is the agent's own program.
const self = "/proc/self/exe"

// Spec describes one run of a container.
type Spec struct {
	// Root is the directory that becomes the container's root.
	Root string
	// Hidden is a directory below Root that the container sees as empty, if any.
	Hidden   string
	Binds    []Bind
	Workload guest.Workload
	Cgroup   Cgroup
	// SharePIDs, unless zero, is a process whose PID namespace the container joins.
	SharePIDs int
}

// Bind mounts a file or directory of the agent's at a path in the container.
type Bind struct {
	Source, Path string
	ReadOnly     bool
	// Options are any of noexec, nosuid and nodev.
	Options     []string
	Propagation guest.Propagation
}

// Stdio holds a program's standard input, output and error.
type Stdio [3]*os.File

func (s Stdio) descriptors() []uintptr { return []uintptr{s[0].Fd(), s[1].Fd(), s[2].Fd()} }

// Fork starts a process as syscall.ForkExec does. It lets the caller learn of the process before that can be reaped.
type Fork func(path string, args []string, attributes *syscall.ProcAttr) (pid int, err error)

// Start creates a container, and returns once its command has been executed.
//
// Only a process inside a PID namespace can mount that namespace's /proc. So Start runs the agent's own
// program there, which sets the container up in Init and then becomes the command.
func Start(spec Spec, stdio Stdio, fork Fork) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours := os.NewFile(uintptr(pair[0]), "container")
	defer ours.Close()
	err = onOwnThread(func() error {
		system := &syscall.SysProcAttr{Setsid: true, Setctty: spec.Workload.TTY, Cloneflags: unix.CLONE_NEWNS}
		if spec.SharePIDs == 0 {
			system.Cloneflags |= unix.CLONE_NEWPID
		} else if err := enter(spec.SharePIDs, unix.CLONE_NEWPID); err != nil {
			return err
		}
		_, err := fork(self, []string{InitName}, &syscall.ProcAttr{Env: helperEnv, Files: append(stdio.descriptors(), uintptr(pair[1])), Sys: system})
		return err
	})
	if err := errors.Join(err, unix.Close(pair[1])); err != nil {
		return err
	}
	if err := json.NewEncoder(ours).Encode(spec); err != nil {
		return fmt.Errorf("set up the container: %w", err)
	}
	// The socket is closed when the command is executed. Before that, Init writes to it only to say why it failed.
	if said, _ := io.ReadAll(ours); len(said) > 0 {
		return errors.New(string(said))
	}
	return nil
}

// helperEnv keeps the Go runtime of a short-lived helper from starting more than it needs.
var helperEnv = []string{"GOMAXPROCS=1", "GOGC=off"}

// Exec runs a program in the container whose command has the given process id. If that is zero, the program runs beside the agent.
func Exec(beside int, w guest.Workload, stdio Stdio, fork Fork) error {
	return onOwnThread(func() error {
		system := &syscall.SysProcAttr{Setsid: true, Setctty: w.TTY}
		if beside != 0 {
			// The command may have moved to a cgroup below the container's, as systemd does. Only such a leaf takes processes.
			cgroup, err := openCgroupOf(beside)
			if err != nil {
				return err
			}
			defer cgroup.Close()
			system.UseCgroupFD, system.CgroupFD = true, int(cgroup.Fd())
			if err := enter(beside, unix.CLONE_NEWNS|unix.CLONE_NEWPID|unix.CLONE_NEWCGROUP); err != nil {
				return err
			}
		}
		p, err := prepareProcess(w, stdio)
		if err != nil {
			return err
		}
		system.Credential = &p.credential
		if _, err := fork(p.path, w.Args, &syscall.ProcAttr{Dir: p.dir, Env: p.env, Files: stdio.descriptors(), Sys: system}); err != nil {
			return fmt.Errorf("run %s: %w", p.path, err)
		}
		return nil
	})
}

// StartPause starts the process 1 of a PID namespace that containers can share.
func StartPause(fork Fork) error {
	_, err := fork(self, []string{PauseName}, &syscall.ProcAttr{Env: helperEnv, Sys: &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWPID}})
	return err
}

// onOwnThread runs work on a thread whose namespaces and limits it may change, and which children inherit.
// The thread is never unlocked, so Go destroys it afterwards.
func onOwnThread(work func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- work()
	}()
	return <-done
}

// enter moves the calling thread into the given namespaces of a process.
func enter(pid, namespaces int) error {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return os.NewSyscallError("find the container", err)
	}
	defer unix.Close(process)
	// A thread can change its root only if it shares that with no other.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return os.NewSyscallError("enter the container", unix.Setns(process, namespaces))
}
