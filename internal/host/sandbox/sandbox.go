// Package sandbox runs a program in its own network, mount and PID namespaces. The sandbox has no
// route out, and all its processes end with the first one.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Isolate makes cmd the first process of a new sandbox, in which it is root.
// The program must call Prepare.
func Isolate(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
}

// Prepare gives a new sandbox its own /proc and a working loopback.
func Prepare() error {
	if os.Getpid() != 1 {
		return errors.New("not the first process of a sandbox")
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep mounts from reaching the host: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

// Check returns an error if this user cannot run guests in a sandbox.
func Check(ctx context.Context) error {
	tun, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("guests need taps: %w", err)
	}
	_ = tun.Close()
	// Some systems allow a user namespace and then deny every privilege in it.
	args := []string{"--net", "--pid", "--fork", "--mount-proc", "true"}
	if os.Geteuid() != 0 {
		args = append([]string{"--user", "--map-root-user"}, args...)
	}
	if said, err := exec.CommandContext(ctx, "unshare", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("cannot create namespaces: %w: %s", err, strings.TrimSpace(string(said)))
	}
	return nil
}

// Sudo returns the command line that runs this program again as root, with the same arguments and
// settings.
func Sudo(options ...string) ([]string, error) {
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return nil, errors.New("there is no sudo; install it, or run this as root")
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	line := append(append([]string{sudo}, options...), "env")
	for _, entry := range os.Environ() {
		for _, prefix := range []string{"PATH=", "TMPDIR=", "TORPOR_", "VK_"} {
			if strings.HasPrefix(entry, prefix) {
				line = append(line, entry)
			}
		}
	}
	return append(append(line, self), os.Args[1:]...), nil
}

// ExitCode returns the exit code that a wrapper should use, given the error from running its child. It
// prints any error that is not an exit status.
func ExitCode(err error) int {
	exit, ok := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil:
		return 0
	case !ok:
		fmt.Fprintln(os.Stderr, err)
		return 1
	default:
		return max(exit.ExitCode(), 1)
	}
}
