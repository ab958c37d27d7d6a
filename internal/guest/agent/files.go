package agent

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/guest"
)

const (
	// stagingDir is a tmpfs, so that no Secret reaches the disk. keptDir holds the volumes that are on
	// the disk. Only root may enter either.
	stagingDir  = "/dev/.torpor"
	keptDir     = "/.torpor"
	messageFile = stagingDir + "/message"
	// dataLink points to the current version of a volume's files. A kubelet uses the same name.
	dataLink = "..data"
)

// files manages the command's volumes, and the files in /etc that a container runtime provides.
type files struct {
	opened chan struct{}
	// etc is a path to /etc that stays writable while the root is read-only.
	etc string
	// written holds the content that was last written to each file in etc.
	written map[string]string
	// latest holds the newest mounts from the node, and staged those whose files have been written.
	// Both are keyed by mount path, because a replacement pod may give its volumes other names.
	latest, staged map[string]guest.Mount
	mounted        []string
}

func newFiles() *files {
	return &files{opened: make(chan struct{}), etc: "/etc", written: map[string]string{}, latest: map[string]guest.Mount{}, staged: map[string]guest.Mount{}}
}

func (f *files) open() error {
	if err := mountAll([]mount{{"tmpfs", stagingDir, "mode=0700"}}); err != nil {
		return err
	}
	if root, err := unix.OpenTree(unix.AT_FDCWD, "/", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err == nil {
		f.etc = fmt.Sprintf("/proc/self/fd/%d/etc", root)
	}
	close(f.opened)
	return nil
}

// refresh updates the files that may change while the command runs.
func (f *files) refresh(config guest.PodConfig) (err error) {
	f.writeEtc("hosts", config.Hosts)
	f.writeEtc("resolv.conf", config.Resolver)
	for _, m := range config.Mounts {
		f.latest[m.Path] = m
		if old, inUse := f.staged[m.Path]; inUse && m.Medium == guest.OfFiles && old.SubPath == "" {
			m.SubPath = ""
			_, failed := f.stage(m)
			err = errors.Join(err, failed)
		}
	}
	return err
}

// writeEtc replaces a file in /etc, unless the content is the same as last time, so the guest's own
// edits last until the node sends something new. It renames a new file into place, because the image
// often has a dangling link there. Errors are only logged, so that a full disk does not keep the guest
// from starting.
func (f *files) writeEtc(name, content string) {
	if old, has := f.written[name]; has && old == content {
		return
	}
	// This copy is bind-mounted if a volume covers /etc.
	_ = os.WriteFile(filepath.Join(stagingDir, name), []byte(content), 0o644)
	path := filepath.Join(f.etc, name)
	err := errors.Join(os.MkdirAll(f.etc, 0o755), os.WriteFile(path+".new", []byte(content), 0o644))
	if err == nil {
		err = os.Rename(path+".new", path)
	}
	if err != nil {
		slog.Error("cannot write a file in /etc", "name", name, "error", errors.Join(err, os.Remove(path+".new")))
		return
	}
	f.written[name] = content
}

// prepare sets up the hostname, sysctls and mounts before each start of the command.
func (f *files) prepare(w guest.Workload, mounts []guest.Mount) error {
	for _, path := range slices.Backward(f.mounted) {
		// This fails if the command has already unmounted it.
		_ = unix.Unmount(path, unix.MNT_DETACH)
	}
	f.mounted = nil
	if err := errors.Join(setReadOnly("/", false), os.NewSyscallError("set the hostname", unix.Sethostname([]byte(w.Hostname)))); err != nil {
		return err
	}
	f.writeEtc("hostname", w.Hostname+"\n")
	for name, value := range w.Security.Sysctls {
		if err := os.WriteFile(filepath.Join("/proc/sys", name), []byte(value), 0); err != nil {
			return fmt.Errorf("set a sysctl: %w", err)
		}
	}
	if err := errors.Join(os.WriteFile(messageFile, nil, 0o666), os.Chmod(messageFile, 0o666)); err != nil {
		return err
	}

	// Mount parents before the paths inside them. Make mounts read-only last, once every mount point
	// exists.
	mounts = slices.SortedStableFunc(slices.Values(mounts), func(a, b guest.Mount) int { return cmp.Compare(len(a.Path), len(b.Path)) })
	var readOnly []string
	for _, m := range mounts {
		// If the mount point is a link into another volume's files, remove the link. Its target
		// disappears at that volume's next update.
		if to, _ := os.Readlink(m.Path); strings.HasPrefix(to, dataLink+"/") {
			_ = os.Remove(m.Path)
		}
		source, err := f.source(f.latest[m.Path])
		if err == nil {
			err = f.bind(source, m.Path)
		}
		if err == nil && (m.ReadOnly || m.Medium == guest.OfFiles) {
			readOnly = append(readOnly, f.mounted[len(f.mounted)-1])
		}
		for name := range f.written {
			if err == nil && m.Path == "/etc" {
				err = f.bind(filepath.Join(stagingDir, name), "/etc/"+name)
			}
		}
		if err != nil {
			return fmt.Errorf("mount the volume %s at %s: %w", m.Volume, m.Path, err)
		}
	}
	err := os.MkdirAll(cmp.Or(w.Dir, "/"), 0o755)
	if w.MessageFile != "" {
		err = errors.Join(err, f.bind(messageFile, w.MessageFile))
	}
	if w.Security.ReadOnlyRoot {
		readOnly = append(readOnly, "/")
	}
	for _, path := range readOnly {
		err = errors.Join(err, setReadOnly(path, true))
	}
	return err
}

func setReadOnly(path string, readOnly bool) error {
	flags := uintptr(unix.MS_REMOUNT | unix.MS_BIND)
	if readOnly {
		flags |= unix.MS_RDONLY
	}
	return os.NewSyscallError("remount "+path, unix.Mount("", path, "", flags, ""))
}

func (f *files) bind(source, path string) error {
	// Resolve links first. For example, /var/run may point to a directory that the image lacks.
	target, err := securejoin.SecureJoin("/", path)
	if err != nil {
		return err
	}
	if info, _ := os.Stat(source); info != nil && info.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if _, missing := os.Stat(target); missing != nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
	}
	if err == nil {
		err = unix.Mount(source, target, "", unix.MS_BIND, "")
	}
	if err == nil {
		f.mounted = append(f.mounted, target)
	}
	return err
}

// source creates a volume if needed, and returns the path within it to mount.
func (f *files) source(m guest.Mount) (dir string, err error) {
	switch m.Medium {
	case guest.OfFiles:
		dir, err = f.stage(m)
	case guest.InMemory:
		dir = filepath.Join(stagingDir, "volume-"+m.Volume)
		if _, missing := os.Stat(dir); missing != nil {
			size := cmp.Or(strings.TrimPrefix(fmt.Sprint(m.Bytes), "0"), "100%")
			err = errors.Join(mountAll([]mount{{"tmpfs", dir, "size=" + size}}), share(dir, 0o777, m.Group))
		}
	default:
		dir = filepath.Join(keptDir, m.Volume)
		err = errors.Join(os.MkdirAll(keptDir, 0o700), makeShared(dir, m.Group))
	}
	if err == nil {
		dir, err = securejoin.SecureJoin(dir, m.SubPath)
	}
	if err != nil {
		return "", err
	}
	return dir, makeShared(dir, m.Group)
}

// makeShared creates dir and its missing parents as writable for everyone. It leaves existing
// directories unchanged.
func makeShared(dir string, group uint32) error {
	if _, err := os.Stat(dir); err == nil {
		return nil
	}
	return errors.Join(makeShared(filepath.Dir(dir), group), os.Mkdir(dir, 0o700), share(dir, 0o777, group))
}

func share(dir string, mode os.FileMode, group uint32) error {
	if group != 0 {
		mode |= os.ModeSetgid
	}
	return errors.Join(os.Chown(dir, 0, int(group)), os.Chmod(dir, mode))
}

// stage replaces all of a volume's files atomically, as a kubelet does. Each name is a link through
// dataLink, and that one link is swapped.
func (f *files) stage(m guest.Mount) (dir string, err error) {
	dir = filepath.Join(stagingDir, fmt.Sprintf("files-%.8x", sha256.Sum256([]byte(m.Path))))
	old, has := f.staged[m.Path]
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
	earlier, _ := os.Readlink(filepath.Join(dir, dataLink))
	swap := filepath.Join(dir, dataLink+"_tmp")
	err = errors.Join(os.Symlink(version, swap), os.Rename(swap, filepath.Join(dir, dataLink)))

	names := topNames(m)
	for _, name := range names {
		if failed := os.Symlink(filepath.Join(dataLink, name), filepath.Join(dir, name)); !errors.Is(failed, os.ErrExist) {
			err = errors.Join(err, failed)
		}
	}
	for _, name := range append(topNames(old), earlier) {
		if name != "" && !slices.Contains(names, name) {
			// This fails for a name that has something mounted on it, which then stays.
			_ = os.RemoveAll(filepath.Join(dir, name))
		}
	}
	f.staged[m.Path] = m
	return dir, err
}

func topNames(m guest.Mount) (names []string) {
	for _, file := range m.Files {
		name, _, _ := strings.Cut(filepath.Clean(file.Path), "/")
		names = append(names, name)
	}
	return names
}
