// Package sparse handles files that are mostly holes, such as guest memory and disks. The cost of its
// operations depends on the amount of data, not on the file's length.
package sparse

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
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

// Extents yields the extents of f in order. It stops after an error.
func Extents(f *os.File) iter.Seq2[Extent, error] { return ExtentsIn(f, Extent{End: math.MaxInt64}) }

// ExtentsIn is like Extents for one part of f.
func ExtentsIn(f *os.File, part Extent) iter.Seq2[Extent, error] {
	return func(yield func(Extent, error) bool) {
		for e := (Extent{End: part.Start}); e.End < part.End; {
			var err error
			e.Start, err = f.Seek(e.End, unix.SEEK_DATA)
			if errors.Is(err, unix.ENXIO) || err == nil && e.Start >= part.End {
				return
			} else if err == nil {
				e.End, err = f.Seek(e.Start, unix.SEEK_HOLE)
			}
			e.End = min(e.End, part.End)
			if !yield(e, err) || err != nil {
				return
			}
		}
	}
}

// Walk calls visit, in file order, with every run of pages that are not all
// zero. The slice is reused after visit returns.
func Walk(ctx context.Context, f *os.File, visit func(offset int64, data []byte) error) error {
	return walk(ctx, f, Extents(f), visit)
}

func walk(ctx context.Context, f *os.File, extents iter.Seq2[Extent, error], visit func(offset int64, data []byte) error) error {
	buf := make([]byte, MaxRun)
	for extent, err := range extents {
		if err != nil {
			return err
		}
		for offset := extent.Start; offset < extent.End; offset += MaxRun {
			if err := ctx.Err(); err != nil {
				return err
			}
			chunk := buf[:min(extent.End-offset, MaxRun)]
			n, err := f.ReadAt(chunk, offset)
			if err != nil && !errors.Is(err, io.EOF) {
				return fmt.Errorf("read %s: %w", f.Name(), err)
			}
			if err := Runs(offset, chunk[:n], visit); err != nil {
				return err
			}
		}
	}
	return nil
}

// Runs is like Walk for a chunk in memory that belongs at the given offset.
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

// Write writes a chunk and leaves its zero pages as holes. The file must have no data in that range
// yet.
func Write(f *os.File, offset int64, chunk []byte) error {
	return Runs(offset, chunk, writeTo(f))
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

// Duplicate is like Copy, but does not sync. It fails with ENOSPC if the copy would exceed Room.
func Duplicate(ctx context.Context, dst string, in *os.File) error {
	return duplicate(ctx, dst, in, func(bytes int64) error { return Fits(dst, bytes) }, (*os.File).Close)
}

// DuplicateApart is like Duplicate, but never shares blocks. Use it for a file that is mapped for
// writing, because a write to a shared block must allocate a new one, which fails on a full disk.
func DuplicateApart(ctx context.Context, dst, src string) error {
	return DuplicateParts(ctx, dst, src, Set{{End: math.MaxInt64}})
}

// DuplicateParts is like DuplicateApart, and leaves all but the given parts as holes.
func DuplicateParts(ctx context.Context, dst, src string, parts Set) error {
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
		if err := Fits(dst, min(parts.Bytes(info.Size()), Allocated(info))); err != nil {
			return err
		}
		return walk(ctx, in, DataIn(in, parts), writeTo(out))
	})
}

// Room returns the space that a copy may use on path's file system. It leaves 1/16 of the free space
// for running guests.
func Room(path string) (int64, error) {
	_, free, err := Space(path)
	return free - free/16, err
}

// Fits returns ENOSPC if the given number of bytes exceeds Room.
func Fits(path string, bytes int64) error {
	room, err := Room(path)
	if err == nil && bytes > room {
		err = &os.PathError{Op: fmt.Sprintf("copy %d MiB to", bytes>>20), Path: path, Err: syscall.ENOSPC}
	}
	return err
}

// CanAllocate reports whether the given number of bytes can be written in dir now. It tries an
// allocation, because the free space that a file system reports ignores both quotas and the blocks
// reserved for root.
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

// allocate calls fallocate from the start of a file. It retries on EINTR, which any signal causes on
// tmpfs.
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
		return Walk(ctx, in, writeTo(out))
	})
}

func writeTo(out *os.File) func(offset int64, data []byte) error {
	return func(offset int64, data []byte) error {
		_, err := out.WriteAt(data, offset)
		return err
	}
}

// Create makes path an empty sparse file of the given size, lets fill write to it, and syncs it.
func Create(path string, size int64, fill func(*os.File) error) error {
	return create(path, size, (*os.File).Sync, fill)
}

func create(path string, size int64, finish, fill func(*os.File) error) error {
	// Remove an existing file instead of truncating it, because its other hard links must keep their
	// content.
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
	// On XFS, blocks that are shared with a copy must be unshared too, or writing to them needs space
	// later.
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

// Allocated returns the disk space that a file uses.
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
