// Package machine keeps each VM as its pod wants it.
//
// One worker serves each VM name of a namespace: it observes, lets package lifecycle decide,
// takes one step and looks again. Taking back VMs after a restart is that same
// loop. Everything under one name happens in order, so a pod never overtakes
// the namesake before it.
package machine

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// Network gives machines a port and an address. Every call may be repeated.
type Network interface {
	// Reserve returns no valid address while a card that is Lent has no lease.
	Reserve(card network.Card, prefer netip.Addr) (netip.Addr, error)
	Lent(network.Card) bool
	Advise(network.Card, dhcp.Advice) error
	Release(id string) error
	Retain(exists func(id string) bool) error
	Plug(card network.Card, address netip.Addr) (tap string, err error)
	Unplug(id string) error
	Check(network.Card) network.Port
	Traffic(id string) (received, sent uint64, err error)
	Watch(ctx context.Context, card network.Card, report func(netwatch.Evidence))
}

// OrphanPolicy says what becomes of a VM that is not hibernated and has no pod at start-up.
type OrphanPolicy string

// The first two hibernate it and keep it for a successor, and the first also warns.
const (
	AlertOrphans   OrphanPolicy = "alert"
	KeepOrphans    OrphanPolicy = "keep"
	DestroyOrphans OrphanPolicy = "destroy"
)

// Images makes root disks.
type Images interface {
	Make(context.Context, image.Request) (image.Config, error)
}

// Observer hears of changes. Its methods must not block or call the manager.
type Observer interface {
	// Changed means that the pod's status may differ.
	Changed(Pod)
	Event(Pod, Event)
	// Ended gives the last status of a pod whose command ended when it was asked to.
	Ended(Pod, Status)
}

// Event is something that a pod's owner should hear of.
type Event struct {
	Warning         bool
	Reason, Message string
}

// Config is what a manager works with.
type Config struct {
	// Dir holds the machines, and belongs to one manager at a time.
	Dir string
	// Driver returns that of a hypervisor, and some driver for any other name.
	Driver  func(hypervisor string) vm.Driver
	Cgroups cgroup.Tree
	Boot    bootfiles.Files
	// Firmware has the UEFI firmware of each hypervisor that has one.
	Firmware map[string]string
	Network  Network
	// Ports is nil where no machine can sleep. IdleMilliCPU is what an idle guest may use.
	Ports        network.Ports
	IdleMilliCPU int64
	Images       Images
	// Shelf is on the file system of Dir.
	Shelf *templates.Cache
	// CloneDirs are those below which pods may name a snapshot.
	CloneDirs []string
	Orphans   OrphanPolicy
	// Node is this node's name in the Leases that Cluster keeps.
	Node    string
	Cluster Cluster
	// Hypervisors, unless nil, lists those that run for the machines in a directory, as HostHypervisors does.
	Hypervisors func(dir string) ([]Hypervisor, error)
	// ReviewEvery is how often a machine at rest is checked against its Lease and its tag, unless it is zero.
	// KeepUnclaimed, unless zero, is how long a spare copy stays without a pod.
	ReviewEvery, KeepUnclaimed time.Duration
	// FreeMemory, unless nil, returns what the host can give to further guests.
	FreeMemory func() (int64, error)
	// Reserve has a file take up space, as sparse.Reserve does.
	Reserve func(path string, bytes int64) error
	// Remote is nil when hibernation is local.
	Remote *snapshot.Remote
	// Budget is how many bytes saved VMs may take before spare copies are dropped.
	Budget int64
	// PullSecret makes no call itself.
	PullSecret func(namespace, name string) authn.Keychain
	Metrics    *metrics.Metrics
	Log        *slog.Logger
	// AddressWarning is when a wait for an address is worth a warning.
	// AddressDeadline, unless zero, is when it is reported as a failure.
	AddressWarning, AddressDeadline time.Duration
}

// Manager owns a node's machines.
type Manager struct {
	Config
	transfers     *transferSlots
	starts, added chan struct{}
	// leasesStale prompts a look at the Leases that name this node.
	leasesStale chan struct{}
	// grown and diskFull prompt a look at the budget.
	grown, diskFull chan struct{}
	// returned prompts a look at the loans.
	returned chan struct{}

	// mu guards the fields below and those of every worker. No I/O happens under it.
	mu        sync.Mutex
	observer  Observer
	supplier  Supplier
	byName    map[vmName]*worker
	byPod     map[string]*worker
	loans     []*loan
	borrowers []*borrower
	// lastPoll is the latest turn to look at a tag that a worker has been given.
	lastPoll time.Time
	// damaged and unadopted are by machine ID. The latter has the hypervisors that no worker has dealt with.
	damaged   map[string]damagedVM
	unadopted map[string][]Hypervisor
}

// Open reads the stored machines, and changes none of them.
func Open(config Config) (*Manager, error) {
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	records, unreadable, err := readRecords(config.Dir)
	if err != nil {
		return nil, fmt.Errorf("read the VM records: %w", err)
	}
	m := &Manager{
		Config: config, transfers: newTransferSlots(), starts: make(chan struct{}, 2*runtime.NumCPU()), added: make(chan struct{}, 1),
		grown: make(chan struct{}, 1), diskFull: make(chan struct{}, 1), returned: make(chan struct{}, 1), leasesStale: make(chan struct{}, 1),
		byName: map[vmName]*worker{}, byPod: map[string]*worker{}, damaged: map[string]damagedVM{}, unadopted: map[string][]Hypervisor{},
	}
	for id, cause := range unreadable {
		m.noteDamaged(id, cause)
	}
	// Of two records with one name, as after a repair that came too late, the one that ran last counts.
	slices.SortStableFunc(records, func(a, b record) int { return b.Launched.Compare(a.Launched) })
	loaded := map[string]bool{}
	for _, r := range records {
		if m.byName[r.vmName()] != nil || m.byPod[r.Pod.UID] != nil {
			m.noteDamaged(r.ID, fmt.Errorf("%s repeats the VM name or the pod of another record", m.pathOf(r, recordFile)))
			continue
		}
		loaded[r.ID] = true
		m.assign(&claimant{Intent: Intent{Pod: r.Pod}, since: time.Now()}, r.vmName().name).load(r)
		if op := r.unfinished(m.Remote != nil); op != "" {
			m.Metrics.Resumed(op)
		}
	}
	if err := m.findHypervisors(func(id string) bool { return loaded[id] }); err != nil {
		return nil, fmt.Errorf("look for hypervisors: %w", err)
	}
	exists := func(id string) bool { return loaded[id] || m.damaged[id].cause != nil }
	if err := config.Network.Retain(exists); err != nil {
		config.Log.Warn("cannot free the addresses that belong to no VM", "error", err)
	}
	config.Metrics.Count(m.census)
	return m, nil
}

// load gives the worker a stored machine, whose hypervisor is still to be looked for. It needs the lock.
func (w *worker) load(r record) {
	w.record, w.presence, w.settling = r, lifecycle.Unseen, r.Stage == lifecycle.Live
	w.mark("Found", "the daemon has read the VM's record, and finds it "+string(r.Stage))
}

// Run works until ctx ends, and leaves every guest as it is.
func (m *Manager) Run(ctx context.Context, observer Observer, supplier Supplier) {
	var workers sync.WaitGroup
	defer workers.Wait()
	m.mu.Lock()
	m.observer, m.supplier = observer, supplier
	m.mu.Unlock()
	m.restoreAddresses()
	workers.Go(func() { m.keepBudget(ctx) })
	workers.Go(func() { m.collectLeases(ctx) })
	workers.Go(func() { m.tidyLoans(ctx) })
	workers.Go(func() { m.watchDisk(ctx) })
	for {
		m.mu.Lock()
		for _, w := range m.byName {
			if !w.started {
				w.started = true
				workers.Go(func() { w.run(ctx) })
			}
		}
		m.mu.Unlock()
		select {
		case <-m.added:
		case <-ctx.Done():
			return
		}
	}
}

// worker returns the named worker, which it creates if needed.
func (m *Manager) worker(name vmName) *worker {
	if m.byName[name] == nil {
		m.byName[name] = &worker{Manager: m, vmName: name, wake: make(chan struct{}, 1), presence: lifecycle.Absent}
		signal(m.added)
	}
	return m.byName[name]
}

func signal(slot chan<- struct{}) {
	select {
	case slot <- struct{}{}:
	default:
	}
}

// Set hands over a pod's latest intent. It does not block.
func (m *Manager) Set(in Intent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w := m.byPod[in.Pod.UID]
	if w == nil {
		if in.Want.Leaving() {
			return
		}
		w = m.assign(&claimant{Intent: Intent{Pod: in.Pod}}, in.Spec.Name)
	}
	w.hear(in)
}

func (m *Manager) assign(pod *claimant, name string) *worker {
	w := m.worker(vmName{pod.Pod.Namespace, name})
	w.pods, m.byPod[pod.Pod.UID] = append(w.pods, pod), w
	signal(w.wake)
	return w
}

// Sweep tells the manager which pods the cluster has for this node. No one asked
// to delete the machines of the others, so they are hibernated and kept, unless
// the orphan policy does ask.
func (m *Manager) Sweep(present []string) {
	var orphans []record
	present = slices.Sorted(slices.Values(present))
	m.mu.Lock()
	for uid, w := range m.byPod {
		pod, want := w.find(uid), lifecycle.Keep
		if _, has := slices.BinarySearch(present, uid); has || pod.Want != lifecycle.Unknown {
			continue
		}
		if stage := w.record.Stage; stage == lifecycle.Live || stage == lifecycle.Cold || w.record.asleep() {
			if orphans = append(orphans, w.record); m.Orphans == DestroyOrphans {
				want = lifecycle.Delete
			}
		}
		w.hear(Intent{Pod: pod.Pod, Want: want})
	}
	m.mu.Unlock()
	for _, r := range orphans {
		log, fate := m.Log.Warn, "it is hibernated, and kept for a successor"
		if m.Orphans == KeepOrphans {
			log = m.Log.Info
		}
		if m.Orphans == DestroyOrphans {
			fate = "it is destroyed, as the orphan policy asks"
		}
		m.Metrics.Orphaned()
		log("a VM has no pod; "+fate, "vm", r.Name, "pod", r.Pod.Namespace+"/"+r.Pod.Name)
	}
}

func (w *worker) hear(in Intent) {
	pod := w.find(in.Pod.UID)
	if in.Want != pod.Want {
		pod.since = time.Now()
		if w.stopIdling != nil && (in.Pod == w.record.Pod || w.watch == nil) {
			w.stopIdling()
		}
	}
	if in.Want != pod.Want || !reflect.DeepEqual(in.Spec, pod.Spec) {
		w.retryAt, pod.refusal = time.Time{}, refusal{}
		signal(w.wake)
	}
	if in.Generation != pod.Generation {
		pod.asked = time.Now()
	}
	pod.Intent = in
	// Nothing is worth finishing for a machine that is given up, but the wake that brings its signal.
	next := w.plan()
	givenUp := next.step == lifecycle.Discard && (w.doing.step != lifecycle.Rouse || w.record.Stage != lifecycle.Live)
	if w.doing.step != lifecycle.Idle && !w.doing.same(next) && (w.doing.step.Interruptible() || givenUp) {
		w.interrupt()
	}
}
