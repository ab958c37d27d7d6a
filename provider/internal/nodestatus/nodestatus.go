// Package nodestatus registers the Node, renews its Lease and reports its capacity and conditions.
//
// It outlasts any outage of the API server, and creates the Node again if someone deletes it.
package nodestatus

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/vm/cloudhypervisor"
)

const (
	// versionCheck is how often the node asks for the API server's release.
	versionCheck = 10 * time.Minute
	// statusInterval is how often the status is written, and so how long the node may stay NotReady after an
	// outage.
	statusInterval = 10 * time.Second
)

// Node describes the host to the cluster.
type Node struct {
	Name, Pool string
	// CPUClass and ProviderID are optional.
	CPUClass, ProviderID string
	// Host is an optional ID that tells this host from another with the same node name.
	Host     string
	Address  netip.Addr
	Capacity corev1.ResourceList
	// ReservePercent is the share of CPU, memory and storage that is not offered to pods.
	ReservePercent int
	// HugePageBytes is the part of the memory capacity that is set aside as huge
	// pages. It is not offered as ordinary memory too.
	HugePageBytes int64
	// Room is optional, and measures the host's free memory and disk for the pressure conditions.
	Room func() (hoststat.Room, error)
}

// Config is what a Reporter needs.
type Config struct {
	// Editor sets the role label, which Client may not.
	Client, Editor kubernetes.Interface
	Node           Node
	Backends       hypervisor.Set
	// KubeletPort is zero if the kubelet API is not served.
	KubeletPort int
	// Subnet is invalid if the node has no bridge of its own. SubnetProblem, unless nil, says why it may not be handed out.
	Subnet        netip.Prefix
	SubnetProblem func() error
	// VolumesInUse, unless nil, returns the volumes that the cluster must not detach.
	VolumesInUse func() []corev1.UniqueVolumeName
	Log          *slog.Logger
}

// Reporter maintains one Node.
type Reporter struct {
	Config
	pressure *pressure
	// release is the API server's. It is nil until that has answered.
	release atomic.Pointer[version.Version]
}

// New returns a Reporter that does nothing until it is run.
func New(c Config) *Reporter { return &Reporter{Config: c, pressure: newPressure()} }

// Changed has the Node's status written again.
func (r *Reporter) Changed() { wait.Signal(r.pressure.changed).Notify() }

// networkCondition also overrules a cloud that waits for a route to the Node, which it cannot make and guests do not need.
func (r *Reporter) networkCondition(since metav1.Time) corev1.NodeCondition {
	c := corev1.NodeCondition{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "TorporNetworkReady", Message: "the node gives its guests addresses", LastTransitionTime: since}
	if r.SubnetProblem != nil {
		if problem := r.SubnetProblem(); problem != nil {
			c.Status, c.Reason, c.Message = corev1.ConditionTrue, "SubnetInUse", lifecycle.Clean(problem.Error())
		}
	}
	return c
}

// Run keeps the Node registered and its status current until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if r.Node.Room != nil {
		// Measuring before the first report keeps a restart from clearing a condition that still holds.
		r.pressure.update(r.Node.Room)
		tasks.Go(func() { r.pressure.watch(ctx, r.Node.Room) })
	}
	r.readRelease(ctx)
	tasks.Go(func() {
		for wait.For(ctx, versionCheck); ctx.Err() == nil; wait.For(ctx, versionCheck) {
			r.readRelease(ctx)
		}
	})
	r.keepRegistered(ctx)
}

func (r *Reporter) nodeObject(readySince metav1.Time) *corev1.Node {
	n, backends := r.Node, r.Backends
	platform := backends.Driver(backends.Default).Platform()
	annotations := map[string]string{keys.AcceleratorAnnotation: lifecycle.Clean(backends.Reason), keys.AttachAnnotation: "true"}
	if problem := backends.Problem(cloudhypervisor.Name); problem != nil {
		annotations[keys.BackendReasonAnnotation] = lifecycle.Clean(problem.Error())
	}
	if n.Host != "" {
		annotations[keys.HostAnnotation] = n.Host
	}
	if r.Subnet.IsValid() {
		annotations[keys.SubnetAnnotation] = r.Subnet.String()
	}
	labels := map[string]string{
		// The Node is no instance of any cloud.
		corev1.LabelNodeExcludeBalancers: "true",
		keys.UnmanagedLabel:              "false",

		corev1.LabelHostname:   n.Name,
		corev1.LabelOSStable:   "linux",
		corev1.LabelArchStable: runtime.GOARCH,
		"type":                 "virtual-kubelet",
		keys.NodeLabel:         "true",
		keys.NodeRoleLabel:     "",
		keys.PoolLabel:         n.Pool,
		keys.AcceleratorLabel:  platform.Accelerator,
		keys.Backend:           platform.Hypervisor,
	}
	if n.CPUClass != "" {
		labels[keys.CPUClassLabel] = n.CPUClass
	}
	var inUse []corev1.UniqueVolumeName
	if r.VolumesInUse != nil {
		inUse = r.VolumesInUse()
	}
	memoryPressure, diskPressure := r.pressure.conditions()
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: labels, Annotations: annotations},
		Spec: corev1.NodeSpec{
			// A cloud's controller cannot look this up, and so does not take the Node for an instance that is gone.
			ProviderID: cmp.Or(n.ProviderID, "torpor://"+n.Name),
			Taints:     []corev1.Taint{{Key: keys.Taint, Value: "cocoon", Effect: corev1.TaintEffectNoSchedule}},
		},
		Status: corev1.NodeStatus{
			DaemonEndpoints:  corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: int32(r.KubeletPort)}},
			Capacity:         n.Capacity.DeepCopy(),
			Allocatable:      n.Allocatable(),
			VolumesInUse:     inUse,
			Addresses:        []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: n.Address.String()}},
			DeclaredFeatures: r.declaredFeatures(),
			NodeInfo: corev1.NodeSystemInfo{
				OperatingSystem: "linux", Architecture: runtime.GOARCH, KubeletVersion: r.kubeletVersion(),
				ContainerRuntimeVersion: fmt.Sprintf("%s://%s-%s", platform.Hypervisor, platform.Version, platform.Accelerator),
			},
			Conditions: []corev1.NodeCondition{
				{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "TorporReady", Message: "the node takes pods", LastTransitionTime: readySince},
				memoryPressure,
				diskPressure,
				r.networkCondition(readySince),
				// After an outage, the cluster leaves this condition Unknown unless the node sets it.
				{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "NeverEvicts", Message: "the node evicts no pods", LastTransitionTime: readySince},
			},
		},
	}
}

// Allocatable returns the capacity less the reserve. Sizes are rounded down to whole KiB.
func (n Node) Allocatable() corev1.ResourceList {
	offered := corev1.ResourceList{}
	maps.Copy(offered, n.Capacity)
	percent := int64(100 - n.ReservePercent)
	offered[corev1.ResourceCPU] = *resource.NewMilliQuantity(n.Capacity.Cpu().MilliValue()*percent/100, resource.DecimalSI)
	for name, bytes := range map[corev1.ResourceName]int64{
		corev1.ResourceMemory:           max(n.Capacity.Memory().Value()-n.HugePageBytes, 0),
		corev1.ResourceEphemeralStorage: n.Capacity.StorageEphemeral().Value(),
	} {
		offered[name] = *resource.NewQuantity((bytes>>10)*percent/100<<10, resource.BinarySI)
	}
	return offered
}

// IsReady reports whether a Node has the condition Ready.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}
