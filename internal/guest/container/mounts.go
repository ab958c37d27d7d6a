package container

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/filetree"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// newRoot is where Init assembles the container's root, and imageRun where it keeps the image's own /run in sight meanwhile.
	newRoot, imageRun = "/container/root", "/container/run"
	// DataLink points to the current version of a volume's files. A kubelet uses the same name.
	DataLink = "..data"
	harmless = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

var mountOptions = map[string]uintptr{"noexec": unix.MS_NOEXEC, "nosuid": unix.MS_NOSUID, "nodev": unix.MS_NODEV}

// mountRoot assembles the container's file systems at newRoot.
func (s Spec) mountRoot() error {
	if err := cmp.Or(os.MkdirAll(newRoot, 0o755), os.MkdirAll(imageRun, 0o755), unix.Mount(s.Root, newRoot, "", unix.MS_BIND, "")); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	}
	err := cmp.Or(
		mountNew("proc", "/proc", harmless, ""),
		mountNew("sysfs", "/sys", harmless|s.kernelAccess(), ""),
		bindTree("/dev", "/dev"),
		mountFreshRun())
	if err == nil && s.Hidden != "" {
		err = mountNew("tmpfs", s.Hidden, harmless|unix.MS_RDONLY, "size=4k,mode=0700")
	}
	if err != nil {
		return err
	}

	// Mount parents before the paths inside them. Restrict mounts last, once every mount point exists.
	restrictions := map[string]uintptr{}
	for _, b := range slices.SortedStableFunc(slices.Values(s.Binds), func(a, b Bind) int { return cmp.Compare(len(a.Path), len(b.Path)) }) {
		target, err := b.mount()
		if err != nil {
			return fmt.Errorf("mount %s: %w", b.Path, err)
		}
		restrictions[target] = b.flags()
	}
	if _, err := mountPoint(s.Workload.Dir, true); err != nil {
		return fmt.Errorf("make the working directory: %w", err)
	}
	if s.Workload.Security.ReadOnlyRoot {
		restrictions[newRoot] = unix.MS_RDONLY
		run, _ := securejoin.SecureJoin(newRoot, "/run") // It has just been mounted.
		if _, isVolume := restrictions[run]; !isVolume {
			restrictions[run] = unix.MS_RDONLY
		}
	}
	for target, flags := range restrictions {
		if flags != 0 {
			err = errors.Join(err, os.NewSyscallError("restrict "+strings.TrimPrefix(target, newRoot), unix.Mount("", target, "", unix.MS_REMOUNT|unix.MS_BIND|flags, "")))
		}
	}
	return err
}

// kernelAccess makes /sys and the cgroups read-only for a container that may not administer the system.
func (s Spec) kernelAccess() uintptr {
	if dropped(s.Workload.Security, unix.CAP_SYS_ADMIN) {
		return unix.MS_RDONLY
	}
	return 0
}

// mountCgroup shows the container its own cgroup. The calling thread must be in the container's cgroup namespace.
func (s Spec) mountCgroup() error {
	return mountNew("cgroup2", cgroupRoot, harmless|s.kernelAccess(), "")
}

// mountPoint resolves a path as the container will, and creates a directory or a file there if there is none.
func mountPoint(path string, dir bool) (string, error) {
	// For example, /var/run may be a link to a directory that the image lacks.
	target, err := securejoin.SecureJoin(newRoot, path)
	if err != nil {
		return "", err
	}
	switch _, missing := os.Stat(target); {
	case dir:
		err = os.MkdirAll(target, 0o755)
	case missing != nil:
		err = cmp.Or(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	return target, err
}

func mountNew(kind, path string, flags uintptr, options string) error {
	target, err := mountPoint(path, true)
	if err == nil {
		err = unix.Mount(kind, target, kind, flags, options)
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", path, err)
	}
	return nil
}

func bindTree(source, path string) error {
	_, err := Bind{Source: source, Path: path}.mount()
	return err
}

func (b Bind) mount() (target string, err error) {
	if parent, err := securejoin.SecureJoin(newRoot, filepath.Dir(b.Path)); err == nil {
		if link := filepath.Join(parent, filepath.Base(b.Path)); isVolumeLink(link) {
			_ = os.Remove(link) // If the link stays, the mount lasts until that update.
		}
	}
	source, err := os.Stat(b.Source)
	if err != nil {
		return "", err
	}
	target, err = mountPoint(b.Path, source.IsDir())
	if err != nil {
		return "", err
	}
	if err := unix.Mount(b.Source, target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return "", err
	}
	switch b.Propagation {
	case guest.Bidirectional:
		return target, nil
	case guest.HostToContainer:
		return target, unix.Mount("", target, "", unix.MS_SLAVE|unix.MS_REC, "")
	default:
		return target, unix.Mount("", target, "", unix.MS_PRIVATE|unix.MS_REC, "")
	}
}

// isVolumeLink reports whether a path is a link into a volume's files. That is no place for a mount, because
// its target disappears at the volume's next update.
func isVolumeLink(path string) bool {
	to, _ := os.Readlink(path)
	return strings.HasPrefix(to, DataLink+"/")
}

func (b Bind) flags() (flags uintptr) {
	if b.ReadOnly {
		flags = unix.MS_RDONLY
	}
	for _, option := range b.Options {
		flags |= mountOptions[option]
	}
	return flags
}

// mountFreshRun covers /run with a copy in memory, so that nothing which a run leaves there reaches the next.
func mountFreshRun() error {
	run, err := mountPoint("/run", true)
	if err != nil {
		return err
	}
	if err := cmp.Or(unix.Mount(run, imageRun, "", unix.MS_BIND, ""), mountNew("tmpfs", "/run", unix.MS_NOSUID|unix.MS_NODEV, "mode=0755")); err != nil {
		return err
	}
	archive, packed := io.Pipe()
	defer archive.Close()
	go func() { packed.CloseWithError(filetree.Pack(packed, imageRun)) }()
	if err := filetree.Unpack(archive, run); err != nil {
		return fmt.Errorf("copy the image's /run: %w", err)
	}
	// A disk that ran under an earlier release, or an image, may hold the pid file of a process that is long gone.
	err = filepath.WalkDir(run, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && filepath.Ext(path) == ".pid" {
			return os.Remove(path)
		}
		return err
	})
	// This file tells systemd that it runs in a container, and must leave the devices and the kernel alone.
	manager, unmade := mountPoint("/run/host/container-manager", false)
	if err := cmp.Or(err, unmade); err != nil {
		return err
	}
	return os.WriteFile(manager, []byte("torpor\n"), 0o644)
}

// pivotRoot makes newRoot the root of the mount namespace, and removes everything else from that.
func pivotRoot() error {
	old, err := os.Open("/")
	if err != nil {
		return err
	}
	defer old.Close()
	if err := os.Chdir(newRoot); err != nil {
		return err
	}
	// The old root ends up mounted on top of the new one. It is made a slave first, so that removing it
	// does not also unmount what other containers have mounted in shared volumes.
	for _, step := range []func() error{
		func() error { return unix.PivotRoot(".", ".") },
		old.Chdir,
		func() error { return unix.Mount("", ".", "", unix.MS_SLAVE|unix.MS_REC, "") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return os.Chdir("/") },
	} {
		if err := step(); err != nil {
			return fmt.Errorf("switch to the container's root: %w", err)
		}
	}
	return nil
}
