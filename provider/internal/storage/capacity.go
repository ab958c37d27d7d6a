package storage

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/internal/machine/state"
)

// growthConditions are those with which a claim shows that it has yet to grow.
var growthConditions = []corev1.PersistentVolumeClaimConditionType{
	corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending, corev1.PersistentVolumeClaimNodeResizeError,
}

func isAboutGrowth(c corev1.PersistentVolumeClaimCondition) bool {
	return slices.Contains(growthConditions, c.Type)
}

// showsLess is also true if a driver's resizer has marked the claim as pending only after the disk had grown.
func showsLess(claim *corev1.PersistentVolumeClaim, bytes int64) bool {
	shown := bytesIn(claim.Status.Capacity)
	return bytes > shown || bytes == shown && bytes >= bytesIn(claim.Spec.Resources.Requests) && slices.ContainsFunc(claim.Status.Conditions, isAboutGrowth)
}

// ReportGrowth writes the sizes of a guest's disks to the claims, and to Torpor's own volumes, that show less.
func (s *Storage) ReportGrowth(ctx context.Context, namespace string, disks []state.Disk) error {
	for _, disk := range disks {
		claim, volume, err := s.bound(namespace, disk.Claim)
		if err != nil || volume.Name != disk.Volume || !showsLess(claim, disk.Bytes) {
			continue
		}
		size := resource.NewQuantity(disk.Bytes, claim.Spec.Resources.Requests.Storage().Format)
		if isOwn(volume) && disk.Bytes > bytesIn(volume.Spec.Capacity) {
			patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "spec": {"capacity": {"storage": %q}}}`, volume.ResourceVersion, size)
			if _, err := s.Editor.CoreV1().PersistentVolumes().Patch(ctx, volume.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
				return err
			}
		}
		conditions, _ := json.Marshal(slices.DeleteFunc(slices.Clone(claim.Status.Conditions), isAboutGrowth)) // Plain values always encode.
		patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "status": {"capacity": {"storage": %q}, "allocatedResources": {"storage": %[2]q},
			"conditions": %s, "allocatedResourceStatuses": null}}`,
			claim.ResourceVersion, size, conditions)
		if _, err := s.Client.CoreV1().PersistentVolumeClaims(namespace).Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
			return err
		}
	}
	return nil
}
