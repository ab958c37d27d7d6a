package provider

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/base/backoff"
)

var reconnect = backoff.Policy{First: 100 * time.Millisecond, Max: contactInterval}

// keepRegistered runs the library's node controller, anew whenever it ends.
func (p *Provider) keepRegistered(ctx context.Context) {
	for attempt := 0; ; attempt++ {
		err := p.runNodeController(ctx)
		if ctx.Err() != nil {
			return
		}
		if attempt%10 == 0 {
			p.log.Warn("cannot register the node; retrying", "error", err)
		}
		if reconnect.Sleep(ctx, attempt) != nil {
			return
		}
	}
}

func (p *Provider) runNodeController(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	updates := &nodeUpdates{provider: p, readySince: metav1.Now()}
	controller, err := node.NewNodeController(updates, p.nodeObject(updates.readySince), p.heartbeat.CoreV1().Nodes(),
		node.WithNodeEnableLeaseV1(p.heartbeat.CoordinationV1().Leases(corev1.NamespaceNodeLease), node.DefaultLeaseDuration),
		node.WithNodeStatusUpdateInterval(statusInterval),
		node.WithNodeStatusUpdateErrorHandler(func(_ context.Context, err error) error {
			if isAbsent(err) {
				cancel() // Only a new controller creates the Node again.
			}
			return err
		}))
	if err != nil {
		return err
	}
	if err := controller.Run(ctx); err != nil {
		return err
	}
	return fmt.Errorf("the Node %s was deleted", p.node.Name)
}

// nodeUpdates hands the library's controller the Node anew when its conditions change.
type nodeUpdates struct {
	node.NaiveNodeProvider
	provider   *Provider
	readySince metav1.Time
}

// NotifyNodeStatus implements node.NodeProvider.
func (u *nodeUpdates) NotifyNodeStatus(ctx context.Context, notify func(*corev1.Node)) {
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-u.provider.pressure.changed:
				notify(u.provider.nodeObject(u.readySince))
			}
		}
	}()
}

// checkContact keeps the answer for Ready, so that no caller of it drives the API server.
func (p *Provider) checkContact(ctx context.Context) {
	for failures := 0; ; {
		attempt, cancel := context.WithTimeout(ctx, contactInterval)
		found, err := p.heartbeat.CoreV1().Nodes().Get(attempt, p.node.Name, metav1.GetOptions{ResourceVersion: "0"})
		cancel()
		pause := contactInterval
		if err != nil {
			err, pause = fmt.Errorf("the node cannot find itself in the cluster: %w", err), reconnect.Delay(failures)
			failures++
		} else {
			failures = 0
			if p.absence.answered(); !p.tellPodCIDR(found) && time.Since(found.CreationTimestamp.Time).Abs() < contactInterval {
				pause = reconnect.First // A new Node gets its podCIDR within moments, if at all.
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
