package agent

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/container"
)

// source creates a volume if needed, and returns the path within it to mount.
func (f *files) source(key mountKey, m guest.Mount) (dir string, err error) {
	mode := uint32(0o777)
	switch m.Medium {
	case guest.RawClaim:
		return deviceNode(m.Serial)
	case guest.OfClaim:
		// As on a kubelet, a new subPath gets the permissions of the volume's top directory.
		var top unix.Stat_t
		dir, err = f.claims.mount(m)
		err = cmp.Or(err, unix.Stat(dir, &top))
		mode = top.Mode & 0o7777
	case guest.OfImage:
		return securejoin.SecureJoin(filesOf(key.container, guest.ImageUse{Reference: m.Image, Volume: true}), m.SubPath)
	case guest.OfFiles:
		// The files may have changed since the container's config was last complete.
		if latest := f.latest[key]; latest.Medium == guest.OfFiles {
			m = latest
		}
		dir, err = f.stage(key, m)
	default:
		dir, err = f.emptyDir(m)
	}
	if err != nil {
		return "", err
	}
	dir, err = joinSubPath(dir, m.SubPath)
	if err == nil {
		err = makeShared(dir, mode, m.Group)
	}
	if err != nil {
		return "", fmt.Errorf("its subPath: %w", err)
	}
	return dir, nil
}

// joinSubPath refuses a path that a link leads out of the volume, as a kubelet does. The path need not exist.
func joinSubPath(volume, subPath string) (string, error) {
	root, err := os.OpenRoot(volume)
	if err != nil {
		return "", err
	}
	defer root.Close()
	if _, err := root.Stat(cmp.Or(subPath, ".")); err != nil && !errors.Is(err, os.ErrNotExist) {
		return "", err
	}
	return securejoin.SecureJoin(volume, subPath)
}

// checkVolumes says why a container cannot have one of the volumes that containers write to.
func (f *files) checkVolumes(c guest.Container) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range c.Mounts {
		if m.Medium != guest.OfFiles && m.Medium != guest.OfImage {
			if _, err := f.source(mountKey{c.Name, m.Path}, m); err != nil {
				return mountError(m, err)
			}
		}
	}
	return nil
}

func bindOf(source string, m guest.Mount) container.Bind {
	return container.Bind{
		Source: source, Path: m.Path, ReadOnly: m.ReadOnly || m.Medium == guest.OfFiles || m.Medium == guest.OfImage,
		Options: m.Options, Propagation: m.Propagation,
	}
}

func mountError(m guest.Mount, err error) error {
	return fmt.Errorf("mount the volume %s at %s: %w", m.Volume, m.Path, err)
}

// emptyDir returns the directory of a volume that all containers share.
func (f *files) emptyDir(m guest.Mount) (dir string, err error) {
	if dir, mounted := f.emptyDirs[m.Volume]; mounted {
		return dir, nil
	}
	mode := uint32(0o777)
	if m.Mode != nil {
		mode = *m.Mode
	}
	dir = filepath.Join(stagingDir, "volume-"+m.Volume)
	switch m.Medium {
	case guest.InHugePages:
		// The guest's memory bounds the number of pages.
		unbounded := os.WriteFile("/proc/sys/vm/nr_overcommit_hugepages", []byte(strconv.Itoa(math.MaxInt32)), 0)
		err = cmp.Or(unbounded, mountAll([]mount{{"hugetlbfs", dir, "pagesize=2M"}}), share(dir, mode, m.Group))
	case guest.InMemory:
		size := cmp.Or(strings.TrimPrefix(fmt.Sprint(m.Bytes), "0"), "100%")
		err = errors.Join(mountAll([]mount{{"tmpfs", dir, "size=" + size}}), share(dir, mode, m.Group))
	default:
		dir = filepath.Join(keptDir, m.Volume)
		err = cmp.Or(makeShared(dir, mode, m.Group), unix.Mount(dir, dir, "", unix.MS_BIND, ""))
	}
	// Only a shared mount can pass on what one container mounts in it to another.
	if err := cmp.Or(err, unix.Mount("", dir, "", unix.MS_SHARED, "")); err != nil {
		return "", err
	}
	f.emptyDirs[m.Volume] = dir
	return dir, nil
}

// makeShared creates dir and its missing parents with the given mode. It leaves existing directories unchanged.
func makeShared(dir string, mode, group uint32) error {
	if _, err := os.Stat(dir); err == nil {
		return nil
	}
	if err := cmp.Or(makeShared(filepath.Dir(dir), mode, group), os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	return share(dir, mode, group)
}

func share(dir string, mode, group uint32) error {
	if group != 0 {
		mode |= unix.S_ISGID
	}
	return errors.Join(os.Chown(dir, 0, int(group)), unix.Chmod(dir, mode))
}

// stage replaces all of a volume's files atomically, as a kubelet does. Each name is a link through
// container.DataLink, and that one link is swapped.
func (f *files) stage(key mountKey, m guest.Mount) (dir string, err error) {
	dir = key.stagingDir()
	old, has := f.staged[key]
	if has && reflect.DeepEqual(old, m) {
		return dir, nil
	}
	version := time.Now().UTC().Format("..2006_01_02_15_04_05.000000000")
	err = errors.Join(os.MkdirAll(filepath.Join(dir, version), 0o755), share(dir, 0o755, m.Group))
	for _, file := range m.Files {
		path := filepath.Join(dir, version, file.Path)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, file.Content, 0o600),
			os.Chown(path, int(file.Owner), int(m.Group)), os.Chmod(path, os.FileMode(file.Mode)))
	}
	if err != nil {
		return "", errors.Join(err, os.RemoveAll(filepath.Join(dir, version)))
	}
	earlier, _ := os.Readlink(filepath.Join(dir, container.DataLink))
	swap := filepath.Join(dir, container.DataLink+"_tmp")
	err = errors.Join(os.Symlink(version, swap), os.Rename(swap, filepath.Join(dir, container.DataLink)))

	names := topNames(m)
	for _, name := range names {
		if failed := os.Symlink(filepath.Join(container.DataLink, name), filepath.Join(dir, name)); !errors.Is(failed, os.ErrExist) {
			err = errors.Join(err, failed)
		}
	}
	for _, name := range append(topNames(old), earlier) {
		if name != "" && !slices.Contains(names, name) {
			// This fails for a name that has something mounted on it, which then stays.
			_ = os.RemoveAll(filepath.Join(dir, name))
		}
	}
	f.staged[key] = m
	return dir, err
}

func topNames(m guest.Mount) (names []string) {
	for _, file := range m.Files {
		name, _, _ := strings.Cut(filepath.Clean(file.Path), "/")
		names = append(names, name)
	}
	return names
}
