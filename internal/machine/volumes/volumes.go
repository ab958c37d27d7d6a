// Package volumes gives VMs the volumes of their pods' claims, so that a volume which one VM writes to is no other's.
//
// A stored volume is Torpor's own: a sparse file that is owned, pushed and kept as a hibernated VM is. A device is a
// volume of other storage, which only has a Lease. Either kind remembers the saved VM that last wrote to it, so that
// no memory resumes over a volume that has changed.
//
// A VM's worker attaches and detaches. A stored volume has a goroutine of its own for all that happens in between.
package volumes

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/durable"
	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/vm"
)

// ErrChanged means that a volume is not as a saved guest has left it.
var ErrChanged = errors.New("it has been written to since the guest was saved")

// Config is what a Manager works with. Most of it is shared with the node's VMs.
type Config struct {
	Node string
	// Root has the directories of stored volumes, and DeviceDir the records of devices.
	Root      state.Root
	DeviceDir string
	Cluster   ownership.Cluster
	// Remote is nil if the node has no registry.
	Remote     *snapshot.Remote
	PullSecret func(namespace, name string) authn.Keychain
	// CheckLazy says why the host cannot pull lazily. If it is nil, no pull is lazy.
	CheckLazy func() error
	Schedule  *gc.Schedule
	Transfers *transfer.Slots
	Damaged   *gc.Damaged
	// These prompt the disk budget and the Lease collector.
	Grown, DiskFull, StaleLeases wait.Signal
	Event                        func(spec.Pod, events.Event)
	Metrics                      *metrics.Metrics
	Log                          *slog.Logger
	Hooks                        state.Hooks
}

// Manager has the volumes of one node. Any goroutine may use it.
type Manager struct {
	Config
	// storage is set before any VM's worker starts.
	storage Storage
	// busy is held, by a volume's name, for as long as anything is done to it.
	busy  locks.KeyedMutex
	added wait.Signal

	// mu guards the rest, and what each stored volume has published. No I/O happens under it.
	mu      sync.Mutex
	stored  map[spec.Name]*stored
	devices map[string]deviceRecord
	// waiting counts the VMs that wait for a name, whose upkeep makes way for them.
	waiting map[spec.Name]int
	// unstarted are the stored volumes whose goroutines Run has yet to start.
	unstarted []*stored
	// changed is closed and replaced whenever a stored volume publishes.
	changed chan struct{}
}

// Open reads the records of the node's devices, and changes nothing.
func Open(config Config) (*Manager, error) {
	m := &Manager{
		Config: config, added: wait.NewSignal(), changed: make(chan struct{}),
		stored: map[spec.Name]*stored{}, devices: map[string]deviceRecord{}, waiting: map[spec.Name]int{},
	}
	return m, m.loadDevices()
}

// Load takes up the record of a stored volume, unless another has its name.
func (m *Manager) Load(r state.Record) (loaded bool) {
	if m.find(r.ServedName()) != nil {
		return false
	}
	v := m.create(r.ServedName())
	v.store.Replace(r, state.Files{})
	v.inspect()
	return true
}

// Use sets the source of devices. It must be called before any VM attaches or detaches one.
func (m *Manager) Use(storage Storage) { m.storage = storage }

// Run keeps the stored volumes until ctx ends. It first frees the volumes of the VMs with the given IDs, which no longer exist.
func (m *Manager) Run(ctx context.Context, gone []string) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, vm := range gone {
		running.Go(func() {
			_ = lifecycle.RetryDelay.Until(ctx, func() (bool, error) { return m.DetachAll(ctx, vm, "") == nil, nil })
		})
	}
	for {
		m.mu.Lock()
		for _, v := range m.unstarted {
			running.Go(func() { v.keep(ctx) })
		}
		m.unstarted = nil
		m.mu.Unlock()
		select {
		case <-m.added:
		case <-ctx.Done():
			return
		}
	}
}

// Request asks for a claim's volume on behalf of a VM.
type Request struct {
	// VM is the ID of its record.
	VM    string
	Pod   spec.Pod
	Claim spec.Claim
	// PullSecrets are the pod's, for the registry.
	PullSecrets []string
	// Snapshot is the ID of the saved guest that is to resume, and Saved is its disk. Both are zero for a boot.
	Snapshot string
	Saved    state.Disk
	// Show is given the progress of a long attachment now and then, and the empty text at its end.
	Show func(string)
}

func (q Request) user() state.User {
	return state.User{VM: q.VM, Pod: q.Pod, Writes: !q.Claim.ReadOnly}
}

// checkUsers says why the VM cannot join those that have the volume on this node.
func (m *Manager) checkUsers(q Request, users []state.User) error {
	if n := slices.IndexFunc(users, func(u state.User) bool { return u.Writes || !q.Claim.ReadOnly }); n >= 0 {
		return ownership.InUse(users[n].Pod, m.Node)
	}
	return nil
}

// Attach gives a VM a volume that it does not have, and returns the capacity which that is known to have.
// It returns ErrChanged unless the VM's saved guest, if there is one, may resume with the volume.
func (m *Manager) Attach(ctx context.Context, q Request) (capacity int64, err error) {
	if q.Claim.Device == (spec.Device{}) {
		return m.attachStored(ctx, q)
	}
	return q.Claim.Capacity, m.attachDevice(ctx, q)
}

// Detach takes a volume from a VM that has no hypervisor. Saved is the ID of the VM's snapshot, if no guest has run past that.
func (m *Manager) Detach(ctx context.Context, vm, volume, saved string) error {
	if v := m.usedBy(vm, volume); v != nil {
		return about(volume, v.use(ctx, func() error { return v.detach(vm, saved) }))
	}
	return about(volume, m.detachDevice(ctx, vm, volume, saved))
}

// DetachAll is Detach for every volume of the VM.
func (m *Manager) DetachAll(ctx context.Context, vm, saved string) (err error) {
	for _, s := range m.Of(state.Record{ID: vm}) {
		err = errors.Join(err, m.Detach(ctx, vm, s.Volume, saved))
	}
	return err
}

// Disk returns the disk of an attached volume, for a hypervisor that is about to start. The caller closes the view after that.
func (m *Manager) Disk(ctx context.Context, id string, disk state.Disk) (result vm.Disk, view pager.View, err error) {
	result = vm.Disk{Serial: disk.Serial, ReadOnly: disk.ReadOnly}
	if v := m.usedBy(id, disk.Volume); v != nil {
		r := v.view().Record
		result.Path = m.Root.Dir(r.ID).File(state.DiskFile)
		if disk.ReadOnly {
			return result, view, nil
		}
		err := v.use(ctx, func() (err error) {
			if err := v.open(); err != nil {
				return err
			}
			view, err = pager.Open(ctx, m.Root.Dir(r.ID).Data(), pagedFiles, v.remote(keeperOf(r)))
			result.Path = view.Path(state.DiskFile)
			return err
		})
		return result, view, about(disk.Volume, err)
	}
	if d := m.device(disk.Volume); d.user(id).Ready {
		result.Path, result.Block = d.Path, true
		return result, view, nil
	}
	return result, view, about(disk.Volume, lifecycle.Because(lifecycle.VolumeUnavailable, errors.New("it is not attached")))
}

// Files returns the directory and the machine of a stored volume that the VM writes to, and reports whether the disk is that of one.
func (m *Manager) Files(id string, disk state.Disk) (dir string, machine state.Machine, stored bool) {
	v := m.usedBy(id, disk.Volume)
	if v == nil || disk.ReadOnly {
		return "", machine, false
	}
	r := v.view().Record
	return m.Root.Dir(r.ID).Data(), r.Machine, true
}

// Look returns a guest's disks with what it has seen of them. That is exact only while the guest is paused.
func (m *Manager) Look(ctx context.Context, id string, disks []state.Disk) (_ []state.Disk, err error) {
	disks = slices.Clone(disks)
	for n := range disks {
		disk := &disks[n]
		disk.Seen, disk.From = "", state.DiskSource{}
		if v := m.usedBy(id, disk.Volume); v == nil {
			disk.Seen, disk.Version, err = m.device(disk.Volume).look(ctx, id)
		} else if disk.ReadOnly {
			disk.Seen = v.view().Record.Snapshot.ID
		}
		if err != nil {
			return nil, about(disk.Volume, err)
		}
	}
	return disks, nil
}

// Capture is Look for a paused guest that is being saved, and also syncs its disks. Changed says what the guest has
// changed of the files of the disk at each position.
func (m *Manager) Capture(ctx context.Context, id string, disks []state.Disk, changed func(int) map[string]sparse.Set) ([]state.Disk, error) {
	for n, disk := range disks {
		dir, _, stored := m.Files(id, disk)
		if !stored {
			continue
		}
		if err := errors.Join(snapshot.Track(dir, changed(n)), durable.Sync(filepath.Join(dir, state.DiskFile)), snapshot.SyncPartial(dir)); err != nil {
			return nil, about(disk.Volume, err)
		}
	}
	return m.Look(ctx, id, disks)
}

// Grow grows a volume that the VM writes to, and returns its exact size.
func (m *Manager) Grow(ctx context.Context, vm string, claim spec.Claim) (bytes int64, err error) {
	v := m.usedBy(vm, claim.Volume)
	if v == nil {
		return m.growDevice(ctx, claim)
	}
	bytes = storedSize(claim.Bytes)
	err = v.use(ctx, func() (err error) {
		bytes, err = v.grow(bytes)
		return err
	})
	return bytes, err
}

// about says which volume an error is about. It returns nil for nil.
func about(volume string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the volume %s: %w", volume, err)
}
