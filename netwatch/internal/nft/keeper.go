package nft

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/mdlayher/netlink"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
)

const (
	// keeperName is a keeper's argv[0].
	keeperName = "torpor-rules-keeper"
	// linkCheck is how often a keeper checks that its link still exists.
	linkCheck = 5 * time.Second
)

// init runs a keeper in place of main. A keeper only holds the socket that it has inherited, until its link is gone.
func init() {
	if len(os.Args) != 3 || os.Args[0] != keeperName {
		return
	}
	// Without a name, ps would list it as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte("rules-keeper"), 0)
	for range time.Tick(linkCheck) {
		links, err := net.Interfaces()
		if err == nil && !slices.ContainsFunc(links, func(link net.Interface) bool { return link.Name == os.Args[2] }) {
			os.Exit(0)
		}
	}
}

// startKeeper executes this program again, to hold a copy of the socket. Name says what the socket's table is for.
func startKeeper(socket *netlink.Conn, name, link string) (pid int, exited <-chan struct{}, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, nil, err
	}
	var copied int
	closed := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(closed, err); err != nil {
		return 0, nil, err
	}
	file := os.NewFile(uintptr(copied), "netlink")
	defer file.Close()

	cmd := exec.Command("/proc/self/exe") //nolint:noctx // A keeper outlives the daemon.
	cmd.Args, cmd.Env, cmd.Dir = []string{keeperName, name, link}, []string{"GOMAXPROCS=1"}, "/"
	cmd.ExtraFiles = []*os.File{file}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	exited, err = process.StartUnowned(cmd)
	if err != nil {
		return 0, nil, fmt.Errorf("start the process that keeps the rules: %w", err)
	}
	return cmd.Process.Pid, exited, nil
}

// stopKeeper kills the process, if it is a keeper for that name.
func stopKeeper(pid int, name string) {
	// The handle is taken first, so that it cannot refer to a later process than the one that is checked.
	handle, err := os.FindProcess(pid)
	if err != nil {
		return
	}
	defer handle.Release() //nolint:errcheck // It cannot fail on Linux.
	if proc, err := procfs.NewProc(pid); err == nil {
		if line, _ := proc.CmdLine(); len(line) == 3 && line[0] == keeperName && line[1] == name {
			_ = handle.Kill() // It may have just exited.
		}
	}
}
