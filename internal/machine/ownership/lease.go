package ownership

import (
	"cmp"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

const (
	// maxEntries is how many namespaces of one name may have left state under one VM name.
	maxEntries = 100
	// maxCopies is how many former holders an entry lists. The oldest are forgotten.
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
	// WrittenFor is the name of the pod for which a node writes the Lease, if any. Without a pod of its own, a node may
	// change only its own entries and copies. It is empty in a Lease that has just been read.
	WrittenFor string
	// GoesWith, unless empty, is the UID of the PersistentVolume whose deletion is to remove the Lease. It is only written.
	GoesWith string
}

// Entry says where the newest state of one namespace's VM is. Its JSON is a stored format.
type Entry struct {
	NamespaceUID string `json:"namespaceUid"`
	// HandedFrom is the UID of the earlier namespace whose state an administrator has handed over.
	HandedFrom string `json:"handedFrom,omitempty"`

	// Node and Machine name the holder, which alone may run the guest. Machine is the ID of its record.
	Node    string `json:"node"`
	Machine string `json:"machine"`
	// Released is true once the holder has left its node. Without a Snapshot, the state is then lost.
	Released bool `json:"released,omitempty"`
	// Discarded is true if the state was given up on purpose. Such an entry lasts until no Copies are left.
	Discarded bool `json:"discarded,omitempty"`

	// Pod is the last that claimed the name. Owner is the UID of that pod's controller,
	// and Controller the kind and name of its top-level one.
	Pod        spec.Pod `json:"pod"`
	Owner      string   `json:"owner,omitempty"`
	Controller string   `json:"controller,omitempty"`
	// Lifetime is that of the VM's machine.
	Lifetime spec.Lifetime `json:"lifetime,omitzero"`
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
	// Pulling is the ID of a snapshot that the holder runs past and does not have all of yet. Its copies are kept meanwhile.
	Pulling string `json:"pulling,omitempty"`
	// Recheck is true if a node could not get either of those snapshots. It asks the nodes that have a copy to push it again.
	Recheck bool `json:"recheck,omitempty"`

	// Copies are former holders that are still on their nodes.
	Copies []NodeCopy `json:"copies,omitempty"`
}

// NodeCopy is a node's copy of a VM that no longer holds its name.
type NodeCopy struct {
	Node    string `json:"node"`
	Machine string `json:"machine"`
	// Snapshot is the one that the name went on from. It is empty if a pod went on without this machine's state.
	Snapshot string `json:"snapshot,omitempty"`
	// Discarded is true if the VM that went on from it has been discarded.
	Discarded bool `json:"discarded,omitempty"`
}

// Exists is false for the zero Entry.
func (e Entry) Exists() bool { return e.NamespaceUID != "" }

func (e Entry) hasState() bool { return e.Exists() && !e.Discarded }

// Held reports whether a node has the VM, and alone may run it.
func (e Entry) Held() bool { return e.hasState() && !e.Released }

// reserves reports whether the repository is that of the entry's state.
func (e Entry) reserves(repository string) bool { return e.hasState() && e.Repository == repository }

func (e Entry) copyOf(machine string) (NodeCopy, bool) {
	if n := slices.IndexFunc(e.Copies, func(c NodeCopy) bool { return c.Machine == machine }); n >= 0 {
		return e.Copies[n], true
	}
	return NodeCopy{}, false
}

// hasOverruled reports whether a pod has gone on without the state of the machine with the given ID.
func (e Entry) hasOverruled(machine string) bool {
	c, listed := e.copyOf(machine)
	return listed && c.Snapshot == "" && !c.Discarded
}

// Mentions reports whether the machine with the given ID is the holder or a copy.
func (e Entry) Mentions(machine string) bool {
	_, listed := e.copyOf(machine)
	return listed || e.Machine == machine
}

// NodesWithNewest returns the nodes that have the newest state. The holder's comes last.
func (e Entry) NodesWithNewest() (nodes []string) {
	for _, c := range slices.Backward(e.Copies) {
		if !c.Discarded && c.Snapshot != "" && c.Snapshot == e.Snapshot {
			nodes = append(nodes, c.Node)
		}
	}
	if e.Held() {
		nodes = append(nodes, e.Node)
	}
	return nodes
}

// NodeWithNewest returns one of those other than the given one, if there is one.
func (e Entry) NodeWithNewest(except string) string {
	return cmp.Or(slices.DeleteFunc(e.NodesWithNewest(), func(node string) bool { return node == except })...)
}

// StandingOf judges a VM that has state by this entry.
func (e Entry) StandingOf(r state.Record) lifecycle.Standing {
	listed, isListed := e.copyOf(r.ID)
	return lifecycle.StandingOf(lifecycle.LeaseFacts{
		Recorded:        e.Exists(),
		Discarded:       e.Discarded,
		Holds:           e.Held() && e.Machine == r.ID,
		Listed:          isListed,
		ListedDiscarded: listed.Discarded,
		IsNewest:        r.Hibernated() && r.Snapshot.ID == e.Snapshot,
		WasContinued:    r.Hibernated() && isListed && listed.Snapshot == r.Snapshot.ID,
		Descends:        e.Snapshot != "" && e.Snapshot == r.Parent,
		PushedSameVM:    r.Hibernated() && r.Snapshot.Reference != "" && (e.MAC == "" || e.MAC == r.Machine.MAC),
	})
}

// HasNewestOn reports whether the entry knows the VM, and says that it has the newest state.
func (e Entry) HasNewestOn(r state.Record) bool {
	return e.Mentions(r.ID) && e.StandingOf(r).HasNewest()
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

// vacated returns the entry with no holder. The former holder is listed among the copies.
func (e Entry) vacated() Entry {
	if e.Held() {
		e = e.withCopy(NodeCopy{Node: e.Node, Machine: e.Machine, Snapshot: e.Snapshot})
	}
	e.Released = true
	return e
}

// heldBy returns the entry with the given VM as its holder.
func (e Entry) heldBy(node string, r state.Record) Entry {
	if e.Machine != r.ID {
		e.Saves, e.Pulling = 0, ""
	}
	e = e.vacated().without(r.ID)
	e.NamespaceUID = r.Machine.NamespaceUID
	e.Node, e.Machine, e.MAC = node, r.ID, r.Machine.MAC
	e.Pod, e.Owner, e.Controller, e.Lifetime = r.Pod, r.Owner, r.Machine.Controller, r.Machine.Lifetime
	e.Released, e.Discarded = false, false
	return e
}

// at returns the entry with the given snapshot as the newest state. Empty arguments mean that only the holder has it.
func (e Entry) at(snapshot, digest string) Entry {
	if e.Snapshot != snapshot || e.Digest != digest {
		e.Snapshot, e.Digest, e.Recheck = snapshot, digest, false
	}
	return e
}

// overruled returns the entry once a pod has gone on without the newest state, from the given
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

// discard returns the entry once the state is given up on purpose. That covers the copies that
// the VM went on from, and not those that a pod went on without.
func (e Entry) discard() Entry {
	if e.Held() {
		e = e.withCopy(NodeCopy{Node: e.Node, Machine: e.Machine, Discarded: true})
	}
	e.Copies = slices.Clone(e.Copies)
	for n, c := range e.Copies {
		e.Copies[n].Discarded = c.Discarded || c.Snapshot != ""
	}
	e.Released, e.Discarded = true, true
	return e.at("", "")
}
