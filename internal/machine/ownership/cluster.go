package ownership

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/machine/spec"
)

// ErrLeaseChanged means that someone else has written a Lease since it was read.
var ErrLeaseChanged = errors.New("another node has written the VM name's Lease meanwhile")

// Cluster is what the node needs of the API server. It says that something does not
// exist only if the API server itself has said so.
type Cluster interface {
	// ReadLease returns a Lease with no entries and no version if the name has none.
	ReadLease(ctx context.Context, namespace, name string) (Lease, error)
	// WriteLease stores a Lease if it is still at its version, and returns it with the new one.
	// Otherwise it returns ErrLeaseChanged. A Lease with no entries is deleted.
	WriteLease(ctx context.Context, lease Lease) (Lease, error)
	// ListLeases returns every Lease that matches, including all that were written before the call.
	ListLeases(ctx context.Context, filter LeaseFilter) ([]Lease, error)

	// Namespace returns the zero value if there is none of that name.
	Namespace(ctx context.Context, name string) (Namespace, error)
	// HandOver says which earlier state a cluster administrator has given to the namespace.
	HandOver(ctx context.Context, to Namespace) (HandOver, error)

	// PodExists reports whether the pod exists and is not being deleted.
	PodExists(ctx context.Context, pod spec.Pod) (bool, error)
	// OutOfService reports whether an administrator has tainted the Node as such. One that has been deleted is not.
	OutOfService(ctx context.Context, node string) (bool, error)
	// TopController goes by a controller's name, and by its UID if that is given. It returns that one's own controller
	// if it has one, such as the Deployment of a ReplicaSet. Otherwise it returns what it was given.
	TopController(ctx context.Context, namespace string, of spec.Controller) (spec.Controller, error)
	// ID differs once the cluster has been rebuilt.
	ID(ctx context.Context) (string, error)
	// LifetimeOver reports whether the controller is gone or going, or has a condition with the lifetime's reason.
	LifetimeOver(ctx context.Context, namespace string, lifetime spec.Lifetime) (bool, error)
	// SetDeleted reports whether the controller is a CocoonSet that is gone or going.
	// cocoon-operator discards the VMs of such a set by deleting their tags.
	SetDeleted(ctx context.Context, namespace, controller, uid string) (bool, error)
}

// LeaseFilter selects Leases. An empty field matches all.
type LeaseFilter struct {
	// Name is a VM name, in any namespace.
	Name string
	// Node is one that an entry names, as its holder's or as that of a copy.
	Node string
}

// Namespace is one lifetime of a Kubernetes namespace. Another of the same name has another UID.
type Namespace struct {
	Name, UID string
	Created   time.Time
}

// HandOver is an administrator's permission to continue the state of earlier namespaces of the same name.
type HandOver struct {
	Granted bool
	// From, unless empty, is the UID of the only earlier namespace that is meant.
	From string
	// Command is what an administrator runs to grant it.
	Command string
}

// Covers reports whether the state of the namespace with the given UID is handed over.
func (h HandOver) Covers(uid string) bool { return h.Granted && (h.From == "" || h.From == uid) }

// unknownNamespace stands for the UID of a namespace that was gone before anyone had recorded it.
const unknownNamespace = "unknown"

// OwnerOf returns the UID of the namespace that owns state which was stored with the given UID
// at the given time. State with no UID belongs to this namespace unless it is older.
func (n Namespace) OwnerOf(uid string, stored time.Time) string {
	switch {
	case uid != "":
		return uid
	case n.UID == "" || stored.Before(n.Created):
		return unknownNamespace
	default:
		return n.UID
	}
}
