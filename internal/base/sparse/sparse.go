// Package sparse handles files that are mostly holes, such as guest memory and
// disks, at a cost that follows their data and not their length.
package sparse

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// MaxRun is the most data that Walk hands over in one call.
const MaxRun = 1 << 20

const pageSize = 4096

var zeroPage [pageSize]byte

// Extent is a part of a file that is not a hole.
type Extent struct{ Start, End int64 }

// Extents yields them in order, or an error and no more.
func Extents(f *os.File) iter.Seq2[Extent, error] {
	return func(yield func(Extent, error) bool) {
		for e := (Extent{}); ; {
			var err error
			if e.Start, err = f.Seek(e.End, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
				return
			} else if err == nil {
				e.End, err = f.Seek(e.Start, unix.SEEK_HOLE)
			}
			if !yield(e, err) || err != nil {
				return
			}
		}
	}
}

// Walk calls visit, in file order, with every run of pages that are not all
// zero. The slice is reused after visit returns.
func Walk(ctx context.Context, f *os.File, visit func(offset int64, data []byte) error) error {
	buf := make([]byte, MaxRun)
	for extent, err := range Extents(f) {
		if err != nil {
			return err
		}
		for offset := extent.Start; offset < extent.End; offset += MaxRun {
			if err := ctx.Err(); err != nil {
				return err
			}
			chunk := buf[:min(extent.End-offset, MaxRun)]
			if _, err := f.ReadAt(chunk, offset); err != nil {
				return fmt.Errorf("read %s: %w", f.Name(), err)
			}
			if err := Runs(offset, chunk, visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// Runs is Walk for a chunk in memory that belongs at the given offset.
func Runs(offset int64, chunk []byte, visit func(int64, []byte) error) error {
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

// Write leaves the zero pages of a chunk as holes, in a file that has no data there yet.
func Write(f *os.File, offset int64, chunk []byte) error {
	return Runs(offset, chunk, func(at int64, data []byte) error {
		_, err := f.WriteAt(data, at)
		return err
	})
}

// Copy makes dst an independent copy of src, sharing blocks where the file
// system can, and syncs it.
func Copy(ctx context.Context, dst, src string) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	return duplicate(ctx, dst, in, func(int64) error { return nil }, (*os.File).Sync)
}

// Duplicate is Copy without the sync. It leaves some of the disk to running guests.
func Duplicate(ctx context.Context, dst string, in *os.File) error {
	return duplicate(ctx, dst, in, func(bytes int64) error { return Fits(dst, bytes) }, (*os.File).Close)
}

// DuplicateApart is Duplicate for a file that is mapped for writing. The two share no
// blocks, since a write to a shared block needs a new one, which a full disk cannot give.
func DuplicateApart(ctx context.Context, dst, src string) error {
	in, err := os.Open(src)
	if err != nil {
		return err
	}
	defer in.Close()
	info, err := in.Stat()
	if err != nil {
		return err
	}
	return create(dst, info.Size(), (*os.File).Close, func(out *os.File) error {
		if err := Fits(dst, Allocated(info)); err != nil {
			return err
		}
		return copyData(ctx, out, in)
	})
}

// Room is what a copy may take of path's file system. Running guests share that, so some stays theirs.
func Room(path string) (int64, error) {
	_, free, err := Space(path)
	return free - free/16, err
}

// Fits returns ENOSPC unless there is Room for so many bytes.
func Fits(path string, bytes int64) error {
	room, err := Room(path)
	if err == nil && bytes > room {
		err = &os.PathError{Op: fmt.Sprintf("copy %d MiB to", bytes>>20), Path: path, Err: syscall.ENOSPC}
	}
	return err
}

// CanAllocate reports whether so many bytes can be written in dir now. It tries,
// because the free space that a file system reports leaves out both quotas and
// the blocks that it keeps for root.
func CanAllocate(dir string, bytes int64) bool {
	f, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if err == nil {
		defer f.Close()
		err = allocate(f, 0, bytes)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		_, free, _ := Space(dir)
		return free >= bytes
	}
	return !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT)
}

// allocate is fallocate from the start of a file. On tmpfs, any signal interrupts that.
func allocate(f *os.File, mode uint32, bytes int64) error {
	for {
		if err := unix.Fallocate(int(f.Fd()), mode, 0, bytes); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// Shares reports whether a copy of src in dir would share its blocks.
func Shares(dir, src string) bool {
	in, err := os.Open(src)
	if err != nil {
		return false
	}
	defer in.Close()
	out, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if err != nil {
		return false
	}
	defer out.Close()
	return unix.IoctlFileCloneRange(int(out.Fd()), &unix.FileCloneRange{Src_fd: int64(in.Fd()), Src_length: 64 << 10}) == nil
}

func duplicate(ctx context.Context, dst string, in *os.File, fits func(bytes int64) error, finish func(*os.File) error) error {
	info, err := in.Stat()
	if err != nil {
		return err
	}
	return create(dst, info.Size(), finish, func(out *os.File) error {
		if unix.IoctlFileClone(int(out.Fd()), int(in.Fd())) == nil {
			return nil
		}
		if err := fits(Allocated(info)); err != nil {
			return err
		}
		return copyData(ctx, out, in)
	})
}

func copyData(ctx context.Context, out, in *os.File) error {
	return Walk(ctx, in, func(offset int64, data []byte) error {
		_, err := out.WriteAt(data, offset)
		return err
	})
}

// Create makes path one hole of the given size, lets fill write into it, and
// syncs it.
func Create(path string, size int64, fill func(*os.File) error) error {
	return create(path, size, (*os.File).Sync, fill)
}

func create(path string, size int64, finish, fill func(*os.File) error) error {
	// An earlier file may have other names, which must keep its content.
	if err := os.Remove(path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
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
	return finish(f)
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
	// On XFS, a block that is shared with a copy needs room of its own too.
	err = allocate(f, unix.FALLOC_FL_UNSHARE_RANGE, size)
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = allocate(f, 0, size)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = f.Truncate(size)
	}
	if err != nil {
		return &os.PathError{Op: fmt.Sprintf("reserve %d MiB for", size>>20), Path: path, Err: err}
	}
	return nil
}

// Allocated is the space that a file takes.
func Allocated(info os.FileInfo) int64 {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return stat.Blocks * 512
	}
	return info.Size()
}

// Space returns the size of the file system that holds path, and how much of it is free.
func Space(path string) (size, free int64, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return 0, 0, &os.PathError{Op: "statfs", Path: path, Err: err}
	}
	return int64(stat.Blocks) * stat.Frsize, int64(stat.Bavail) * stat.Frsize, nil
}
