// Package guestram keeps a guest's RAM out of its memory file while the guest runs, and stores only what has changed.
//
// A stock hypervisor leaves RAM out of its saved state only if that is a shared mapping of a file. The kernel writes
// such a mapping back all the time, and slows a guest that changes it faster than the disk. So the hypervisor is told
// to map the file shared, and its call is changed into one for a private mapping. A page that the guest writes to then
// becomes anonymous memory, and the hypervisor's page tables say exactly which pages those are.
package guestram

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/torpor/torpor/internal/host/process"
)

// The hypervisor holds a list of its regions in this descriptor, without using it. Unlike a file, that cannot be
// lost while the hypervisor runs.
const (
	regionsFD   = 18
	regionsName = "torpor-ram-regions"
	maxRegions  = 8
)

// ErrShared means that a hypervisor maps its memory just as it was told to.
var ErrShared = errors.New("the guest's RAM is not tracked")

// region is one private mapping of a part of the memory file.
type region struct{ Address, Bytes, Offset int64 }

// RAM is the memory of a guest that a Mapping has given a private mapping.
type RAM struct {
	pid     int
	regions []region
	// notes is the file that lists the regions.
	notes   *os.File
	marking *sync.Mutex
}

// Open returns the RAM of a hypervisor, or ErrShared. The caller closes it.
func Open(hypervisor *process.Process) (RAM, error) {
	ram := RAM{pid: hypervisor.PID(), marking: new(sync.Mutex)}
	link, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", ram.pid, regionsFD))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return ram, err
	}
	if link != "/memfd:"+regionsName+" (deleted)" {
		// A process that is exiting has no descriptors at all, and its memory is lost.
		if _, err := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", ram.pid, process.LockFD)); err != nil {
			return ram, err
		}
		return ram, ErrShared
	}
	ram.notes, err = hypervisor.Descriptor(regionsFD, "the list of RAM regions")
	if err != nil {
		return ram, err
	}
	encoded, err := io.ReadAll(io.NewSectionReader(ram.notes, 0, maxRegions*int64(binary.Size(region{}))))
	if err == nil {
		ram.regions = make([]region, len(encoded)/binary.Size(region{}))
		err = binary.Read(bytes.NewReader(encoded), binary.LittleEndian, ram.regions)
	}
	if err != nil {
		return ram, errors.Join(err, ram.notes.Close())
	}
	// Once the file has a bitmap, zeros follow the list.
	ram.regions = slices.DeleteFunc(ram.regions, func(part region) bool { return part == region{} })
	return ram, nil
}

// Close frees the handle.
func (r RAM) Close() { _ = r.notes.Close() }

// covers fails unless the regions are exactly the file, in order.
func (r RAM) covers(size int64) error {
	next, inOrder := int64(0), true
	for _, part := range r.regions {
		inOrder = inOrder && part.Offset == next && part.Bytes > 0 && part.Bytes <= size
		next += part.Bytes
	}
	if !inOrder || next != size {
		return fmt.Errorf("the hypervisor does not map exactly the %d bytes of its memory file", size)
	}
	return nil
}
