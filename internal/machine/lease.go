package machine

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"
)

const (
	// maxEntries bounds the namespaces of one name that have left state under one VM name.
	maxEntries = 100
	// maxCopies bounds the former holders that an entry lists. The oldest are forgotten.
	maxCopies = 16
)

// Lease is the cluster's record of one VM name in the namespaces of one name. It exists for as
// long as there is state under that name, or a node has files that it must still be told about.
type Lease struct {
	Namespace, Name string
	// Entries has one for each namespace UID, the oldest first.
	Entries []Entry
	// Created dates an entry that has no namespace UID, as in a Lease of version 1.
	Created time.Time
	// Version tells a Lease that was read from any that is written later.
	Version string
}

// Entry says where the newest state of one namespace's VM is. Its JSON is a stored format.
type Entry struct {
	NamespaceUID string `json:"namespaceUid"`
	// HandedFrom is the UID of the earlier namespace whose state an administrator has handed over.
	HandedFrom string `json:"handedFrom,omitempty"`

	// Node and Machine are the holder, which alone may run the guest.
	Node    string `json:"node"`
	Machine string `json:"machine"`
	// Released is true once the holder has left its node. Without a Snapshot, the state is then lost.
	Released bool `json:"released,omitempty"`
	// Discarded is true if the state was given up on purpose. Such an entry lasts until no Copies are left.
	Discarded bool `json:"discarded,omitempty"`

	// Pod is the last that claimed the name. Owner is the UID of that pod's controller,
	// and Controller the kind and name of its top-level one.
	Pod        Pod    `json:"pod"`
	Owner      string `json:"owner,omitempty"`
	Controller string `json:"controller,omitempty"`
	// MAC stays with a VM through every move, and so tells it from another VM of the same name.
	MAC string `json:"mac,omitempty"`

	// Repository is the VM's name in the registry, from just before its first push.
	Repository string `json:"repository,omitempty"`
	// Snapshot is the ID of the newest state, from its push until a guest is about to run
	// past it. Digest is that of its manifest.
	Snapshot string `json:"snapshot,omitempty"`
	Digest   string `json:"digest,omitempty"`
	// Saves is how many snapshots the holder had made when it last pushed one.
	Saves int `json:"saves,omitempty"`
	// Recheck is true if a node could not get that snapshot. It asks the nodes that have a copy to push it again.
	Recheck bool `json:"recheck,omitempty"`

	// Copies are former holders that are still on their nodes.
	Copies []NodeCopy `json:"copies,omitempty"`
}

// NodeCopy is a machine that no longer holds its name.
type NodeCopy struct {
	Node    string `json:"node"`
	Machine string `json:"machine"`
	// Snapshot is the one that the name went on from. It is empty if a pod went on without this machine's state.
	Snapshot string `json:"snapshot,omitempty"`
	// Discarded is true if the VM that went on from it has been discarded.
	Discarded bool `json:"discarded,omitempty"`
}

// standing is what an entry says of one machine.
type standing int

const (
	// unrecorded means that nothing is known, or that the machine may take the name.
	unrecorded standing = iota
	// holder has the name.
	holder
	// spare has the newest snapshot, and does not have the name.
	spare
	// ancestor has a snapshot that the VM has since run past.
	ancestor
	// superseded has state that the name went on without. No other machine has that state.
	superseded
	// discarded has state that someone has given up on purpose.
	discarded
)

// hasNewest reports whether the machine's state is the newest under its name.
func (s standing) hasNewest() bool { return s == holder || s == spare }

func (e Entry) exists() bool   { return e.NamespaceUID != "" }
func (e Entry) hasState() bool { return e.exists() && !e.Discarded }
func (e Entry) held() bool     { return e.hasState() && !e.Released }

// reserves reports whether the repository is that of the entry's state.
func (e Entry) reserves(repository string) bool { return e.hasState() && e.Repository == repository }

func (e Entry) copyOf(machine string) (NodeCopy, bool) {
	if n := slices.IndexFunc(e.Copies, func(c NodeCopy) bool { return c.Machine == machine }); n >= 0 {
		return e.Copies[n], true
	}
	return NodeCopy{}, false
}

// Mentions reports whether the machine with the given ID is the holder or a copy.
func (e Entry) Mentions(machine string) bool {
	_, listed := e.copyOf(machine)
	return listed || e.Machine == machine
}

// nodeWithNewest returns a node other than the given one that has the newest state, if there is one.
func (e Entry) nodeWithNewest(except string) string {
	for _, c := range slices.Backward(e.Copies) {
		if c.Node != except && !c.Discarded && c.Snapshot != "" && c.Snapshot == e.Snapshot {
			return c.Node
		}
	}
	if e.held() && e.Node != except {
		return e.Node
	}
	return ""
}

// standingOf is for a machine that has state.
func (e Entry) standingOf(r record) standing {
	listed, isListed := e.copyOf(r.ID)
	saved := r.hibernated()
	switch {
	case !e.exists():
		return unrecorded
	case e.held() && e.Machine == r.ID:
		return holder
	case isListed && listed.Discarded:
		return discarded
	case saved && r.Snapshot.ID == e.Snapshot:
		return spare
	case isListed && saved && listed.Snapshot == r.Snapshot.ID:
		return ancestor
	case isListed, e.Discarded:
		return superseded
	// The remaining cases follow a loss of the Lease, or an upgrade from one that listed no copies.
	case e.Snapshot != "" && e.Snapshot == r.Parent:
		return unrecorded
	case saved && r.Snapshot.Reference != "" && (e.MAC == "" || e.MAC == r.Machine.MAC):
		return ancestor
	default:
		return superseded
	}
}

func (e Entry) without(machine string) Entry {
	e.Copies = slices.DeleteFunc(slices.Clone(e.Copies), func(c NodeCopy) bool { return c.Machine == machine })
	if len(e.Copies) == 0 {
		e.Copies = nil
	}
	return e
}

func (e Entry) withCopy(c NodeCopy) Entry {
	if listed, _ := e.copyOf(c.Machine); listed != c {
		others := e.without(c.Machine).Copies
		e.Copies = slices.Concat(others[max(0, len(others)+1-maxCopies):], []NodeCopy{c})
	}
	return e
}

// vacated lists the holder among the copies.
func (e Entry) vacated() Entry {
	if e.held() {
		e = e.withCopy(NodeCopy{Node: e.Node, Machine: e.Machine, Snapshot: e.Snapshot})
	}
	e.Released = true
	return e
}

// heldBy gives the name to a machine and its pod.
func (e Entry) heldBy(node string, r record) Entry {
	if e.Machine != r.ID {
		e.Saves = 0
	}
	e = e.vacated().without(r.ID)
	e.NamespaceUID, e.Node, e.Machine, e.Released, e.Discarded = r.Machine.NamespaceUID, node, r.ID, false, false
	e.Pod, e.Owner, e.Controller, e.MAC = r.Pod, r.Owner, r.Machine.Controller, r.Machine.MAC
	return e
}

// at records the newest snapshot, or with empty arguments that only the holder has the newest state.
func (e Entry) at(snapshot, digest string) Entry {
	if e.Snapshot != snapshot || e.Digest != digest {
		e.Snapshot, e.Digest, e.Recheck = snapshot, digest, false
	}
	return e
}

// overruled is the entry once a pod has gone on without the newest state, from the given
// snapshot or from none. Every copy of anything else is then to be kept by its node.
func (e Entry) overruled(snapshot, digest string) Entry {
	e = e.vacated()
	e.Copies = slices.Clone(e.Copies)
	for n, c := range e.Copies {
		if c.Snapshot != snapshot {
			e.Copies[n].Snapshot = ""
		}
	}
	return e.at(snapshot, digest)
}

// discard is the entry once the state is given up on purpose. That covers the copies that
// the VM went on from, and not those that a pod went on without.
func (e Entry) discard() Entry {
	if e.held() {
		e = e.withCopy(NodeCopy{Node: e.Node, Machine: e.Machine, Discarded: true})
	}
	e.Copies = slices.Clone(e.Copies)
	for n, c := range e.Copies {
		e.Copies[n].Discarded = c.Discarded || c.Snapshot != ""
	}
	e.Released, e.Discarded = true, true
	return e.at("", "")
}

// slot is one entry within the Lease that it was read from. The Entry is zero if the Lease has none for the namespace.
type slot struct {
	Entry
	lease Lease
	// index is the length of the Lease's entries if the Entry is zero.
	index int
}

// find returns the last entry that matches.
func (l Lease) find(matches func(Entry) bool) slot {
	for n, e := range slices.Backward(l.Entries) {
		if matches(e) {
			return slot{e, l, n}
		}
	}
	return slot{lease: l, index: len(l.Entries)}
}

// slotOf returns the entry that names the machine, or else that of its namespace.
func (l Lease) slotOf(r record) slot {
	if s := l.find(func(e Entry) bool { return e.Mentions(r.ID) }); s.exists() {
		return s
	}
	return l.find(func(e Entry) bool { return e.NamespaceUID == r.Machine.NamespaceUID })
}

// write replaces the entry, unless it is unchanged. One with nothing left to say is removed.
func (s slot) write(ctx context.Context, cluster Cluster, next Entry) (slot, error) {
	if reflect.DeepEqual(s.Entry, next) {
		return s, nil
	}
	lease := s.lease
	lease.Entries, lease.Created = nil, time.Time{}
	for n, e := range s.lease.Entries {
		switch {
		case n == s.index:
		case e.NamespaceUID == next.NamespaceUID && e.Discarded:
			// A namespace that is handed earlier state may have discarded a VM of its own before.
			for _, c := range e.Copies {
				next = next.withCopy(c)
			}
		default:
			lease.Entries = append(lease.Entries, e)
		}
	}
	kept := next.hasState() || len(next.Copies) > 0
	if kept {
		lease.Entries = slices.Insert(lease.Entries, min(s.index, len(lease.Entries)), next)
	}
	if len(lease.Entries) > maxEntries {
		return s, fmt.Errorf("%d earlier namespaces named %s have left state under the VM name %s; discard some with `torpor snapshot rm --force`", maxEntries, lease.Namespace, lease.Name)
	}
	lease, err := cluster.WriteLease(ctx, lease)
	return lease.find(func(e Entry) bool { return kept && e.NamespaceUID == next.NamespaceUID }), err
}
