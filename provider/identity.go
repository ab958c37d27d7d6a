package provider

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/nodestatus"
	"github.com/torpor/torpor/provider/keys"
)

// checkIdentity waits for the API server. It fails if the state directory belongs to another cluster, or if
// another host runs under the node's name. In either case, every VM would seem to have lost its pod.
func (p *Provider) checkIdentity(ctx context.Context) error {
	var other heartbeat
	for attempt := 0; ; attempt++ {
		mismatch, err := p.tryIdentity(ctx, &other)
		if err == nil {
			return mismatch
		}
		if apierrors.IsForbidden(err) {
			err = fmt.Errorf("%w; apply deploy/rbac.yaml", err)
		}
		p.contactErr.Store(new(fmt.Errorf("the node cannot confirm its cluster and its name yet: %w", err)))
		if attempt%10 == 0 && ctx.Err() == nil {
			p.log.Warn("cannot confirm the node's cluster and name; retrying", "error", err)
		}
		if err := apicall.Reconnect.Sleep(ctx, attempt); err != nil {
			return err
		}
	}
}

// tryIdentity makes one attempt. It returns mismatch if the node must not run, and err if that is not known yet.
func (p *Provider) tryIdentity(ctx context.Context, other *heartbeat) (mismatch, err error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	system, err := p.client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	node, err := p.client.CoreV1().Nodes().Get(ctx, p.node.Name, metav1.GetOptions{})
	if err != nil && !apicall.IsAbsent(err) {
		return nil, err
	}
	if err == nil && node.Annotations[keys.HostAnnotation] != "" && node.Annotations[keys.HostAnnotation] != p.node.Host && nodestatus.IsReady(node) {
		renewed, err := p.leaseIsRenewed(ctx, other)
		if err != nil {
			return nil, err
		}
		if renewed {
			return fmt.Errorf("--node-name (VK_NODE_NAME): a daemon with another state directory is the node %s; stop it, or give this one another name", p.node.Name), nil
		}
	}
	if p.admitCluster == nil {
		return nil, nil
	}
	return p.admitCluster(string(system.UID)), nil
}

// heartbeat is a resource version of the Node's Lease, and the time at which this daemon first saw it.
type heartbeat struct {
	version string
	seen    time.Time
}

// leaseIsRenewed reports whether another daemon renews the Node's Lease. It returns an error until it has watched
// the Lease for long enough to know. It does not compare the two hosts' clocks.
func (p *Provider) leaseIsRenewed(ctx context.Context, first *heartbeat) (renewed bool, err error) {
	lease, err := p.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(ctx, p.node.Name, metav1.GetOptions{})
	switch {
	case apicall.IsAbsent(err):
		return false, nil
	case err != nil:
		return false, err
	case first.seen.IsZero():
		*first = heartbeat{lease.ResourceVersion, time.Now()}
	case first.version != lease.ResourceVersion:
		return true, nil
	case time.Since(first.seen) > node.DefaultLeaseDuration*time.Second:
		return false, nil
	}
	return false, errors.New("a daemon with another state directory has used this node name; waiting to see whether it still runs")
}
