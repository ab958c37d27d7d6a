package apicall

import (
	"context"
	"errors"
	"net/url"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// UntilAnswered repeats a request until it reaches the API server. A request that the server refuses is left to
// client-go's slower back-off.
func UntilAnswered[T any](ctx context.Context, request func() (T, error)) (T, error) {
	for attempt := 0; ; attempt++ {
		answer, err := request()
		if _, unreached := errors.AsType[*url.Error](err); !unreached {
			return answer, err
		}
		if cancelled := Reconnect.Sleep(ctx, attempt); cancelled != nil {
			return answer, err
		}
	}
}

// ResyncPeriod is how often a Cache shows all its objects again to a library's handler. OnChange gets only changes.
const ResyncPeriod = time.Minute

// Collection is a typed client of one kind of object, whose lists have the type L.
type Collection[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Cache follows the objects of one kind, and keeps only what it needs of each, as a T.
type Cache[T metav1.Object] struct{ cache.SharedIndexInformer }

// NewCache returns a cache of the objects that match a field selector. It reconnects as soon as the API server is back.
func NewCache[T metav1.Object, O runtime.Object, L runtime.Object](of Collection[L], example O, fields string, trim func(O) T) Cache[T] {
	informer := cache.NewSharedIndexInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector = fields
			return UntilAnswered(ctx, func() (L, error) { return of.List(ctx, options) })
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = fields
			return UntilAnswered(ctx, func() (watch.Interface, error) { return of.Watch(ctx, options) })
		},
	}, example, ResyncPeriod, cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc})
	// This fails only after the informer has started. It may be given an object that it has trimmed before.
	_ = informer.SetTransform(func(object any) (any, error) {
		if whole, is := object.(O); is {
			return trim(whole), nil
		}
		return object, nil
	})
	return Cache[T]{informer}
}

// Identity returns the metadata by which a cache knows an object.
func Identity(of metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: of.Namespace, Name: of.Name, UID: of.UID, ResourceVersion: of.ResourceVersion}
}

// All returns every object.
func (c Cache[T]) All() []T { return typed[T](c.GetStore().List()) }

// In returns the objects of one namespace.
func (c Cache[T]) In(namespace string) []T { return c.Indexed(cache.NamespaceIndex, namespace) }

// Indexed returns the objects that an index has under a key.
func (c Cache[T]) Indexed(index, key string) []T {
	found, _ := c.GetIndexer().ByIndex(index, key) // The index exists.
	return typed[T](found)
}

// Get returns the named object. The namespace is empty for a kind that has none.
func (c Cache[T]) Get(namespace, name string) (object T, found bool) {
	stored, _, _ := c.GetStore().GetByKey(cache.NewObjectName(namespace, name).String()) // The store never fails.
	object, found = stored.(T)
	return object, found
}

// OnChange calls changed after each change, from one goroutine. Before is zero for a new object, and after for a deleted one.
func (c Cache[T]) OnChange(changed func(before, after T)) {
	var none T
	// This fails only after the informer has stopped.
	_, _ = c.AddEventHandlerWithResyncPeriod(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(added any) { changed(none, added.(T)) },
		UpdateFunc: func(before, after any) { changed(before.(T), after.(T)) },
		DeleteFunc: func(deleted any) {
			if tombstone, is := deleted.(cache.DeletedFinalStateUnknown); is {
				deleted = tombstone.Obj
			}
			if last, is := deleted.(T); is {
				changed(last, none)
			}
		},
	}, 0)
}

func typed[T metav1.Object](objects []any) []T {
	all := make([]T, len(objects))
	for n, object := range objects {
		all[n] = object.(T)
	}
	return all
}
