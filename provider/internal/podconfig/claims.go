package podconfig

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/spec"
)

// Claim is a PersistentVolumeClaim as a pod names it. Several volumes that name one claim share its disk.
type Claim struct {
	// Volume is the first of those volumes, and Serial follows from its name.
	Name, Volume, Serial string
	// Ephemeral is true if the cluster makes the claim for this pod.
	Ephemeral, ReadOnly, Mounted bool
}

// ClaimName returns the empty string for a volume of another kind.
func ClaimName(pod *corev1.Pod, volume corev1.Volume) string {
	switch {
	case volume.PersistentVolumeClaim != nil:
		return volume.PersistentVolumeClaim.ClaimName
	case volume.Ephemeral != nil:
		return pod.Name + "-" + volume.Name
	default:
		return ""
	}
}

func isReadOnlyClaim(volume corev1.Volume) bool {
	return volume.PersistentVolumeClaim != nil && volume.PersistentVolumeClaim.ReadOnly
}

// Claims returns a pod's claims in the order of their serial numbers.
func Claims(pod *corev1.Pod) (claims []Claim) {
	for _, volume := range pod.Spec.Volumes {
		name := ClaimName(pod, volume)
		if name == "" {
			continue
		}
		n := slices.IndexFunc(claims, func(c Claim) bool { return c.Name == name })
		if n < 0 {
			n, claims = len(claims), append(claims, Claim{Name: name, Volume: volume.Name, Serial: spec.SerialFor(volume.Name), ReadOnly: true})
		}
		c := &claims[n]
		c.Ephemeral, c.ReadOnly = c.Ephemeral || volume.Ephemeral != nil, c.ReadOnly && isReadOnlyClaim(volume)
		for container := range Containers(pod) {
			c.Mounted = c.Mounted || slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume.Name })
		}
	}
	slices.SortFunc(claims, func(a, b Claim) int { return cmp.Compare(a.Serial, b.Serial) })
	return claims
}

func serialOf(pod *corev1.Pod, volume corev1.Volume) string {
	name := ClaimName(pod, volume)
	first := slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return ClaimName(pod, v) == name })
	return spec.SerialFor(pod.Spec.Volumes[first].Name)
}

func (b builder) describeClaim(mount *guest.Mount, volume corev1.Volume) {
	mount.Medium, mount.Serial = guest.OfClaim, serialOf(b.pod, volume)
	mount.ReadOnly = mount.ReadOnly || isReadOnlyClaim(volume)
	mount.DiskOptions = b.MountOptions(b.pod.Namespace, ClaimName(b.pod, volume))
	if s := b.pod.Spec.SecurityContext; s != nil {
		mount.GroupOnRootMismatch = ptr.Deref(s.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch
	}
}

// devices returns the container's volumeDevices. The API server allows only claims there.
func (b builder) devices() (mounts []guest.Mount) {
	for _, at := range b.container.VolumeDevices {
		if n := slices.IndexFunc(b.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == at.Name }); n >= 0 {
			mounts = append(mounts, guest.Mount{Path: inRoot(at.DevicePath), Volume: at.Name, Medium: guest.RawClaim, Serial: serialOf(b.pod, b.pod.Spec.Volumes[n])})
		}
	}
	return mounts
}
