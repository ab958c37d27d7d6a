package provider

import (
	"context"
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

// podInformer returns the constructor of an informer for one node's pods. The informer reconnects by itself,
// because client-go's back-off would leave the node without events for up to a minute after an outage.
func podInformer(node string) func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer {
	return func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		pods := client.CoreV1().Pods(metav1.NamespaceAll)
		onThisNode := fields.OneTermEqualSelector("spec.nodeName", node).String()
		var informer cache.SharedIndexInformer
		list := func(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
			options.FieldSelector = onThisNode
			return apicall.UntilAnswered(ctx, func() (*corev1.PodList, error) { return pods.List(ctx, options) })
		}
		justListed := false
		informer = cache.NewSharedIndexInformer(&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				justListed = true
				return list(ctx, options)
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = onThisNode
				return apicall.UntilAnswered(ctx, func() (_ watch.Interface, err error) {
					current := &corev1.PodList{}
					resumed := !justListed && options.SendInitialEvents == nil
					justListed = false
					if resumed {
						current, err = list(ctx, metav1.ListOptions{ResourceVersion: options.ResourceVersion})
						if err != nil {
							return nil, err
						}
					}
					changes, err := pods.Watch(ctx, options)
					if err != nil {
						return nil, err
					}
					return watch.Filter(changes, hideMissedDeletions(current, informer.GetStore())), nil
				})
			},
		}, &corev1.Pod{}, resync, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
		// Managed fields are half of a pod's size, and the node does not use them.
		_ = informer.SetTransform(func(object any) (any, error) { // SetTransform fails only after the informer has started.
			if pod, ok := object.(*corev1.Pod); ok && pod.ManagedFields != nil {
				pod.ManagedFields = nil
			}
			return object, nil
		})
		return informer
	}
}

// hideMissedDeletions filters the events that a resumed watch replays for pods that were already gone when current
// was listed. Whoever deletes a pod from an unreachable node wants it to run elsewhere, and does not want its VM
// discarded. So such a pod disappears in its last known form, without a deletion timestamp.
func hideMissedDeletions(current *corev1.PodList, known cache.Store) watch.FilterFunc {
	remaining := sets.New[types.UID]()
	for _, pod := range current.Items {
		remaining.Insert(pod.UID)
	}
	listVersion, _ := strconv.ParseUint(current.ResourceVersion, 10, 64) // If the version does not parse, nothing is hidden.
	return func(event watch.Event) (watch.Event, bool) {
		pod, ok := event.Object.(*corev1.Pod)
		if !ok || event.Type == watch.Bookmark || remaining.Has(pod.UID) {
			return event, true
		}
		if version, err := strconv.ParseUint(pod.ResourceVersion, 10, 64); err != nil || version > listVersion {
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
