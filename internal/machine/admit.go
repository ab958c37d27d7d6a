package machine

import (
	"context"
	"fmt"
	"maps"
	"runtime"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
)

// reservationTime is for how long a guest that has just started counts with all the memory that it may come to use.
const reservationTime = 30 * time.Second

// admission limits how many hypervisors start at once, and keeps new guests from taking the memory of those that run.
type admission struct {
	starts     locks.Semaphore
	freeMemory func() (int64, error)

	mu sync.Mutex
	// reserved has, by VM ID, the memory that the host does not show as used yet.
	reserved map[string]reservation
}

type reservation struct {
	bytes int64
	at    time.Time
}

func newAdmission(freeMemory func() (int64, error)) *admission {
	return &admission{starts: make(locks.Semaphore, 2*runtime.NumCPU()), freeMemory: freeMemory, reserved: map[string]reservation{}}
}

// admit calls start once it is the VM's turn, unless the host has no memory for it and makeRoom finds none.
func (a *admission) admit(ctx context.Context, r state.Record, othersRun func() bool, makeRoom func(ctx context.Context, bytes int64) bool, start func() error) error {
	return a.starts.Do(ctx, func() error {
		for {
			lacking, err := a.reserve(r, othersRun)
			if err == nil {
				break
			}
			if !makeRoom(ctx, lacking) {
				return err
			}
		}
		err := start()
		if err != nil {
			a.release(r.ID)
		}
		return err
	})
}

// reserve refuses no VM on a host that runs no other, since that has nothing to protect.
func (a *admission) reserve(r state.Record, othersRun func() bool) (lacking int64, err error) {
	if a.freeMemory == nil {
		return 0, nil
	}
	free, unknown := a.freeMemory()
	need := expectedMemory(r.Machine)
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.reserved, func(id string, held reservation) bool { return id == r.ID || time.Since(held.at) >= reservationTime })
	for _, held := range a.reserved {
		free -= held.bytes
	}
	if unknown == nil && need > free && (len(a.reserved) > 0 || othersRun()) {
		return need - free, lifecycle.Because(lifecycle.HostMemory, fmt.Errorf("the VM needs %s with its hypervisor, and the host has %s to spare", units.Bytes(need), units.Bytes(free)))
	}
	a.reserved[r.ID] = reservation{need, time.Now()}
	return 0, nil
}

// checkGrowth keeps a guest from being ended for a size that it could not boot with now.
func (a *admission) checkGrowth(now, resized state.Machine) error {
	if a.freeMemory == nil {
		return nil
	}
	more := expectedMemory(resized) - expectedMemory(now)
	if free, unknown := a.freeMemory(); unknown == nil && more > free {
		return lifecycle.Because(lifecycle.HostMemory, fmt.Errorf("the VM's new size needs %s more, and the host has %s to spare", units.Bytes(more), units.Bytes(free)))
	}
	return nil
}

func (a *admission) release(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.reserved, id)
}

// expectedMemory returns what a VM is expected to take of the host's ordinary memory.
func expectedMemory(machine state.Machine) int64 {
	overhead := memoryLimit(machine) - machine.Size.MemoryBytes
	switch {
	case machine.Size.HugePages:
		return overhead
	case machine.Memory.Shared:
		return overhead/2 + machine.Size.MemoryBytes/8
	default:
		return overhead + machine.Size.MemoryBytes
	}
}

// memoryLimit returns the limit of a hypervisor's cgroup. A pod's memory is all the guest's, so the
// hypervisor needs room beside that. An emulator needs more, for its translated code.
func memoryLimit(machine state.Machine) int64 {
	overhead := int64(128 << 20)
	if machine.Platform.Accelerator != "kvm" {
		overhead = 384 << 20
	}
	return machine.Size.MemoryBytes + machine.Size.MemoryBytes/64 + overhead
}
