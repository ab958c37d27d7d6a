// Package scratch keeps arrays that grow with a snapshot in files, where the
// kernel can page them out, so that a transfer's heap does not grow with them.
package scratch

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/sparse"
)

// small is the most that is not worth a file.
const small = 4 << 20

// Array returns n zeros, which last until free is called. A large array takes
// space in dir, and a crash leaves no trace of it.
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

// Map maps the first size bytes of f, of which there must be some.
func Map(f *os.File, size int64, protection int) (data []byte, free func(), err error) {
	if data, err = unix.Mmap(int(f.Fd()), 0, int(size), protection, unix.MAP_SHARED); err != nil {
		return nil, nil, &os.PathError{Op: "mmap", Path: f.Name(), Err: err}
	}
	return data, func() { _ = unix.Munmap(data) }, nil
}

// As views aligned bytes as values that hold no pointers.
func As[T any](data []byte) []T {
	var one T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data))/unsafe.Sizeof(one))
}

// Bytes is the reverse of As.
func Bytes[T any](values []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), uintptr(len(values))*unsafe.Sizeof(one))
}
