package rig

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/torpor/torpor/test/testenv"
)

// Fault turns on a fault of `torpor-lab fault` for the named nodes, or for all. It ends when off is called or the test ends.
func (r *Rig) Fault(name string, nodes ...string) (off func()) {
	r.Run("torpor-lab", append([]string{"fault", name, "on"}, nodes...)...)
	off = func() { r.Run("torpor-lab", append([]string{"fault", name, "off"}, nodes...)...) }
	r.Cleanup(off)
	return off
}

// OnSmallDisk restarts a node with an empty state directory of the given size, until the test ends. The node must have no
// running VMs.
func (r *Rig) OnSmallDisk(node string, bytes int64, flags ...string) {
	dir, disk := r.Lab.StateDir(node), testenv.SmallDisk(r, bytes)
	r.Run("torpor-lab", "node", "stop", node)
	r.Run("cp", "--archive", filepath.Join(dir, "node.json"), disk)
	// With its old verdict, the node does not repeat the slow KVM probe.
	if _, err := os.Stat(filepath.Join(dir, "probe")); err == nil {
		r.Run("cp", "--archive", filepath.Join(dir, "probe"), disk)
	}
	testenv.Must(r, syscall.Mount(disk, dir, "", syscall.MS_BIND, ""))
	r.Cleanup(func() {
		r.Run("torpor-lab", "node", "stop", node)
		testenv.Must(r, syscall.Unmount(dir, syscall.MNT_DETACH))
		r.Run("torpor-lab", "node", "start", node)
	})
	r.Run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
}

// FillDisk takes all the free space on a node that runs OnSmallDisk, until free is called.
func (r *Rig) FillDisk(node string) (free func()) {
	file := testenv.Value(os.CreateTemp(r.Lab.StateDir(node), "ballast"))(r)
	defer file.Close()
	for at, size := int64(0), int64(256<<20); size >= 4096; {
		err := syscall.Fallocate(int(file.Fd()), 0, at, size)
		switch {
		case err == nil:
			at += size
		case errors.Is(err, syscall.ENOSPC):
			size /= 4
		case !errors.Is(err, syscall.EINTR):
			r.Fatal(fmt.Errorf("fill the disk: %w", err))
		}
	}
	free = func() { testenv.Must(r, os.RemoveAll(file.Name())) }
	r.Cleanup(free)
	return free
}
