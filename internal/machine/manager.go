// Package machine keeps each VM as its pod wants it.
//
// One worker serves each VM name. It observes, lets package lifecycle decide, takes one step and
// publishes the result, and taking back VMs after a restart is that same loop. Everything under one
// name happens in order, so a replacement pod never overtakes the pod before it.
//
// A worker alone touches its state. Other goroutines put messages in its mailbox, and read from
// there a copy of what it last published. The manager's lock guards only the maps of workers.
package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/snapshot"
)

const (
	// diskCheckInterval is how often the node looks at its free space.
	diskCheckInterval = 2 * time.Second
	// nearlyFull is the free space below which a guest may be waiting for the disk.
	nearlyFull = 32 << 20
)

// node is what all workers share. Each part is either constant or safe for any goroutine.
type node struct {
	Config
	root    state.Root
	workers *directory

	transfers *transfer.Slots
	admission *admission
	forks     *fork.Sources
	volumes   *volumes.Manager
	damaged   *gc.Damaged
	schedule  *gc.Schedule
	// goneUsers are the VMs that still held volumes when the daemon started, and no longer exist.
	goneUsers []string
	// grown and diskFull prompt the disk budget, and staleLeases prompts the Lease collector.
	grown, diskFull, staleLeases wait.Signal

	// observer and podConfig are set before the first worker starts.
	observer  Observer
	podConfig spec.ConfigSource
}

// Manager owns a node's VMs.
type Manager struct{ node *node }

// Open reads the stored VMs, and changes none of them.
func Open(config Config) (*Manager, error) {
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	n := &node{
		Config: config, root: state.Root(config.Dir), transfers: transfer.NewSlots(), admission: newAdmission(config.FreeMemory),
		schedule: &gc.Schedule{Period: config.ReviewEvery, KeepUnclaimed: config.KeepUnclaimed},
		grown:    wait.NewSignal(), diskFull: wait.NewSignal(), staleLeases: wait.NewSignal(),
	}
	n.workers = newDirectory(n)
	n.damaged = gc.NewDamaged(n.root, n.freeHostResources, n.Log)
	n.forks = fork.NewSources(fork.Config{VMs: n.workers, Templates: n.Templates, CloneDirs: n.CloneDirs, Downloads: n.transfers.Images, Metrics: n.Metrics})
	var err error
	n.volumes, err = volumes.Open(volumes.Config{
		Node: n.Node, Root: n.root, DeviceDir: n.DeviceDir, Cluster: n.Cluster, Remote: n.Remote, PullSecret: n.PullSecret, CheckLazy: n.CheckLazy,
		Schedule: n.schedule, Transfers: n.transfers, Damaged: n.damaged, Grown: n.grown, DiskFull: n.diskFull, StaleLeases: n.staleLeases,
		Event: func(pod spec.Pod, e events.Event) { n.observer.Event(pod, e) }, Metrics: n.Metrics, Log: n.Log, Hooks: n.Hooks,
	})
	if err != nil {
		return nil, err
	}
	if err := n.load(); err != nil {
		return nil, err
	}
	n.Metrics.Count(n.collectMetrics)
	return &Manager{n}, nil
}

// load gives each stored VM a worker, and lists as damaged those that cannot have one.
func (n *node) load() error {
	records, unreadable, err := n.root.Load()
	if err != nil {
		return fmt.Errorf("read the VM records: %w", err)
	}
	for id, cause := range unreadable {
		n.damaged.Add(id, cause)
	}
	// Two records have one name after a repair that came too late. The one that ran last counts.
	slices.SortStableFunc(records, func(a, b state.Record) int { return b.Launched.Compare(a.Launched) })
	loaded := map[string]bool{}
	for _, r := range records {
		add := n.workers.addStored
		if r.Machine.IsVolume() {
			add = n.volumes.Load
		}
		if !add(r) {
			n.damaged.Add(r.ID, fmt.Errorf("%s repeats the VM name or the pod of another record", n.root.Dir(r.ID).Record()))
			continue
		}
		loaded[r.ID] = true
		n.countUnfinished(r)
	}
	if n.Hypervisors != nil {
		running, err := n.Hypervisors(n.Dir)
		if err != nil {
			return fmt.Errorf("look for hypervisors: %w", err)
		}
		for _, h := range running {
			n.damaged.AddHypervisor(h, loaded[h.Machine])
		}
	}
	damaged := n.damaged.List()
	exists := func(id string) bool { return loaded[id] || damaged[id].Cause != nil }
	n.goneUsers = slices.DeleteFunc(n.volumes.Users(), exists)
	if err := n.Network.Retain(exists); err != nil {
		n.Log.Warn("cannot free the addresses that belong to no VM", "error", err)
	}
	return nil
}

func (n *node) freeHostResources(id string) error {
	ctx, cancel := context.WithTimeout(context.Background(), lifecycle.ResyncPeriod)
	defer cancel()
	return errors.Join(n.Network.Unplug(id), n.Network.Release(id), n.Cgroups.Remove(id), n.volumes.DetachAll(ctx, id, ""))
}

// Run works until ctx ends, and leaves every guest as it is.
func (m *Manager) Run(ctx context.Context, observer Observer, podConfig spec.ConfigSource) {
	n := m.node
	n.observer, n.podConfig = observer, podConfig
	n.restoreAddresses()
	budget := gc.Budget{
		Root: n.root, Bytes: n.Budget, Templates: n.Templates, WorkerOf: n.workerForBudget,
		Grown: n.grown, DiskFull: n.diskFull, Metrics: n.Metrics, Log: n.Log,
	}
	var running sync.WaitGroup
	running.Go(func() { n.volumes.Run(ctx, n.goneUsers) })
	for _, run := range []func(context.Context){budget.Run, n.leaseCollector().Run, n.forks.Run, n.watchDisk, n.watchMemory, n.workers.run} {
		running.Go(func() { run(ctx) })
	}
	running.Wait()
}

func (n *node) leaseCollector() gc.LeaseCollector {
	return gc.LeaseCollector{
		Node: n.Node, Root: n.root, Cluster: n.Cluster, Remote: n.Remote, Damaged: n.damaged, Period: n.ReviewEvery, Stale: n.staleLeases, Log: n.Log,
	}
}

// Volumes returns the node's volumes.
func (m *Manager) Volumes() *volumes.Manager { return m.node.volumes }

// Set hands over a pod's latest intent. It does not block.
func (m *Manager) Set(in spec.Intent) { m.node.workers.deliver(in) }

// Status returns false for a pod that has no VM and wants none.
func (m *Manager) Status(uid string) (status Status, known bool) {
	known = m.node.workers.withPod(uid, func(b *mailbox) { status = b.readStatus(uid) })
	return status, known
}

// Sweep tells the manager which pods the cluster has for this node. No one asked to delete
// the VMs of the others, so those are hibernated and kept, unless the orphan policy destroys them.
func (m *Manager) Sweep(present []string) {
	n := m.node
	present = slices.Sorted(slices.Values(present))
	for _, v := range n.workers.views() {
		for _, pod := range v.pods {
			if _, has := slices.BinarySearch(present, pod.Pod.UID); !has && pod.Want == lifecycle.Unknown {
				n.sweep(pod.Pod, v.record)
			}
		}
	}
}

func (n *node) sweep(pod spec.Pod, r state.Record) {
	orphan := r.Active() || r.Stage == lifecycle.Cold
	want, log, fate := lifecycle.Keep, n.Log.Warn, "it is hibernated, and kept for a replacement pod"
	switch {
	case orphan && n.Orphans == DestroyOrphans:
		want, fate = lifecycle.Delete, "it is destroyed, as the orphan policy asks"
	case n.Orphans == KeepOrphans:
		log = n.Log.Info
	}
	var swept bool
	n.workers.withPod(pod.UID, func(b *mailbox) { swept = b.putIfUnknown(spec.Intent{Pod: pod, Want: want}) })
	if swept && orphan {
		n.Metrics.Orphaned()
		log("a VM has no pod; "+fate, "vm", r.Name, "pod", pod.Namespace+"/"+pod.Name)
	}
}

// restoreAddresses gives each running or sleeping VM the address in its record, before any
// new VM can take it. That rebuilds a table of DHCP leases that was lost.
func (n *node) restoreAddresses() {
	for _, v := range n.workers.views() {
		if r := v.record; r.Active() && r.Machine.Address.IsValid() && !n.Network.ExternalDHCP(r.NIC()) {
			_, _ = n.Network.Reserve(r.NIC(), r.Machine.Address) // The VM's worker tries again, and shows the error.
		}
	}
}

// watchDisk has the workers of running guests look at them while the disk is nearly full, and once more
// when it no longer is. The drivers make a guest wait for a full disk, and its worker lets it go on.
func (n *node) watchDisk(ctx context.Context) {
	var wasFull bool
	for ctx.Err() == nil {
		_, free, err := sparse.Space(n.Dir)
		full := err == nil && free < nearlyFull
		if full || wasFull {
			for _, w := range n.workers.all() {
				w.mailbox.noteDisk(full)
			}
		}
		wasFull = full
		wait.For(ctx, backoff.UntilNext(diskCheckInterval))
	}
}

func (n *node) workerForBudget(r state.Record) (gc.Worker, bool) {
	if r.Machine.IsVolume() {
		return n.volumes.WorkerOf(r)
	}
	w := n.workers.named(r.ServedName())
	if w == nil {
		return gc.Worker{}, false
	}
	result := gc.Worker{Events: w.events, Wake: w.mailbox.wake}
	v := w.mailbox.view()
	pod := v.served()
	if n.Remote != nil && pod != nil && pod.Pod == r.Pod && (pod.Want == lifecycle.Hibernate || pod.Want == lifecycle.Keep) {
		result.Remote = n.Remote.For(snapshot.Caller{Keychains: w.credentials.Keychains(r.PullSecretsFor(pod.Intent))})
	}
	return result, true
}
