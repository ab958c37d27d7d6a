// Package volume looks into a volume from the host, whether that is a sparse file or a block device.
//
// It never parses what a guest has written. It only compares bytes with zero, and hashes them.
package volume

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/ext4"
)

// HeadBytes is how much of a volume's start has the superblock of any file system. Mounting it for writing changes that.
const HeadBytes = 1 << 20

// formatting is at the start of a volume, where ext4 keeps nothing, from before its first block is written until after its
// last. So a volume that was empty, and whose formatting was cut short, is formatted again by whichever node gets it next.
var formatting = []byte("Torpor has begun to format this volume, which was empty.\n")

var errHasData = errors.New("the volume has data")

// Size returns the length of a file or a block device.
func Size(path string) (int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return f.Seek(0, io.SeekEnd)
}

// IsEmpty reports whether every byte of a volume is zero. It stops at the first that is not.
func IsEmpty(ctx context.Context, path string) (bool, error) {
	f, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer f.Close()
	start := make([]byte, len(formatting))
	if _, err := f.ReadAt(start, 0); err != nil || bytes.Equal(start, formatting) {
		return err == nil, err
	}
	err = walk(ctx, f, func(int64, []byte) error { return errHasData })
	if errors.Is(err, errHasData) {
		return false, nil
	}
	return err == nil, err
}

// walk is sparse.Walk for a file or a block device, which does not tell where its holes are.
func walk(ctx context.Context, f *os.File, visit func(offset int64, data []byte) error) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.Mode().IsRegular() {
		return sparse.Walk(ctx, f, visit)
	}
	buf := make([]byte, sparse.MaxRun)
	for offset := int64(0); ctx.Err() == nil; offset += sparse.MaxRun {
		n, unread := f.ReadAt(buf, offset)
		if err := sparse.Runs(offset, buf[:n], visit); err != nil || errors.Is(unread, io.EOF) {
			return err
		}
		if unread != nil {
			return unread
		}
	}
	return ctx.Err()
}

// Format makes an ext4 file system on a volume that IsEmpty. It formats a temporary file, and copies only that file's data.
func Format(ctx context.Context, path string) error {
	size, err := Size(path)
	if err != nil {
		return err
	}
	draft, err := os.CreateTemp("", "formatting-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	defer draft.Close()
	if err := draft.Truncate(size); err != nil {
		return err
	}
	if err := ext4.Make(ctx, draft.Name(), "", ""); err != nil {
		return fmt.Errorf("format the volume: %w", err)
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	write := func(offset int64, data []byte) error {
		_, err := f.WriteAt(data, offset)
		return err
	}
	for _, step := range []func() error{
		func() error { return write(0, formatting) }, f.Sync,
		func() error {
			_, err := draft.WriteAt(formatting, 0)
			return err
		},
		func() error { return sparse.Walk(ctx, draft, write) }, f.Sync,
		func() error { return write(0, make([]byte, len(formatting))) }, f.Sync,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// Digest hashes up to the given number of bytes from the start of a volume.
func Digest(ctx context.Context, path string, bytes int64) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	defer context.AfterFunc(ctx, func() { _ = f.Close() })()
	sum := sha256.New()
	_, err = io.CopyBuffer(sum, io.LimitReader(f, bytes), make([]byte, sparse.MaxRun))
	return fmt.Sprintf("%.16x", sum.Sum(nil)), err
}

// Written returns a text that changes whenever this host writes to the block device with the given number, or
// discards a part of it. That is empty if the kernel does not count those.
func Written(device uint64) string {
	const sectorsWritten, sectorsDiscarded = 6, 13
	dir := fmt.Sprintf("/sys/dev/block/%d:%d/", unix.Major(device), unix.Minor(device))
	counts, err := os.ReadFile(dir + "queue/iostats")
	if err != nil {
		// A partition has the queue of its disk.
		counts, _ = os.ReadFile(dir + "../queue/iostats")
	}
	stat, _ := os.ReadFile(dir + "stat")
	if fields := strings.Fields(string(stat)); len(fields) > sectorsDiscarded && string(counts) == "1\n" {
		return fields[sectorsWritten] + " " + fields[sectorsDiscarded]
	}
	return ""
}
