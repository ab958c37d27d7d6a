package fuse

import (
	"errors"
	"io"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/host/process"
)

const (
	// attrSeconds is for how long the kernel may remember a file's size, which others may change.
	attrSeconds = 1
	blockSize   = 4096
)

// handle returns the body of the answer. The kernel does without the operations that get ENOSYS.
func (w *worker) handle(header inHeader, in []byte) ([]byte, error) {
	switch {
	case header.Opcode == opInit:
		return encode(initOut{
			Major: majorVersion, Minor: minorVersion, Flags: initAsyncRead | initBigWrites | initMaxPages, MaxReadahead: readahead,
			MaxBackground: maxBackground, CongestionThreshold: maxBackground, MaxWrite: maxTransfer, MaxPages: uint16(maxTransfer / os.Getpagesize()),
		}), nil
	case header.Opcode == opStatfs:
		// Cloud Hypervisor asks for the block size of its memory file.
		return encode(statfsOut{BlockSize: blockSize, NameLength: unix.NAME_MAX, Unit: blockSize}), nil
	case header.Node == rootNode && header.Opcode == opGetattr:
		root := attr{Inode: rootNode, Mode: unix.S_IFDIR | 0o700, Links: 2, UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
		return encode(attrOut{AttrValid: attrSeconds, Attr: root}), nil
	case header.Node == rootNode && header.Opcode == opLookup:
		n := slices.IndexFunc(w.files, func(f File) bool { return f.Name == unix.ByteSliceToString(in) })
		if n < 0 {
			return nil, unix.ENOENT
		}
		found, err := w.attr(n)
		return encode(entryOut{Node: found.Inode, EntryValid: 1 << 30, AttrValid: attrSeconds, Attr: found}), err
	case header.Node > rootNode && header.Node <= rootNode+uint64(len(w.files)):
		return w.handleFile(header.Opcode, int(header.Node-rootNode-1), in)
	default:
		return nil, unix.ENOSYS
	}
}

func (w *worker) handleFile(opcode uint32, n int, in []byte) ([]byte, error) {
	file := w.files[n]
	switch opcode {
	case opGetattr, opSetattr:
		if opcode == opSetattr {
			if err := w.once(func() error { return setAttr(file.Backing, view[setattrIn](in)) }); err != nil {
				return nil, err
			}
		}
		found, err := w.attr(n)
		return encode(attrOut{AttrValid: attrSeconds, Attr: found}), err
	case opOpen:
		if file.Cached {
			return encode(openOut{Flags: openKeepCache}), nil
		}
		return encode(openOut{Flags: openDirectIO}), nil
	case opRelease:
		return nil, nil
	case opRead:
		return w.read(n, view[transferIn](in))
	case opWrite:
		t := view[transferIn](in)
		data := in[unsafe.Sizeof(*t):][:t.Size]
		return encode(writeOut{Size: t.Size}), w.replace(n, t.Offset, int64(t.Size), func() error {
			_, err := file.Backing.WriteAt(data, t.Offset)
			return err
		})
	case opFallocate:
		f := view[fallocateIn](in)
		allocate := func() error { return unix.Fallocate(int(file.Backing.Fd()), f.Mode, f.Offset, f.Length) }
		if f.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) == 0 {
			return nil, allocate()
		}
		return nil, w.replace(n, f.Offset, f.Length, allocate)
	case opFsync:
		return nil, w.store.Sync(n)
	default:
		return nil, unix.ENOSYS
	}
}

func (w *worker) attr(n int) (attr, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(w.files[n].Backing.Fd()), &stat)
	return attr{
		Inode: rootNode + 1 + uint64(n), Size: uint64(stat.Size), Blocks: uint64(stat.Blocks), Mode: stat.Mode, Links: 1, UID: stat.Uid, GID: stat.Gid, Unit: blockSize,
	}, err
}

// setAttr lets no file shrink, since the store knows nothing of that.
func setAttr(f *os.File, in *setattrIn) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if in.Valid&setSize != 0 {
		if int64(in.Size) < info.Size() {
			return unix.EPERM
		}
		err = f.Truncate(int64(in.Size))
	}
	if in.Valid&setUID != 0 {
		err = errors.Join(err, f.Chown(int(in.UID), -1))
	}
	if in.Valid&setGID != 0 {
		err = errors.Join(err, f.Chown(-1, int(in.GID)))
	}
	if in.Valid&setMode != 0 {
		err = errors.Join(err, f.Chmod(os.FileMode(in.Mode).Perm()))
	}
	return err
}

func (w *worker) read(n int, t *transferIn) ([]byte, error) {
	if err := w.store.Need(n, t.Offset, int64(t.Size)); err != nil {
		return nil, err
	}
	w.data = slices.Grow(w.data[:0], int(t.Size))
	read, err := w.files[n].Backing.ReadAt(w.data[:t.Size], t.Offset)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return w.data[:read], err
}

func (w *worker) replace(n int, offset, length int64, write func() error) error {
	return w.once(func() error {
		return w.store.Replace(n, offset, length, func() error {
			restore, err := process.LeaveReservedBlocks()
			if err != nil {
				return err
			}
			defer restore()
			return write()
		})
	})
}
