package provider

import (
	"context"
	"log/slog"
	"strings"

	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
)

// runPodController runs the virtual-kubelet library's controller, with callbacks
// that cannot block or fail and a client that cannot do harm.
func (p *Provider) runPodController(ctx context.Context) error {
	core := p.factory.Core().V1()
	controller, err := node.NewPodController(node.PodControllerConfig{
		PodClient:     guardedClient{p},
		PodInformer:   p.pods,
		Provider:      callbacks{p},
		EventRecorder: noEvents{},
		// Required, but never started: they would watch the whole cluster's Secrets.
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

// callbacks all do the same, because the library's choice among them rests on
// names and on stale copies.
type callbacks struct{ provider *Provider }

func (c callbacks) CreatePod(_ context.Context, pod *corev1.Pod) error {
	c.provider.handOver(cache.MetaObjectToName(pod))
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

// NotifyPods never calls back, since the library would write whole stale pods.
// Without this method it would poll instead.
func (callbacks) NotifyPods(context.Context, func(*corev1.Pod)) {}

// guardedClient turns the library's writes into a prompt for the publisher.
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
	g.provider.stale.Add(cache.MetaObjectToName(pod))
	return pod, nil
}

// Delete is called for a hibernating pod before its snapshot is safe.
func (g guardedPods) Delete(_ context.Context, name string, _ metav1.DeleteOptions) error {
	g.provider.stale.Add(cache.NewObjectName(g.namespace, name))
	return nil
}

// noEvents drops the library's events, which report a callback's return as the pod's success.
type noEvents struct{}

func (noEvents) Event(runtime.Object, string, string, string)                                      {}
func (noEvents) Eventf(runtime.Object, string, string, string, ...any)                             {}
func (noEvents) AnnotatedEventf(runtime.Object, map[string]string, string, string, string, ...any) {}

// quiet passes on the library's errors. Its lesser messages describe work that
// it does not do here, and show only at the debug level.
type quiet struct{ slog.Handler }

func (q quiet) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelError || q.Handler.Enabled(ctx, slog.LevelDebug)
}

// Handle drops the news of a deletion that guardedPods prevents.
func (q quiet) Handle(ctx context.Context, record slog.Record) error {
	if record.Message == "Force deleting pod in running state" {
		return nil
	}
	return q.Handler.Handle(ctx, record)
}

func (q quiet) WithAttrs(attrs []slog.Attr) slog.Handler { return quiet{q.Handler.WithAttrs(attrs)} }
func (q quiet) WithGroup(name string) slog.Handler       { return quiet{q.Handler.WithGroup(name)} }

// The library reports what goes wrong with a forwarded port, of which the caller has been told, as if it were the node's fault.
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
