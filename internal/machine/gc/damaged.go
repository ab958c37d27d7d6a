package gc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm/vmproc"
)

// Hypervisor is a process that the node has started for a VM.
type Hypervisor struct {
	// Machine is the ID of that VM.
	Machine string
	PID     int
	Kill    func(context.Context) error
}

// HostHypervisors lists the hypervisors of the VMs in dir, even if a VM's directory has since been moved or deleted.
func HostHypervisors(dir string) ([]Hypervisor, error) {
	found, err := vmproc.Find(dir)
	var all []Hypervisor
	for _, one := range found {
		all = append(all, Hypervisor{Machine: filepath.Base(filepath.Dir(one.Dir)), PID: one.PID, Kill: one.Kill})
	}
	return all, err
}

// DamagedVM is a directory whose record cannot be used, or a hypervisor whose directory is gone.
// Its guest runs on and keeps its address, and its Lease makes its pod wait.
type DamagedVM struct {
	Cause error
	Since time.Time
}

// Damaged keeps track of the VMs that have no worker, and of the hypervisors that no worker has
// adopted yet, so that none runs unaccounted for. Any goroutine may use it.
type Damaged struct {
	root state.Root
	free func(id string) error
	log  *slog.Logger

	mu sync.Mutex
	// vms and unadopted are keyed by VM ID.
	vms       map[string]DamagedVM
	unadopted map[string][]Hypervisor
}

// NewDamaged returns an empty list. Free gives back the tap, the address, the cgroup and the volumes of a VM.
func NewDamaged(root state.Root, free func(id string) error, log *slog.Logger) *Damaged {
	return &Damaged{root: root, free: free, log: log, vms: map[string]DamagedVM{}, unadopted: map[string][]Hypervisor{}}
}

// Add lists a VM as damaged.
func (d *Damaged) Add(id string, cause error) {
	d.log.Error("a VM is held up, and left as it is", "id", id, "error", cause)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.vms[id] = DamagedVM{cause, time.Now()}
}

// AddHypervisor lists a hypervisor that ran when the daemon started. If its VM has no record, that VM is damaged.
func (d *Damaged) AddHypervisor(h Hypervisor, hasRecord bool) {
	if _, listed := d.Find(h.Machine); !listed && !hasRecord {
		d.Add(h.Machine, fmt.Errorf("%s has been moved or removed, and its hypervisor still runs", d.root.Dir(h.Machine)))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unadopted[h.Machine] = append(d.unadopted[h.Machine], h)
}

// List returns the damaged VMs by ID.
func (d *Damaged) List() map[string]DamagedVM {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.vms)
}

// Find returns the damaged VM with the given ID, if there is one.
func (d *Damaged) Find(id string) (DamagedVM, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	vm, found := d.vms[id]
	return vm, found
}

// DescribeMissing completes "its newest state", for a VM or volume of this node that has no usable record.
func (d *Damaged) DescribeMissing(id string) string {
	if damaged, is := d.Find(id); is {
		return fmt.Sprintf("is on this node, which cannot use it until this is repaired: %v", damaged.Cause)
	}
	return "was on this node, which has lost its record"
}

// Forget is for a VM that has been repaired or removed.
func (d *Damaged) Forget(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.vms, id)
}

// Unadopted returns the VM's hypervisors that no worker has dealt with.
func (d *Damaged) Unadopted(id string) []Hypervisor {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.unadopted[id]
}

// Adopted says that the VM's hypervisors are accounted for.
func (d *Damaged) Adopted(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.unadopted, id)
}

// KillUnadopted ends the VM's hypervisors that no worker has adopted.
func (d *Damaged) KillUnadopted(ctx context.Context, id string) error {
	for _, h := range d.Unadopted(id) {
		if err := h.Kill(ctx); err != nil {
			return lifecycle.Because(lifecycle.Hypervisor, fmt.Errorf("end the hypervisor %d of the VM %s: %w", h.PID, id, err))
		}
		d.log.Warn("ended a hypervisor that the node could no longer control", "id", id, "pid", h.PID)
	}
	d.Adopted(id)
	return nil
}

// Stop ends the guests of the chosen damaged VMs, and frees their addresses. Their files stay.
func (d *Damaged) Stop(ctx context.Context, chosen func(id string) bool) error {
	for id := range d.List() {
		if !chosen(id) {
			continue
		}
		if err := d.KillUnadopted(ctx, id); err != nil {
			return err
		}
		if err := d.free(id); err != nil {
			return lifecycle.Because(lifecycle.Network, err)
		}
		if !d.root.Has(id) {
			d.Forget(id)
		}
	}
	return nil
}

// Remove ends a damaged VM and removes its files. Nothing is known of what they hold, so they count
// as the only copy of a running VM, which only a deliberate discard lets go.
func (d *Damaged) Remove(ctx context.Context, id string, givenUp bool) error {
	unknown := Copy{record: state.Record{Launched: time.Now()}}
	if _, err := unknown.MayGo(ctx, nil, Grounds{GivenUp: givenUp}); err != nil {
		return ErrMayBeOnlyCopy
	}
	if err := d.Stop(ctx, func(other string) bool { return other == id }); err != nil {
		return err
	}
	if err := os.RemoveAll(string(d.root.Dir(id))); err != nil {
		return err
	}
	d.Forget(id)
	return nil
}

// DiscardHeldBy gives up the tag and the entry of the name that the VM with the given ID holds, if it holds one.
func DiscardHeldBy(ctx context.Context, cluster ownership.Cluster, remote *snapshot.Remote, id string) error {
	all, err := ownership.AllRecorded(ctx, cluster)
	n := slices.IndexFunc(all, func(r ownership.Recorded) bool { return r.HeldBy(id) })
	if n < 0 {
		return err
	}
	held := all[n]
	if remote != nil {
		if err := remote.Retire(ctx, held.Name, snapshot.Lineage{Writer: id, Parent: held.Newest()}); err != nil {
			return err
		}
		// An older snapshot that is left under the tag must not pass for the newest, so the entry then stays.
		left, err := remote.Lookup(ctx, held.Name, "")
		if held.EverPushed() && !errors.Is(err, snapshot.ErrAbsent) {
			return cmp.Or(err, fmt.Errorf("%s holds the snapshot %.64s", remote.Reference(held.Name), left.ID))
		}
	}
	return held.Discard(ctx, cluster)
}
