package vmproc

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmproc/diskguard"
	"github.com/torpor/torpor/vm/vmproc/guestram"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// CheckPrivateRAM says why hypervisors cannot get Launch.PrivateRAM here. A guest's RAM is then a shared mapping of its
// memory file, which the kernel keeps writing back, and a hibernation has to read all of it.
var CheckPrivateRAM = sync.OnceValue(func() error {
	j := jail.New()
	defer j.Close()
	cmd, err := j.Command("/proc/self/exe")
	if err != nil {
		return err
	}
	return guestram.Probe(cmd)
})

func canBePrivate(spec vm.Spec) bool {
	return !spec.HugePages && !spec.CopyOnWrite && spec.MemoryBytes%guestram.Alignment == 0
}

// ram returns guestram.ErrShared unless the hypervisor was started with PrivateRAM.
func (p *Process) ram() (guestram.RAM, error) {
	if p.proc == nil {
		return guestram.RAM{}, guestram.ErrShared
	}
	return guestram.Open(p.proc)
}

// WriteMemory implements vm.Tracker. For a paused guest, it leaves all of a private RAM in the memory file.
func (p *Process) WriteMemory(ctx context.Context) error {
	ram, err := p.ram()
	if errors.Is(err, guestram.ErrShared) {
		return nil
	} else if err != nil {
		return err
	}
	defer ram.Close()
	file, err := os.OpenFile(filepath.Join(p.Dir, memoryLink), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return errors.Join(ram.Store(ctx, file), file.Close())
}

// Touched implements vm.Tracker.
func (p *Process) Touched() sparse.Set {
	ram, err := p.ram()
	if err != nil {
		return nil
	}
	defer ram.Close()
	touched, _ := ram.Touched() // A part of it is still of use.
	return touched
}

// Changes implements vm.Tracker. Whatever it cannot find out is left unknown.
func (p *Process) Changes() (changes vm.Changes) {
	guard, err := p.openGuard()
	if err != nil {
		return changes
	}
	defer guard.Close()
	for n := 1; n < diskguard.MaxTracked; n++ {
		written, known := guard.Written(n)
		changes.Disks = append(changes.Disks, vm.Change{Known: known, Extents: written})
	}
	ram, err := p.ram()
	if err != nil {
		return changes
	}
	defer ram.Close()
	written, err := ram.Stored()
	if discarded, known := guard.Written(0); known && err == nil {
		changes.Memory = vm.Change{Known: true, Extents: written.Union(discarded)}
	}
	return changes
}

// ForgetChanges implements vm.Tracker. After an error, Changes may only say too much.
func (p *Process) ForgetChanges() (err error) {
	if guard, unguarded := p.openGuard(); unguarded == nil {
		defer guard.Close()
		err = guard.ForgetWritten()
	}
	if ram, shared := p.ram(); shared == nil {
		defer ram.Close()
		err = errors.Join(err, ram.ForgetStored())
	}
	return err
}
