package nft

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
)

const (
	// keeperName is a keeper's argv[0].
	keeperName = "torpor-rules-keeper"
	// linkCheck is how often a keeper checks that its link still exists.
	linkCheck = 5 * time.Second
	// listenerFD is the keeper's listening socket. The table's socket follows it.
	listenerFD = 3
)

// init runs a keeper in place of main. A keeper only holds the socket that it has inherited, until it is told to stop
// or its link is gone.
func init() {
	if len(os.Args) != 3 || os.Args[0] != keeperName {
		return
	}
	// Without a name, ps would list it as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte("rules-keeper"), 0)
	go exitWhenCalled()
	for range time.Tick(linkCheck) {
		links, err := net.Interfaces()
		if err == nil && !slices.ContainsFunc(links, func(link net.Interface) bool { return link.Name == os.Args[2] }) {
			os.Exit(0)
		}
	}
}

// exitWhenCalled ends the keeper once a process of its own user connects to it.
func exitWhenCalled() {
	if err := unix.SetNonblock(listenerFD, false); err != nil {
		os.Exit(1)
	}
	for {
		conn, _, err := unix.Accept(listenerFD)
		if err != nil {
			time.Sleep(releasePoll.Max)
			continue
		}
		peer, err := unix.GetsockoptUcred(conn, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil && int(peer.Uid) == os.Geteuid() {
			os.Exit(0)
		}
		_ = unix.Close(conn)
	}
}

// keeperAddress is abstract. It thus belongs to the network namespace, as the table does and a process ID does not.
func keeperAddress(table string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@" + table}
}

// startKeeper executes this program again, to hold a copy of the table's socket.
func startKeeper(socket *netlink.Conn, table, link string) (exited <-chan struct{}, err error) {
	listener, err := net.ListenUnix("unix", keeperAddress(table))
	if err != nil {
		return nil, err
	}
	defer listener.Close()

	cmd := exec.Command("/proc/self/exe") //nolint:noctx // A keeper outlives the daemon.
	cmd.Args, cmd.Env, cmd.Dir = []string{keeperName, table, link}, []string{"GOMAXPROCS=1"}, "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	for _, conn := range []syscall.Conn{listener, socket} {
		file, err := duplicate(conn)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, file)
	}
	exited, err = process.StartUnowned(cmd)
	if err != nil {
		return nil, fmt.Errorf("start the process that keeps the rules: %w", err)
	}
	return exited, nil
}

func duplicate(conn syscall.Conn) (*os.File, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	closed := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := errors.Join(closed, err); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(copied), "socket"), nil
}

// stopKeeper tells the table's keeper to exit, if it has one.
func stopKeeper(ctx context.Context, table string) {
	if conn, err := new(net.Dialer).DialContext(ctx, "unix", keeperAddress(table).Name); err == nil {
		_ = conn.Close()
	}
}
