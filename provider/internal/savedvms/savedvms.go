// Package savedvms keeps a SavedVM object for each VM that has state and no pod.
//
// The node of a pod looks at that pod's VM when the pod comes and goes. One node also looks at all VMs now and then,
// which covers the pods of lost nodes, and state that is removed while it has no pod.
package savedvms

import (
	"context"
	"log/slog"
	"reflect"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	passInterval = 2 * time.Minute
	// claimTime is how long a new pod usually needs at most to claim its VM.
	claimTime = 5 * time.Second
)

// Config is what a Mirror needs.
type Config struct {
	Client  *api.Client
	Cluster ownership.Cluster
	// Summarize returns what a Lease does not say of an entry.
	Summarize func(context.Context, spec.Name, ownership.Entry) machine.Summary
	// PodKnown reports whether the node's caches have a pod, and Leads whether this node is the one that looks at all VMs.
	PodKnown func(spec.Pod) bool
	Leads    func() bool
	// Collect is given all Leases at each look, to stand in for nodes that are gone.
	Collect func(context.Context, []ownership.Lease)
	Log     *slog.Logger
}

// Mirror writes the objects.
type Mirror struct {
	Config
	// queue is made on first use, since it has a goroutine that only Run ends.
	queue func() workqueue.TypedRateLimitingInterface[spec.Name]
}

// New returns a mirror that must be run.
func New(c Config) *Mirror {
	return &Mirror{c, sync.OnceValue(func() workqueue.TypedRateLimitingInterface[spec.Name] {
		return workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[spec.Name](time.Second, passInterval))
	})}
}

// PodAdded takes the name of the pod's VM.
func (m *Mirror) PodAdded(vm spec.Name) { m.queue().AddAfter(vm, claimTime) }

// PodRemoved looks twice, because a pod that is deleted by force goes before its VM is saved or discarded.
func (m *Mirror) PodRemoved(vm spec.Name) {
	m.queue().Add(vm)
	m.queue().AddAfter(vm, claimTime)
}

// VMRemoved takes the name of a VM that has left this node.
func (m *Mirror) VMRemoved(vm spec.Name) { m.queue().Add(vm) }

// Run runs until ctx ends.
func (m *Mirror) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() {
		apicall.Work(ctx, m.queue(), m.update, func(vm spec.Name, err error) {
			m.Log.Warn("cannot list a VM that has no pod as a SavedVM; retrying", "namespace", vm.Namespace, "vm", vm.VM, "error", err)
		})
	})
	for wait.For(ctx, passInterval); ctx.Err() == nil; wait.For(ctx, passInterval) {
		if !m.Leads() {
			continue
		}
		if err := m.pass(ctx); err != nil && ctx.Err() == nil {
			m.Log.Warn("cannot look for VMs that have no pod", "error", err)
		}
	}
}

// statusOf returns what an entry itself says.
func statusOf(vm string, e ownership.Entry) api.SavedVMStatus {
	return api.SavedVMStatus{VM: vm, ID: e.Machine, Pod: e.Pod.Name, Node: e.Node, Copies: e.NodesWithNewest(), InRegistry: e.Snapshot != ""}
}

func shows(object *api.SavedVM, e ownership.Entry) bool {
	shown := object.Status
	shown.Size, shown.PushedAt = "", time.Time{}
	return reflect.DeepEqual(shown, statusOf(shown.VM, e))
}

// pass queues each VM whose object seems to be wrong.
func (m *Mirror) pass(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, passInterval)
	defer cancel()
	list, err := m.Client.SavedVMs(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	unmatched := map[spec.Name]*api.SavedVM{}
	for _, object := range list.Items {
		unmatched[spec.Name{Namespace: object.Namespace, VM: object.Status.VM}] = object
	}
	leases, err := m.Cluster.ListLeases(ctx, ownership.LeaseFilter{})
	if err != nil {
		return err
	}
	for _, lease := range leases {
		vm := spec.Name{Namespace: lease.Namespace, VM: lease.Name}
		// Only the newest entry can be that of the namespace as it is now.
		switch e := lease.Entries[len(lease.Entries)-1]; {
		case vm.IsVolume(), e.Discarded, m.PodKnown(e.Pod):
		case unmatched[vm] != nil && shows(unmatched[vm], e):
			delete(unmatched, vm)
		default:
			m.queue().Add(vm)
		}
	}
	for vm := range unmatched {
		m.queue().Add(vm)
	}
	m.Collect(ctx, leases)
	return nil
}

// unclaimed returns the VM's entry, or the zero one if the VM has a pod or no state.
func (m *Mirror) unclaimed(ctx context.Context, vm spec.Name) (none ownership.Entry, err error) {
	namespace, err := m.Cluster.Namespace(ctx, vm.Namespace)
	if err != nil || namespace.UID == "" {
		return none, err
	}
	lease, err := m.Cluster.ReadLease(ctx, vm.Namespace, vm.VM)
	e := lease.EntryOf(namespace.UID)
	if err != nil || !e.Exists() || m.PodKnown(e.Pod) {
		return none, err
	}
	return e, nil
}

func (m *Mirror) update(ctx context.Context, vm spec.Name) error {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	e, err := m.unclaimed(ctx, vm)
	if err != nil {
		return err
	}
	objects, name := m.Client.SavedVMs(vm.Namespace), api.SavedVMName(vm.VM)
	object, err := objects.Get(ctx, name, metav1.GetOptions{})
	exists := err == nil
	switch {
	case !exists && !apicall.IsAbsent(err):
		return err
	case !exists && !e.Exists():
		return nil
	case !e.Exists():
		return objects.Delete(ctx, name, metav1.DeleteOptions{})
	}
	status, summary := statusOf(vm.VM, e), m.Summarize(ctx, vm, e)
	if status.PushedAt = summary.Pushed.UTC(); summary.Size.CPUs > 0 {
		status.Size = api.FormatSize(summary.Size.CPUs, summary.Size.MemoryBytes, summary.Size.DiskBytes)
	}
	switch {
	case !exists:
		_, err = objects.Create(ctx, &api.SavedVM{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: status}, metav1.CreateOptions{})
	case !reflect.DeepEqual(object.Status, status):
		object.Status = status
		_, err = objects.Update(ctx, object, metav1.UpdateOptions{})
	}
	if apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		return nil
	}
	return err
}
