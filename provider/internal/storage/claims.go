package storage

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/volumes"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// mostBytes keeps sums of sizes from overflowing. No disk is that large.
const mostBytes = 1 << 60

// Claims returns a pod's claims with their volumes, or with the reason why they have none.
func (s *Storage) Claims(pod *corev1.Pod) (all []spec.Claim) {
	for _, named := range podconfig.Claims(pod) {
		c := spec.Claim{Name: named.Name, Serial: named.Serial, ReadOnly: named.ReadOnly, Mounted: named.Mounted}
		claim, volume, err := s.bound(pod.Namespace, named.Name)
		if err == nil && named.Ephemeral && !metav1.IsControlledBy(claim, pod) {
			err = errors.New("it was not made for this pod; the cluster makes one once that is gone")
		}
		if err == nil {
			c.Device, err = deviceOf(volume)
			c.Refused = err != nil
		}
		if err != nil {
			c.Problem = err.Error()
		} else {
			describe(&c, claim, volume)
			c.Disposable = named.Ephemeral && volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		}
		all = append(all, c)
	}
	return all
}

// MountOptions returns those of a claim's volume.
func (s *Storage) MountOptions(namespace, claim string) []string {
	_, volume, err := s.bound(namespace, claim)
	if err != nil {
		return nil
	}
	return volume.Spec.MountOptions
}

// bound returns a claim and its volume if each names the other. Anyone can write a volume's name into a claim.
func (s *Storage) bound(namespace, name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
	claim, found := s.claims.Get(namespace, name)
	switch {
	case !s.Synced():
		return nil, nil, errors.New("the node has not listed the cluster's claims and volumes yet; if this lasts, see `torpor doctor`")
	case !found:
		return nil, nil, errors.New("it does not exist")
	case claim.Status.Phase != corev1.ClaimBound:
		return nil, nil, errors.New("it is not bound to a volume; its own events say why")
	}
	volume, found := s.volumes.Get("", claim.Spec.VolumeName)
	if !found || volume.Spec.ClaimRef == nil || volume.Spec.ClaimRef.UID != claim.UID {
		return nil, nil, fmt.Errorf("its volume %.253s does not exist, or is not bound to it", claim.Spec.VolumeName)
	}
	return claim, volume, nil
}

// deviceOf says why a VM cannot have a volume. The device is zero for one of Torpor's own.
func deviceOf(volume *corev1.PersistentVolume) (device spec.Device, err error) {
	switch source := volume.Spec.PersistentVolumeSource; {
	case len(volume.Name) > spec.MaxVolumeName:
		err = fmt.Errorf("its name has over %d characters", spec.MaxVolumeName)
	case isOwn(volume) && source.CSI.VolumeHandle != volume.Name:
		err = errors.New("its volumeHandle must be its name, under which its state is kept")
	case isOwn(volume):
	case source.CSI != nil:
		device = spec.Device{UID: string(volume.UID), Driver: source.CSI.Driver, Handle: source.CSI.VolumeHandle}
	case source.Local != nil:
		device = spec.Device{UID: string(volume.UID), Path: source.Local.Path}
	case source.HostPath != nil, source.NFS != nil:
		err = volumes.ErrDirectory
	default:
		var fields map[string]json.RawMessage
		text, _ := json.Marshal(source) // Plain values always encode.
		_ = json.Unmarshal(text, &fields)
		kind := cmp.Or(strings.Join(slices.Sorted(maps.Keys(fields)), " and "), "unknown")
		err = fmt.Errorf("its kind is %s; use the storage class %s, a local volume or a CSI driver", kind, Class)
	}
	if err != nil {
		return device, fmt.Errorf("the volume %.253s: %w", volume.Name, err)
	}
	return device, nil
}

func isOwn(volume *corev1.PersistentVolume) bool {
	return volume.Spec.CSI != nil && volume.Spec.CSI.Driver == Driver
}

func describe(c *spec.Claim, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume) {
	c.Volume, c.Raw = volume.Name, ptr.Deref(volume.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	c.Immutable = slices.Equal(volume.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany})
	if from := volume.Spec.CSI; from != nil {
		c.FileSystem, c.Immutable = from.FSType, c.Immutable || from.ReadOnly
	} else {
		c.FileSystem = ptr.Deref(volume.Spec.Local.FSType, "")
	}
	c.ReadOnly = c.ReadOnly || c.Immutable
	c.Bytes = bytesIn(volume.Spec.Capacity)
	c.Capacity = min(cmp.Or(bytesIn(claim.Status.Capacity), c.Bytes), c.Bytes)
	if !isOwn(volume) {
		return
	}
	// Torpor is the resizer of its own volumes, so it goes by the claim.
	c.Bytes = max(c.Bytes, bytesIn(claim.Spec.Resources.Requests))
	// If both annotations are set, going back wins, because it gives up less.
	for _, choice := range []struct {
		key  string
		loss spec.Loss
	}{{spec.DeclareLostAnnotation, spec.DeclareLost}, {spec.RestoreOlderAnnotation, spec.RestoreOlder}} {
		if id := strings.TrimSpace(claim.Annotations[choice.key]); id != "" {
			c.Loss, c.LostCopy = choice.loss, id
		}
	}
}

func bytesIn(list corev1.ResourceList) int64 {
	if size := list.Storage(); size.CmpInt64(mostBytes) < 0 {
		return max(size.Value(), 0)
	}
	return mostBytes
}
