package container

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// specFD is the descriptor of the socket to Start.
const specFD = 3

// Init is the first process of a container. It sets the container up, and then executes its command. It does not return.
func Init() {
	// Namespaces and capabilities belong to a thread, so the same one must execute the command.
	runtime.LockOSThread()
	unix.CloseOnExec(specFD)
	agent := os.NewFile(specFD, "agent")
	var spec Spec
	err := json.NewDecoder(agent).Decode(&spec)
	if err == nil {
		err = spec.become()
	}
	fmt.Fprint(agent, err)
	os.Exit(1)
}

// become returns only if it fails.
func (s Spec) become() error {
	if err := s.mountRoot(); err != nil {
		return err
	}
	// The cgroup is joined late, so that the container's limits do not count the work of setting it up.
	if err := s.Cgroup.join(); err != nil {
		return err
	}
	if err := cmp.Or(s.mountCgroup(), pivotRoot()); err != nil {
		return err
	}
	p, err := prepareProcess(s.Workload, Stdio{os.Stdin, os.Stdout, os.Stderr})
	if err != nil {
		return err
	}
	groups := make([]int, len(p.credential.Groups))
	for n, group := range p.credential.Groups {
		groups[n] = int(group)
	}
	// The directory is entered first, because the command's user need not be allowed to.
	err = cmp.Or(os.Chdir(p.dir), unix.Setgroups(groups), setThreadID(unix.SYS_SETGID, p.credential.Gid), setThreadID(unix.SYS_SETUID, p.credential.Uid))
	if err == nil {
		err = syscall.Exec(p.path, s.Workload.Args, p.env)
	}
	return fmt.Errorf("run %s: %w", p.path, err)
}

// setThreadID changes the group or the user of only the calling thread, which is the one that outlasts the execution.
// Package syscall spins until every thread has done so, and that can take minutes in a guest whose clock has jumped.
func setThreadID(call uintptr, id uint32) error {
	if _, _, errno := unix.RawSyscall(call, uintptr(id), 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// Pause is process 1 of a shared PID namespace. It has the kernel reap orphans, and does not return.
func Pause() {
	// Ignoring SIGCHLD makes the kernel reap. Any other signal from a container must not end the whole pod.
	signal.Ignore()
	signal.Ignore(unix.SIGCHLD)
	_ = os.WriteFile("/proc/self/comm", []byte("pause"), 0) // The name is only for people.
	for {
		time.Sleep(time.Hour)
	}
}
