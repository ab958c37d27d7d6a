package podspec

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider/internal/podconfig"
)

// maxHostPorts bounds the host ports of one pod, each of which takes rules on the host.
const maxHostPorts = 256

var protocols = map[corev1.Protocol]byte{corev1.ProtocolTCP: unix.IPPROTO_TCP, corev1.ProtocolUDP: unix.IPPROTO_UDP, corev1.ProtocolSCTP: unix.IPPROTO_SCTP}

func portsOnHost(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for c := range podconfig.Containers(pod) {
		// The scheduler keeps no port free for an init container that ends.
		if c.Role != guest.Init {
			ports = append(ports, c.Ports...)
		}
	}
	return slices.DeleteFunc(ports, func(p corev1.ContainerPort) bool { return p.HostPort == 0 })
}

// HasHostPorts reports whether any of the pod's ports has a hostPort.
func HasHostPorts(pod *corev1.Pod) bool { return len(portsOnHost(pod)) > 0 }

// HostPorts returns where the pod's host ports lead. A port without a hostIP is on the node's address.
func HostPorts(pod *corev1.Pod, node, guest netip.Addr) (all []bridge.HostPort) {
	for _, port := range portsOnHost(pod) {
		host, err := netip.ParseAddr(port.HostIP)
		if err != nil || host.IsUnspecified() {
			host = node
		}
		all = append(all, bridge.HostPort{
			Protocol: protocols[cmp.Or(port.Protocol, corev1.ProtocolTCP)],
			Host:     netip.AddrPortFrom(host, uint16(port.HostPort)),
			Guest:    netip.AddrPortFrom(guest, uint16(port.ContainerPort)),
		})
	}
	return all
}

// refusedHostPorts says which of a pod's host ports the node cannot or must not forward.
func (t Translator) refusedHostPorts(pod *corev1.Pod) (refusals []string) {
	ports := portsOnHost(pod)
	if len(ports) > maxHostPorts {
		return []string{fmt.Sprintf("a pod has at most %d ports with a hostPort", maxHostPorts)}
	}
	for _, port := range ports {
		host, err := netip.ParseAddr(cmp.Or(port.HostIP, "0.0.0.0"))
		switch {
		case err != nil, !host.Is4(), host.IsLoopback():
			refusals = append(refusals, fmt.Sprintf("the hostIP %.50q is not an IPv4 address by which others reach the host", port.HostIP))
		case int(port.HostPort) == t.KubeletPort && cmp.Or(port.Protocol, corev1.ProtocolTCP) == corev1.ProtocolTCP:
			refusals = append(refusals, fmt.Sprintf("the hostPort %d is the node's own kubelet port", port.HostPort))
		}
	}
	return refusals
}
