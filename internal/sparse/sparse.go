// Package sparse handles files that are mostly holes, such as guest memory and
// disks, at a cost that follows their data and not their length.
package sparse

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// MaxRun is the most data that Walk hands over in one call.
const MaxRun = 1 << 20

const pageSize = 4096

var zeroPage [pageSize]byte

// Walk calls visit, in file order, with every run of pages that are not all
// zero. The slice is reused after visit returns.
func Walk(ctx context.Context, f *os.File, visit func(offset int64, data []byte) error) error {
	buf := make([]byte, MaxRun)
	for offset := int64(0); ; {
		start, err := f.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		end, err := f.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		for offset = start; offset < end; {
			if err := ctx.Err(); err != nil {
				return err
			}
			// Reads end on fixed boundaries, so the runs depend on the content
			// alone and not on which zero pages the file system calls holes.
			chunk := buf[:min(end-offset, MaxRun-offset%MaxRun)]
			if _, err := f.ReadAt(chunk, offset); err != nil {
				return fmt.Errorf("read %s: %w", f.Name(), err)
			}
			if err := visitRuns(offset, chunk, visit); err != nil {
				return err
			}
			offset += int64(len(chunk))
		}
	}
}

func visitRuns(offset int64, chunk []byte, visit func(int64, []byte) error) error {
	isZero := func(at int) bool {
		page := chunk[at:min(at+pageSize, len(chunk))]
		return bytes.Equal(page, zeroPage[:len(page)])
	}
	for at := 0; at < len(chunk); at += pageSize {
		start := at
		for at < len(chunk) && !isZero(at) {
			at += pageSize
		}
		if at > start {
			if err := visit(offset+int64(start), chunk[start:min(at, len(chunk))]); err != nil {
				return err
			}
		}
	}
	return nil
}

// Copy makes dst an independent copy of src, sharing blocks where the file
// system can.
func Copy(ctx context.Context, dst, src string) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	info, err := in.Stat()
	if err != nil {
		return err
	}
	return Create(dst, info.Size(), func(out *os.File) error {
		if unix.IoctlFileClone(int(out.Fd()), int(in.Fd())) == nil {
			return nil
		}
		return Walk(ctx, in, func(offset int64, data []byte) error {
			_, err := out.WriteAt(data, offset)
			return err
		})
	})
}

// Create makes path one hole of the given size, lets fill write into it, and
// syncs it.
func Create(path string, size int64, fill func(*os.File) error) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Truncate(size); err != nil {
		return err
	}
	if err := fill(f); err != nil {
		return err
	}
	return f.Sync()
}

// Reserve creates path if needed and allocates size bytes for it, keeping its
// content. A process that maps the file would otherwise die of SIGBUS when it
// touches a hole on a full disk.
func Reserve(path string, size int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	err = unix.Fallocate(int(f.Fd()), 0, 0, size)
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = f.Truncate(size)
	}
	if err != nil {
		return fmt.Errorf("reserve %d MiB for %s: %w", size>>20, path, err)
	}
	return nil
}
