package provider

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/keys"
)

// checkPlace waits for the API server, and fails if this is the wrong cluster or if
// another host has the node's name. In either case every VM would seem to have lost its pod.
func (p *Provider) checkPlace(ctx context.Context) error {
	var other heartbeat
	for attempt := 0; ; attempt++ {
		wrong, err := p.lookAtPlace(ctx, &other)
		if err == nil {
			return wrong
		}
		if apierrors.IsForbidden(err) {
			err = fmt.Errorf("%w; apply deploy/rbac.yaml", err)
		}
		p.contact.Store(new(fmt.Errorf("the node cannot take its place in the cluster yet: %w", err)))
		if attempt%10 == 0 && ctx.Err() == nil {
			p.log.Warn("cannot take the node's place in the cluster; retrying", "error", err)
		}
		if err := apicall.Reconnect.Sleep(ctx, attempt); err != nil {
			return err
		}
	}
}

func (p *Provider) lookAtPlace(ctx context.Context, other *heartbeat) (wrong, err error) {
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
	if err == nil && node.Annotations[keys.HostAnnotation] != "" && node.Annotations[keys.HostAnnotation] != p.node.Host && isReady(node) {
		if beats, err := p.listen(ctx, other); err != nil {
			return nil, err
		} else if beats {
			return fmt.Errorf("--node-name (VK_NODE_NAME): a daemon with another state directory is the node %s; give this one another name", p.node.Name), nil
		}
	}
	if p.admitCluster == nil {
		return nil, nil
	}
	return p.admitCluster(string(system.UID)), nil
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// heartbeat is the version of a Node's Lease, and when this daemon first saw it.
type heartbeat struct {
	version string
	seen    time.Time
}

// listen fails until it is known whether someone renews the Node's Lease. It compares no clocks.
func (p *Provider) listen(ctx context.Context, first *heartbeat) (beats bool, err error) {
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
	return false, errors.New("a daemon with another state directory has had its name, and may still run")
}
