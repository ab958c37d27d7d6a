package provider

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider/internal/podspec"
)

// hostPortCheck is how often the rules for host ports are written again, in case someone has removed them.
const hostPortCheck = 30 * time.Second

// keepHostPorts forwards the host ports of every pod that has an address, until ctx ends. The rules outlast the daemon.
func (p *Provider) keepHostPorts(ctx context.Context) {
	// An earlier daemon may have left rules.
	for inUse := true; ; {
		var check <-chan time.Time
		if inUse = p.syncHostPorts(inUse); inUse {
			check = time.After(hostPortCheck)
		}
		select {
		case <-ctx.Done():
			return
		case <-p.hostPortsChanged:
		case <-check:
		}
	}
}

// noteHostPorts says that a pod may have gained or lost its address.
func (p *Provider) noteHostPorts(pod *corev1.Pod) {
	if podspec.HasHostPorts(pod) {
		p.hostPortsChanged.Notify()
	}
}

// syncHostPorts reports whether the host may have rules afterwards.
func (p *Provider) syncHostPorts(hadRules bool) (hasRules bool) {
	pods, _ := p.pods.Lister().List(labels.Everything()) // Listing a cache cannot fail.
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !podspec.HasHostPorts(pod) })
	// The scheduler keeps two pods from having one port. Among pods that bypass it, the first keeps the port.
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	var ports []bridge.HostPort
	for _, pod := range pods {
		switch status, _ := p.machines.Status(string(pod.UID)); {
		case status.Withheld:
			// The guest has not answered since the daemon started, so its rules stand for a moment longer.
			return hadRules
		case status.Address.IsValid():
			ports = append(ports, podspec.HostPorts(pod, p.node.Address, status.Address)...)
		}
	}
	if len(ports) == 0 && !hadRules {
		return false
	}
	if err := p.setHostPorts(ports); err != nil {
		for _, pod := range pods {
			p.observer.Event(podspec.Identify(pod), events.Event{Warning: true, Reason: "HostPortFailed", Message: err.Error()})
		}
		return len(pods) > 0
	}
	return len(ports) > 0
}
