package provider

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	maxClusterRequests = 16
	// handOverPrefix and a namespace's UID form the name of a ConfigMap that grants that namespace the VMs of
	// earlier namespaces with its name. The ConfigMap is in the Leases' namespace, where only a cluster
	// administrator can write.
	handOverPrefix = "hand-over-"
	handOverFrom   = "from"
)

// Editor is the service account as which a node with a kubelet's identity writes Leases. It is zero for other credentials.
type Editor struct {
	Client kubernetes.Interface
	// Account is its name, in the Leases' namespace.
	Account string
}

// NewCluster returns the API server as the workers see it. It keeps the ownership Leases in leaseNamespace.
func NewCluster(client kubernetes.Interface, editor Editor, leaseNamespace string) ownership.Cluster {
	editor.Client = cmp.Or(editor.Client, client)
	return cluster{client, editor, leaseNamespace, make(locks.Semaphore, maxClusterRequests), new(sync.Map)}
}

// cluster caches no object, because its answers decide who gets a VM's state.
type cluster struct {
	client         kubernetes.Interface
	editor         Editor
	leaseNamespace string
	requests       locks.Semaphore
	// resources has the servedKind of each schema.GroupKind that has been looked up.
	resources *sync.Map
}

// ID returns the UID of kube-system.
func (c cluster) ID(ctx context.Context) (string, error) {
	system, err := call(ctx, c, func(ctx context.Context) (*corev1.Namespace, error) {
		return c.client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	})
	if err != nil {
		return "", fmt.Errorf("identify the cluster: %w", err)
	}
	return string(system.UID), nil
}

// call makes one request, within the limits on concurrency and time.
func call[T any](ctx context.Context, c cluster, request func(context.Context) (T, error)) (answer T, err error) {
	err = c.requests.Within(ctx, apicall.Timeout, func(ctx context.Context) (err error) {
		answer, err = request(ctx)
		return err
	})
	if apierrors.IsForbidden(err) && !refusedByPolicy(err) {
		err = fmt.Errorf("%w; apply deploy/rbac.yaml", err)
	}
	return answer, err
}

func (c cluster) Namespace(ctx context.Context, name string) (ownership.Namespace, error) {
	found, err := call(ctx, c, func(ctx context.Context) (*corev1.Namespace, error) {
		return c.client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
	})
	if apicall.IsAbsent(err) {
		return ownership.Namespace{}, nil
	}
	if err != nil {
		return ownership.Namespace{}, fmt.Errorf("read the pod's namespace: %w", err)
	}
	return ownership.Namespace{Name: name, UID: string(found.UID), Created: found.CreationTimestamp.Time}, nil
}

func (c cluster) HandOver(ctx context.Context, to ownership.Namespace) (ownership.HandOver, error) {
	name := handOverPrefix + to.UID
	handOver := ownership.HandOver{Command: fmt.Sprintf("kubectl --namespace %s create configmap %s", c.leaseNamespace, name)}
	found, err := call(ctx, c, func(ctx context.Context) (*corev1.ConfigMap, error) {
		return c.client.CoreV1().ConfigMaps(c.leaseNamespace).Get(ctx, name, metav1.GetOptions{})
	})
	if apicall.IsAbsent(err) {
		return handOver, nil
	}
	if err != nil {
		return handOver, fmt.Errorf("find out whether earlier state has been handed over: %w", err)
	}
	handOver.Granted = true
	handOver.From = strings.TrimSpace(found.Data[handOverFrom])
	return handOver, nil
}

// PodExists lists the pod, because a node may get only its own.
func (c cluster) PodExists(ctx context.Context, id spec.Pod) (bool, error) {
	list, err := call(ctx, c, func(ctx context.Context) (*corev1.PodList, error) {
		return c.client.CoreV1().Pods(id.Namespace).List(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: id.Name}))
	})
	if err != nil {
		return false, fmt.Errorf("find out whether the pod %.253s still has the VM name: %w", id.Name, err)
	}
	return slices.ContainsFunc(list.Items, func(pod corev1.Pod) bool { return string(pod.UID) == id.UID && pod.DeletionTimestamp == nil }), nil
}

// OutOfService lists the Node, because a node may get only its own.
func (c cluster) OutOfService(ctx context.Context, node string) (bool, error) {
	list, err := call(ctx, c, func(ctx context.Context) (*corev1.NodeList, error) {
		return c.client.CoreV1().Nodes().List(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: node}))
	})
	if err != nil {
		return false, fmt.Errorf("find out whether the node %.253s is out of service: %w", node, err)
	}
	return len(list.Items) == 1 && slices.ContainsFunc(list.Items[0].Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService }), nil
}
