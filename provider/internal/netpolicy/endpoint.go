package netpolicy

import (
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// Endpoint is what policies need to know of a pod.
type Endpoint struct {
	// ObjectMeta has only the pod's identity and labels.
	metav1.ObjectMeta
	Node string
	// Address is invalid for a pod that has no IPv4 address of its own, or has ended.
	Address netip.Addr
	ports   []namedPort
}

type namedPort struct {
	portName
	number uint16
}

type portName struct {
	name     string
	protocol corev1.Protocol
}

// EndpointOf trims a pod.
func EndpointOf(pod *corev1.Pod) *Endpoint {
	e := &Endpoint{ObjectMeta: apicall.Identity(pod.ObjectMeta), Node: pod.Spec.NodeName}
	e.Labels = pod.Labels
	ended := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	for _, ip := range pod.Status.PodIPs {
		if address, err := netip.ParseAddr(ip.IP); err == nil && address.Is4() && !pod.Spec.HostNetwork && !ended {
			e.Address = address
		}
	}
	for _, containers := range [][]corev1.Container{pod.Spec.Containers, pod.Spec.InitContainers} {
		for n := range containers {
			for _, port := range containers[n].Ports {
				if port.Name != "" {
					e.ports = append(e.ports, namedPort{portName{port.Name, port.Protocol}, uint16(port.ContainerPort)})
				}
			}
		}
	}
	return e
}

// numbersOf returns the ports that the pod has under a name. Several of its containers may use one name.
func (e *Endpoint) numbersOf(name portName) (numbers []uint16) {
	for _, port := range e.ports {
		if port.portName == name {
			numbers = append(numbers, port.number)
		}
	}
	return numbers
}

// same reports whether every policy treats the two alike. Either may be nil.
func (e *Endpoint) same(other *Endpoint) bool {
	if e == nil || other == nil {
		return e == other
	}
	return e.Namespace == other.Namespace && e.Address == other.Address && maps.Equal(e.Labels, other.Labels) && slices.Equal(e.ports, other.ports)
}
