// Package scratch backs large arrays with files, which the kernel can page out. A transfer's heap
// therefore does not grow with the snapshot.
package scratch

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
)

// small is the size up to which an array is allocated on the heap.
const small = 16 << 20

// Array returns n zeros, which are valid until free is called. A large array is an unlinked file in
// dir, so a crash leaves nothing behind.
func Array[T uint32 | uint64](dir string, n int64) (array []T, free func(), err error) {
	size := n * int64(unsafe.Sizeof(T(0)))
	if size <= small {
		return make([]T, n), func() {}, nil
	}
	f, err := os.CreateTemp(dir, "scratch-")
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	if err := errors.Join(sparse.Reserve(f.Name(), size), os.Remove(f.Name())); err != nil {
		return nil, nil, err
	}
	data, free, err := Map(f, size, unix.PROT_READ|unix.PROT_WRITE)
	return As[T](data), free, err
}

// Map maps the first size bytes of f. Size must be positive.
func Map(f *os.File, size int64, protection int) (data []byte, free func(), err error) {
	data, err = unix.Mmap(int(f.Fd()), 0, int(size), protection, unix.MAP_SHARED)
	if err != nil {
		return nil, nil, &os.PathError{Op: "mmap", Path: f.Name(), Err: err}
	}
	return data, func() { _ = unix.Munmap(data) }, nil
}

// As reinterprets bytes as a slice of T. The bytes must be aligned for T, and T must hold no pointers.
func As[T any](data []byte) []T {
	var one T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data))/unsafe.Sizeof(one))
}

// Bytes is the reverse of As.
func Bytes[T any](values []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), uintptr(len(values))*unsafe.Sizeof(one))
}
