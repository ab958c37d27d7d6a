package filetree

import (
	"archive/tar"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// Pack writes the tree below root as a tar archive. It follows no links, and leaves out sockets.
func Pack(w io.Writer, root string) error {
	archive := tar.NewWriter(w)
	// firstName has the first name of each file with several, by inode.
	firstName := map[uint64]string{}
	err := filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil || info.Mode()&fs.ModeSocket != 0 {
			return err
		}
		header, err := describe(root, path, info)
		if err != nil {
			return err
		}
		if stat := info.Sys().(*syscall.Stat_t); stat.Nlink > 1 && !info.IsDir() {
			if first, seen := firstName[stat.Ino]; seen {
				return archive.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: header.Name, Linkname: first})
			}
			firstName[stat.Ino] = header.Name
		}
		if err := archive.WriteHeader(header); err != nil || header.Size == 0 {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		_, err = io.Copy(archive, f)
		return err
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func describe(root, path string, info fs.FileInfo) (*tar.Header, error) {
	var link string
	name, err := filepath.Rel(root, path)
	if err == nil && info.Mode()&fs.ModeSymlink != 0 {
		link, err = os.Readlink(path)
	}
	if err != nil {
		return nil, err
	}
	header, err := tar.FileInfoHeader(nameless{info}, link)
	if err != nil {
		return nil, err
	}
	header.Name, header.PAXRecords = name, map[string]string{}
	for _, attribute := range attributeNames(path) {
		var value [maxAttributes]byte
		n, err := unix.Lgetxattr(path, attribute, value[:])
		if err != nil {
			return nil, &fs.PathError{Op: "read the extended attributes of", Path: name, Err: err}
		}
		header.PAXRecords[attributePrefix+attribute] = string(value[:n])
	}
	return header, nil
}

// nameless keeps package tar from looking up a file's owner among this machine's users.
type nameless struct{ fs.FileInfo }

func (nameless) Uname() (string, error) { return "", nil }
func (nameless) Gname() (string, error) { return "", nil }
