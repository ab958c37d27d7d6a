package ownership

import (
	"context"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/base/units"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// LocalVMs is what a claim needs to know of the node's other VMs.
type LocalVMs interface {
	// Recover gives the worker the VM that has the entry's newest state, if that is elsewhere on this node.
	// It then returns lifecycle.ErrStartOver.
	Recover(Entry) error
	// DescribeMissing completes "the newest state of the VM", for a VM of this node that no worker has.
	DescribeMissing(id string) string
	// OtherNamespaceUses reports whether a VM of another namespace has the repository.
	OtherNamespaceUses(repository string) bool
	// Newest returns the newest of an entry's checkpoints, or else the snapshot under its tag.
	Newest(ctx context.Context, in spec.Intent, e Entry, tagged Tag) (Tag, error)
}

// Claim is a pod's bid for the state under its VM name.
type Claim struct {
	// Record is that of the VM which the pod is to have.
	Record state.Record

	owner *Owner
	local LocalVMs
	in    spec.Intent
	// namespace is the pod's namespace, controller its top-level controller, and lifetime the one that it asks for.
	namespace  Namespace
	controller spec.Controller
	lifetime   spec.Lifetime
	// slot is the entry as it was read, and entry is what it is to be before the pod takes it.
	slot  Slot
	entry Entry

	// earlier is the UID of an earlier namespace of the same name that has state under the VM name.
	earlier  string
	handOver HandOver
	// givenUp is true if the pod's annotation has it go on without the newest state.
	givenUp bool
	// lostNode, unless empty, has the newest state, and is out of service.
	lostNode string
	// overruledTag is set if the tag does not name the snapshot that the pod gets from the registry.
	overruledTag *Tag
}

// Resolve finds the VM for a pod: the newest state under its VM name, and a blank VM only if it
// is proven that there is none. Nothing is taken until the claim is committed.
func (o *Owner) Resolve(ctx context.Context, in spec.Intent, local LocalVMs) (*Claim, error) {
	c := &Claim{Record: state.NewRecord(in), owner: o, local: local, in: in}
	c.Record.Machine.Namespace = o.Name.Namespace
	for _, part := range []func(context.Context) error{c.readCluster, c.resolve, c.checkPermitted, c.checkLifetime} {
		if err := part(ctx); err != nil {
			return nil, err
		}
	}
	r := &c.Record
	r.Pod = in.Pod
	r.PullSecrets = in.Spec.PullSecrets
	r.Owner, r.Lifetime = in.Spec.Owner, in.Spec.Lifetime
	r.Network = in.Spec.Network
	r.Machine.Controller, r.Machine.Lifetime = c.controller.Name, c.lifetime
	r.Machine.NamespaceUID = c.namespace.UID
	// The rest was true only of the VM's last pod.
	r.Wait = lifecycle.Wait{}
	r.Sleep = state.Sleep{}
	r.Left = time.Time{}
	r.Restarts = 0
	r.Machine.ForgetRestarts()
	r.Displaced = false
	return c, nil
}

func (c *Claim) readCluster(ctx context.Context) (err error) {
	o := c.owner
	c.namespace, err = o.namespace(ctx)
	if err != nil {
		return clusterError(err)
	}
	if c.namespace.UID == "" || c.in.Spec.Created.Before(c.namespace.Created) {
		return clusterError(fmt.Errorf("the pod's namespace %s has been deleted", o.Name.Namespace))
	}
	c.controller, err = o.topController(ctx, c.in.Spec)
	if err == nil {
		c.lifetime, err = o.lifetimeWith(ctx, c.in.Spec.Lifetime, c.controller)
	}
	if err != nil {
		return err
	}

	var lease Lease
	if kept := o.Store.Record(); kept.Used() {
		// The VM that the node has kept under the name gets its entry first, if that is missing.
		var s Slot
		o.claimant = c.in.Pod.Name
		s, err = o.Sync(ctx, spec.Intent{Pod: kept.Pod, Want: lifecycle.Keep})
		lease, o.claimant = s.lease, ""
	} else {
		lease, err = o.readLease(ctx, state.Record{})
	}
	lease.WrittenFor = c.in.Pod.Name
	c.slot = lease.find(func(e Entry) bool { return e.NamespaceUID == c.namespace.UID })
	c.entry = c.slot.Entry
	return err
}

// checkPermitted says why the pod may not have the VM that was found for it. A name alone is no permission.
func (c *Claim) checkPermitted(ctx context.Context) error {
	machine, wanted := c.Record.Machine, c.in.Spec
	switch {
	case !c.Record.Used() && wanted.MustRestore && wanted.Loss != spec.DeclareLost:
		return c.nothingToRestore()
	case machine.Namespace != c.owner.Name.Namespace:
		return lifecycle.Because(lifecycle.NameInUse, fmt.Errorf("the VM name %s has saved state that belongs to another namespace; choose another name", wanted.Name))
	case !machine.HasImage(wanted.Image) && !c.mayPredateImage():
		return lifecycle.Because(lifecycle.NameInUse, fmt.Errorf(
			"the VM name %s has saved state made from the image %.256q; to lose nothing, give this pod that image with `kubectl set image`, %s",
			wanted.Name, machine.MainImage(), wayToNewImage(machine)))
	}
	if err := machine.CheckRunnable(wanted, "the VM "+wanted.Name); err != nil {
		return err
	}
	last := machine.Controller
	switch other, err := c.hasOtherLifetime(ctx); {
	case err != nil, wanted.MustRestore:
		return err
	case other && wanted.Loss != spec.RestoreOlder:
		last = c.entry.Lifetime.Name
	case last == "", last == c.controller.Name, last == wanted.Controller:
		return nil
	default:
		// The stored controller may be a ReplicaSet or a Job of the same top-level controller.
		if top, err := c.owner.Cluster.TopController(ctx, c.in.Pod.Namespace, spec.Controller{Name: last}); err != nil || top.Name == c.controller.Name {
			return clusterError(err)
		}
	}
	return lifecycle.Because(lifecycle.NameInUse, fmt.Errorf(
		"the VM name %s has saved state that belongs to %.320q; set restore-from-hibernate to take it over, or choose another name", wanted.Name, last))
}

func wayToNewImage(machine state.Machine) string {
	const otherName = "or else choose another VM name, which leaves that state as it is"
	if machine.FullOS() {
		return "and upgrade the system from within; " + otherName
	}
	return "and the new one once it runs, which replaces the container and keeps the VM's disk; " + otherName
}

func (c *Claim) nothingToRestore() error {
	where := "no registry is set"
	if c.earlier != "" {
		where = c.describeEarlierState()
	} else if remote := c.owner.Store.Remote; remote != nil {
		where = remote.Reference(c.Record.Repository()) + " does not exist"
	}
	return lifecycle.Because(lifecycle.StateLost, fmt.Errorf(
		"the pod must start from a snapshot, but this node has none and %s; put it back, or remove restore-from-hibernate to start blank", where))
}

// Mentions reports whether the name's entry knows the VM with the given ID.
func (c *Claim) Mentions(id string) bool { return c.entry.Mentions(id) }

// Commit writes the Lease, and calls store to write the record, in the order that is safe.
func (c *Claim) Commit(ctx context.Context, store func(state.Record) error) error {
	o, r := c.owner, c.Record
	// A blank VM is stored first. An entry that named a VM with no record would have the next pod wait for state that never was.
	if !r.Used() {
		if err := store(r); err != nil {
			return err
		}
	}
	o.status = Status{}
	// A blank VM takes a name that has no entry only when it boots.
	if c.entry.Exists() {
		taken, err := c.slot.write(ctx, o.Cluster, c.entry.heldBy(o.Node, r))
		if err != nil {
			return err
		}
		// State is inherited only once the Lease allows it.
		if r.Used() {
			if err := store(r); err != nil {
				return err
			}
		}
		o.status = Status{Standing: lifecycle.Holder, pod: r.Pod, snapshot: taken.Snapshot, digest: taken.Digest, exclusive: taken.Snapshot == ""}
	}
	c.report()
	if !r.Used() && r.Machine.Lifetime.Limited() {
		if _, err := isOver(ctx, o.Cluster, o.Name.Namespace, r.Machine.Lifetime); err != nil {
			o.WarnOfUnknownController(r.Pod, err)
		}
	}
	return nil
}

func (c *Claim) report() {
	o, r, pod := c.owner, c.Record, c.in.Pod
	if c.earlier != "" && !r.Used() {
		o.Events.Warning(pod, "EarlierNamespace", "the pod starts blank: %s", c.describeEarlierState())
	}
	if r.OtherRepository != "" && o.Store.Remote != nil {
		o.warnOfRepository(pod)
	}
	if c.givenUp {
		o.Events.Warning(pod, "StateGivenUp", "the pod goes on without the newest state of %s, as an annotation asks", o.subject())
	}
	if c.lostNode != "" {
		o.warnOfLostNode(pod, c.lostNode, r.Pushed)
	}
	if c.overruledTag != nil {
		o.warnOfOverruledTag(pod, *c.overruledTag)
	}
	if r.Used() && !o.Name.IsVolume() {
		o.Events.Normal(pod, "Inherited",
			"the pod continues the saved VM %s, with its %s, %s of memory and running processes; the pod's own command applies from its next start",
			o.Name.VM, units.CPUs(r.Machine.Size.CPUs), units.Bytes(r.Machine.Size.MemoryBytes))
	}
}
