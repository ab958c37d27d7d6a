package guestram

import (
	"encoding/binary"
	"fmt"
	"os"

	"github.com/torpor/torpor/internal/base/sparse"
)

// These are bits of an entry of /proc/PID/pagemap.
const (
	present  = 1 << 63
	swapped  = 1 << 62
	fromFile = 1 << 61

	entryBytes = 8
)

func isWritten(entry uint64) bool { return entry&(present|swapped) != 0 && entry&fromFile == 0 }

func isTouched(entry uint64) bool { return entry&(present|swapped) != 0 }

// Touched returns extents of the memory file that hold every page which the guest has used, unless the host has reclaimed it.
func (r RAM) Touched() (set sparse.Set, err error) {
	err = r.walk(isTouched, func(_ int64, run sparse.Extent) error {
		set = set.Append(run)
		return nil
	})
	return set, err
}

// walk calls visit, in the order of the file, with each run of wanted pages and its address in the hypervisor.
func (r RAM) walk(wanted func(entry uint64) bool, visit func(address int64, run sparse.Extent) error) error {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", r.pid))
	if err != nil {
		return err
	}
	defer pagemap.Close()
	pageSize, buffer := int64(os.Getpagesize()), make([]byte, 8192*entryBytes)
	for _, part := range r.regions {
		for done := int64(0); done < part.Bytes; {
			count := min((part.Bytes-done)/pageSize, int64(len(buffer)/entryBytes))
			// The file of a process that has exited is empty, so this fails.
			if _, err := pagemap.ReadAt(buffer[:count*entryBytes], (part.Address+done)/pageSize*entryBytes); err != nil || count == 0 {
				return fmt.Errorf("read the hypervisor's page tables: %w", err)
			}
			for n := int64(0); n < count; n++ {
				first := n
				for n < count && wanted(binary.NativeEndian.Uint64(buffer[n*entryBytes:])) {
					n++
				}
				if n == first {
					continue
				}
				start := done + first*pageSize
				if err := visit(part.Address+start, sparse.Extent{Start: part.Offset + start, End: part.Offset + done + n*pageSize}); err != nil {
					return err
				}
			}
			done += count * pageSize
		}
	}
	return nil
}
