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

// checkContact keeps the answer for Ready, so that no caller of it drives the API server.
func (p *Provider) checkContact(ctx context.Context) {
	for failures := 0; ; {
		attempt, cancel := context.WithTimeout(ctx, contactInterval)
		found, err := p.heartbeat.CoreV1().Nodes().Get(attempt, p.node.Name, metav1.GetOptions{ResourceVersion: "0"})
		cancel()
		pause := contactInterval
		if err != nil {
			err, pause = fmt.Errorf("the node cannot find itself in the cluster: %w", err), apicall.Reconnect.Delay(failures)
			failures++
		} else {
			failures = 0
			if p.absence.answered(); !p.tellPodCIDR(found) && time.Since(found.CreationTimestamp.Time).Abs() < contactInterval {
				pause = apicall.Reconnect.First // A new Node gets its podCIDR within moments, if at all.
			}
		}
		if ctx.Err() != nil {
			return
		}
		p.contact.Store(&err)
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (p *Provider) tellPodCIDR(node *corev1.Node) (has bool) {
	for _, text := range node.Spec.PodCIDRs {
		if subnet, err := netip.ParsePrefix(text); err == nil && subnet.Addr().Is4() && p.podCIDR != nil {
			p.podCIDR(subnet.Masked())
			return true
		}
	}
	return false
}
