// Package filetree moves directory trees through tar archives, with their owners, modes, times, links and extended attributes.
package filetree

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// attributePrefix begins the name of a PAX record that holds an extended attribute.
	attributePrefix = "SCHILY.xattr."
	// maxAttributes is the space that ext4 has for one file's extended attributes.
	maxAttributes = 4096
)

var linuxAttributes = []string{"user", "security", "system", "trusted"}

// ErrUnknownType marks an entry that is no kind of file.
var ErrUnknownType = errors.New("unknown entry type")

// Unpack writes an archive from Pack into the existing directory root. The archive must be trusted,
// because links in it are not kept from leading elsewhere.
func Unpack(archive io.Reader, root string) error {
	entries, buf := tar.NewReader(archive), make([]byte, 64<<10)
	fill := func(f *os.File) error {
		_, err := io.CopyBuffer(struct{ io.Writer }{f}, entries, buf)
		return err
	}
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		target := filepath.Join(root, header.Name)
		if header.Typeflag == tar.TypeLink {
			err = os.Link(filepath.Join(root, header.Linkname), target)
		} else {
			err = Create(target, header, fill)
		}
		if err != nil {
			return err
		}
	}
}

// Create makes the file that header describes, unless that is a hard link. It calls fill to write a regular
// file's content. Only a directory may exist already.
func Create(target string, header *tar.Header, fill func(*os.File) error) (err error) {
	switch header.Typeflag {
	case tar.TypeDir:
		if err = os.Mkdir(target, 0o700); errors.Is(err, os.ErrExist) {
			err = nil
		}
	case tar.TypeSymlink:
		err = os.Symlink(header.Linkname, target)
	case tar.TypeReg, tar.TypeGNUSparse:
		var f *os.File
		if f, err = os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			err = errors.Join(fill(f), f.Close())
		}
	case tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
		kind := map[byte]uint32{tar.TypeFifo: unix.S_IFIFO, tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK}[header.Typeflag]
		err = unix.Mknod(target, kind, int(unix.Mkdev(uint32(header.Devmajor), uint32(header.Devminor))))
		// Skip devices if this process may not create them. A guest's kernel provides its own.
		if errors.Is(err, unix.EPERM) {
			return nil
		}
	default:
		err = fmt.Errorf("%w %q", ErrUnknownType, header.Typeflag)
	}
	if err != nil {
		return err
	}
	return setAttributes(target, header)
}

func setAttributes(target string, header *tar.Header) error {
	mode := uint32(header.Mode) & 0o7777
	// In a user namespace that does not map the owner, the file stays owned by root. It must then lose
	// its setuid and setgid bits.
	if err := os.Lchown(target, header.Uid, header.Gid); errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM) {
		mode &^= unix.S_ISUID | unix.S_ISGID
	} else if err != nil {
		return err
	}
	if header.Typeflag != tar.TypeSymlink {
		if err := unix.Chmod(target, mode); err != nil {
			return err
		}
	}
	if err := setExtended(target, header); err != nil {
		return err
	}
	stamp := unix.Timespec{Sec: max(header.ModTime.Unix(), 0), Nsec: int64(header.ModTime.Nanosecond())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, target, []unix.Timespec{stamp, stamp}, unix.AT_SYMLINK_NOFOLLOW)
}

// setExtended replaces a file's extended attributes. It must run after chown, which clears file
// capabilities.
func setExtended(target string, header *tar.Header) error {
	// First remove the attributes that an existing directory had, or that were inherited from the parent directory.
	for _, name := range attributeNames(target) {
		// This fails for the host's security label, which then stays.
		_ = unix.Lremovexattr(target, name)
	}
	for key, value := range header.PAXRecords {
		name, is := strings.CutPrefix(key, attributePrefix)
		if !is {
			continue
		}
		// Skip attributes that only the host's real root may set, and those of other operating
		// systems.
		err := unix.Lsetxattr(target, name, []byte(value), 0)
		if kind, _, _ := strings.Cut(name, "."); err != nil && !errors.Is(err, unix.EPERM) && slices.Contains(linuxAttributes, kind) {
			return fmt.Errorf("keep its extended attribute %.100q: %w", name, err)
		}
	}
	return nil
}

func attributeNames(path string) []string {
	var names [maxAttributes]byte
	n, _ := unix.Llistxattr(path, names[:]) // A file system without attributes has none.
	return strings.FieldsFunc(string(names[:max(n, 0)]), func(r rune) bool { return r == 0 })
}
