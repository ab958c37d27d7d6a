package ownership

import (
	"context"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
)

// One of Torpor's own volumes has an Owner, as a VM does. This file has what differs.

// volumeNamespace never changes, since a volume outlasts the namespace of its claim.
var volumeNamespace = Namespace{Name: spec.VolumeNamespace, UID: "cluster"}

// LostCopyDigits is how much of a copy's ID a claim's annotation must name, to go on without that copy.
const LostCopyDigits = 8

func (o *Owner) namespace(ctx context.Context) (Namespace, error) {
	if o.Name.IsVolume() {
		return volumeNamespace, nil
	}
	return o.Cluster.Namespace(ctx, o.Name.Namespace)
}

// subject names what the owner is about, for a message.
func (o *Owner) subject() string {
	if o.Name.IsVolume() {
		return "the volume " + o.Name.Volume()
	}
	return "the VM " + o.Name.VM
}

// InUse is the error for a volume that another pod has.
func InUse(pod spec.Pod, node string) error {
	return lifecycle.Because(lifecycle.VolumeInUse, fmt.Errorf("the pod %.63s/%.253s on the node %.253s has it; a volume that one VM writes to is no other's", pod.Namespace, pod.Name, node))
}

// VolumeOutOfReach is the error for a volume whose newest state is neither here nor in the registry. Where completes
// "its newest state". Older is the time of the snapshot under the tag, if there is one.
func VolumeOutOfReach(where string, e Entry, older time.Time) error {
	id := fmt.Sprintf("%.*s", LostCopyDigits, e.Machine)
	choices := fmt.Sprintf("%s=%s to start empty", spec.DeclareLostAnnotation, id)
	if !older.IsZero() {
		choices = fmt.Sprintf("%s=%s to go back to %s, or %s", spec.RestoreOlderAnnotation, id, older.UTC().Format(time.RFC3339), choices)
	}
	return lifecycle.Because(lifecycle.StateElsewhere, fmt.Errorf("its newest state %s; the pod waits for that, unless the claim is annotated %s", where, choices))
}

// ReadVolume returns the entry of a volume's name. That is zero if there is none.
func ReadVolume(ctx context.Context, cluster Cluster, name spec.Name) (Slot, error) {
	lease, err := cluster.ReadLease(ctx, name.Namespace, name.VM)
	return lease.find(Entry.Exists), clusterError(err)
}

// Stamp says which saved VM a device's content belongs with. The zero value names none.
type Stamp struct {
	// Snapshot is the ID of that VM's snapshot. Digest, unless empty, is that of the whole device.
	Snapshot string `json:"snapshot"`
	Digest   string `json:"digest,omitempty"`
}

// DeviceLease keeps the VMs of different nodes from writing to one volume of other storage. Its entry's Machine is
// the ID of the VM that writes to the device, or of one on the node that reads it. It exists only while there is such a VM, or a Stamp.
type DeviceLease struct {
	Slot
	cluster Cluster
}

// ReadDevice reads the Lease of a volume. Pod is the one for which it may then be written.
func ReadDevice(ctx context.Context, cluster Cluster, volume string, device spec.Device, pod spec.Pod) (*DeviceLease, error) {
	slot, err := ReadVolume(ctx, cluster, spec.DeviceName(volume))
	slot.lease.WrittenFor, slot.lease.GoesWith = pod.Name, device.UID
	return &DeviceLease{slot, cluster}, err
}

// Stamp returns the entry's.
func (d *DeviceLease) Stamp() Stamp { return Stamp{d.Snapshot, d.Digest} }

// HeldBy reports whether the VM with the given ID is the holder.
func (d *DeviceLease) HeldBy(vm string) bool { return d.Held() && d.Machine == vm }

// Hold makes a VM the holder. It must clear the stamp before that VM writes.
func (d *DeviceLease) Hold(ctx context.Context, node, vm string, pod spec.Pod, stamp Stamp) (err error) {
	next := Entry{NamespaceUID: volumeNamespace.UID, Node: node, Machine: vm, Pod: pod, Snapshot: stamp.Snapshot, Digest: stamp.Digest}
	d.Slot, err = d.write(ctx, d.cluster, next)
	return err
}

// Release leaves the device without a holder.
func (d *DeviceLease) Release(ctx context.Context, stamp Stamp) (err error) {
	next := d.at(stamp.Snapshot, stamp.Digest)
	next.Released, next.Discarded = true, stamp == Stamp{}
	d.Slot, err = d.write(ctx, d.cluster, next)
	return err
}
