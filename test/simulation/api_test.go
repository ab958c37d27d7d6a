package simulation_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/test/testenv"
)

// api is one daemon's way to the cluster. Each of its calls is a step.
type api struct{ *daemon }

func request[T any](ctx context.Context, a api, what string, answer func() (T, error)) (none T, err error) {
	if err := a.reach(ctx, &a.apiCut, what); err != nil {
		return none, err
	}
	return answer()
}

func (a api) ReadLease(ctx context.Context, namespace, name string) (ownership.Lease, error) {
	return request(ctx, a, "reads the Lease of "+name, func() (ownership.Lease, error) { return a.cluster.ReadLease(ctx, namespace, name) })
}

func (a api) ListLeases(ctx context.Context, filter ownership.LeaseFilter) ([]ownership.Lease, error) {
	return request(ctx, a, "lists Leases"+filter.Name, func() ([]ownership.Lease, error) { return a.cluster.ListLeases(ctx, filter) })
}

func (a api) WriteLease(ctx context.Context, next ownership.Lease) (ownership.Lease, error) {
	written, err := request(ctx, a, "writes the Lease of "+next.Name, func() (ownership.Lease, error) {
		old, _ := a.cluster.ReadLease(ctx, next.Namespace, next.Name) // It never fails.
		if next.Version == old.Version && !a.admits(old, next) {
			a.note("the write of the Lease is forbidden:", describeLease(next))
			return ownership.Lease{}, errors.New("the VM is another node's, and this node has no pod for it")
		}
		written, err := a.cluster.WriteLease(ctx, next)
		if err == nil {
			a.note("the Lease is now", describeLease(next))
			a.leaseWritten(old, next)
		}
		return written, err
	})
	if err != nil {
		return written, err
	}
	return written, a.reach(ctx, &a.apiCut, "hears that the Lease of "+next.Name+" is written")
}

// admits is the rule of deploy/admission.yaml.
func (a api) admits(old, next ownership.Lease) bool {
	if pod := a.named(next.WrittenFor); old.Version == "" || pod != nil && pod.node == a.node {
		return true
	}
	theirs := func(lease ownership.Lease) (entries []ownership.Entry) {
		for _, e := range lease.Entries {
			if e.Node != a.name && !e.Discarded {
				e.Recheck, e.Digest = false, ""
				e.Copies = append([]ownership.NodeCopy{}, slices.DeleteFunc(slices.Clone(e.Copies), func(c ownership.NodeCopy) bool { return c.Node == a.name })...)
				entries = append(entries, e)
			}
		}
		return entries
	}
	return theirs(old) == nil || reflect.DeepEqual(theirs(old), theirs(next))
}

// leaseWritten tells the observer of a hand-over, and of a change of holder.
func (a api) leaseWritten(old, next ownership.Lease) {
	for _, e := range next.Entries {
		n := slices.IndexFunc(old.Entries, func(before ownership.Entry) bool {
			return !before.Discarded && (before.NamespaceUID == e.NamespaceUID || before.NamespaceUID == e.HandedFrom)
		})
		var before ownership.Entry
		if n >= 0 {
			before = old.Entries[n]
		}
		lost := before.Held() && (before.OnlyOnNode() || before.Snapshot != e.Snapshot) && before.Node != a.name && a.wasOutOfService[before.Node]
		if lost && before.OnlyOnNode() && strings.HasPrefix(next.Name, volumeName) && e.Released && e.Snapshot != "" {
			disk := a.store.disks[e.Digest]
			a.claim.truth, a.outcasts[before.Machine] = truth{disk: disk}, true
			a.store.adopt(disk)
			a.saw("a volume outlasted its node")
		}
		if next.Name != vmName || e.Released {
			continue
		}
		if e.HandedFrom != "" && before.NamespaceUID != e.NamespaceUID {
			a.handedOver(e.HandedFrom, e.NamespaceUID)
		}
		if before.Machine != e.Machine || before.Released {
			a.nameTaken(a.node, takeover{
				pod: e.Pod.UID, machine: e.Machine, disk: a.store.disks[e.Digest],
				from: before.Machine, fromMayRun: before.Machine != "" && !before.Released && before.Snapshot == "", fromLost: lost,
			})
		}
	}
}

func describeLease(lease ownership.Lease) string {
	text := "[" + lease.Name
	for _, e := range lease.Entries {
		text += fmt.Sprintf(" {%s: %s on %s for %s at %q in %q, released %t, discarded %t, recheck %t", e.NamespaceUID, short(e.Machine), e.Node, e.Pod.UID, short(e.Snapshot), e.Repository, e.Released, e.Discarded, e.Recheck)
		for _, c := range e.Copies {
			text += fmt.Sprintf(", copy %s on %s of %q discarded %t", short(c.Machine), c.Node, short(c.Snapshot), c.Discarded)
		}
		text += "}"
	}
	return text + "]"
}

func (h *history) describeLeases() (all []string) {
	for _, lease := range h.cluster.Leases() {
		all = append(all, "Lease "+describeLease(lease))
	}
	return all
}

// discardSavedState does what `torpor snapshot rm --force` does to the cluster's record of a VM name, in every namespace.
func (h *history) discardSavedState(name string) {
	for {
		all := testenv.Value(ownership.AllRecorded(h.Context(), h.cluster))(h)
		n := slices.IndexFunc(all, func(r ownership.Recorded) bool { return strings.HasPrefix(r.Name, name) })
		if n < 0 {
			return
		}
		testenv.Must(h, all[n].Discard(h.Context(), h.cluster))
	}
}

func (a api) Namespace(ctx context.Context, name string) (ownership.Namespace, error) {
	return request(ctx, a, "reads the namespace", func() (ownership.Namespace, error) { return a.cluster.Namespace(ctx, name) })
}

func (a api) HandOver(ctx context.Context, to ownership.Namespace) (ownership.HandOver, error) {
	return request(ctx, a, "looks for a hand-over", func() (ownership.HandOver, error) { return a.cluster.HandOver(ctx, to) })
}

func (a api) PodExists(ctx context.Context, id spec.Pod) (bool, error) {
	return request(ctx, a, "asks about "+id.UID, func() (bool, error) {
		return slices.ContainsFunc(a.cluster.pods, func(p *pod) bool { return p.uid == id.UID && !p.deleted }), nil
	})
}

func (a api) OutOfService(ctx context.Context, node string) (bool, error) {
	return request(ctx, a, "asks about the node "+node, func() (bool, error) { return a.cluster.OutOfService(ctx, node) })
}

func (a api) TopController(ctx context.Context, namespace string, of spec.Controller) (spec.Controller, error) {
	return a.cluster.TopController(ctx, namespace, of)
}

func (a api) SetDeleted(ctx context.Context, namespace, controller, uid string) (bool, error) {
	return request(ctx, a, "asks about "+controller, func() (bool, error) { return a.cluster.SetDeleted(ctx, namespace, controller, uid) })
}
