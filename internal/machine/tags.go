package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// errNoTag stands for a tag that holds nothing for the VM in question.
var errNoTag = fmt.Errorf("%w of this VM", snapshot.ErrAbsent)

// tag is what the registry has answered for one repository.
type tag struct {
	snapshot.Stored
	repository string
	// machine is valid if err is nil.
	machine identity
	err     error
}

func (w *worker) lookUpTag(ctx context.Context, in Intent, repository string) tag {
	return w.lookUp(ctx, in, repository, "")
}

// lookUp goes by the digest instead of the tag, unless that is empty.
func (w *worker) lookUp(ctx context.Context, in Intent, repository, digest string) tag {
	t := tag{repository: repository, err: snapshot.ErrAbsent}
	if w.Remote == nil {
		return t
	}
	if t.Stored, t.err = w.remote(in, nil).Lookup(ctx, repository, digest); t.err != nil {
		return t
	}
	if t.machine, t.err = identityOf(t.Snapshot); t.err != nil {
		t.err = fmt.Errorf("%s: %w: %w", w.Remote.Reference(repository), snapshot.ErrUnreadable, t.err)
	}
	return t
}

func (t tag) readable() bool { return t.err == nil }

func (t tag) absent() bool { return errors.Is(t.err, snapshot.ErrAbsent) }

// unanswered reports whether the lookup has proved nothing about the tag.
func (t tag) unanswered() bool {
	return t.err != nil && !t.absent() && !errors.Is(t.err, snapshot.ErrUnreadable) && !errors.Is(t.err, snapshot.ErrDamaged)
}

// failure gives a failed lookup its reason.
func (t tag) failure() error {
	if errors.Is(t.err, snapshot.ErrUnreadable) {
		return unusable(t.err)
	}
	return because(lifecycle.Registry, t.err)
}

// entry is what the Lease would say of the tag's snapshot.
func (t tag) entry(namespaceUID, node string) Entry {
	return Entry{
		NamespaceUID: namespaceUID, Node: node, Machine: t.Writer, Released: true,
		Controller: t.machine.Controller, MAC: t.machine.MAC, Repository: t.repository, Snapshot: t.ID, Digest: t.Digest,
	}
}

// describe says what a tag names in place of a VM's newest snapshot.
func (t tag) describe() string {
	switch {
	case t.absent():
		return "has disappeared"
	case t.err != nil:
		return "names something that cannot be read"
	default:
		return fmt.Sprintf("names another snapshot, %s of %s", t.Digest, t.Created.UTC().Format(time.RFC3339))
	}
}

// inSameNamespace reports whether a tag that could be read holds state of the machine's own namespace.
func (w *worker) inSameNamespace(ctx context.Context, r record, t tag) (bool, error) {
	switch {
	case t.machine.Namespace != w.namespace:
		return false, nil
	case t.machine.MAC == r.Machine.MAC:
		return true, nil
	case t.machine.NamespaceUID != "":
		return t.machine.NamespaceUID == r.Machine.NamespaceUID, nil
	}
	namespace, err := w.Cluster.Namespace(ctx, w.namespace)
	return namespace.ownerOf("", t.machine.NamespaceSeen) == r.Machine.NamespaceUID, because(lifecycle.Cluster, err)
}

// replacing returns the lineage that lets a machine with its name's newest state replace
// the tag, if that holds anything of its own namespace.
func (w *worker) replacing(ctx context.Context, r record, t tag) (snapshot.Lineage, error) {
	if !t.readable() {
		return r.lineage(), nil
	}
	if ours, err := w.inSameNamespace(ctx, r, t); err != nil || !ours {
		return r.lineage(), err
	}
	return snapshot.Lineage{Writer: r.ID, Parent: t.ID}, nil
}

// removeTag is for the holder of a name whose state is discarded.
func (w *worker) removeTag(ctx context.Context, in Intent, r record) error {
	t := w.lookUpTag(ctx, in, r.repository())
	if t.absent() {
		return nil
	} else if t.unanswered() {
		return t.err
	}
	lineage, err := w.replacing(ctx, r, t)
	if err != nil {
		return err
	}
	return w.remote(in, nil).Retire(ctx, r.repository(), lineage)
}

// removeLateTag undoes a push that was under way while the name's state was discarded.
// The tag would pass for saved state once the entry is gone.
func (w *worker) removeLateTag(ctx context.Context, in Intent, e Entry) error {
	r := w.record
	if !e.Discarded || r.Snapshot.ID == "" || w.Remote == nil {
		return nil
	}
	return because(lifecycle.Registry, w.remote(in, nil).Retire(ctx, r.repository(), snapshot.Lineage{Parent: r.Snapshot.ID}))
}

// warnOfOverruledTag tells the pod of a woken guest if someone had pointed the tag at
// another snapshot, which a wake from the node's copy never looks at.
func (w *worker) warnOfOverruledTag(ctx context.Context, in Intent, r record) {
	digest, err := w.remote(in, nil).TagDigest(ctx, r.repository())
	if err != nil || digest == r.Snapshot.Digest {
		return
	}
	if t := w.lookUpTag(ctx, in, r.repository()); t.err == nil && t.ID != r.Snapshot.ID {
		w.tellOfOverruledTag(in.Pod, t)
	}
}

func (w *worker) tellOfOverruledTag(pod Pod, t tag) {
	w.tell(pod, true, "TagOverruled", "%s %s; the VM goes on from its newest state, which the cluster remembers", w.Remote.Reference(t.repository), t.describe())
}

// helpUntag is for a guest that has resumed for cocoon-operator, which then deletes
// the tag and waits until that has worked.
func (w *worker) helpUntag(ctx context.Context, in Intent, r record) {
	remote := w.remote(in, nil)
	if does, err := remote.DeletesByTag(ctx, r.repository()); does || err != nil {
		return
	}
	w.tell(in.Pod, true, "RegistryKeepsTags",
		"the registry does not delete by tag, which cocoon-operator needs; the node removes the tag, which lets a migration finish, but a released set stays Waking")
	_ = remote.Retire(ctx, r.repository(), r.lineage()) // The warning stands either way.
}
