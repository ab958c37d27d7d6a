package container

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cpuPeriod is the period of a CPU limit, and minQuota the smallest share of it that the kernel accepts. Both are in microseconds.
	cpuPeriod, minQuota = 100_000, 1000
)

// MountCgroups mounts the version 2 hierarchy, and offers every controller to the cgroups below its root.
func MountCgroups() error {
	if err := unix.Mount("cgroup2", cgroupRoot, "cgroup2", harmless, ""); err != nil {
		return os.NewSyscallError("mount the cgroups", err)
	}
	root := Cgroup(cgroupRoot)
	return root.write("cgroup.subtree_control", "+"+strings.Join(strings.Fields(root.read("cgroup.controllers")), " +"))
}

// Cgroup is the directory of the cgroup of one run of a container.
type Cgroup string

// NewCgroup creates a cgroup that enforces the given resources.
func NewCgroup(r guest.Resources) (Cgroup, error) {
	dir, err := os.MkdirTemp(cgroupRoot, "container-")
	if err != nil {
		return "", err
	}
	c := Cgroup(dir)
	// As on a kubelet, running out of memory ends every process of the container.
	err = errors.Join(os.Chmod(dir, 0o755), c.write("memory.oom.group", "1"))
	if r != (guest.Resources{}) {
		err = errors.Join(err, c.Limit(r))
	}
	if err != nil {
		return "", errors.Join(fmt.Errorf("set the container's limits: %w", err), os.Remove(dir))
	}
	return c, nil
}

// Limit replaces the cgroup's limits. As on a kubelet, it does not lower that of memory below what is in use.
func (c Cgroup) Limit(r guest.Resources) error {
	memory, quota, weight := "max", "max", int64(100)
	if r.MemoryLimit > 0 {
		memory = fmt.Sprint(r.MemoryLimit)
	}
	if r.MilliCPULimit > 0 {
		quota = fmt.Sprint(max(r.MilliCPULimit*cpuPeriod/1000, minQuota))
	}
	if r.MilliCPURequest > 0 {
		// A request of one CPU has the default weight.
		weight = min(max(r.MilliCPURequest/10, 1), 10_000)
	}
	err := errors.Join(c.write("cpu.max", fmt.Sprint(quota, " ", cpuPeriod)), c.write("cpu.weight", fmt.Sprint(weight)))
	if used := c.Usage().WorkingSetBytes; r.MemoryLimit > 0 && used > uint64(r.MemoryLimit) {
		return errors.Join(err, fmt.Errorf("it uses %d bytes of memory, which is more than its new limit", used))
	}
	return errors.Join(err, c.write("memory.max", memory))
}

func (c Cgroup) write(file, value string) error {
	return os.WriteFile(filepath.Join(string(c), file), []byte(value), 0)
}

// read returns the empty string for a cgroup that is gone.
func (c Cgroup) read(file string) string {
	text, _ := os.ReadFile(filepath.Join(string(c), file))
	return string(text)
}

// counter returns one value of a file that has a key and a value on each line.
func (c Cgroup) counter(file, key string) uint64 {
	_, rest, _ := strings.Cut("\n"+c.read(file), "\n"+key+" ")
	return firstNumber(rest)
}

func firstNumber(text string) uint64 {
	line, _, _ := strings.Cut(text, "\n")
	number, _ := strconv.ParseUint(line, 10, 64) // What is missing counts as zero.
	return number
}

// join moves this process into the cgroup, and makes that the root of the calling thread's cgroup namespace.
func (c Cgroup) join() error {
	return cmp.Or(c.write("cgroup.procs", "0"), os.NewSyscallError("unshare the cgroups", unix.Unshare(unix.CLONE_NEWCGROUP)))
}

func openCgroupOf(pid int) (*os.File, error) {
	list, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return nil, fmt.Errorf("find the container: %w", err)
	}
	_, path, _ := strings.Cut("\n"+string(list), "\n0::")
	return os.Open(filepath.Join(cgroupRoot, strings.TrimSuffix(path, "\n")))
}

// Usage returns what the container's processes use.
func (c Cgroup) Usage() guest.Usage {
	memory := firstNumber(c.read("memory.current"))
	return guest.Usage{
		CPU:             time.Duration(c.counter("cpu.stat", "usage_usec")) * time.Microsecond,
		MemoryBytes:     memory,
		WorkingSetBytes: memory - min(memory, c.counter("memory.stat", "inactive_file")),
	}
}

// OutOfMemory reports whether the kernel has killed one of the container's processes for lack of memory.
func (c Cgroup) OutOfMemory() bool { return c.counter("memory.events", "oom_kill") > 0 }

// Destroy kills the processes that remain, and removes the cgroup with all that the container has created below it.
func (c Cgroup) Destroy() {
	const polls = 30
	poll := backoff.Policy{First: time.Millisecond, Max: 100 * time.Millisecond}
	// Only a container that shares its PID namespace has processes left.
	for n := 0; n < polls && c.counter("cgroup.events", "populated") > 0; n++ {
		for _, one := range c.tree() {
			for line := range strings.Lines(one.read("cgroup.procs")) {
				if pid := firstNumber(line); pid > 0 {
					_ = unix.Kill(int(pid), unix.SIGKILL) // It may have ended meanwhile.
				}
			}
		}
		time.Sleep(poll.Delay(n))
	}
	for _, one := range slices.Backward(c.tree()) {
		_ = unix.Rmdir(string(one)) // A cgroup with a process that cannot be killed stays, and no later run uses it.
	}
}

// tree returns the cgroup and all below it, each before its children.
func (c Cgroup) tree() (all []Cgroup) {
	_ = filepath.WalkDir(string(c), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			all = append(all, Cgroup(path))
		}
		return nil
	})
	return all
}
