package podconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func (b builder) downward(field *corev1.ObjectFieldSelector, amount *corev1.ResourceFieldSelector) (string, error) {
	switch {
	case field != nil:
		return b.field(field.FieldPath)
	case amount != nil:
		return b.resource(amount)
	default:
		return "", errors.New("its source is not supported")
	}
}

func (b builder) field(path string) (string, error) {
	pod := b.pod
	for name, pairs := range map[string]map[string]string{"metadata.labels": pod.Labels, "metadata.annotations": pod.Annotations} {
		if key, one := strings.CutPrefix(path, name+"['"); one {
			return pairs[strings.TrimSuffix(key, "']")], nil
		} else if path == name {
			var lines []string
			for _, key := range slices.Sorted(maps.Keys(pairs)) {
				lines = append(lines, fmt.Sprintf("%s=%q", key, pairs[key]))
			}
			return strings.Join(lines, "\n"), nil
		}
	}
	value, known := map[string]string{
		"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "metadata.uid": string(pod.UID),
		"spec.nodeName": pod.Spec.NodeName, "spec.serviceAccountName": pod.Spec.ServiceAccountName,
		"status.hostIP": b.Host.String(), "status.hostIPs": b.Host.String(),
		"status.podIP": b.address.String(), "status.podIPs": b.address.String(),
	}[path]
	if !known {
		return "", fmt.Errorf("the field %.100q is not supported", path)
	}
	return value, nil
}

// resource returns a request or limit in units of its divisor. For a limit that is not set it returns the VM's
// size, where a kubelet returns the node's.
func (b builder) resource(ref *corev1.ResourceFieldSelector) (string, error) {
	side, name, _ := strings.Cut(ref.Resource, ".")
	of := b.container
	if named, found := Find(b.pod, ref.ContainerName); found {
		of = named
	}
	amount := of.Resources.Requests[corev1.ResourceName(name)]
	if side == "limits" {
		amount = of.Resources.Limits[corev1.ResourceName(name)]
		if amount.IsZero() {
			size := b.Size(b.pod)
			ofVM := map[string]int64{"cpu": int64(size.CPUs), "memory": size.MemoryBytes, "ephemeral-storage": size.DiskBytes}
			amount = *resource.NewQuantity(ofVM[name], resource.DecimalSI)
		}
	}
	value := amount.Value()
	divisor := max(ref.Divisor.Value(), 1)
	if name == "cpu" {
		value = amount.MilliValue()
		divisor = cmp.Or(ref.Divisor.MilliValue(), 1000)
	}
	return strconv.FormatFloat(math.Ceil(float64(value)/float64(divisor)), 'f', 0, 64), nil
}
