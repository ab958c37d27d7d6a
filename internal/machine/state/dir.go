package state

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// These are the files in a VM's data directory that make up a snapshot.
const (
	MemoryFile    = "memory"
	DiskFile      = "disk"
	KernelFile    = "kernel"
	InitramfsFile = "initramfs"
	ModulesFile   = "modules"
	FirmwareFile  = "firmware"
	SeedFile      = "seed"
)

// A command that runs beside the daemon leaves these markers in the data directory, for the VM's worker.
const (
	// DisownedMarker says that the registry's copy does not count, whatever the record says.
	DisownedMarker = ".disowned"
	// DiscardedMarker, together with DisownedMarker, says that the state has been given up on purpose.
	DiscardedMarker = ".discarded"
)

// Immutable reports whether no guest ever writes to the named file, so that copies may link to it.
func Immutable(file string) bool {
	return file == KernelFile || file == InitramfsFile || file == ModulesFile || file == FirmwareFile
}

// Root is the directory that holds a directory for each of a node's VMs.
type Root string

// Dir returns the directory of the VM with the given ID.
func (r Root) Dir(id string) Dir { return Dir(filepath.Join(string(r), id)) }

// Has is false only if it is proven that the VM has no directory. The ID may come from an untrusted Lease.
func (r Root) Has(id string) bool {
	if !filepath.IsLocal(id) {
		return false
	}
	_, err := os.Lstat(string(r.Dir(id)))
	return !errors.Is(err, os.ErrNotExist)
}

// Dirs lists the directories of all VMs.
func (r Root) Dirs() (dirs []Dir, err error) {
	entries, err := os.ReadDir(string(r))
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, r.Dir(entry.Name()))
		}
	}
	return dirs, err
}

// Load returns the records that can be used, and by ID why each of the others cannot. It removes empty directories.
func (r Root) Load() (records []Record, unreadable map[string]error, err error) {
	dirs, err := r.Dirs()
	unreadable = map[string]error{}
	for _, dir := range dirs {
		record, err := dir.ReadRecord()
		switch {
		case err == nil:
			records = append(records, record)
		case errors.Is(err, os.ErrNotExist) && dir.hasNoData():
			// A record is the first file written and the last removed, so nothing here is of value.
			_ = os.RemoveAll(string(dir))
		default:
			unreadable[dir.ID()] = err
		}
	}
	return records, unreadable, err
}

// RunDir returns the directory of the hypervisor that runs the named pod.
func (r Root) RunDir(namespace, name string) (string, error) {
	dirs, err := r.Dirs()
	for _, dir := range dirs {
		record, err := dir.ReadRecord()
		if err == nil && record.Stage == lifecycle.Live && record.Namespace() == namespace && record.Pod.Name == name {
			return dir.Run(), nil
		}
	}
	return "", errors.Join(vm.ErrAbsent, err)
}

// Dir is the directory of one VM.
type Dir string

// ID is the ID in the VM's record.
func (d Dir) ID() string { return filepath.Base(string(d)) }

// Record is the path of the VM's record.
func (d Dir) Record() string { return filepath.Join(string(d), "record.json") }

// Data is the directory of the files that make up a snapshot.
func (d Dir) Data() string { return filepath.Join(string(d), "data") }

// File is the path of the named file in the data directory.
func (d Dir) File(name string) string { return filepath.Join(d.Data(), name) }

// Run is the directory of the hypervisor's sockets and logs.
func (d Dir) Run() string { return filepath.Join(string(d), "run") }

// Console is the file to which the hypervisor writes the serial console.
func (d Dir) Console() string { return filepath.Join(d.Run(), "console.log") }

// Logs is the directory of a container's log. The main container's has those of the others below it.
func (d Dir) Logs(container string) string { return filepath.Join(string(d), "logs", container) }

// Headroom is a file that only takes up space, so that the VM can still be saved when the disk is full.
func (d Dir) Headroom() string { return filepath.Join(string(d), "headroom") }

// Frozen is the directory that has a checkpoint's copy of the guest's changes, until those are pushed.
func (d Dir) Frozen() string { return filepath.Join(string(d), "frozen") }

// ReadRecord reads and checks the VM's record.
func (d Dir) ReadRecord() (Record, error) {
	r, err := durable.Read[Record](d.Record(), recordVersion)
	if err != nil {
		return r, err
	}
	if r.ID != d.ID() {
		return r, fmt.Errorf("%s: its id is not its directory's name", d.Record())
	}
	if err := r.check(); err != nil {
		return r, fmt.Errorf("%s: %w", d.Record(), err)
	}
	// This is done at the first read, because a later launch could be that of an orphan whose namespace has been made anew.
	r.Machine.dateNamespace(r.Launched)
	return r, nil
}

// OpenSnapshot fails unless the data directory holds the snapshot that the record names.
func (d Dir) OpenSnapshot(r Record) (snapshot.Snapshot, snapshot.Seal, error) {
	s, seal, err := snapshot.Inspect(d.Data())
	if err == nil && s.ID != r.Snapshot.ID {
		return snapshot.Snapshot{}, snapshot.Unsealed, fmt.Errorf("%w but another", snapshot.ErrAbsent)
	}
	return s, seal, err
}

// Unsure reports whether an error of OpenSnapshot leaves it open whether the snapshot is whole.
func Unsure(err error) bool {
	return err != nil && !errors.Is(err, snapshot.ErrAbsent) && !errors.Is(err, snapshot.ErrUnreadable)
}

// Marked reports whether the data directory has the given marker.
func (d Dir) Marked(marker string) bool {
	_, err := os.Stat(d.File(marker))
	return err == nil
}

// HasRemains reports whether the data directory has, or may have, a disk or a memory file.
func (d Dir) HasRemains() bool {
	for _, name := range []string{DiskFile, MemoryFile} {
		if _, err := os.Lstat(d.File(name)); !errors.Is(err, os.ErrNotExist) {
			return true
		}
	}
	return false
}

func (d Dir) hasNoData() bool {
	files, err := os.ReadDir(d.Data())
	return len(files) == 0 && (err == nil || errors.Is(err, os.ErrNotExist))
}

var lockPoll = backoff.Policy{First: time.Millisecond, Max: 50 * time.Millisecond}

// Lock keeps other processes and goroutines from changing a saved VM's files.
func (d Dir) Lock(ctx context.Context) (unlock func(), err error) {
	f, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	err = lockPoll.Until(ctx, func() (bool, error) {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return true, err
		}
		return false, nil
	})
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return func() {
		// Closing is not enough, because a child process that is just starting shares the descriptor.
		_ = unix.Flock(int(f.Fd()), unix.LOCK_UN)
		_ = f.Close()
	}, nil
}

// FreeHeadroom gives the space of the Headroom file back to the disk, if there is such a file.
func (d Dir) FreeHeadroom() { _ = os.Remove(d.Headroom()) }
