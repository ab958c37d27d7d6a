package guestram

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
)

// After the list of regions, its file has a bitmap of the blocks that Store has written to the memory file.
// A bit is set before its block is written.
const bitmapStart = 64 << 10

func (r RAM) bitmapBytes() (bytes int64) {
	for _, part := range r.regions {
		bytes += part.Bytes / blockBytes / 8
	}
	return bytes
}

// Stored returns extents that hold all which Store has changed in the memory file, since the hypervisor's start or ForgetStored.
func (r RAM) Stored() (sparse.Set, error) {
	return sparse.ReadBitmap(r.notes, sparse.Extent{Start: bitmapStart, End: bitmapStart + r.bitmapBytes()}, blockBytes)
}

// ForgetStored must not run at the same time as Store.
func (r RAM) ForgetStored() error { return r.notes.Truncate(bitmapStart) }

// markStored sets the bits of the given extents, which are close together and in order. Any goroutine may call it.
func (r RAM) markStored(extents []sparse.Extent) error {
	if len(extents) == 0 {
		return nil
	}
	r.marking.Lock()
	defer r.marking.Unlock()
	first, end := extents[0].Start/blockBytes/8, (extents[len(extents)-1].End/blockBytes+7)/8
	bits := make([]byte, end-first)
	// This reads less where no later bit has been set.
	_, err := unix.Pread(int(r.notes.Fd()), bits, bitmapStart+first)
	for _, e := range extents {
		for block := e.Start / blockBytes; block < e.End/blockBytes; block++ {
			bits[block/8-first] |= 1 << (block % 8)
		}
	}
	if err == nil {
		_, err = r.notes.WriteAt(bits, bitmapStart+first)
	}
	return os.NewSyscallError("note the changes of the guest's RAM", err)
}
