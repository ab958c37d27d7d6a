package machine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm/vmproc"
)

// damagedState is how listings and metrics show a VM that has no usable record.
const damagedState = "damaged"

// Hypervisor is a process that the node has started for a machine.
type Hypervisor struct {
	// Machine is the ID of that machine.
	Machine string
	PID     int
	Kill    func(context.Context) error
}

// HostHypervisors lists those of the machines in dir, also if a machine's directory has since been moved or deleted.
func HostHypervisors(dir string) ([]Hypervisor, error) {
	found, err := vmproc.Find(dir)
	var all []Hypervisor
	for _, one := range found {
		all = append(all, Hypervisor{Machine: filepath.Base(filepath.Dir(one.Dir)), PID: one.PID, Kill: one.Kill})
	}
	return all, err
}

// damagedVM is a directory whose record cannot be used, or a hypervisor whose directory is
// gone. Its guest runs on and keeps its address, and its Lease has its pod wait.
type damagedVM struct {
	cause error
	since time.Time
}

// findHypervisors is for Open. A worker strikes its machine's from the list once it has adopted or ended that.
func (m *Manager) findHypervisors(hasRecord func(id string) bool) error {
	if m.Hypervisors == nil {
		return nil
	}
	all, err := m.Hypervisors(m.Dir)
	for _, one := range all {
		m.unadopted[one.Machine] = append(m.unadopted[one.Machine], one)
		if _, listed := m.damaged[one.Machine]; !listed && !hasRecord(one.Machine) {
			m.noteDamaged(one.Machine, fmt.Errorf("%s has been moved or removed, and its hypervisor still runs", filepath.Join(m.Dir, one.Machine)))
		}
	}
	return err
}

func (m *Manager) noteDamaged(id string, cause error) {
	m.damaged[id] = damagedVM{cause, time.Now()}
	m.Log.Error("a VM is held up, and left as it is", "id", id, "error", cause)
}

// adoptOrEnd ends a hypervisor that the driver cannot reach, because its directory is gone,
// so that no second guest starts on the same disk and address.
func (w *worker) adoptOrEnd(ctx context.Context, in Intent) error {
	if err := w.adopt(ctx, in); err != nil {
		return err
	}
	if w.instance != nil {
		w.locked(func() { delete(w.unadopted, w.record.ID) })
		return nil
	}
	err := w.endUnadopted(ctx, w.record.ID)
	if err != nil {
		w.locked(func() { w.presence = lifecycle.Unseen })
	}
	return err
}

func (m *Manager) endUnadopted(ctx context.Context, id string) error {
	m.mu.Lock()
	running := m.unadopted[id]
	m.mu.Unlock()
	for _, one := range running {
		if err := one.Kill(ctx); err != nil {
			return because(lifecycle.Hypervisor, fmt.Errorf("end the hypervisor %d of the VM %s: %w", one.PID, id, err))
		}
		m.Log.Warn("ended a hypervisor that the node could no longer control", "id", id, "pid", one.PID)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.unadopted, id)
	return nil
}

// stopDamaged ends the guests of the chosen damaged VMs, and frees their addresses. Their files stay.
func (m *Manager) stopDamaged(ctx context.Context, chosen func(id string) bool) error {
	m.mu.Lock()
	ids := slices.Collect(maps.Keys(m.damaged))
	m.mu.Unlock()
	for _, id := range ids {
		if !chosen(id) {
			continue
		}
		if err := m.endUnadopted(ctx, id); err != nil {
			return err
		}
		if err := errors.Join(m.Network.Unplug(id), m.Network.Release(id), m.Cgroups.Remove(id)); err != nil {
			return because(lifecycle.Network, err)
		}
		if !m.hasDirectory(id) {
			m.mu.Lock()
			delete(m.damaged, id)
			m.mu.Unlock()
		}
	}
	return nil
}

// loadRepaired takes up the machine with the given ID if its record has been repaired or
// moved back, and then returns errLookAgain.
func (w *worker) loadRepaired(id string) error {
	if w.record.Stage != lifecycle.None || !filepath.IsLocal(id) {
		return nil
	}
	r, err := readRecord(filepath.Join(w.Dir, id))
	w.mu.Lock()
	defer w.mu.Unlock()
	if other := w.byPod[r.Pod.UID]; err != nil || r.vmName() != w.vmName || other != nil && other != w {
		return nil // The pod goes on waiting, and is told the cause that Open has found.
	}
	if w.find(r.Pod.UID) == nil {
		w.assign(&claimant{Intent: Intent{Pod: r.Pod, Want: lifecycle.Keep}, since: time.Now()}, w.name)
	}
	w.find(r.Pod.UID).refusal = refusal{}
	w.load(r)
	delete(w.damaged, id)
	return errLookAgain
}

// aboutMissingRecord completes "the newest state of the VM", for a machine of this node that no worker has.
func (m *Manager) aboutMissingRecord(id string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if vm, is := m.damaged[id]; is {
		return fmt.Sprintf("is on this node, which cannot use it until this is repaired: %v", vm.cause)
	}
	return "was on this node, which has lost its record"
}

// damagedAccount needs the lock.
func (m *Manager) damagedAccount(id string) (Account, bool) {
	vm, is := m.damaged[id]
	if !is {
		return Account{}, false
	}
	a := Account{Name: id, Pod: "-", ID: id, State: damagedState, Reason: "NoRecord", Since: vm.since}
	a.Awaited = lifecycle.Clean(fmt.Sprintf("%v; repair that, or give the VM up with `torpor vm rm --force %s`", vm.cause, id))
	for _, one := range m.unadopted[id] {
		a.Evidence = append(a.Evidence, Fact{"Hypervisor", fmt.Sprintf("ran as process %d when the daemon started, and is left as it is", one.PID)})
	}
	return a, true
}

// removeDamaged is Remove for a VM that has no worker.
func (m *Manager) removeDamaged(ctx context.Context, id string, force bool) error {
	only := func(other string) bool { return other == id }
	// Nothing is known of what the files hold, so only a deliberate discard lets them go.
	if err := (Copy{record: record{Launched: time.Now()}}).mayGo(ctx, nil, grounds{discarded: force}); err != nil {
		return fmt.Errorf("%w; %s", ErrMayBeOnlyCopy, orForce)
	}
	if err := m.stopDamaged(ctx, only); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(m.Dir, id)); err != nil {
		return err
	}
	signal(m.leasesStale)
	if err := m.stopDamaged(ctx, only); err != nil {
		return err
	}
	if err := m.discardHeldBy(ctx, id); err != nil {
		return fmt.Errorf("its files are removed, but not its saved state (%w); discard that with `torpor snapshot rm --force`", err)
	}
	return nil
}

// discardHeldBy gives up the tag and the entry of the name that the machine holds, if it holds one.
func (m *Manager) discardHeldBy(ctx context.Context, id string) error {
	all, err := AllRecorded(ctx, m.Cluster)
	n := slices.IndexFunc(all, func(r Recorded) bool { return r.slot.held() && r.slot.Machine == id })
	if n < 0 {
		return err
	}
	if m.Remote != nil {
		if err := m.Remote.Retire(ctx, all[n].Name, snapshot.Lineage{Writer: id, Parent: all[n].Newest()}); err != nil {
			return err
		}
		// An older snapshot that is left under the tag must not pass for the newest, so the entry stays.
		if held, err := m.Remote.Lookup(ctx, all[n].Name, ""); all[n].slot.reserves(all[n].Name) && !errors.Is(err, snapshot.ErrAbsent) {
			return cmp.Or(err, fmt.Errorf("%s holds the snapshot %.64s", m.Remote.Reference(all[n].Name), held.ID))
		}
	}
	return all[n].Discard(ctx, m.Cluster)
}

// restoreAddresses gives each VM that has a pod the address in its record, before any new VM
// can take it. That rebuilds a table of DHCP leases that was lost.
func (m *Manager) restoreAddresses() {
	var records []record
	m.mu.Lock()
	for _, w := range m.byName {
		if r := w.record; r.Stage == lifecycle.Live || r.asleep() {
			records = append(records, r)
		}
	}
	m.mu.Unlock()
	for _, r := range records {
		if r.Machine.Address.IsValid() && !m.Network.Lent(r.card()) {
			_, _ = m.Network.Reserve(r.card(), r.Machine.Address) // The VM's worker tries again, and shows the error.
		}
	}
}
