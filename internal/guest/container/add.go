package container

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// AddTo mounts b in the running container whose command has the given process id, as a start would have done.
// Mounted lists the paths of that container's binds. One at the same path is replaced, and those inside it stay in sight.
func (b Bind) AddTo(beside int, mounted []string) error {
	source, err := os.Stat(b.Source)
	if err != nil {
		return err
	}
	// The attributes of a mount have the same values as its flags.
	tree, err := cloneMount(b.Source, 0, unix.MountAttr{Attr_set: uint64(b.flags()), Propagation: unix.MS_PRIVATE})
	if err != nil {
		return err
	}
	defer tree.Close()
	return onOwnThread(func() error {
		if err := enter(beside, unix.CLONE_NEWNS); err != nil {
			return err
		}
		path := filepath.Join("/", b.Path)
		if covered, err := os.Lstat(path); err == nil && covered.Mode().Type() != os.ModeSymlink && covered.IsDir() != source.IsDir() {
			return errors.New("a file and a directory cannot take each other's place")
		}
		inner := map[string]*os.File{}
		for _, other := range outermostInside(path, mounted) {
			kept, err := cloneMount(other, unix.AT_RECURSIVE, unix.MountAttr{})
			if err != nil {
				return err
			}
			defer kept.Close()
			inner[other] = kept
		}
		if slices.Contains(mounted, b.Path) {
			if err := unix.Unmount(path, unix.MNT_DETACH); err != nil {
				return os.NewSyscallError("umount", err)
			}
		}
		if err := attach(tree, path, source.IsDir()); err != nil {
			return err
		}
		for other, kept := range inner {
			top, failed := kept.Stat()
			if failed == nil {
				failed = attach(kept, other, top.IsDir())
			}
			err = errors.Join(err, failed)
		}
		return err
	})
}

// outermostInside returns those paths that are inside dir, and not inside another of them. One that leads
// there through a link, as /var/run does to /run, is returned as a path below dir.
func outermostInside(dir string, paths []string) (found []string) {
	var inside []string
	for _, path := range paths {
		if path = filepath.Join("/", path); strings.HasPrefix(path, dir+"/") {
			inside = append(inside, path)
		} else if below, is := strings.CutPrefix(resolved(path), resolved(dir)+"/"); is {
			inside = append(inside, filepath.Join(dir, below))
		}
	}
	slices.Sort(inside)
	for _, path := range slices.Compact(inside) {
		if !slices.ContainsFunc(found, func(outer string) bool { return strings.HasPrefix(path, outer+"/") }) {
			found = append(found, path)
		}
	}
	return found
}

// resolved returns a path without its links, or as it is if it does not exist.
func resolved(path string) string {
	target, _ := filepath.EvalSymlinks(path)
	return cmp.Or(target, path)
}

// cloneMount returns a bind mount of a path that is attached nowhere.
func cloneMount(path string, flags uint, attributes unix.MountAttr) (*os.File, error) {
	tree, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|flags)
	if err != nil {
		return nil, &os.PathError{Op: "open_tree", Path: path, Err: err}
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attributes); err != nil {
		return nil, errors.Join(os.NewSyscallError("mount_setattr", err), unix.Close(tree))
	}
	return os.NewFile(uintptr(tree), path), nil
}

func attach(tree *os.File, path string, dir bool) error {
	if err := makeMountPoint(path, dir); err != nil {
		return err
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS))
}

// makeMountPoint creates what is missing of a path, even on a read-only mount.
func makeMountPoint(path string, dir bool) error {
	stale := isVolumeLink(path)
	if _, err := os.Stat(path); !stale && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := makeParent(filepath.Dir(path)); err != nil {
		return err
	}
	parent, err := cloneMount(filepath.Dir(path), 0, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	if err != nil {
		return err
	}
	defer parent.Close()
	at, name := int(parent.Fd()), filepath.Base(path)
	if stale {
		err = os.NewSyscallError("unlink", unix.Unlinkat(at, name, 0))
	}
	if dir {
		return cmp.Or(err, os.NewSyscallError("mkdir", unix.Mkdirat(at, name, 0o755)))
	}
	return cmp.Or(err, os.NewSyscallError("mknod", unix.Mknodat(at, name, unix.S_IFREG|0o644, 0)))
}

func makeParent(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return makeMountPoint(dir, true)
}
