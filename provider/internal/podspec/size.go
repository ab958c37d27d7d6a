package podspec

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/keys"
)

const (
	// sizeStep is the size of a huge page. Sizes are rounded up to it, because every hypervisor accepts that alignment.
	sizeStep = 2 << 20
	// A guest's kernel and agent take kernelBase, and one part in kernelShare of the memory for tables that describe it.
	kernelBase, kernelShare = 72 << 20, 40
)

// amount picks one quantity from a container's or a pod's resources. It returns zero if there is none.
// Amounts are floats, because an integer could overflow.
type amount func(corev1.ResourceRequirements) float64

func limitOf(name corev1.ResourceName) amount {
	return func(r corev1.ResourceRequirements) float64 {
		return max(r.Limits.Name(name, resource.DecimalSI).AsApproximateFloat64(), 0)
	}
}

func requestOf(name corev1.ResourceName) amount {
	return func(r corev1.ResourceRequirements) float64 {
		return limitOf(name)(corev1.ResourceRequirements{Limits: r.Requests})
	}
}

// demand is what a pod's containers ask for of one resource.
type demand struct {
	// peak is the most that the containers which run at the same time ask for, and sum is what they all do.
	peak, sum float64
	// open is true if some container asks for nothing.
	open bool
}

// demandOf adds up a pod's containers. The spare amount is added once wherever containers ask for nothing.
func demandOf(pod *corev1.Pod, of amount, spare float64) (d demand) {
	// Sidecars and ordinary containers keep running once they have started.
	var running, runningSpare float64
	for c := range podconfig.Containers(pod) {
		if c.Role == guest.Ephemeral {
			continue
		}
		own, ownSpare := of(c.Resources), runningSpare
		if own == 0 {
			d.open, ownSpare = true, spare
		}
		d.peak, d.sum = max(d.peak, running+own+ownSpare), d.sum+own
		if c.Role != guest.Init {
			running, runningSpare = running+own, ownSpare
		}
	}
	return d
}

func ofPod(pod *corev1.Pod, of amount) float64 {
	return of(*cmp.Or(pod.Spec.Resources, &corev1.ResourceRequirements{}))
}

// podLimit returns the limit of the whole pod, or zero if it has none.
func podLimit(pod *corev1.Pod, name corev1.ResourceName) float64 {
	own := ofPod(pod, limitOf(name))
	if d := demandOf(pod, limitOf(name), 0); !d.open {
		return min(d.peak, cmp.Or(own, d.peak))
	}
	return own
}

// asked returns how much of a resource a pod's VM needs. Each container counts with its limit, or else its request.
func asked(pod *corev1.Pod, name corev1.ResourceName, spare float64) float64 {
	either := func(r corev1.ResourceRequirements) float64 { return cmp.Or(limitOf(name)(r), requestOf(name)(r)) }
	if limit := podLimit(pod, name); limit > 0 {
		return limit
	}
	if request := ofPod(pod, requestOf(name)); request > 0 {
		return max(request, demandOf(pod, either, 0).peak)
	}
	return demandOf(pod, either, spare).peak
}

// cpuOf returns the CPU request and limit of a pod's hypervisor.
func cpuOf(pod *corev1.Pod) (milliRequest, milliLimit int64) {
	request := requestOf(corev1.ResourceCPU)
	return milli(max(ofPod(pod, request), demandOf(pod, request, 0).peak)), milli(podLimit(pod, corev1.ResourceCPU))
}

// lowestCPULimit returns the lowest limit of a pod, its containers and its sidecars, or zero if none has one.
func lowestCPULimit(pod *corev1.Pod) int64 {
	limit := limitOf(corev1.ResourceCPU)
	lowest := ofPod(pod, limit)
	for c := range podconfig.Containers(pod) {
		if own := limit(c.Resources); own > 0 && c.Role != guest.Init {
			lowest = min(own, cmp.Or(lowest, own))
		}
	}
	return milli(lowest)
}

func milli(cpus float64) int64 { return int64(math.Round(1000 * min(cpus, spec.MaxCPUs))) }

func roundSize(bytes, least float64) int64 {
	return int64(math.Ceil(max(bytes, least)/sizeStep)) * sizeStep
}

// kernelBytes returns the memory that a container guest of the given size gets on top, so that its containers can reach their limits.
func kernelBytes(pod *corev1.Pod, size spec.Size) int64 {
	limited := demandOf(pod, limitOf(corev1.ResourceMemory), 0).sum+ofPod(pod, limitOf(corev1.ResourceMemory)) > 0
	if !limited || size.HugePages {
		return 0
	}
	memory := cmp.Or(podLimit(pod, corev1.ResourceMemory), float64(size.MemoryBytes))
	return min(roundSize(memory+kernelBase+memory/kernelShare, spec.MinMemory), spec.MaxMemory) - size.MemoryBytes
}

// Size returns the size of the pod's VM. Where containers ask for no memory or no disk, the node's default is added for them once.
func (t Translator) Size(pod *corev1.Pod) (spec.Size, error) {
	cpus := math.Ceil(cmp.Or(asked(pod, corev1.ResourceCPU, 0), float64(t.Defaults.CPUs)) - 1e-6)
	memory := asked(pod, corev1.ResourceMemory, float64(t.Defaults.MemoryBytes))
	huge := asked(pod, corev1.ResourceHugePagesPrefix+"2Mi", 0)
	if asked(pod, corev1.ResourceHugePagesPrefix+"1Gi", 0) > 0 || huge > 0 && huge < spec.MinMemory {
		return t.Defaults, fmt.Errorf("resources: huge pages must be hugepages-2Mi, and hold the guest's whole memory of at least %d MiB", spec.MinMemory>>20)
	}
	memory = cmp.Or(huge, memory)

	disk, err := diskOf(pod, t.Defaults.DiskBytes)
	if err != nil {
		return t.Defaults, err
	}
	if cpus > spec.MaxCPUs || memory > spec.MaxMemory || disk > spec.MaxDisk {
		return t.Defaults, fmt.Errorf("resources: a VM has at most %d CPUs, %d TiB of memory and %d TiB of disk",
			spec.MaxCPUs, spec.MaxMemory>>40, spec.MaxDisk>>40)
	}
	return spec.Size{
		CPUs:        max(int(cpus), 1),
		MemoryBytes: roundSize(memory, spec.MinMemory),
		DiskBytes:   roundSize(disk, spec.MinDisk),
		HugePages:   huge > 0,
	}, nil
}

// diskOf returns the size of a pod's own disk. The spare amount is added once if a container asks for nothing.
func diskOf(pod *corev1.Pod, spare int64) (float64, error) {
	if text := strings.TrimSpace(pod.Annotations[keys.StorageAnnotation]); text != "" {
		q, err := resource.ParseQuantity(fmt.Sprintf("%.32s", text))
		if err != nil || q.Sign() <= 0 {
			return 0, fmt.Errorf("%s: %.32q is not a size such as 20Gi", keys.StorageAnnotation, text)
		}
		return q.AsApproximateFloat64(), nil
	}
	// Every container keeps its root, so that all of them count, whether or not they run at the same time.
	storage := demandOf(pod, func(r corev1.ResourceRequirements) float64 {
		return cmp.Or(limitOf(corev1.ResourceEphemeralStorage)(r), requestOf(corev1.ResourceEphemeralStorage)(r))
	}, 0)
	if storage.open {
		return storage.sum + float64(spare), nil
	}
	return storage.sum, nil
}
