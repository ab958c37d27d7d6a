// Package clustertest has a cluster in memory, for tests of faults and scale, and the
// suite that holds it to the behaviour of the real API server.
package clustertest

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
)

// Cluster is a ownership.Cluster. The zero value has no pods, controllers or Leases, and every
// namespace that is asked for, as if it had always been there.
type Cluster struct {
	mu           sync.Mutex
	writes       int
	leases       map[[2]string]ownership.Lease
	namespaces   map[string]ownership.Namespace
	handOvers    map[string]ownership.HandOver
	pods         map[spec.Pod]bool
	outOfService sync.Map
	// above has the controller of each controller, and sets the UID of each CocoonSet, by namespace and Kind/name.
	above, sets map[[2]string]string
	// reasons has that of each set's condition, by the set's UID.
	reasons map[string]string
}

// lock returns what unlocks.
func (c *Cluster) lock() func() {
	c.mu.Lock()
	if c.leases == nil {
		c.leases, c.namespaces, c.handOvers = map[[2]string]ownership.Lease{}, map[string]ownership.Namespace{}, map[string]ownership.HandOver{}
		c.pods, c.above, c.sets = map[spec.Pod]bool{}, map[[2]string]string{}, map[[2]string]string{}
		c.reasons = map[string]string{}
	}
	return c.mu.Unlock
}

func (c *Cluster) nextVersion() string {
	c.writes++
	return strconv.Itoa(c.writes)
}

// ReadLease implements ownership.Cluster.
func (c *Cluster) ReadLease(_ context.Context, namespace, name string) (ownership.Lease, error) {
	defer c.lock()()
	lease := c.leases[[2]string{namespace, name}]
	lease.Namespace, lease.Name = namespace, name
	return lease, nil
}

// WriteLease implements ownership.Cluster.
func (c *Cluster) WriteLease(_ context.Context, lease ownership.Lease) (ownership.Lease, error) {
	defer c.lock()()
	key := [2]string{lease.Namespace, lease.Name}
	switch {
	case len(lease.Entries) == 0 && lease.Version == "":
	case lease.Version != c.leases[key].Version:
		return ownership.Lease{}, ownership.ErrLeaseChanged
	case len(lease.Entries) == 0:
		delete(c.leases, key)
		lease.Version = ""
	default:
		lease.Version = c.nextVersion()
		stored := lease
		stored.WrittenFor, stored.GoesWith = "", ""
		c.leases[key] = stored
	}
	return lease, nil
}

// ListLeases implements ownership.Cluster.
func (c *Cluster) ListLeases(_ context.Context, filter ownership.LeaseFilter) ([]ownership.Lease, error) {
	defer c.lock()()
	namesNode := func(e ownership.Entry) bool {
		// A Lease of version 1 has no namespace UID, and no label for its node.
		return e.NamespaceUID != "" && e.Node == filter.Node || slices.ContainsFunc(e.Copies, func(c ownership.NodeCopy) bool { return c.Node == filter.Node })
	}
	all := slices.SortedFunc(maps.Values(c.leases), func(a, b ownership.Lease) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return slices.DeleteFunc(all, func(l ownership.Lease) bool {
		return filter.Name != "" && l.Name != filter.Name || filter.Node != "" && !slices.ContainsFunc(l.Entries, namesNode)
	}), nil
}

// Leases returns them all.
func (c *Cluster) Leases() []ownership.Lease {
	all, _ := c.ListLeases(context.Background(), ownership.LeaseFilter{}) // It never fails.
	return all
}

// LoseLeases removes them all.
func (c *Cluster) LoseLeases() {
	defer c.lock()()
	clear(c.leases)
}

// Namespace implements ownership.Cluster.
func (c *Cluster) Namespace(_ context.Context, name string) (ownership.Namespace, error) {
	defer c.lock()()
	return cmp.Or(c.namespaces[name], ownership.Namespace{Name: name, UID: "uid-of-" + name}), nil
}

// RenewNamespace deletes a namespace, and makes another of the same name.
func (c *Cluster) RenewNamespace(name string) ownership.Namespace {
	defer c.lock()()
	c.namespaces[name] = ownership.Namespace{Name: name, UID: "uid-" + c.nextVersion(), Created: time.Now()}
	return c.namespaces[name]
}

// HandOver implements ownership.Cluster.
func (c *Cluster) HandOver(_ context.Context, to ownership.Namespace) (ownership.HandOver, error) {
	defer c.lock()()
	handOver := c.handOvers[to.UID]
	handOver.Command = "hand-over-" + to.UID
	return handOver, nil
}

// GrantHandOver does what an administrator would.
func (c *Cluster) GrantHandOver(to ownership.Namespace, from string) {
	defer c.lock()()
	c.handOvers[to.UID] = ownership.HandOver{Granted: true, From: from}
}

// PodExists implements ownership.Cluster.
func (c *Cluster) PodExists(_ context.Context, pod spec.Pod) (bool, error) {
	defer c.lock()()
	return c.pods[pod], nil
}

// AddPod returns the new pod.
func (c *Cluster) AddPod(namespace, name string) spec.Pod {
	defer c.lock()()
	pod := spec.Pod{UID: "uid-" + c.nextVersion(), Namespace: namespace, Name: name}
	c.pods[pod] = true
	return pod
}

// SetPod says whether a pod exists and is not being deleted.
func (c *Cluster) SetPod(pod spec.Pod, exists bool) {
	defer c.lock()()
	c.pods[pod] = exists
}

// DeletePod begins a pod's deletion.
func (c *Cluster) DeletePod(pod spec.Pod) { c.SetPod(pod, false) }

// OutOfService implements ownership.Cluster.
func (c *Cluster) OutOfService(_ context.Context, node string) (bool, error) {
	out, _ := c.outOfService.Load(node)
	return out == true, nil
}

// SetOutOfService adds a Node's taint, or removes it.
func (c *Cluster) SetOutOfService(node string, out bool) { c.outOfService.Store(node, out) }

// TopController implements ownership.Cluster.
func (c *Cluster) TopController(_ context.Context, namespace string, of spec.Controller) (spec.Controller, error) {
	defer c.lock()()
	if above, has := c.above[[2]string{namespace, of.Name}]; has && (of.UID == "" || of.UID == "uid-of-"+of.Name) {
		return spec.Controller{APIVersion: "torpor.test/v1", Name: above, UID: "uid-of-" + above}, nil
	}
	return of, nil
}

// ID implements ownership.Cluster.
func (c *Cluster) ID(ctx context.Context) (string, error) {
	system, err := c.Namespace(ctx, "kube-system")
	return "cluster-" + system.UID, err
}

// LifetimeOver implements ownership.Cluster.
func (c *Cluster) LifetimeOver(_ context.Context, namespace string, lifetime spec.Lifetime) (bool, error) {
	defer c.lock()()
	if !strings.HasPrefix(lifetime.Name, "CocoonSet/") {
		return false, errors.New("the API server does not serve that kind")
	}
	return c.sets[[2]string{namespace, lifetime.Name}] != lifetime.UID || lifetime.EndReason != "" && c.reasons[lifetime.UID] == lifetime.EndReason, nil
}

// SetReason gives a CocoonSet one condition, with the given reason.
func (c *Cluster) SetReason(namespace, name, reason string) {
	defer c.lock()()
	c.reasons[c.sets[[2]string{namespace, "CocoonSet/" + name}]] = reason
}

// AddController makes a ReplicaSet or a Job with a controller of its own. Both are given as Kind/name.
// The UID of each is "uid-of-" followed by its Kind/name.
func (c *Cluster) AddController(namespace, controller, above string) {
	defer c.lock()()
	c.above[[2]string{namespace, controller}] = above
}

// SetDeleted implements ownership.Cluster.
func (c *Cluster) SetDeleted(_ context.Context, namespace, controller, uid string) (bool, error) {
	defer c.lock()()
	return strings.HasPrefix(controller, "CocoonSet/") && c.sets[[2]string{namespace, controller}] != uid, nil
}

// AddSet makes a CocoonSet, and returns its UID.
func (c *Cluster) AddSet(namespace, name string) string {
	defer c.lock()()
	uid := "uid-" + c.nextVersion()
	c.sets[[2]string{namespace, "CocoonSet/" + name}] = uid
	return uid
}

// DeleteSet removes a CocoonSet.
func (c *Cluster) DeleteSet(namespace, name string) {
	defer c.lock()()
	delete(c.sets, [2]string{namespace, "CocoonSet/" + name})
}
