// Package hoststat reads the resource usage of the whole host.
package hoststat

import (
	"os"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Usage is the host's resource usage at one moment.
type Usage struct {
	Booted time.Time
	// CPU is the CPU time used since boot.
	CPU                     time.Duration
	MemoryUsed, MemoryTotal int64
}

// Read returns the host's usage. It counts used memory as a kubelet does, because the kernel's
// MemAvailable treats guests' file-backed memory as available.
func Read() (Usage, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return Usage{}, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return Usage{}, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return Usage{}, err
	}
	cpu := stat.CPUTotal
	return Usage{
		Booted:     time.Unix(int64(stat.BootTime), 0),
		CPU:        time.Duration((cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ) * float64(time.Second)),
		MemoryUsed: int64(*memory.MemTotalBytes - *memory.MemFreeBytes - *memory.InactiveFileBytes), MemoryTotal: int64(*memory.MemTotalBytes),
	}, nil
}

// Room describes the host's free memory and disk space.
type Room struct {
	// FreeMemory is the result of the function FreeMemory.
	FreeMemory int64
	// The other fields describe one file system. Inodes is zero if it has no fixed number of inodes.
	Bytes, FreeBytes, Inodes, FreeInodes int64
}

// ReadRoom measures the memory, and the file system that holds dir.
func ReadRoom(dir string) (Room, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return Room{}, &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	memory, err := FreeMemory()
	return Room{
		FreeMemory: memory, Bytes: int64(disk.Blocks) * disk.Frsize, FreeBytes: int64(disk.Bavail) * disk.Frsize,
		Inodes: int64(disk.Files), FreeInodes: int64(disk.Ffree),
	}, err
}

// FreeMemory returns the kernel's MemAvailable minus mapped files, which include the memory that woken guests have read.
func FreeMemory() (int64, error) {
	memory, err := meminfo()
	if err != nil {
		return 0, err
	}
	// Mapped also counts shared memory, which MemAvailable already excludes.
	return int64(*memory.MemAvailableBytes) - max(0, int64(*memory.MappedBytes)-int64(*memory.ShmemBytes)), nil
}

// SpareMemory returns how much memory the kernel could free, also by swapping, beyond a twentieth of all that the host has.
func SpareMemory() (int64, error) {
	memory, err := meminfo()
	if err != nil {
		return 0, err
	}
	return int64(*memory.MemAvailableBytes+*memory.SwapFreeBytes) - int64(*memory.MemTotalBytes/20), nil
}

func meminfo() (procfs.Meminfo, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return procfs.Meminfo{}, err
	}
	return proc.Meminfo()
}
