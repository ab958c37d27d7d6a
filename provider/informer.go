package provider

import (
	"context"
	"errors"
	"net/url"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
)

// podInformer follows the pods of one node. It reconnects by itself, because
// client-go would leave the node deaf for up to a minute after an outage.
func podInformer(node string) func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer {
	return func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		pods, here := client.CoreV1().Pods(metav1.NamespaceAll), fields.OneTermEqualSelector("spec.nodeName", node).String()
		return cache.NewSharedIndexInformer(&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				options.FieldSelector = here
				return untilAnswered(ctx, func() (runtime.Object, error) { return pods.List(ctx, options) })
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = here
				return untilAnswered(ctx, func() (watch.Interface, error) { return pods.Watch(ctx, options) })
			},
		}, &corev1.Pod{}, resync, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	}
}

// untilAnswered repeats a request that did not reach the API server. One that
// the server refused is left to client-go's slower pace.
func untilAnswered[T any](ctx context.Context, request func() (T, error)) (T, error) {
	for attempt := 0; ; attempt++ {
		answer, err := request()
		if _, unreached := errors.AsType[*url.Error](err); !unreached || reconnect.Sleep(ctx, attempt) != nil {
			return answer, err
		}
	}
}
