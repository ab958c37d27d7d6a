package nodestatus

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/torpor/torpor/provider/keys"
)

// roleKeeper keeps the role label out of the library's requests, which NodeRestriction would refuse for it, and has the
// node's editor set that label.
type roleKeeper struct {
	coreclient.NodeInterface
	reporter *Reporter
	warning  *rate.Sometimes
}

func (r *Reporter) nodes() coreclient.NodeInterface {
	return roleKeeper{r.Client.CoreV1().Nodes(), r, &rate.Sometimes{Interval: time.Minute}}
}

func (k roleKeeper) Create(ctx context.Context, node *corev1.Node, options metav1.CreateOptions) (*corev1.Node, error) {
	node = node.DeepCopy()
	delete(node.Labels, keys.NodeRoleLabel)
	created, err := k.NodeInterface.Create(ctx, node, options)
	if err == nil {
		k.label(ctx, created)
	}
	return created, err
}

func (k roleKeeper) Get(ctx context.Context, name string, options metav1.GetOptions) (*corev1.Node, error) {
	node, err := k.NodeInterface.Get(ctx, name, options)
	if err == nil {
		k.label(ctx, node)
	}
	return node, err
}

// label sets the label in the cluster if it is missing. The node gets it in any case, so that the library finds nothing to change.
func (k roleKeeper) label(ctx context.Context, node *corev1.Node) {
	if _, has := node.Labels[keys.NodeRoleLabel]; !has {
		patch := fmt.Appendf(nil, `{"metadata": {"labels": {%q: ""}}}`, keys.NodeRoleLabel)
		if _, err := k.reporter.Editor.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
			k.warning.Do(func() { k.reporter.Log.Warn("cannot give the Node its role label", "error", err) })
		}
	}
	metav1.SetMetaDataLabel(&node.ObjectMeta, keys.NodeRoleLabel, "")
}
