package ownership

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// Recorded is the cluster's entry for one VM that has state. It serves commands that run beside the daemon.
type Recorded struct {
	// Name is the VM's name in the registry, or its plain name if it has never been pushed.
	Name string
	slot Slot
}

// AllRecorded lists the VMs of the whole cluster.
func AllRecorded(ctx context.Context, cluster Cluster) (all []Recorded, err error) {
	leases, err := cluster.ListLeases(ctx, LeaseFilter{})
	for _, lease := range leases {
		for _, s := range lease.Slots() {
			// The Lease of a device is about no saved state.
			if s.Discarded || (spec.Name{Namespace: lease.Namespace, VM: lease.Name}).IsDevice() {
				continue
			}
			if s.NamespaceUID == "" {
				namespace, err := cluster.Namespace(ctx, lease.Namespace)
				if err != nil {
					return nil, err
				}
				s.NamespaceUID = namespace.OwnerOf("", lease.Created)
			}
			all = append(all, Recorded{Name: cmp.Or(s.Repository, lease.Name), slot: s})
		}
	}
	return all, err
}

// FindRecorded returns the entry that speaks for the given repository. LocalID is the ID of this
// node's copy, and tagged is the snapshot under the tag. Either is zero if there is none.
func FindRecorded(all []Recorded, repository, localID string, tagged snapshot.Snapshot) *Recorded {
	machine, unreadable := state.MachineOf(tagged)
	couldHavePushed := func(r Recorded) bool {
		name := spec.Name{Namespace: r.slot.lease.Namespace, VM: r.slot.lease.Name}
		sameNamespace := machine.Namespace == name.Namespace && (machine.NamespaceUID == "" || machine.NamespaceUID == r.slot.NamespaceUID)
		return unreadable == nil && sameNamespace && r.slot.Repository == "" && slices.Contains(name.Repositories(r.slot.NamespaceUID), repository)
	}
	for _, matches := range []func(Recorded) bool{
		func(r Recorded) bool { return r.slot.Repository == repository },
		func(r Recorded) bool { return localID != "" && r.slot.Mentions(localID) },
		couldHavePushed,
	} {
		if n := slices.IndexFunc(all, matches); n >= 0 {
			return &all[n]
		}
	}
	// With no copy to go by, a plain name counts only if a single namespace has it.
	named := slices.DeleteFunc(slices.Clone(all), func(r Recorded) bool { return r.Name != repository })
	if localID == "" && tagged.ID == "" && len(named) == 1 {
		return &named[0]
	}
	return nil
}

// Pod is the last pod that had the VM.
func (r Recorded) Pod() spec.Pod { return r.slot.Pod }

// Node is the node that has the VM. It is empty if only the registry has the VM, or had it.
func (r Recorded) Node() string {
	if r.slot.Held() {
		return r.slot.Node
	}
	return ""
}

// HeldBy reports whether the copy with the given ID is the one that has the name.
func (r Recorded) HeldBy(id string) bool { return r.slot.Held() && r.slot.Machine == id }

// Newest is the ID of the snapshot that has the newest state. It is empty if that state has not been pushed.
func (r Recorded) Newest() string { return r.slot.Snapshot }

// EverPushed reports whether the VM has reserved its repository, which it does before its first push.
func (r Recorded) EverPushed() bool { return r.slot.reserves(r.Name) }

// CheckUnused says why the VM's state cannot be discarded from outside its node.
func (r Recorded) CheckUnused(ctx context.Context, cluster Cluster) error {
	e := r.slot.Entry
	if e.Pod.UID == "" {
		return nil
	}
	exists, err := cluster.PodExists(ctx, e.Pod)
	if err != nil || !exists {
		return err
	}
	return fmt.Errorf("the pod %.63s/%.253s on the node %.253s has it; delete that first", e.Pod.Namespace, e.Pod.Name, e.Node)
}

// Discard gives up the VM's state for good. Every node that has kept a copy removes it when it next reads the Lease.
func (r Recorded) Discard(ctx context.Context, cluster Cluster) error {
	return r.slot.Discard(ctx, cluster)
}
