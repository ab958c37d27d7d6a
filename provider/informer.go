package provider

import (
	"context"
	"errors"
	"net/url"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/provider/internal/apicall"
)

// podInformer follows the pods of one node. It reconnects by itself, because
// client-go would leave the node deaf for up to a minute after an outage.
func podInformer(node string) func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer {
	return func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		pods, here := client.CoreV1().Pods(metav1.NamespaceAll), fields.OneTermEqualSelector("spec.nodeName", node).String()
		var informer cache.SharedIndexInformer
		list := func(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
			options.FieldSelector = here
			return untilAnswered(ctx, func() (*corev1.PodList, error) { return pods.List(ctx, options) })
		}
		justListed := false
		informer = cache.NewSharedIndexInformer(&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				justListed = true
				return list(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = here
				return untilAnswered(ctx, func() (_ watch.Interface, err error) {
					now, resumed := &corev1.PodList{}, !justListed && options.SendInitialEvents == nil
					if justListed = false; resumed {
						if now, err = list(ctx, metav1.ListOptions{ResourceVersion: options.ResourceVersion}); err != nil {
							return nil, err
						}
					}
					changes, err := pods.Watch(ctx, options)
					if err != nil {
						return nil, err
					}
					return watch.Filter(changes, withoutHindsight(now, informer.GetStore())), nil
				})
			},
		}, &corev1.Pod{}, resync, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
		// They are half of a pod's size, and of no use here.
		_ = informer.SetTransform(func(object any) (any, error) { // It fails only once started.
			if pod, is := object.(*corev1.Pod); is && pod.ManagedFields != nil {
				pod.ManagedFields = nil
			}
			return object, nil
		})
		return informer
	}
}

// withoutHindsight hides how pods came to their end before the given list, which a
// resumed watch would replay. Whoever removes a pod from a node that is out of reach
// wants it to run elsewhere, so such a pod only vanishes, as it was last known.
func withoutHindsight(now *corev1.PodList, known cache.Store) watch.FilterFunc {
	left := sets.New[types.UID]()
	for _, pod := range now.Items {
		left.Insert(pod.UID)
	}
	until, _ := strconv.ParseUint(now.ResourceVersion, 10, 64) // Zero hides nothing.
	return func(event watch.Event) (watch.Event, bool) {
		pod, is := event.Object.(*corev1.Pod)
		if !is || event.Type == watch.Bookmark || left.Has(pod.UID) {
			return event, true
		}
		if version, err := strconv.ParseUint(pod.ResourceVersion, 10, 64); err != nil || version > until {
			return event, true
		}
		cached, _, _ := known.Get(pod) // A pod always has a key.
		last, has := cached.(*corev1.Pod)
		if !has || last.UID != pod.UID || event.Type != watch.Deleted {
			return watch.Event{Type: watch.Bookmark, Object: pod}, true
		}
		last = last.DeepCopy()
		last.ResourceVersion = pod.ResourceVersion
		return watch.Event{Type: watch.Deleted, Object: last}, true
	}
}

// untilAnswered repeats a request that did not reach the API server. One that
// the server refused is left to client-go's slower pace.
func untilAnswered[T any](ctx context.Context, request func() (T, error)) (T, error) {
	for attempt := 0; ; attempt++ {
		answer, err := request()
		if _, unreached := errors.AsType[*url.Error](err); !unreached || apicall.Reconnect.Sleep(ctx, attempt) != nil {
			return answer, err
		}
	}
}
