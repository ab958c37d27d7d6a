package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"

	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/test/testenv"
)

// space is the path of a node's network namespace.
func (r *rig) space(node string) string { return filepath.Join(string(r.dir), node, "net") }

func (r *rig) links(node string) *netlink.Handle {
	space := testenv.Value(netns.GetFromPath(r.space(node)))(r)
	defer space.Close()
	links := testenv.Value(netlink.NewHandleAt(space, 0))(r)
	r.Cleanup(links.Close)
	return links
}

// taps are those of node-2.
func (r *rig) taps() []netlink.Link {
	return slices.DeleteFunc(testenv.Value(r.links("node-2").LinkList())(r), func(link netlink.Link) bool { return link.Type() != "tuntap" })
}

// pid is that of the daemon or hypervisor which has the directory.
func (r *rig) pid(dir string) int {
	r.Helper()
	found := testenv.Value(process.Find(dir))(r)
	defer found.Release()
	return found.PID()
}

// onSmallDisk restarts a node that has no VMs on a file system of its own, for this test.
func (r *rig) onSmallDisk(node string, bytes int64, flags ...string) {
	dir, disk := r.dir.StateDir(node), testenv.SmallDisk(r, bytes)
	r.run("torpor-lab", "node", "stop", node)
	r.run("cp", "--archive", filepath.Join(dir, "node.json"), disk)
	if _, err := os.Stat(filepath.Join(dir, "probe")); err == nil {
		r.run("cp", "--archive", filepath.Join(dir, "probe"), disk)
	}
	testenv.Must(r, syscall.Mount(disk, dir, "", syscall.MS_BIND, ""))
	r.Cleanup(func() {
		r.run("torpor-lab", "node", "stop", node)
		testenv.Must(r, syscall.Unmount(dir, syscall.MNT_DETACH))
		r.run("torpor-lab", "node", "start", node)
	})
	r.run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
}

// fill takes all the room on a small disk, until free is called.
func (r *rig) fill(node string) (free func()) {
	file := testenv.Value(os.CreateTemp(r.dir.StateDir(node), "ballast"))(r)
	defer file.Close()
	for at, size := int64(0), int64(256<<20); size >= 4096; {
		if err := syscall.Fallocate(int(file.Fd()), 0, at, size); errors.Is(err, syscall.ENOSPC) {
			size /= 4
		} else if err == nil {
			at += size
		} else if !errors.Is(err, syscall.EINTR) {
			r.Fatal(fmt.Errorf("fill the disk: %w", err))
		}
	}
	free = func() { testenv.Must(r, os.RemoveAll(file.Name())) }
	r.Cleanup(free)
	return free
}

// daemon runs a program until the test ends, and shows its last words if that has failed.
func (r *rig) daemon(env []string, line ...string) *exec.Cmd {
	log := testenv.Value(os.CreateTemp(r.TempDir(), "log"))(r)
	defer log.Close()
	cmd := exec.CommandContext(r.ctx, line[0], line[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), log, log
	testenv.Start(r, cmd)
	r.Cleanup(func() {
		if said, _ := os.ReadFile(log.Name()); r.Failed() && !r.missed {
			r.Logf("the log of %q ends with:\n%s", line, said[max(0, len(said)-4000):])
		}
	})
	return cmd
}

// onNode runs torpor as node-2's administrator would, and returns all that it says.
func (r *rig) onNode(args ...string) (string, error) {
	cmd := exec.CommandContext(r.ctx, "nsenter", append([]string{"--net=" + r.space("node-2"), "torpor"}, args...)...)
	cmd.Env = append(os.Environ(), "TORPOR_STATE_DIR="+r.dir.StateDir("node-2"))
	said, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, said)
	}
	return string(said), err
}

func (r *rig) awaitOnNode(pattern string, args ...string) {
	r.Helper()
	testenv.Eventually(r, func() error {
		if said, err := r.onNode(args...); err != nil || !regexp.MustCompile(pattern).MatchString(said) {
			return errors.Join(err, fmt.Errorf("torpor %q does not say %s:\n%s", args, pattern, said))
		}
		return nil
	})
}
