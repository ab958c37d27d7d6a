package container

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// AddReadOnly mounts a directory of the agent's in the running container whose command has the given process id.
// It hides nothing from the command, so the path must be missing or an empty directory.
func AddReadOnly(beside int, source, path string) error {
	tree, err := cloneMount(source, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE})
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	return onOwnThread(func() error {
		if err := enter(beside, unix.CLONE_NEWNS); err != nil {
			return err
		}
		path = filepath.Join("/", path)
		if err := cmp.Or(makeMountPoint(path), checkEmpty(path)); err != nil {
			return err
		}
		return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS))
	})
}

// cloneMount returns a bind mount of a directory that is attached nowhere.
func cloneMount(dir string, attributes unix.MountAttr) (int, error) {
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return 0, os.NewSyscallError("open_tree", err)
	}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attributes); err != nil {
		return 0, errors.Join(os.NewSyscallError("mount_setattr", err), unix.Close(tree))
	}
	return tree, nil
}

// makeMountPoint creates the missing directories of a path, even on a read-only root.
func makeMountPoint(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := makeMountPoint(filepath.Dir(path)); err != nil {
		return err
	}
	parent, err := cloneMount(filepath.Dir(path), unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	return os.NewSyscallError("mkdir", unix.Mkdirat(parent, filepath.Base(path), 0o755))
}

func checkEmpty(dir string) error {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	if _, err := f.Readdirnames(1); !errors.Is(err, io.EOF) {
		return cmp.Or(err, errors.New("the container has files there"))
	}
	return nil
}
