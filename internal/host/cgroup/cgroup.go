// Package cgroup gives each hypervisor a version 2 cgroup with its pod's limits.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A CPU quota is given in microseconds per period. The kernel rejects a quota below leastQuota.
const (
	period     = 100_000
	leastQuota = 1000
)

// Tree is the path of the parent of all hypervisors' cgroups. With the empty Tree, no cgroups are
// used.
type Tree string

// Fallback is the tree of a host that delegates none. A hypervisor that started there stays there, even after the node has got another.
const Fallback Tree = "/sys/fs/cgroup/torpor"

// Limits are the resource limits of one hypervisor. A zero CPU limit means no limit.
type Limits struct {
	MilliCPURequest, MilliCPULimit int64
	MemoryBytes                    int64
}

// Open creates the cgroup at path, and enables the cpu and memory controllers for its children.
func Open(path string) (Tree, error) {
	var parent unix.Statfs_t
	if err := unix.Statfs(filepath.Dir(path), &parent); err != nil || parent.Type != unix.CGROUP2_SUPER_MAGIC {
		return "", fmt.Errorf("%s is not in a version 2 cgroup file system", path)
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return "", err
	}
	delegate := func(dir string) error { return set(dir, "cgroup.subtree_control", "+cpu +memory") }
	if err := delegate(path); err != nil {
		// The controllers may have to be enabled in the parent first.
		if err := errors.Join(delegate(filepath.Dir(path)), delegate(path)); err != nil {
			return "", errors.Join(fmt.Errorf("turn on the cpu and memory controllers: %w", err), os.Remove(path))
		}
	}
	return Tree(path), nil
}

// Vacate moves a cgroup's own processes into a child, since only a cgroup without any can enable controllers for its children.
func Vacate(dir string) error {
	const child = "holder"
	own, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	err = errors.Join(err, os.MkdirAll(filepath.Join(dir, child), 0o755))
	for pid := range strings.FieldsSeq(string(own)) {
		err = errors.Join(err, set(filepath.Join(dir, child), "cgroup.procs", pid))
	}
	return err
}

func set(dir, name, value string) error {
	return os.WriteFile(filepath.Join(dir, name), []byte(value), 0o644)
}

// Ensure creates the named cgroup if needed, sets its limits, and returns its path.
func (t Tree) Ensure(name string, l Limits) (string, error) {
	if t == "" {
		return "", nil
	}
	dir := filepath.Join(string(t), name)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	// Compute CPU shares as a kubelet does. They are mapped linearly onto the weights 1 to 10000
	// below.
	shares := min(max(l.MilliCPURequest*1024/1000, 2), 262144)
	quota := "max"
	if l.MilliCPULimit > 0 {
		quota = strconv.FormatInt(max(l.MilliCPULimit*period/1000, leastQuota), 10)
	}
	return dir, errors.Join(
		set(dir, "cpu.weight", strconv.FormatInt(1+(shares-2)*9999/262142, 10)),
		set(dir, "cpu.max", fmt.Sprint(quota, " ", period)),
		set(dir, "memory.max", strconv.FormatInt(l.MemoryBytes, 10)))
}

// Remove deletes the named cgroup. It succeeds if there is none.
func (t Tree) Remove(name string) error {
	if t == "" {
		return nil
	}
	for _, tree := range []Tree{t, Fallback} {
		if err := os.Remove(filepath.Join(string(tree), name)); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Throttled returns for how long, and in how many periods, the named cgroup has been throttled by its
// CPU limit. It returns zeros if there is no cgroup.
func (t Tree) Throttled(name string) (total time.Duration, periods uint64) {
	if t == "" {
		return 0, 0
	}
	text, err := os.ReadFile(filepath.Join(string(t), name, "cpu.stat"))
	if err != nil {
		text, _ = os.ReadFile(filepath.Join(string(Fallback), name, "cpu.stat"))
	}
	stat := parseStat(text)
	return time.Duration(stat["throttled_usec"]) * time.Microsecond, uint64(stat["nr_throttled"])
}

// LimitGrowth has the kernel slow the hypervisors down, and kill none, once together they have taken so much more
// memory that it cannot reclaim.
func (t Tree) LimitGrowth(bytes int64) error {
	if t == "" {
		return nil
	}
	text, err := os.ReadFile(filepath.Join(string(t), "memory.stat"))
	if err != nil {
		return err
	}
	stat := parseStat(text)
	return set(string(t), "memory.high", strconv.FormatInt(stat["anon"]+stat["shmem"]+stat["pagetables"]+stat["slab_unreclaimable"]+bytes, 10))
}

func parseStat(text []byte) map[string]int64 {
	stat := map[string]int64{}
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		stat[key], _ = strconv.ParseInt(value, 10, 64) // The kernel writes only numbers.
	}
	return stat
}
