package partial

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/snapshot/internal/frame"
	"github.com/torpor/torpor/snapshot/internal/pageindex"
	"github.com/torpor/torpor/snapshot/internal/scratch"
)

// Absent returns how many pages the files lack.
func (c *Copy) Absent() int64 { return c.Pages - c.present.count() }

// Needs reports whether the frame has a page that the files lack.
func (c *Copy) Needs(f Frame) bool {
	for s := range c.spansOf(f) {
		if !c.present.hasAll(s.first, s.end) {
			return true
		}
	}
	return false
}

// Missing returns the frames that must arrive before a range of a file can be read.
func (c *Copy) Missing(file int, offset, length int64) (frames []Frame) {
	for s := range c.spansIn(file, offset, length) {
		if !c.present.hasAll(s.first, s.end) {
			frames = append(frames, c.frameOf(s.slot))
		}
	}
	return slices.Compact(frames)
}

// Install writes the pages of a frame that has been verified, wherever they are absent.
func (c *Copy) Install(f Frame, data []byte, described []pageindex.StoredPage) error {
	lock := &c.frameLocks[c.position(f)%len(c.frameLocks)]
	lock.Lock()
	defer lock.Unlock()
	c.installing.RLock()
	defer c.installing.RUnlock()
	if err := c.Stage(f, data, described); err != nil {
		return err
	}
	c.Accept(f)
	return nil
}

// Stage is the first half of Install, for a frame that is verified only later. No guest may use the files yet.
func (c *Copy) Stage(f Frame, data []byte, described []pageindex.StoredPage) error {
	if _, err := c.addresses.WriteAt(scratch.Bytes(described), int64(c.position(f))*FramePages*storedPageBytes); err != nil {
		return err
	}
	for s := range c.spansOf(f) {
		for bit := s.first; bit < s.end; bit++ {
			absent := s.from(bit)
			for bit < s.end && !c.present.has(bit) {
				bit++
			}
			if absent.end = bit; absent.first == absent.end {
				continue
			}
			if err := c.write(absent, data); err != nil {
				return err
			}
		}
	}
	return nil
}

// Accept is the second half of Install.
func (c *Copy) Accept(f Frame) {
	for s := range c.spansOf(f) {
		c.present.set(s.first, s.end)
	}
}

// write writes a span from its frame's data, without the padding of a file's last page.
func (c *Copy) write(s span, data []byte) error {
	f, offset := c.files[s.at.File()], s.at.Offset()
	size := min(int64(s.end-s.first)*pageSize, c.Files[s.at.File()].Size-offset)
	_, err := f.WriteAt(data[s.slot%FramePages*pageSize:][:size], offset)
	if size >= frame.MaxData/4 {
		// Start writeback now, so that it overlaps with the download. Sync reports any error.
		_ = unix.SyncFileRange(int(f.Fd()), offset, size, unix.SYNC_FILE_RANGE_WRITE)
	}
	return err
}

// ErrEdge means that a write covers only a part of a page that is absent.
var ErrEdge = errors.New("the write needs the rest of a page")

// Edges returns the frames that must arrive before a range of a file can be overwritten.
func (c *Copy) Edges(file int, offset, length int64) (frames []Frame) {
	for _, edge := range []int64{offset, offset + length} {
		if edge%pageSize != 0 {
			frames = append(frames, c.Missing(file, edge, 1)...)
		}
	}
	return frames
}

// Overwrite calls write, which replaces a range of a file, and keeps downloads away from that range.
func (c *Copy) Overwrite(file int, offset, length int64, write func() error) error {
	if len(c.Missing(file, offset, length)) == 0 {
		return write()
	}
	if len(c.Edges(file, offset, length)) > 0 {
		return ErrEdge
	}
	c.installing.Lock()
	defer c.installing.Unlock()
	if err := write(); err != nil {
		return err
	}
	for s := range c.spansIn(file, offset, length) {
		c.present.set(s.first, s.end)
	}
	return nil
}
