// Package sandbox runs a program in network, mount and process namespaces of
// its own. Inside there is no route out, and everything ends with the first
// process.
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

// Check says why this user cannot run guests in a sandbox.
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

// Sudo is the command line that runs this program again as root, with the same
// arguments and settings.
func Sudo(options ...string) ([]string, error) {
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return nil, errors.New("there is no sudo")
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

// ExitCode is the code with which a wrapper passes on how its child ended.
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
