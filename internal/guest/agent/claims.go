package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

// fileSystems are those that a claim may hold. The node itself makes only the first.
var fileSystems = []string{"ext4", "xfs", "btrfs"}

// mountFlags are the mount options that no file system takes as text.
var mountFlags = map[string]uintptr{
	"defaults": 0, "rw": 0, "async": 0, "ro": unix.MS_RDONLY, "sync": unix.MS_SYNCHRONOUS, "dirsync": unix.MS_DIRSYNC, "lazytime": unix.MS_LAZYTIME,
	"noatime": unix.MS_NOATIME, "nodiratime": unix.MS_NODIRATIME, "relatime": unix.MS_RELATIME, "strictatime": unix.MS_STRICTATIME,
	"nodev": unix.MS_NODEV, "nosuid": unix.MS_NOSUID, "noexec": unix.MS_NOEXEC,
}

// claims mounts the disks of a pod's claims. Each stays mounted until the guest ends.
type claims struct {
	mu sync.Mutex
	// mounted has the directory of each, by serial number.
	mounted map[string]string
}

func (c *claims) dirs() map[string]string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.mounted)
}

// mount returns the directory of a claim's file system. Only one call may run at a time.
func (c *claims) mount(m guest.Mount) (dir string, err error) {
	if dir, is := c.dirs()[m.Serial]; is {
		return dir, nil
	}
	d, err := findDisk(m.Serial)
	if err != nil {
		return "", err
	}
	dir = filepath.Join(stagingDir, "claim-"+m.Serial)
	if err := cmp.Or(os.MkdirAll(dir, 0o700), mountDisk(d, dir, m.DiskOptions)); err != nil {
		return "", err
	}
	// Only a shared mount can pass on what one container mounts in it to another.
	err = unix.Mount("", dir, "", unix.MS_SHARED, "")
	if err == nil && isWritable(dir) {
		if err := d.growFileSystem(dir); err != nil {
			slog.Warn("a claim's file system does not fill its disk", "serial", m.Serial, "error", err)
		}
		err = giveToGroup(dir, m)
	}
	if err != nil {
		return "", errors.Join(err, unix.Unmount(dir, 0))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mounted[m.Serial] = dir
	return dir, nil
}

func isWritable(dir string) bool { return unix.Access(dir, unix.W_OK) == nil }

func mountDisk(d disk, dir string, options []string) error {
	var flags uintptr
	var text []string
	for option := range strings.SplitSeq(strings.Join(options, ","), ",") {
		flag, isFlag := mountFlags[option]
		if flags |= flag; !isFlag && option != "" {
			text = append(text, option)
		}
	}
	if d.readOnly() {
		// A journal cannot be replayed on such a disk.
		flags, text = flags|unix.MS_RDONLY, append(text, "norecovery")
	}
	for _, kind := range fileSystems {
		data := text
		if kind == "ext4" {
			// Zeroing the inode tables would fill the holes of a sparse file.
			data = append([]string{"noinit_itable"}, text...)
		}
		err := unix.Mount(d.path(), dir, kind, flags|unix.MS_SILENT, strings.Join(data, ","))
		if !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENODEV) {
			return os.NewSyscallError("mount "+kind, err)
		}
	}
	return fmt.Errorf("its mountOptions are wrong, or it holds none of %s; a volume that is not empty is never formatted, so do that yourself, through volumeDevices",
		strings.Join(fileSystems, ", "))
}

// giveToGroup applies a pod's fsGroup to every file, as a kubelet does.
func giveToGroup(dir string, m guest.Mount) error {
	const forFiles, forDirs = 0o660, 0o770 | unix.S_ISGID
	var top unix.Stat_t
	if err := unix.Stat(dir, &top); err != nil || m.Group == 0 || m.GroupOnRootMismatch && top.Gid == m.Group && top.Mode&forDirs == forDirs {
		return err
	}
	give := func(path string) error {
		var had unix.Stat_t
		if err := unix.Lstat(path, &had); err != nil {
			return err
		}
		var err error
		mode := had.Mode | forFiles
		if had.Gid != m.Group {
			err = unix.Lchown(path, -1, int(m.Group))
		}
		switch had.Mode & unix.S_IFMT {
		case unix.S_IFLNK:
			return err
		case unix.S_IFDIR:
			mode |= forDirs
		}
		if mode == had.Mode && had.Gid == m.Group {
			return err
		}
		return cmp.Or(err, unix.Chmod(path, mode&0o7777))
	}
	// As on a kubelet, a file that cannot be changed does not stop the rest. The top comes last, to vouch for all below it.
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if path != dir {
			_ = give(path)
		}
		return nil
	})
	return os.NewSyscallError("apply fsGroup", give(dir))
}

// deviceNode makes a node for a claim's disk that any user of the container may open.
func deviceNode(serial string) (path string, err error) {
	d, err := findDisk(serial)
	if err != nil {
		return "", err
	}
	var device unix.Stat_t
	if err := unix.Stat(d.path(), &device); err != nil {
		return "", err
	}
	path = filepath.Join(stagingDir, "device-"+serial)
	if err := unix.Mknod(path, unix.S_IFBLK, int(device.Rdev)); err != nil && !errors.Is(err, unix.EEXIST) {
		return "", err
	}
	return path, os.Chmod(path, 0o666)
}

// flush implements guest.Flush. A file system that cannot be frozen has been synced all the same.
func (c *claims) flush(final bool) {
	unix.Sync()
	for _, dir := range c.dirs() {
		if ioctl(dir, fiFreeze, new(uint64)) == nil && !final {
			_ = ioctl(dir, fiThaw, new(uint64)) // That fails only if someone else has thawed it.
		}
	}
}

func (c *claims) usage() map[string]guest.DiskUsage {
	all := map[string]guest.DiskUsage{}
	for serial, dir := range c.dirs() {
		var s unix.Statfs_t
		if unix.Statfs(dir, &s) == nil {
			block := uint64(s.Bsize)
			all[serial] = guest.DiskUsage{
				Bytes: s.Blocks * block, UsedBytes: (s.Blocks - s.Bfree) * block, AvailableBytes: s.Bavail * block, Inodes: s.Files, FreeInodes: s.Ffree,
			}
		}
	}
	return all
}

// grow implements guest.Grow. A claim that is not mounted yet grows when it is.
func (f *files) grow(call guest.Grow) error {
	d, dir := rootDisk, diskDir
	if call.Serial != "" {
		var err error
		if d, err = findDisk(call.Serial); err != nil {
			return err
		}
	}
	if err := d.awaitSize(call.Bytes); err != nil {
		return err
	}
	<-f.opened
	f.mu.Lock()
	defer f.mu.Unlock()
	if call.Serial != "" {
		dir = f.claims.dirs()[call.Serial]
	}
	if dir == "" {
		return nil
	}
	return d.growFileSystem(dir)
}
