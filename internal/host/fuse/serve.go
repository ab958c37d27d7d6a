package fuse

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// workers is how many requests are served at once. The kernel leaves a few of them to requests that someone waits for.
	workers, maxBackground = 16, 12
	maxTransfer            = 256 << 10
	// readahead is small, because whatever the kernel reads ahead may have to be waited for.
	readahead = 64 << 10

	// A slot of the journal has a slotState, and then a request. Its headers take far less than the room for them.
	requestAt = 64
	slotBytes = maxTransfer + 64<<10
)

// File is one file of a mount. Its owner, mode, size and data are those of the backing file.
type File struct {
	Name    string
	Backing *os.File
	// Cached lets the kernel keep the file's pages. Otherwise every read and write comes to the server.
	Cached bool
}

// Store is asked before the data of a file is used. Its methods may block, and are called from several goroutines.
// An error that has no unix.Errno reaches the caller as EIO.
type Store interface {
	// Need returns once the backing file has the range.
	Need(file int, offset, length int64) error
	// Replace calls write, which overwrites the range.
	Replace(file int, offset, length int64, write func() error) error
	// Sync makes all writes to the file durable.
	Sync(file int) error
}

type slotState struct {
	// outcome is zero until a request that changes a file has been carried out, and then its errno plus one. A server that
	// takes over must not repeat such a request, since it may have been answered and followed by another.
	outcome atomic.Uint32
}

// Serve answers requests until the mount is gone. The caller must be the only server of the connection, and must exit when
// this returns.
func Serve(c Connection, files []File, store Store) error {
	// Reading a request must never wait for a page of the journal, where a kill would make the kernel fail the request.
	journal, err := unix.Mmap(int(c.Journal.Fd()), 0, workers*slotBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("map the FUSE journal: %w", err)
	}
	ended := make(chan error, workers)
	for n := range workers {
		slot := journal[n*slotBytes:][:slotBytes]
		w := &worker{device: int(c.Device.Fd()), files: files, store: store, state: view[slotState](slot), request: slot[requestAt:]}
		go func() { ended <- w.run() }()
	}
	return <-ended
}

// worker serves the requests of one slot.
type worker struct {
	device  int
	files   []File
	store   Store
	state   *slotState
	request []byte
	// data is for the answers to reads.
	data []byte
}

func (w *worker) run() error {
	// A write changes the thread's credentials for a moment.
	runtime.LockOSThread()
	header := view[inHeader](w.request)
	for {
		if atomic.LoadUint32(&header.Length) != 0 {
			w.answer(*header)
			atomic.StoreUint32(&header.Length, 0)
		}
		w.state.outcome.Store(0)
		switch _, err := unix.Read(w.device, w.request); {
		case errors.Is(err, unix.ENODEV):
			return nil
		case err != nil && !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ENOENT):
			return fmt.Errorf("read a FUSE request: %w", err)
		}
	}
}

func (w *worker) answer(header inHeader) {
	if header.Opcode == opForget || header.Opcode == opBatchForget {
		return
	}
	body, err := w.handle(header, w.request[unsafe.Sizeof(header):])
	out := outHeader{Unique: header.Unique, Errno: -int32(errnoOf(err))}
	if err != nil {
		body = nil
	}
	out.Length = uint32(int(unsafe.Sizeof(out)) + len(body))
	// This fails if an earlier server has answered, or the mount is gone.
	_, _ = unix.Writev(w.device, [][]byte{encode(out), body})
}

func errnoOf(err error) unix.Errno {
	errno, has := errors.AsType[unix.Errno](err)
	if err != nil && !has {
		return unix.EIO
	}
	return errno
}

// once carries out a change, unless an earlier server has.
func (w *worker) once(change func() error) error {
	if w.state.outcome.Load() == 0 {
		w.state.outcome.Store(uint32(errnoOf(change())) + 1)
	}
	if errno := w.state.outcome.Load() - 1; errno != 0 {
		return unix.Errno(errno)
	}
	return nil
}
