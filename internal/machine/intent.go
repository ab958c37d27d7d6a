package machine

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/netwatch/dhcp"
)

// The sizes that a VM may have.
const (
	MaxCPUs = 255
	// MinMemory is what the kernel needs to unpack itself and the initramfs.
	MinMemory = 128 << 20
	MaxMemory = 4 << 40
	MinDisk   = 64 << 20
	MaxDisk   = 8 << 40
)

// Pod identifies one pod. Only its UID tells it from a namesake.
type Pod struct {
	UID       string `json:"uid"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// Intent is everything that a pod asks for.
type Intent struct {
	Pod  Pod
	Want lifecycle.Want
	// Generation is echoed in the status that answers this intent.
	Generation string
	Spec       Spec
}

// Spec describes the machine that a pod wants.
type Spec struct {
	// Name is the VM's name, under which its state is kept.
	Name string
	// Created is the pod's creation time, by the cluster's clock.
	Created time.Time
	// Refusal is why no machine can be made for this pod. One that has run is not affected.
	Refusal string
	// MustRestore forbids a blank machine.
	MustRestore bool
	// NoDeadline exempts the pod from the address deadline.
	NoDeadline bool

	// Owner is the UID of the pod's controller, if it has one, and Controller its kind and name.
	Owner, Controller string
	Loss              Loss
	// Archive has the VM pushed under the tag latest when its pod is deleted.
	Archive bool
	// Network is the default if it is empty.
	Network string
	Windows bool

	// From is what a blank machine is a copy of. Without it, one is made from Image.
	From  Source
	Image string
	// PullSecrets name Secrets in the pod's namespace, for images and snapshots.
	PullSecrets []string
	Size        Size
	// Backends are the hypervisors that may run it. A boot takes the first.
	Backends []string
	// AskedBackend is the one that the pod names, if any.
	AskedBackend string
	// A zero limit is none.
	MilliCPURequest, MilliCPULimit int64

	Pull image.Pull
	// Boot is found from the image if it is empty.
	Boot       image.Boot
	HasCommand bool
	// NeedsAgent names what the pod asks for that a system of its own cannot be given.
	NeedsAgent []string
	// Advice is what such a system is told by DHCP.
	Advice dhcp.Advice

	Restart guest.RestartPolicy
	Probes  probe.Set
	// Grace is how long the guest of a deleted pod gets to end by itself.
	Grace time.Duration
	// SleepAfter, unless zero, is for how long its guest must be idle to be put to sleep.
	SleepAfter time.Duration
}

// Loss is a pod's word on state that is out of reach.
type Loss int

const (
	// AwaitState has the pod wait for it.
	AwaitState Loss = iota
	// RestoreOlder has it start from the snapshot that the tag names.
	RestoreOlder
	// DeclareLost has it start blank.
	DeclareLost
)

// The annotations that a pod which waits is told of.
const (
	RestoreOlderAnnotation = "torpor.vm/restore-older-snapshot"
	DeclareLostAnnotation  = "torpor.vm/declare-state-lost"
)

// Source has at most one of its names set.
type Source struct {
	// Parent is a VM of the pod's namespace on this node, Template a snapshot in the
	// registry, and Dir one in a directory of the node.
	Parent, Template, Dir string
	// Refetch distrusts the node's copy of a template.
	Refetch bool
	// MostMemory is the pod's limit, if it has one. A copy has the size of its source.
	MostMemory int64
}

func (s Source) name() string { return cmp.Or(s.Parent, s.Template, s.Dir) }

// suits says why the pod cannot run in a machine made from an image.
func (s Spec) suits(from image.Config) error {
	if s.Windows && from.Boot != image.Firmware {
		return errors.New("it is not a disk image, which Windows needs")
	}
	if from.System() && len(s.NeedsAgent) > 0 {
		return fmt.Errorf("it boots as a whole system, to which the node cannot apply %s", strings.Join(s.NeedsAgent, ", "))
	}
	return nil
}

// Size is fixed when a machine is made.
type Size struct {
	CPUs        int   `json:"cpus"`
	MemoryBytes int64 `json:"memoryBytes"`
	DiskBytes   int64 `json:"diskBytes"`
	HugePages   bool  `json:"hugePages,omitempty"`
}
