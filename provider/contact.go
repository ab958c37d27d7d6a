package provider

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// contactInterval is how often the node checks that it reaches the API server.
const contactInterval = 5 * time.Second

// checkContact polls the Node until ctx ends. It stores the result for Ready, so that readiness probes cause no
// requests to the API server.
func (p *Provider) checkContact(ctx context.Context) {
	failures := 0
	for {
		attempt, cancel := context.WithTimeout(ctx, contactInterval)
		found, err := p.heartbeat.CoreV1().Nodes().Get(attempt, p.node.Name, metav1.GetOptions{ResourceVersion: "0"})
		cancel()
		pause := contactInterval
		if err != nil {
			err = fmt.Errorf("the node cannot read its Node from the API server: %w", err)
			pause = apicall.Reconnect.Delay(failures)
			failures++
		} else {
			failures = 0
			p.outage.answered()
			hasCIDR := p.reportPodCIDR(found)
			if !hasCIDR && time.Since(found.CreationTimestamp.Time).Abs() < contactInterval {
				pause = apicall.Reconnect.First // A new Node gets its podCIDR within moments, if at all.
			}
		}
		if ctx.Err() != nil {
			return
		}
		p.contactErr.Store(&err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// reportPodCIDR passes the Node's IPv4 podCIDR to the callback, and reports whether it did.
func (p *Provider) reportPodCIDR(node *corev1.Node) (has bool) {
	for _, text := range node.Spec.PodCIDRs {
		if subnet, err := netip.ParsePrefix(text); err == nil && subnet.Addr().Is4() && p.podCIDR != nil {
			p.podCIDR(subnet.Masked())
			return true
		}
	}
	return false
}
