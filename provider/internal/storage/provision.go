package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/keys"
)

const selectedNodeAnnotation = "volume.kubernetes.io/selected-node"

// The library adds the core types to client-go's scheme each time that it makes a controller. That scheme has them
// already, and every request reads its maps without a lock, so the write could crash the daemon.
func init() {
	add := corev1.AddToScheme
	corev1.AddToScheme = func(s *runtime.Scheme) error {
		if s == scheme.Scheme {
			return nil
		}
		return add(s)
	}
}

// newController returns the library's controller. Every node runs one, for the claims that the scheduler has given to it,
// and for the volumes that it had last.
func (s *Storage) newController(ctx context.Context) *controller.ProvisionController {
	// The library narrates its work. What fails shows in the events of the claim or the volume.
	ctx = klog.NewContext(ctx, klog.Background().V(4))
	return controller.NewProvisionController(ctx, sharedEditor{s.Editor}, Driver, provisioner{s},
		controller.ClaimsInformer(s.claims), controller.VolumesInformer(s.volumes), controller.ClassesInformer(s.classes),
		controller.LeaderElection(false), controller.Threadiness(1), controller.ResyncPeriod(apicall.ResyncPeriod), controller.DeletionTimeout(time.Minute),
		controller.RateLimiter(workqueue.NewTypedItemExponentialFailureRateLimiter[string](250*time.Millisecond, time.Minute)),
		controller.FailedProvisionThreshold(0), controller.FailedDeleteThreshold(0),
		// Without its finalizer, a volume that is deleted before its claim would leave its state for ever.
		controller.AddFinalizer(true))
}

// provisioner makes only PersistentVolumes. A volume gets its file when a VM first attaches it, on whichever node that is.
type provisioner struct{ *Storage }

// ShouldProvision lets every node try for a claim that binds at once. They all make a volume of the same name.
func (p provisioner) ShouldProvision(_ context.Context, claim *corev1.PersistentVolumeClaim) bool {
	node := claim.Annotations[selectedNodeAnnotation]
	return node == "" || node == p.Node
}

func (provisioner) SupportsBlock(context.Context) bool { return true }

func (p provisioner) Provision(_ context.Context, o controller.ProvisionOptions) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	if err := checkProvisionable(o); err != nil {
		return nil, controller.ProvisioningFinished, err
	}
	where := corev1.NodeSelectorRequirement{Key: keys.NodeLabel, Operator: corev1.NodeSelectorOpIn, Values: []string{"true"}}
	if p.Pinned {
		where.Key, where.Values = corev1.LabelHostname, []string{p.Node}
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: o.PVName},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *o.PVC.Spec.Resources.Requests.Storage()},
			AccessModes:                   o.PVC.Spec.AccessModes,
			VolumeMode:                    o.PVC.Spec.VolumeMode,
			MountOptions:                  o.StorageClass.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(o.StorageClass.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: Driver, VolumeHandle: o.PVName}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{where}}},
			}},
		},
	}, controller.ProvisioningFinished, nil
}

func checkProvisionable(o controller.ProvisionOptions) error {
	switch claim := o.PVC.Spec; {
	case claim.DataSource != nil, claim.DataSourceRef != nil:
		return errors.New("a new volume is empty, and cannot have a dataSource; copy the data with a pod that has both claims")
	case claim.Selector != nil:
		return errors.New("a claim with a selector only binds to a volume that exists")
	case slices.Contains(claim.AccessModes, corev1.ReadWriteMany):
		return errors.New("a volume is a disk that one VM writes to, and cannot be ReadWriteMany; ask for ReadWriteOnce")
	case bytesIn(claim.Resources.Requests) > spec.MaxDisk:
		return fmt.Errorf("a volume has at most %d TiB", spec.MaxDisk>>40)
	case len(o.StorageClass.Parameters) > 0:
		return fmt.Errorf("the provisioner %s takes no parameters; remove them from the storage class", Driver)
	default:
		return nil
	}
}

func (p provisioner) Delete(ctx context.Context, volume *corev1.PersistentVolume) error {
	if !isOwn(volume) || volume.Spec.CSI.VolumeHandle != volume.Name || len(volume.Name) > spec.MaxVolumeName {
		return nil // No VM can have had it.
	}
	err := p.Config.Delete(ctx, volume.Name)
	if errors.Is(err, volumes.ErrAnothers) {
		return &controller.IgnoredError{Reason: err.Error()}
	}
	return err
}
