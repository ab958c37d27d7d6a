package guestram

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
)

const (
	// chunkBytes is small enough for a chunk to stay in the processor's cache from its read until its write.
	chunkBytes = 256 << 10
	// batchBytes is how much one worker takes at a time.
	batchBytes = 4 << 20
	maxWorkers = 4
	blockBytes = 4096
)

// piece is a run of written pages, at an address of the hypervisor.
type piece struct {
	address int64
	sparse.Extent
}

// Store writes the pages that the guest has written to into the memory file, and syncs nothing. If the guest is
// paused, the file then holds all of its RAM. A guest that runs is not affected, because it no longer maps those
// pages of the file.
func (r RAM) Store(ctx context.Context, file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := r.covers(info.Size()); err != nil {
		return err
	}
	storing, ctx := errgroup.WithContext(ctx)
	batches := make(chan []piece)
	for range min(runtime.GOMAXPROCS(0), maxWorkers) {
		storing.Go(func() error {
			w := writer{RAM: r, file: file, now: make([]byte, chunkBytes), before: make([]byte, chunkBytes)}
			for batch := range batches {
				if err := w.store(batch); err != nil {
					return err
				}
			}
			return nil
		})
	}
	var batch []piece
	var size int64
	flush := func() error {
		select {
		case batches <- batch:
			batch, size = nil, 0
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	err = r.walk(isWritten, func(address int64, run sparse.Extent) error {
		for start := run.Start; start < run.End; start += chunkBytes {
			end := min(start+chunkBytes, run.End)
			batch = append(batch, piece{address + start - run.Start, sparse.Extent{Start: start, End: end}})
			size += end - start
			if size < batchBytes {
				continue
			}
			if err := flush(); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && len(batch) > 0 {
		err = flush()
	}
	close(batches)
	return cmp.Or(storing.Wait(), err)
}

type writer struct {
	RAM
	file        *os.File
	now, before []byte
}

func (w writer) store(batch []piece) error {
	for _, p := range batch {
		if err := w.storePiece(p); err != nil {
			return err
		}
	}
	// Start writeback now, so that it overlaps with the rest. The caller's sync reports any error.
	start, end := batch[0].Start, batch[len(batch)-1].End
	_ = unix.SyncFileRange(int(w.file.Fd()), start, end-start, unix.SYNC_FILE_RANGE_WRITE)
	return nil
}

// storePiece leaves out the blocks that the file is known to have already, so that they need not be synced again.
func (w writer) storePiece(p piece) error {
	now := w.now[:p.End-p.Start]
	n, err := unix.ProcessVMReadv(w.pid, []unix.Iovec{{Base: &now[0], Len: uint64(len(now))}}, []unix.RemoteIovec{{Base: uintptr(p.address), Len: len(now)}}, 0)
	if err != nil || n < len(now) {
		return fmt.Errorf("read the guest's RAM: %w", cmp.Or(err, error(unix.EFAULT)))
	}
	before := w.known(p.Extent)
	differs := func(at int) bool {
		return at+blockBytes > len(before) || !bytes.Equal(now[at:at+blockBytes], before[at:at+blockBytes])
	}
	var changed []sparse.Extent
	for at := 0; at < len(now); at += blockBytes {
		start := at
		for at < len(now) && differs(at) {
			at += blockBytes
		}
		if at > start {
			changed = append(changed, sparse.Extent{Start: p.Start + int64(start), End: p.Start + int64(at)})
		}
	}
	if err := w.markStored(changed); err != nil {
		return err
	}
	for _, e := range changed {
		if _, err := w.file.WriteAt(now[e.Start-p.Start:e.End-p.Start], e.Start); err != nil {
			return err
		}
	}
	return nil
}

// known returns as much of the start of an extent as the file gives without waiting for the disk.
func (w writer) known(e sparse.Extent) []byte {
	before, fd := w.before[:e.End-e.Start], int(w.file.Fd())
	if data, err := unix.Seek(fd, e.Start, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) || err == nil && data >= e.End {
		clear(before)
		return before
	}
	n, _ := unix.Preadv2(fd, [][]byte{before}, e.Start, unix.RWF_NOWAIT) // What cannot be read is written.
	return before[:max(n, 0)]
}
