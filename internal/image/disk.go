package image

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/zstd"
	"github.com/lima-vm/go-qcow2reader/image/qcow2"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/ext4"
)

// These are the limits that QEMU puts on a qcow2 file.
const (
	maxClusterBits = 21
	maxL1Entries   = 4 << 20
)

func init() {
	qcow2.SetDecompressor(qcow2.CompressionTypeZlib, func(r io.Reader) (io.ReadCloser, error) { return filling{flate.NewReader(r)}, nil })
	qcow2.SetDecompressor(qcow2.CompressionTypeZstd, func(r io.Reader) (io.ReadCloser, error) {
		decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(8<<20))
		if err != nil {
			return nil, err
		}
		return filling{decoder.IOReadCloser()}, nil
	})
}

// filling makes each Read fill its buffer, because the qcow2 library reads a compressed cluster with a
// single call.
type filling struct{ io.ReadCloser }

func (f filling) Read(p []byte) (int, error) { return io.ReadFull(f.ReadCloser, p) }

// convertDisk turns a qcow2 or raw file into a raw one, and may move the source to do so. A qcow2 disk
// must not exceed size. The format is detected only here, so a hypervisor never has to probe it.
func convertDisk(ctx context.Context, from, to string, size int64) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer f.Close()
	var header qcow2.HeaderFieldsV2
	if binary.Read(f, binary.BigEndian, &header) == nil && string(header.Magic[:]) == qcow2.Magic {
		err = expand(ctx, f, header, to, size)
	} else {
		err = errors.Join(os.Chmod(from, 0o600), durable.Rename(from, to))
	}
	if err != nil {
		return err
	}
	return checkPartitioned(to)
}

func expand(ctx context.Context, from *os.File, header qcow2.HeaderFieldsV2, to string, size int64) (err error) {
	malformed := func(why error) error { return fmt.Errorf("%w: its qcow2 file: %w", ErrUnusable, why) }
	defer func() {
		if cause := recover(); cause != nil {
			err = malformed(fmt.Errorf("%v", cause))
		}
	}()
	switch {
	case header.BackingFileOffset != 0:
		return malformed(errors.New("it names a backing file; flatten it with qemu-img convert"))
	case header.NbSnapshots != 0:
		return malformed(errors.New("it has internal snapshots; flatten it with qemu-img convert"))
	case header.ClusterBits > maxClusterBits || header.L1Size > maxL1Entries:
		return malformed(errors.New("its tables are larger than the format allows"))
	case header.Size > uint64(size):
		return fmt.Errorf("%w, to at least %d MiB", tooLarge(size), header.Size>>20)
	}
	// Hide the file's name from the library, so that it cannot open other files that the image refers
	// to.
	source, err := qcow2.Open(struct{ io.ReaderAt }{from}, nil)
	if err == nil {
		err = source.Readable()
	}
	if err != nil {
		return malformed(err)
	}
	return sparse.Create(to, source.Size(), func(out *os.File) error {
		buf := make([]byte, 1<<maxClusterBits)
		for at := int64(0); at < source.Size() && ctx.Err() == nil; at += int64(len(buf)) {
			chunk := buf[:min(int64(len(buf)), source.Size()-at)]
			if extent, err := source.Extent(at, int64(len(chunk))); err == nil && extent.Zero && extent.Length == int64(len(chunk)) {
				continue
			}
			if n, err := source.ReadAt(chunk, at); n < len(chunk) {
				return malformed(fmt.Errorf("it is cut short or damaged: %w", err))
			}
			if err := cmp.Or(checkRoom(to), sparse.Write(out, at, chunk)); err != nil {
				return err
			}
		}
		return ctx.Err()
	})
}

// checkPartitioned checks for the boot signature, which both MBR and GPT disks have.
func checkPartitioned(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	var sector [512]byte
	if _, err := io.ReadFull(f, sector[:]); err != nil || string(sector[510:]) != "\x55\xaa" {
		return fmt.Errorf("%w: it is not a qcow2 or raw disk with a partition table (a compressed one must be unpacked)", ErrUnusable)
	}
	return nil
}

// copyDisk copies a raw disk and extends it to size. The guest grows its own partitions.
func copyDisk(ctx context.Context, to, from string, size int64) error {
	info, err := os.Stat(from)
	if err != nil {
		return err
	} else if info.Size() > size {
		return fmt.Errorf("%w, to at least %d MiB", tooLarge(size), info.Size()>>20)
	}
	if err := sparse.Copy(ctx, to, from); err != nil {
		return err
	}
	return errors.Join(os.Truncate(to, size), durable.Sync(to))
}

// format builds an ext4 disk from a file tree.
func (s *Store) format(ctx context.Context, root, digest string, size int64, path string) error {
	work, err := os.MkdirTemp(s.dir, "formatting-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	disk := filepath.Join(work, "disk")
	if err := sparse.Create(disk, size, func(*os.File) error { return nil }); err != nil {
		return err
	}
	if err := ext4.Make(ctx, disk, root, digest); errors.Is(err, ext4.ErrTooSmall) {
		return tooLarge(size)
	} else if err != nil {
		return cmp.Or(checkRoom(disk), fmt.Errorf("make a disk of %d MiB: %w", size>>20, err))
	}
	return durable.Rename(disk, path)
}

func tooLarge(size int64) error {
	return fmt.Errorf("%w: it is too large for a disk of %d MiB; raise ephemeral-storage", ErrUnusable, size>>20)
}
