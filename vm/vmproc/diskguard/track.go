package diskguard

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
)

// MaxTracked is how many of Options.Tracked are tracked.
const MaxTracked = 64

// After the sharedState, the shared memory has a bitmap for each tracked file. A bit is set before its block is written to.
const (
	blockBytes  = 64 << 10
	maxBytes    = 16 << 40
	bitmapBytes = maxBytes / blockBytes / 8
	firstBitmap = 64 << 10
	sharedBytes = firstBitmap + MaxTracked*bitmapBytes
)

// trackedFile is the entry of one of Options.Tracked in the shared memory.
type trackedFile struct {
	// device and inode are zero if the file is not tracked.
	device, inode uint64
	// doubtful is 1 once the file may have been written to in a place that its bitmap lacks.
	doubtful byte
}

func (s *sharedState) track(paths []string) error {
	for n, path := range paths[:min(len(paths), MaxTracked)] {
		if path == "" {
			continue
		}
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		s.files[n] = trackedFile{device: stat.Dev, inode: stat.Ino}
	}
	return nil
}

// Written returns extents that hold all which the hypervisor has written to, or discarded from, the file with the given
// index in Options.Tracked. It reports false if that is not known.
func (g *Guard) Written(index int) (written sparse.Set, known bool) {
	var state sharedState
	// The shared memory of a hypervisor that an earlier release has started is too short for this.
	if _, err := g.shared.ReadAt(state.bytes(), 0); err != nil || index >= MaxTracked || state.files[index].inode == 0 || state.files[index].doubtful != 0 {
		return nil, false
	}
	start := firstBitmap + int64(index)*bitmapBytes
	written, err := sparse.ReadBitmap(g.shared, sparse.Extent{Start: start, End: start + bitmapBytes}, blockBytes)
	return written, err == nil
}

// ForgetWritten has Written count from now on. No write of the hypervisor may be under way.
func (g *Guard) ForgetWritten() error {
	err := unix.Fallocate(int(g.shared.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, firstBitmap, sharedBytes-firstBitmap)
	return os.NewSyscallError("clear the disk guard's bitmaps", err)
}

func (s *sharedState) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(s)), unsafe.Sizeof(*s))
}

// target is the file that an intercepted call is about.
type target struct {
	fd   int
	size int64
	// index is its position among the tracked files, or -1.
	index int
}

func (s *server) identify(fd int) (target, error) {
	var stat unix.Stat_t
	err := unix.Fstat(fd, &stat)
	for n := range s.shared.files {
		if file := &s.shared.files[n]; err == nil && file.inode != 0 && file.inode == stat.Ino && file.device == stat.Dev {
			return target{fd, stat.Size, n}, nil
		}
	}
	return target{fd, stat.Size, -1}, err
}

// mark notes that a range of the file is about to change.
func (s *server) mark(t target, offset, length int64) {
	switch {
	case t.index < 0 || length == 0:
	case offset < 0 || length < 0 || length > maxBytes-offset:
		s.shared.files[t.index].doubtful = 1
	default:
		bitmap := s.memory[firstBitmap+t.index*bitmapBytes:]
		for block := offset / blockBytes; block*blockBytes < offset+length; block++ {
			bitmap[block/8] |= 1 << (block % 8)
		}
	}
}
