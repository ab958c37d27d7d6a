package podconfig

import (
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

func (g gathering) downward(field *corev1.ObjectFieldSelector, amount *corev1.ResourceFieldSelector) (string, error) {
	switch {
	case field != nil:
		return g.field(field.FieldPath)
	case amount != nil:
		return g.resource(amount)
	default:
		return "", errors.New("its source is not supported")
	}
}

func (g gathering) field(path string) (string, error) {
	pod := g.pod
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
		"status.hostIP": g.Host.String(), "status.hostIPs": g.Host.String(),
		"status.podIP": g.address.String(), "status.podIPs": g.address.String(),
	}[path]
	if !known {
		return "", fmt.Errorf("the field %.100q is not supported", path)
	}
	return value, nil
}

// resource gives the VM's size for a limit that is not set, where a kubelet gives the node's.
func (g gathering) resource(ref *corev1.ResourceFieldSelector) (string, error) {
	side, name, _ := strings.Cut(ref.Resource, ".")
	amount := g.container.Resources.Requests[corev1.ResourceName(name)]
	if side == "limits" {
		if amount = g.container.Resources.Limits[corev1.ResourceName(name)]; amount.IsZero() {
			size := g.Size(g.pod)
			amount = *resource.NewQuantity(map[string]int64{"cpu": int64(size.CPUs), "memory": size.MemoryBytes, "ephemeral-storage": size.DiskBytes}[name], resource.DecimalSI)
		}
	}
	value, divisor := float64(amount.Value()), float64(max(ref.Divisor.Value(), 1))
	if name == "cpu" {
		if value, divisor = float64(amount.MilliValue()), float64(ref.Divisor.MilliValue()); divisor == 0 {
			divisor = 1000
		}
	}
	return strconv.FormatFloat(math.Ceil(value/divisor), 'f', 0, 64), nil
}
