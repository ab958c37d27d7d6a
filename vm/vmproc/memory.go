package vmproc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/vm"
)

// These tell whoever adopts a hypervisor where its guest's memory is.
const (
	memoryLink  = "memory.link"
	privateFile = "memory.private"
)

// FreshMemory readies an empty memory file, and fails if a VM already runs.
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

// SavedMemory readies the memory file of a saved VM, and fails if a VM already runs.
func SavedMemory(spec vm.Spec) error {
	if err := vacant(spec.Dir); err != nil {
		return err
	}
	// A hypervisor would make up missing memory with zeros, or die on touching it.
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

// MemoryFile is that of the spec with which the process started.
func (p *Process) MemoryFile() (string, error) { return os.Readlink(filepath.Join(p.Dir, memoryLink)) }

// Private reports whether the process maps that file without writing to it.
func (p *Process) Private() (bool, error) {
	_, err := os.Stat(filepath.Join(p.Dir, privateFile))
	if errors.Is(err, os.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
