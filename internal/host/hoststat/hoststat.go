// Package hoststat reads what the whole host uses.
package hoststat

import (
	"os"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Usage is the host's at one moment.
type Usage struct {
	Booted time.Time
	// CPU is the time used since then.
	CPU                     time.Duration
	MemoryUsed, MemoryTotal int64
}

// Read counts memory as a kubelet does. What the kernel calls available includes
// guests' memory, which is in files.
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

// Room is what the host has left.
type Room struct {
	// FreeMemory is as the function of that name has it.
	FreeMemory int64
	// The rest describes one file system. Inodes is zero if that has no fixed number of them.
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

// FreeMemory is what the kernel calls available, less the files that are mapped, as guests' memory is.
func FreeMemory() (int64, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return 0, err
	}
	// Shared memory is mapped too, and is not among what is available.
	return int64(*memory.MemAvailableBytes) - max(0, int64(*memory.MappedBytes)-int64(*memory.ShmemBytes)), nil
}
