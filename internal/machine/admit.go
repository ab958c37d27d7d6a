package machine

import (
	"context"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
)

// arriving is how long a guest that has just started counts with all the memory that it may come to use.
const arriving = 30 * time.Second

// arrival is memory that the host does not show as used yet.
type arrival struct {
	bytes int64
	at    time.Time
}

// appetite is what a machine is expected to take of the host's ordinary memory.
func (i identity) appetite() int64 {
	overhead := memoryLimit(i) - i.Size.MemoryBytes
	switch {
	case i.Size.HugePages:
		return overhead
	case i.Memory.Borrowed:
		return overhead/2 + i.Size.MemoryBytes/8
	default:
		return overhead + i.Size.MemoryBytes
	}
}

// admit waits for one of the node's turns to start a hypervisor, and fails if the host
// has no room for it. A host that runs no guest has nothing to protect.
func (w *worker) admit(ctx context.Context, machine identity) (done func(), err error) {
	select {
	case w.starts <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	done = func() { <-w.starts }
	if w.FreeMemory == nil {
		return done, nil
	}
	free, err := w.FreeMemory()
	need, running := machine.appetite(), false
	w.locked(func() {
		for _, other := range w.byName {
			pending := other != w && time.Since(other.arrival.at) < arriving
			if running = running || pending || other != w && other.record.Stage == lifecycle.Live; pending {
				free -= other.arrival.bytes
			}
		}
		if running = running && err == nil && need > free; !running {
			w.arrival = arrival{need, time.Now()}
		}
	})
	if running {
		done()
		return nil, because(lifecycle.HostMemory, fmt.Errorf("the VM needs %s with its hypervisor, and the host has %s to spare", Bytes(need), Bytes(free)))
	}
	return done, nil
}

// memoryLimit leaves a hypervisor room beside its guest, since a pod's memory is
// all the guest's. An emulator also keeps translated code.
func memoryLimit(machine identity) int64 {
	overhead := int64(128 << 20)
	if machine.Platform.Accelerator != "kvm" {
		overhead = 384 << 20
	}
	return machine.Size.MemoryBytes + machine.Size.MemoryBytes/64 + overhead
}
