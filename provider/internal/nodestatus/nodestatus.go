// Package nodestatus registers the Node, renews its Lease and reports its capacity and conditions.
//
// It outlasts any outage of the API server, and creates the Node again if someone deletes it.
package nodestatus

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"runtime"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/provider/internal/keys"
	"github.com/torpor/torpor/vm/cloudhypervisor"
)

const (
	// kubeletVersion is the Kubernetes release whose kubelet the node imitates.
	kubeletVersion = "v1.34.0-torpor"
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
	Client   kubernetes.Interface
	Node     Node
	Backends hypervisor.Set
	// KubeletPort is zero if the kubelet API is not served.
	KubeletPort int
	Log         *slog.Logger
}

// Reporter maintains one Node.
type Reporter struct {
	Config
	pressure *pressure
}

// New returns a Reporter that does nothing until it is run.
func New(c Config) *Reporter { return &Reporter{Config: c, pressure: newPressure()} }

// Run keeps the Node registered and its status current until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if r.Node.Room != nil {
		// Measuring before the first report keeps a restart from clearing a condition that still holds.
		r.pressure.update(r.Node.Room)
		tasks.Go(func() { r.pressure.watch(ctx, r.Node.Room) })
	}
	r.keepRegistered(ctx)
}

func (r *Reporter) nodeObject(readySince metav1.Time) *corev1.Node {
	n, backends := r.Node, r.Backends
	platform := backends.Driver(backends.Default).Platform()
	annotations := map[string]string{keys.AcceleratorAnnotation: lifecycle.Clean(backends.Reason)}
	if problem := backends.Problem(cloudhypervisor.Name); problem != nil {
		annotations[keys.BackendReasonAnnotation] = lifecycle.Clean(problem.Error())
	}
	if n.Host != "" {
		annotations[keys.HostAnnotation] = n.Host
	}
	labels := map[string]string{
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
	memoryPressure, diskPressure := r.pressure.conditions()
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: labels, Annotations: annotations},
		Spec: corev1.NodeSpec{
			ProviderID: n.ProviderID,
			Taints:     []corev1.Taint{{Key: keys.Taint, Value: "cocoon", Effect: corev1.TaintEffectNoSchedule}},
		},
		Status: corev1.NodeStatus{
			DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: int32(r.KubeletPort)}},
			Capacity:        n.Capacity.DeepCopy(),
			Allocatable:     n.allocatable(),
			Addresses:       []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: n.Address.String()}},
			// A newer scheduler sends pods that use these fields only to nodes that name them, in sorted order.
			DeclaredFeatures: []string{"RestartAllContainersOnContainerExits", "VolumeBindMountOptions"},
			NodeInfo: corev1.NodeSystemInfo{
				OperatingSystem: "linux", Architecture: runtime.GOARCH, KubeletVersion: kubeletVersion,
				ContainerRuntimeVersion: fmt.Sprintf("%s://%s-%s", platform.Hypervisor, platform.Version, platform.Accelerator),
			},
			Conditions: []corev1.NodeCondition{
				{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "TorporReady", Message: "the node takes pods", LastTransitionTime: readySince},
				memoryPressure,
				diskPressure,
				// After an outage, the cluster leaves this condition Unknown unless the node sets it.
				{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "NeverEvicts", Message: "the node evicts no pods", LastTransitionTime: readySince},
			},
		},
	}
}

// allocatable returns the capacity less the reserve. Sizes are rounded down to whole KiB.
func (n Node) allocatable() corev1.ResourceList {
	offered := n.Capacity.DeepCopy()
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
