package podspec

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/keys"
)

// sizeStep is the size of a huge page. Sizes are rounded up to it, because every hypervisor accepts that
// alignment.
const sizeStep = 2 << 20

// resourcesOf merges the pod's resources with its container's, which take precedence.
func resourcesOf(pod *corev1.Pod) (limits, requests corev1.ResourceList) {
	limits, requests = corev1.ResourceList{}, corev1.ResourceList{}
	for _, from := range []*corev1.ResourceRequirements{pod.Spec.Resources, &pod.Spec.Containers[0].Resources} {
		if from != nil {
			maps.Copy(limits, from.Limits)
			maps.Copy(requests, from.Requests)
		}
	}
	return limits, requests
}

// Size returns the size of the pod's VM. Each resource comes from its limit, or else its request, or else the
// node's default.
func (t Translator) Size(pod *corev1.Pod) (spec.Size, error) {
	limits, requests := resourcesOf(pod)
	asked := func(name corev1.ResourceName, fallback int64) float64 {
		for _, list := range []corev1.ResourceList{limits, requests} {
			if q := list[name]; q.Sign() > 0 {
				return q.AsApproximateFloat64() // An integer could overflow.
			}
		}
		return float64(fallback)
	}
	cpus := math.Ceil(asked(corev1.ResourceCPU, int64(t.Defaults.CPUs)) - 1e-6)
	memory := asked(corev1.ResourceMemory, t.Defaults.MemoryBytes)
	huge := asked(corev1.ResourceHugePagesPrefix+"2Mi", 0)
	if asked(corev1.ResourceHugePagesPrefix+"1Gi", 0) > 0 || huge > 0 && huge < spec.MinMemory {
		return t.Defaults, fmt.Errorf("resources: huge pages must be hugepages-2Mi, and hold the guest's whole memory of at least %d MiB", spec.MinMemory>>20)
	}
	memory = cmp.Or(huge, memory)
	disk := asked(corev1.ResourceEphemeralStorage, t.Defaults.DiskBytes)
	if text := strings.TrimSpace(pod.Annotations[keys.StorageAnnotation]); text != "" {
		q, err := resource.ParseQuantity(fmt.Sprintf("%.32s", text))
		if err != nil || q.Sign() <= 0 {
			return t.Defaults, fmt.Errorf("%s: %.32q is not a size such as 20Gi", keys.StorageAnnotation, text)
		}
		disk = q.AsApproximateFloat64()
	}
	if cpus > spec.MaxCPUs || memory > spec.MaxMemory || disk > spec.MaxDisk {
		return t.Defaults, fmt.Errorf("resources: a VM has at most %d CPUs, %d TiB of memory and %d TiB of disk",
			spec.MaxCPUs, spec.MaxMemory>>40, spec.MaxDisk>>40)
	}
	round := func(bytes, least float64) int64 { return int64(math.Ceil(max(bytes, least)/sizeStep)) * sizeStep }
	return spec.Size{
		CPUs:        max(int(cpus), 1),
		MemoryBytes: round(memory, spec.MinMemory),
		DiskBytes:   round(disk, spec.MinDisk),
		HugePages:   huge > 0,
	}, nil
}
