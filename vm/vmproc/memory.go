package vmproc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/vm"
)

// These files tell a daemon that adopts a hypervisor where the guest's memory is, and how it is
// mapped.
const (
	memoryLink  = "memory.link"
	privateFile = "memory.private"
)

// FreshMemory prepares an empty memory file. It fails if a VM already runs in spec.Dir.
func FreshMemory(spec vm.Spec) error {
	if spec.CopyOnWrite {
		return fmt.Errorf("%w: only a saved VM has memory to share", errors.ErrUnsupported)
	}
	if err := vacant(spec.Dir); err != nil {
		return err
	}
	if err := os.RemoveAll(spec.MemoryFile); err != nil || spec.HugePages {
		return err
	}
	return sparse.Reserve(spec.MemoryFile, spec.MemoryBytes)
}

// SavedMemory prepares the memory file of a saved VM. It fails if a VM already runs in spec.Dir.
func SavedMemory(spec vm.Spec) error {
	if err := vacant(spec.Dir); err != nil {
		return err
	}
	// If the file were too short, a hypervisor would fill the rest with zeros or crash on touching it.
	if info, err := os.Stat(spec.MemoryFile); err != nil {
		return err
	} else if info.Size() != spec.MemoryBytes {
		return fmt.Errorf("%s holds %d bytes, but the guest has %d", spec.MemoryFile, info.Size(), spec.MemoryBytes)
	}
	if spec.HugePages || spec.CopyOnWrite {
		return nil
	}
	return sparse.Reserve(spec.MemoryFile, spec.MemoryBytes)
}

func noteMemory(spec vm.Spec) error {
	link, private := filepath.Join(spec.Dir, memoryLink), filepath.Join(spec.Dir, privateFile)
	err := errors.Join(os.RemoveAll(link), os.RemoveAll(private), os.Symlink(spec.MemoryFile, link))
	if err == nil && spec.CopyOnWrite && !spec.HugePages {
		err = os.WriteFile(private, nil, 0o600)
	}
	return err
}

// MemoryFile returns the Spec.MemoryFile that the hypervisor was started with.
func (p *Process) MemoryFile() (string, error) { return os.Readlink(filepath.Join(p.Dir, memoryLink)) }

// Private reports whether the hypervisor maps its memory file copy-on-write.
func (p *Process) Private() (bool, error) {
	_, err := os.Stat(filepath.Join(p.Dir, privateFile))
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
