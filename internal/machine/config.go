package machine

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

// Config is what a Manager works with.
type Config struct {
	// Dir holds the VMs and Torpor's own volumes, and belongs to one manager at a time.
	Dir string
	// DeviceDir holds the records of the volumes that other storage than Torpor's provides.
	DeviceDir string
	// Node is this node's name in Leases.
	Node        string
	Cluster     ownership.Cluster
	Checkpoints checkpoint.Catalog
	Orphans     OrphanPolicy

	// Driver returns the driver of the named hypervisor. For an unknown name it returns some driver.
	Driver func(hypervisor string) vm.Driver
	// Hypervisors lists the hypervisors that run for the VMs in a directory, as gc.HostHypervisors does. It may be nil.
	Hypervisors func(dir string) ([]gc.Hypervisor, error)
	Cgroups     cgroup.Tree
	// FreeMemory returns how much memory the host can give to further guests. It may be nil.
	FreeMemory func() (int64, error)
	// SpareMemory returns how much more may be taken before the host is almost out of memory. It is negative from then on, and may be nil.
	SpareMemory func() (int64, error)

	Images Images
	// ImageDisk returns the path of the node's disk for the image with a digest, at a size, or "". It may be nil.
	ImageDisk func(digest string, size int64) string
	Boot      bootfiles.Files
	// Firmware has the path of the UEFI firmware of each hypervisor that has one.
	Firmware map[string]string
	// Templates is on the same file system as Dir.
	Templates *templates.Cache
	// CloneDirs are the directories below which pods may name a template.
	CloneDirs []string

	Network Network
	// Taps is nil if no VM can sleep.
	Taps network.Taps
	// IdleMilliCPU is the share of a CPU that an idle guest may use.
	IdleMilliCPU int64
	// AddressWarning is how long a guest may take to confirm its address before its pod is warned.
	// After AddressDeadline, unless that is zero, the pod is marked failed.
	AddressWarning, AddressDeadline time.Duration

	// Remote is nil if hibernation is local to the node.
	Remote *snapshot.Remote
	// CheckLazy says why the host cannot run a guest whose snapshot is still being pulled. If it is nil, no pull is lazy.
	CheckLazy func() error
	// PullSecret returns the keychain of a Secret, without calling the API server yet.
	PullSecret func(namespace, name string) authn.Keychain
	// Budget is how many bytes saved VMs may take before spare copies are dropped.
	Budget int64
	// Reserve has a file take up space, as sparse.Reserve does.
	Reserve func(path string, bytes int64) error
	// ReviewEvery is how often a stopped VM is checked against its Lease and its tag. Zero means never.
	ReviewEvery time.Duration
	// KeepUnclaimed is how long a spare copy stays without a pod. Zero means for ever.
	KeepUnclaimed time.Duration

	Metrics *metrics.Metrics
	Log     *slog.Logger
	Hooks   state.Hooks
}

// Network gives VMs a tap and an address. Every call may be repeated.
type Network interface {
	// Reserve returns no valid address while a NIC with ExternalDHCP has no lease.
	Reserve(nic network.NIC, prefer netip.Addr) (netip.Addr, error)
	// ExternalDHCP reports whether another DHCP server than the node's leases the NIC's address.
	ExternalDHCP(network.NIC) bool
	// MTU is zero if the node does not decide it.
	MTU(network.NIC) int
	Advise(network.NIC, dhcp.Advice) error
	Release(id string) error
	// Retain frees the addresses of all VMs that do not exist.
	Retain(exists func(id string) bool) error
	Plug(nic network.NIC, address netip.Addr) (tap string, err error)
	Unplug(id string) error
	Check(network.NIC) network.TapCondition
	Traffic(id string) (received, sent uint64, err error)
	Watch(ctx context.Context, nic network.NIC, report func(netwatch.Evidence))
}

// Images makes root disks, and archives of the roots of further containers.
type Images interface {
	Make(context.Context, image.Request) (image.Config, error)
	MakeEmpty(ctx context.Context, disk string, size int64) error
	Export(ctx context.Context, r image.Request, send func(image.Archive) error) error
}

// Observer hears of changes, from several goroutines at once. Its methods must not block or call the manager.
type Observer interface {
	// Changed says that the pod's status may differ from the last that was read.
	Changed(spec.Pod)
	Event(spec.Pod, events.Event)
	// Ended gives the last status of a pod whose containers ended when they were asked to.
	Ended(spec.Pod, Status)
	// Removed says that a VM has left the node.
	Removed(spec.Name)
}

// OrphanPolicy says what becomes of a VM that is not hibernated, and has no pod when the daemon starts.
type OrphanPolicy string

const (
	// AlertOrphans hibernates the VM, keeps it for a replacement pod, and logs a warning.
	AlertOrphans OrphanPolicy = "alert"
	// KeepOrphans does the same without the warning.
	KeepOrphans OrphanPolicy = "keep"
	// DestroyOrphans deletes the VM.
	DestroyOrphans OrphanPolicy = "destroy"
)
