package agent

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
)

// These requests have the kernel's names.
const (
	fiFreeze, fiThaw               = 0xc0045877, 0xc0045878
	ext4ResizeFS, btrfsResize      = 0x40086610, 0x50009403
	xfsFSGeometryV1, xfsGrowFSData = 0x80705864, 0x4010586e
)

// xfsGeometry, xfsGrowth and btrfsVolume are the arguments of those.
type (
	xfsGeometry struct {
		_            [7]uint32
		inodePercent uint32
		_            [80]byte
	}
	xfsGrowth struct {
		blocks       uint64
		inodePercent uint32
	}
	btrfsVolume struct {
		_    int64
		size [4088]byte
	}
)

// sizeTimeout is how long the kernel may take to notice that a disk has grown.
const sizeTimeout = 10 * time.Second

// disk is the kernel's name for a virtio disk.
type disk string

const rootDisk disk = "vda"

func findDisk(serial string) (found disk, err error) {
	err = awaitDevice("the disk "+serial, func() bool {
		dirs, _ := filepath.Glob("/sys/block/vd*") // The pattern is valid.
		for _, dir := range dirs {
			if found = disk(filepath.Base(dir)); found.attribute("serial") == serial {
				return true
			}
		}
		return false
	})
	return found, err
}

func (d disk) path() string { return "/dev/" + string(d) }

// attribute is empty if it cannot be read.
func (d disk) attribute(name string) string {
	text, _ := os.ReadFile(filepath.Join("/sys/block", string(d), name))
	return strings.TrimSpace(string(text))
}

func (d disk) readOnly() bool { return d.attribute("ro") == "1" }

func (d disk) bytes() int64 {
	const sector = 512
	sectors, _ := strconv.ParseInt(d.attribute("size"), 10, 64) // A disk that is gone has no size.
	return sectors * sector
}

func (d disk) awaitSize(bytes int64) error {
	ctx, cancel := context.WithTimeout(context.Background(), sizeTimeout)
	defer cancel()
	poll := backoff.Policy{First: 2 * time.Millisecond, Max: 100 * time.Millisecond}
	if poll.Until(ctx, func() (bool, error) { return d.bytes() >= bytes, nil }) != nil {
		return fmt.Errorf("the guest still sees a disk of %d bytes", d.bytes())
	}
	return nil
}

// growFileSystem has the file system that is mounted at dir fill the disk.
func (d disk) growFileSystem(dir string) error {
	var s unix.Statfs_t
	if err := unix.Statfs(dir, &s); err != nil {
		return err
	}
	var err error
	switch blocks := uint64(d.bytes() / s.Bsize); s.Type {
	case unix.XFS_SUPER_MAGIC:
		var has xfsGeometry
		if err = ioctl(dir, xfsFSGeometryV1, &has); err == nil {
			err = ioctl(dir, xfsGrowFSData, &xfsGrowth{blocks, has.inodePercent})
		}
	case unix.BTRFS_SUPER_MAGIC:
		err = ioctl(dir, btrfsResize, &btrfsVolume{size: [4088]byte{'m', 'a', 'x'}})
	default:
		err = ioctl(dir, ext4ResizeFS, &blocks)
	}
	return os.NewSyscallError("grow the file system", err)
}

// ioctl makes a request of the file system at dir.
func ioctl[T uint64 | xfsGeometry | xfsGrowth | btrfsVolume](dir string, request uintptr, argument *T) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(unsafe.Pointer(argument))); errno != 0 {
		return errno
	}
	return nil
}
