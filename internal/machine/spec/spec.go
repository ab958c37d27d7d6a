// Package spec describes what a pod asks of its VM, without any Kubernetes types.
//
// A new pod field is added here, and filled in by the provider.
package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch/dhcp"
)

// Pod identifies one pod. Only its UID tells it from a replacement pod of the same name.
type Pod struct {
	UID       string `json:"uid"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Intent is everything that a pod asks for.
type Intent struct {
	Pod  Pod
	Want lifecycle.Want
	// Generation and Revision are echoed in the status that answers this intent. The first is cocoon-operator's, and
	// the second counts the edits of the pod's spec.
	Generation string
	Revision   int64
	Spec       VM
	// Checkpoints are those that are asked of the pod and have not been taken, the oldest first.
	Checkpoints []CheckpointRequest
}

// CheckpointRequest names a checkpoint in the pod's namespace.
type CheckpointRequest struct {
	Name, UID string
	// ForFork is true if a fork is to start from it.
	ForFork bool
}

// Rollback asks for a return to a checkpoint. Request differs each time that is to happen.
type Rollback struct{ Request, Checkpoint string }

// VM describes the VM that a pod wants.
type VM struct {
	// Name is the name under which the VM's state is kept.
	Name string
	// Created is the pod's creation time, by the cluster's clock.
	Created time.Time
	// Refusal says why no VM can be made for this pod. It does not affect a VM that has run.
	Refusal string
	// MustRestore forbids starting blank.
	MustRestore bool
	// NoDeadline exempts the pod from the address deadline.
	NoDeadline bool

	// Owner is the UID of the pod's controller, if it has one, and Controller is that controller's Kind/name.
	Owner, Controller string
	// Lifetime names that same controller, if the VM's state is to end with the top-level one.
	Lifetime Lifetime
	Loss     Loss
	// Archive has the VM pushed under the tag latest when its pod is deleted.
	Archive bool
	// Network is empty for the default network.
	Network string
	Windows bool

	// From is what a new VM is a copy of. If it is zero, the VM is made from Image, which is the main container's.
	From  Source
	Image string
	// Others are the pod's containers but the main one, in the order in which they start.
	Others []Container
	// ImageVolumes are the images that the pod mounts as volumes.
	ImageVolumes []Image
	// PullSecrets name Secrets in the pod's namespace, for images and snapshots.
	PullSecrets []string
	Size        Size
	// Asked is what the pod itself says of its size. NoResize says why no VM on this node can be changed to that.
	Asked    Asked
	NoResize string
	// Claims are in the order of their serial numbers.
	Claims []Claim
	// KernelBytes is the memory that a container guest gets beside Size, so that its containers can use all of their limits.
	KernelBytes int64
	// Backends are the hypervisors that may run the VM. A boot takes the first.
	Backends []string
	// AskedBackend is the hypervisor that the pod names, if any.
	AskedBackend string
	// A limit of zero means no limit.
	MilliCPURequest, MilliCPULimit int64
	// LowestMilliCPULimit is the lowest among the pod's limit and those of its containers and sidecars.
	LowestMilliCPULimit int64

	Pull image.Pull
	// Boot is found from the image if it is empty.
	Boot       image.Boot
	HasCommand bool
	// Secrets names the Secrets and tokens that the guest is given, as in "the Secret db".
	Secrets []string
	// NeedsAgent names the pod's fields that cannot be applied to a full-OS guest.
	NeedsAgent []string
	// Advice is what a full-OS guest is told by DHCP.
	Advice dhcp.Advice

	// Restart says whether a VM that has ended by itself boots again. RunOnce names the ordinary containers
	// whose own policy keeps them from starting again even then.
	Restart guest.RestartPolicy
	RunOnce []string
	// Probes are those of the main container.
	Probes probe.Set
	// Deadline is when the pod's activeDeadlineSeconds end. It is zero if there are none.
	Deadline time.Time
	// Grace is how long the guest of a deleted pod gets to end by itself.
	Grace time.Duration
	// SleepAfter is how long the guest must be idle to be put to sleep. Zero means never.
	SleepAfter time.Duration
	// WakeSchedule has the times at which a sleeping guest is woken.
	WakeSchedule Schedule

	// CheckpointEvery is zero unless checkpoints are taken on a schedule. KeepCheckpoints is how many of those stay.
	CheckpointEvery time.Duration
	KeepCheckpoints int
	Rollback        Rollback
	// Reboot differs each time that the VM is to boot from its disks. It is empty if that is not asked for.
	Reboot string
	// Discard, unless empty, has the pod run no VM, and give up the saved state with this ID.
	Discard string
}

// PastDeadline reports whether the pod has been active for longer than it allows.
func (v VM) PastDeadline() bool { return !v.Deadline.IsZero() && !time.Now().Before(v.Deadline) }

// SeveralContainers reports whether the pod was created with more than its main container.
func (v VM) SeveralContainers() bool {
	return slices.ContainsFunc(v.Others, func(c Container) bool { return c.Role != guest.Ephemeral })
}

// SizeFor returns the size of a VM that is made from the given image.
func (v VM) SizeFor(from image.Config) Size {
	size := v.Size
	if !from.FullOS() {
		size.MemoryBytes += v.KernelBytes
	}
	return size
}

// CheckImage says why the pod cannot run in a VM that was made from the given image.
func (v VM) CheckImage(from image.Config) error {
	if v.Windows && from.Boot != image.Firmware {
		return errors.New("it is not a disk image, which Windows needs")
	}
	if from.FullOS() && len(v.NeedsAgent) > 0 {
		return fmt.Errorf("it boots as a full-OS guest, to which the node cannot apply %s", strings.Join(v.NeedsAgent, ", "))
	}
	return nil
}

// Loss is what a pod does when the newest state of its VM is out of reach.
type Loss int

const (
	// AwaitState has the pod wait for that state.
	AwaitState Loss = iota
	// RestoreOlder has the pod start from the snapshot that the tag names.
	RestoreOlder
	// DeclareLost has the pod start blank.
	DeclareLost
)

// These annotations choose a Loss. The message of a waiting pod names them.
const (
	RestoreOlderAnnotation = "torpor.vm/restore-older-snapshot"
	DeclareLostAnnotation  = "torpor.vm/declare-state-lost"
)

// Source is what a fork or clone starts from. At most one of its names is set.
type Source struct {
	// Parent is a VM of the pod's namespace, and Checkpoint is one of that namespace's checkpoints.
	// Template is a snapshot in the registry, and Dir is a snapshot in a directory of the node.
	Parent, Checkpoint, Template, Dir string
	// Refetch has the node fetch a template again, even if it has a copy.
	Refetch bool
	// MostMemory is the most that a VM may have under the pod's memory limit, if it has one. A copy has the size of its source.
	MostMemory int64
}

// Name returns whichever of the source's names is set.
func (s Source) Name() string { return cmp.Or(s.Parent, s.Checkpoint, s.Template, s.Dir) }

// The limits of a Size.
const (
	MaxCPUs = 255
	// MinMemory is what the kernel needs to unpack itself and the initramfs.
	MinMemory = 128 << 20
	MaxMemory = 4 << 40
	MinDisk   = 64 << 20
	MaxDisk   = 8 << 40
)

// Asked is what a pod says of its size, without the node's defaults. A VM follows changes of this, so that it keeps
// its size when it moves to a node with other defaults, or is a copy of another. Its JSON is a stored format.
type Asked struct {
	// Size is zero in each part that the pod leaves open.
	Size
	// RestartCPU and RestartMemory describe the amounts whose resizePolicy is RestartContainer, if any.
	RestartCPU    string `json:"restartCpu,omitempty"`
	RestartMemory string `json:"restartMemory,omitempty"`
}

// Size is that of a VM. Its CPUs and memory change only at a boot, and its disk only grows.
type Size struct {
	CPUs        int   `json:"cpus"`
	MemoryBytes int64 `json:"memoryBytes"`
	DiskBytes   int64 `json:"diskBytes"`
	HugePages   bool  `json:"hugePages,omitempty"`
}
