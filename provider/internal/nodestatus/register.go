package nodestatus

import (
	"context"
	"fmt"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// keepRegistered runs the library's node controller, and starts it again whenever it ends.
func (r *Reporter) keepRegistered(ctx context.Context) {
	for attempt := 0; ; attempt++ {
		err := r.runNodeController(ctx)
		if ctx.Err() != nil {
			return
		}
		if attempt%10 == 0 {
			r.Log.Warn("cannot register the node; retrying", "error", err)
		}
		if cancelled := apicall.Reconnect.Sleep(ctx, attempt); cancelled != nil {
			return
		}
	}
}

func (r *Reporter) runNodeController(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	updates := &nodeUpdates{reporter: r, readySince: metav1.Now()}
	controller, err := node.NewNodeController(updates, r.nodeObject(updates.readySince), r.nodes(),
		node.WithNodeEnableLeaseV1(r.Client.CoordinationV1().Leases(corev1.NamespaceNodeLease), node.DefaultLeaseDuration),
		node.WithNodeStatusUpdateInterval(statusInterval),
		node.WithNodeStatusUpdateErrorHandler(func(_ context.Context, err error) error {
			if apicall.IsAbsent(err) {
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
	return fmt.Errorf("the Node %s was deleted", r.Node.Name)
}

// nodeUpdates passes the Node to the library's controller whenever its conditions change.
type nodeUpdates struct {
	node.NaiveNodeProvider
	reporter   *Reporter
	readySince metav1.Time
}

// NotifyNodeStatus implements node.NodeProvider.
func (u *nodeUpdates) NotifyNodeStatus(ctx context.Context, notify func(*corev1.Node)) {
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-u.reporter.pressure.changed:
				notify(u.reporter.nodeObject(u.readySince))
			}
		}
	}()
}
