package provider

import (
	"context"
	"log/slog"
	"strings"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// runPodController runs the virtual-kubelet library's pod controller. Its callbacks never block or fail, and its
// client cannot write to pods, so the publisher stays the only writer.
func (p *Provider) runPodController(ctx context.Context) error {
	core := p.factory.Core().V1()
	controller, err := node.NewPodController(node.PodControllerConfig{
		PodClient:     guardedClient{p},
		PodInformer:   p.pods,
		Provider:      callbacks{p},
		EventRecorder: noEvents{},
		// At the default of ten a second, the callbacks would go on long after a burst of changes.
		SyncPodsFromKubernetesRateLimiter: &workqueue.TypedBucketRateLimiter[any]{Limiter: rate.NewLimiter(100, 1)},
		// The library requires these informers. They are never started, because they would watch the whole
		// cluster.
		ConfigMapInformer:         core.ConfigMaps(),
		SecretInformer:            core.Secrets(),
		ServiceInformer:           core.Services(),
		SkipDownwardAPIResolution: true,
	})
	if err != nil {
		return err
	}
	return controller.Run(ctx, 1)
}

// callbacks implements the library's provider interface. Create, update and delete all resync the pod, because the
// library chooses among them by pod name and from stale copies.
type callbacks struct{ provider *Provider }

func (c callbacks) CreatePod(_ context.Context, pod *corev1.Pod) error {
	c.provider.syncPod(cache.MetaObjectToName(pod))
	return nil
}

func (c callbacks) UpdatePod(ctx context.Context, pod *corev1.Pod) error {
	return c.CreatePod(ctx, pod)
}

func (c callbacks) DeletePod(ctx context.Context, pod *corev1.Pod) error {
	return c.CreatePod(ctx, pod)
}

func (c callbacks) GetPod(_ context.Context, namespace, name string) (*corev1.Pod, error) {
	if pod, err := c.provider.pods.Lister().Pods(namespace).Get(name); err == nil {
		if _, known := c.provider.machines.Status(string(pod.UID)); known {
			return pod.DeepCopy(), nil
		}
	}
	return nil, errdefs.NotFoundf("pod %s/%s has no VM", namespace, name)
}

func (c callbacks) GetPodStatus(ctx context.Context, namespace, name string) (*corev1.PodStatus, error) {
	pod, err := c.GetPod(ctx, namespace, name)
	if err != nil {
		return nil, err
	}
	return &pod.Status, nil
}

func (c callbacks) GetPods(ctx context.Context) (pods []*corev1.Pod, err error) {
	all, err := c.provider.pods.Lister().List(labels.Everything())
	for _, listed := range all {
		if pod, err := c.GetPod(ctx, listed.Namespace, listed.Name); err == nil {
			pods = append(pods, pod)
		}
	}
	return pods, err
}

// NotifyPods never calls back, because the library would then write whole stale pods. Without this method, the
// library would poll for status instead.
func (callbacks) NotifyPods(context.Context, func(*corev1.Pod)) {}

// guardedClient replaces each of the library's writes to a pod with a request to publish that pod's status.
type guardedClient struct{ provider *Provider }

func (g guardedClient) Pods(namespace string) coreclient.PodInterface {
	return guardedPods{g.provider.client.CoreV1().Pods(namespace), g.provider, namespace}
}

type guardedPods struct {
	coreclient.PodInterface
	provider  *Provider
	namespace string
}

func (g guardedPods) UpdateStatus(_ context.Context, pod *corev1.Pod, _ metav1.UpdateOptions) (*corev1.Pod, error) {
	g.provider.statusQueue.Add(cache.MetaObjectToName(pod))
	return pod, nil
}

// Delete must not delete, because the library calls it for a hibernating pod before its snapshot is safe.
func (g guardedPods) Delete(_ context.Context, name string, _ metav1.DeleteOptions) error {
	g.provider.statusQueue.Add(cache.NewObjectName(g.namespace, name))
	return nil
}

// noEvents drops the library's events, which would report a pod as started as soon as a callback returns.
type noEvents struct{}

func (noEvents) Event(runtime.Object, string, string, string)                                      {}
func (noEvents) Eventf(runtime.Object, string, string, string, ...any)                             {}
func (noEvents) AnnotatedEventf(runtime.Object, map[string]string, string, string, string, ...any) {}

// libraryLog passes on the library's errors. Its other messages describe work that it does not really do here, so
// they show only at the debug level.
type libraryLog struct{ slog.Handler }

func (q libraryLog) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelError || q.Handler.Enabled(ctx, slog.LevelDebug)
}

// Handle drops the message about a deletion that guardedPods prevents.
func (q libraryLog) Handle(ctx context.Context, record slog.Record) error {
	if record.Message == "Force deleting pod in running state" {
		return nil
	}
	return q.Handler.Handle(ctx, record)
}

func (q libraryLog) WithAttrs(attrs []slog.Attr) slog.Handler {
	return libraryLog{q.Handler.WithAttrs(attrs)}
}
func (q libraryLog) WithGroup(name string) slog.Handler { return libraryLog{q.Handler.WithGroup(name)} }

// The library logs a failed port forward as an error of the node's, although the caller has already been told.
// This filters those errors out.
func init() {
	standard := utilruntime.ErrorHandlers
	utilruntime.ErrorHandlers = []utilruntime.ErrorHandler{func(ctx context.Context, err error, message string, pairs ...any) {
		if err != nil && strings.HasPrefix(err.Error(), "error forwarding port") {
			return
		}
		for _, handle := range standard {
			handle(ctx, err, message, pairs...)
		}
	}}
}
