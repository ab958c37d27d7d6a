package ownership

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/snapshot"
)

// errNoTag stands for a tag that holds nothing of the VM in question.
var errNoTag = fmt.Errorf("%w of this VM", snapshot.ErrAbsent)

// Tag is what the registry has answered for one repository.
type Tag struct {
	snapshot.Stored
	Repository string
	// Machine is valid if Err is nil.
	Machine state.Machine
	Err     error
}

// LookUpTag asks for the snapshot under the repository's tag. A nil remote has none.
func LookUpTag(ctx context.Context, remote *snapshot.Remote, repository string) Tag {
	return lookUp(ctx, remote, repository, "")
}

// LookUpSnapshot is LookUpTag, for which any other snapshot than the one with the given ID counts as none.
func LookUpSnapshot(ctx context.Context, remote *snapshot.Remote, repository, id string) Tag {
	t := LookUpTag(ctx, remote, repository)
	if t.Readable() && t.ID != id {
		t.Err = fmt.Errorf("%s has %w", remote.Reference(repository), errNoTag)
	}
	return t
}

// lookUp goes by the digest instead of the tag, unless the digest is empty.
func lookUp(ctx context.Context, remote *snapshot.Remote, repository, digest string) Tag {
	t := Tag{Repository: repository, Err: snapshot.ErrAbsent}
	if remote == nil {
		return t
	}
	t.Stored, t.Err = remote.Lookup(ctx, repository, digest)
	if t.Err != nil {
		return t
	}
	t.Machine, t.Err = state.MachineOf(t.Snapshot)
	if t.Err != nil {
		t.Err = fmt.Errorf("%s: %w: %w", remote.Reference(repository), snapshot.ErrUnreadable, t.Err)
	}
	return t
}

// Readable reports whether the tag holds a snapshot that this node can read.
func (t Tag) Readable() bool { return t.Err == nil }

// Absent reports whether it is proven that the tag holds nothing.
func (t Tag) Absent() bool { return errors.Is(t.Err, snapshot.ErrAbsent) }

// Unanswered reports whether the lookup has proved nothing about the tag.
func (t Tag) Unanswered() bool {
	return t.Err != nil && !t.Absent() && !errors.Is(t.Err, snapshot.ErrUnreadable) && !errors.Is(t.Err, snapshot.ErrDamaged)
}

// Failure returns the error of a failed lookup, with its reason.
func (t Tag) Failure() error {
	if errors.Is(t.Err, snapshot.ErrUnreadable) {
		return state.Unusable(t.Err)
	}
	return lifecycle.Because(lifecycle.Registry, t.Err)
}

// Describe says what the tag names in place of a VM's newest snapshot.
func (t Tag) Describe() string {
	switch {
	case t.Absent():
		return "has disappeared"
	case t.Err != nil:
		return "names something that cannot be read"
	default:
		return fmt.Sprintf("names another snapshot, %s of %s", t.Digest, t.Created.UTC().Format(time.RFC3339))
	}
}

// entry returns what the Lease would say of the tag's snapshot.
func (t Tag) entry(namespaceUID, node string) Entry {
	return Entry{
		NamespaceUID: namespaceUID, Node: node, Machine: t.Writer, Released: true,
		Controller: t.Machine.Controller, Lifetime: t.Machine.Lifetime, MAC: t.Machine.MAC, Repository: t.Repository, Snapshot: t.ID, Digest: t.Digest,
	}
}

// SameNamespace reports whether a readable tag holds state of the VM's own namespace.
func (t Tag) SameNamespace(ctx context.Context, cluster Cluster, r state.Record) (bool, error) {
	switch {
	case t.Machine.Namespace != r.Namespace():
		return false, nil
	case t.Machine.MAC == r.Machine.MAC:
		return true, nil
	case t.Machine.NamespaceUID != "":
		return t.Machine.NamespaceUID == r.Machine.NamespaceUID, nil
	}
	namespace, err := cluster.Namespace(ctx, r.Pod.Namespace)
	return namespace.OwnerOf("", t.Machine.NamespaceSeen) == r.Machine.NamespaceUID, clusterError(err)
}

// Replacing returns the lineage with which a VM that has its name's newest state may replace
// the tag. That allows for any snapshot of the VM's own namespace, and for none of another.
func (t Tag) Replacing(ctx context.Context, cluster Cluster, r state.Record) (snapshot.Lineage, error) {
	if !t.Readable() {
		return r.Lineage(), nil
	}
	if same, err := t.SameNamespace(ctx, cluster, r); err != nil || !same {
		return r.Lineage(), err
	}
	return snapshot.Lineage{Writer: r.ID, Parent: t.ID}, nil
}
