package podspec

import (
	"crypto/sha256"
	"fmt"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// askedOf returns what a pod with a valid size says of that.
func askedOf(pod *corev1.Pod) spec.Asked {
	asks, _ := Translator{}.Size(pod)
	if asked(pod, corev1.ResourceCPU, 0) == 0 {
		asks.CPUs = 0
	}
	if asked(pod, corev1.ResourceMemory, 0) == 0 && !asks.HugePages {
		asks.MemoryBytes = 0
	}
	if bytes, _ := diskOf(pod, 0); bytes == 0 {
		asks.DiskBytes = 0
	}
	return spec.Asked{Size: asks, RestartCPU: restartsFor(pod, corev1.ResourceCPU), RestartMemory: restartsFor(pod, corev1.ResourceMemory)}
}

// restartsFor returns a digest of the amounts of a resource whose change is to restart their containers, if there are any.
func restartsFor(pod *corev1.Pod, name corev1.ResourceName) string {
	var amounts []byte
	for c := range podconfig.Containers(pod) {
		if slices.Contains(c.ResizePolicy, corev1.ContainerResizePolicy{ResourceName: name, RestartPolicy: corev1.RestartContainer}) {
			amounts = fmt.Appendln(amounts, requestOf(name)(c.Resources), limitOf(name)(c.Resources))
		}
	}
	if amounts == nil {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(amounts))
}

// checkFeasible says why the node could not run the pod even with nothing else on it. No scheduler checks a resize.
func (t Translator) checkFeasible(pod *corev1.Pod, size spec.Size) error {
	for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
		offered, known := t.Allocatable[name]
		if request := max(ofPod(pod, requestOf(name)), demandOf(pod, requestOf(name), 0).peak); known && math.Round(1000*request) > 1000*offered.AsApproximateFloat64()+0.5 {
			return fmt.Errorf("the pod requests more %s than the %s that the node offers", name, &offered)
		}
	}
	if memory, known := t.Capacity[corev1.ResourceMemory]; known && memory.CmpInt64(size.MemoryBytes) < 0 {
		return fmt.Errorf("the VM would have more memory than the node's %s", &memory)
	}
	return nil
}
