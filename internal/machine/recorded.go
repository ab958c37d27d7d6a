package machine

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/torpor/torpor/snapshot"
)

// Recorded is the cluster's entry for one VM that has state, for commands that run beside the daemon.
type Recorded struct {
	// Name is the VM's in the registry, or its plain name if it has never been pushed.
	Name string
	slot slot
}

// AllRecorded lists the VMs of the whole cluster.
func AllRecorded(ctx context.Context, cluster Cluster) (all []Recorded, err error) {
	leases, err := cluster.ListLeases(ctx, LeaseFilter{})
	for _, lease := range leases {
		for n, e := range lease.Entries {
			if e.Discarded {
				continue
			}
			if e.NamespaceUID == "" {
				namespace, err := cluster.Namespace(ctx, lease.Namespace)
				if err != nil {
					return nil, err
				}
				e.NamespaceUID = namespace.ownerOf("", lease.Created)
			}
			one := Recorded{Name: e.Repository, slot: slot{e, lease, n}}
			if one.Name == "" {
				one.Name = lease.Name
			}
			all = append(all, one)
		}
	}
	return all, err
}

// FindRecorded returns the entry that speaks for the given repository. The node's copy may be nil, and the tag's snapshot zero.
func FindRecorded(all []Recorded, repository string, local *Copy, tagged snapshot.Snapshot) *Recorded {
	machine, unknown := identityOf(tagged)
	unpushed := func(r Recorded) bool {
		name := vmName{r.slot.lease.Namespace, r.slot.lease.Name}
		return r.slot.Repository == "" && slices.Contains(name.repositories(r.slot.NamespaceUID), repository)
	}
	for _, matches := range []func(Recorded) bool{
		func(r Recorded) bool { return r.slot.Repository == repository },
		func(r Recorded) bool { return local != nil && r.slot.Mentions(filepath.Base(filepath.Dir(local.Dir))) },
		func(r Recorded) bool {
			return unpushed(r) && unknown == nil && machine.Namespace == r.slot.lease.Namespace && (machine.NamespaceUID == "" || machine.NamespaceUID == r.slot.NamespaceUID)
		},
	} {
		if n := slices.IndexFunc(all, matches); n >= 0 {
			return &all[n]
		}
	}
	// With no copy to go by, a plain name counts only if a single namespace has it.
	named := slices.DeleteFunc(slices.Clone(all), func(r Recorded) bool { return r.Name != repository })
	if local == nil && tagged.ID == "" && len(named) == 1 {
		return &named[0]
	}
	return nil
}

// Pod is the last that had the VM.
func (r Recorded) Pod() Pod { return r.slot.Pod }

// Node is the one that has the VM. It is empty if only the registry has, or had.
func (r Recorded) Node() string {
	if r.slot.held() {
		return r.slot.Node
	}
	return ""
}

// HeldBy reports whether the copy is the one that has the name.
func (r Recorded) HeldBy(c *Copy) bool {
	return c != nil && r.slot.held() && r.slot.Machine == c.record.ID
}

// Newest is the ID of the snapshot that has the newest state. It is empty if no pushed one has.
func (r Recorded) Newest() string { return r.slot.Snapshot }

// CheckUnused says why the VM's state cannot be discarded from outside its node.
func (r Recorded) CheckUnused(ctx context.Context, cluster Cluster) error {
	e := r.slot.Entry
	if e.Pod.UID == "" {
		return nil
	}
	if exists, err := cluster.PodExists(ctx, e.Pod); err != nil {
		return err
	} else if exists {
		return fmt.Errorf("the pod %.63s/%.253s on the node %.253s has it; delete that first", e.Pod.Namespace, e.Pod.Name, e.Node)
	}
	return nil
}

// Discard gives up the VM's state for good. Every node that has kept a copy removes it when it next reads the Lease.
func (r Recorded) Discard(ctx context.Context, cluster Cluster) error {
	_, err := r.slot.write(ctx, cluster, r.slot.discard())
	return err
}
