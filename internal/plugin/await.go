package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/provider/keys"
)

// These are values of keys.StateAnnotation.
const (
	ready      = "ready"
	hibernated = "hibernated"
	failed     = "failed"
)

var errDeleted = errors.New("it has been deleted")

type collection[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

type object interface {
	metav1.Object
	runtime.Object
}

// await follows an object until check has nothing left to wait for, or fails. It outlasts an outage of the API server.
// Start must be as the API server has returned it, so that no older version is judged.
func await[T object, L runtime.Object](ctx context.Context, c *Client, of collection[L], start T, check func(T) (awaited string, err error)) (T, error) {
	only := fields.OneTermEqualSelector("metadata.name", start.GetName()).String()
	following, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	last, awaited := start, ""
	judge := func(now T) {
		var err error
		switch {
		case following.Err() != nil:
		case now.GetUID() != start.GetUID():
			stop(errDeleted)
		default:
			last = now
			if awaited, err = check(now); awaited == "" || err != nil {
				stop(err)
			}
			c.Progress(start.GetName() + ": " + cmp.Or(awaited, "done"))
		}
	}
	judge(start)
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: start,
		ListerWatcher: cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
				list, err := of.List(ctx, metav1.ListOptions{FieldSelector: only})
				switch {
				case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err):
					stop(err)
				case err == nil && meta.LenList(list) == 0:
					stop(errDeleted)
				}
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.FieldSelector = only
				return of.Watch(ctx, options)
			},
		}, listsFirst{}),
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(added any) { judge(added.(T)) },
			UpdateFunc: func(_, changed any) { judge(changed.(T)) },
			DeleteFunc: func(any) { stop(errDeleted) },
		},
	})
	informer.RunWithContext(following)
	switch err := context.Cause(following); {
	case ctx.Err() != nil:
		return last, fmt.Errorf("%s: %w; the request stands, and the last news was: %s", start.GetName(), context.Cause(ctx), awaited)
	case errors.Is(err, context.Canceled):
		return last, nil
	default:
		return last, fmt.Errorf("%s: %w", start.GetName(), err)
	}
}

// listsFirst has an informer begin with a list, which alone shows that an object is gone already.
type listsFirst struct{}

func (listsFirst) IsWatchListSemanticsUnSupported() bool { return true }

// awaitDeletion returns once the object is gone.
func awaitDeletion[T object, L runtime.Object](ctx context.Context, c *Client, of collection[L], start T, awaited func(T) string) error {
	_, err := await(ctx, c, of, start, func(now T) (string, error) { return awaited(now), nil })
	if errors.Is(err, errDeleted) {
		return nil
	}
	return err
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	if n := slices.IndexFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); n >= 0 {
		return pod.Status.Conditions[n]
	}
	return corev1.PodCondition{}
}

func wantsHibernation(pod *corev1.Pod) bool {
	return strings.EqualFold(strings.TrimSpace(pod.Annotations[keys.HibernateAnnotation]), "true")
}

// news says what a pod is doing.
func news(pod *corev1.Pod) string {
	return cmp.Or(pod.Annotations[keys.MessageAnnotation], condition(pod, corev1.PodScheduled).Message, "waiting for the node")
}

// awaitPod waits until the node has served a request, and the VM is as its pod wants. Served may be nil.
// A failure that the pod showed before the request counts only once the node has had time to try again.
func (c *Client) awaitPod(ctx context.Context, start *corev1.Pod, served func(*corev1.Pod) (awaited string, err error)) (*corev1.Pod, error) {
	const patience = 30 * time.Second
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	failure := func(pod *corev1.Pod) string {
		if pod.Annotations[keys.StateAnnotation] != failed {
			return ""
		}
		return news(pod)
	}
	old := failure(start)
	retried := time.AfterFunc(patience, func() { giveUp(errors.New("it still fails")) })
	defer retried.Stop()
	return await(ctx, c, c.pods(), start, func(pod *corev1.Pod) (awaited string, err error) {
		if failure(pod) == "" {
			old = ""
			retried.Stop()
		}
		if served != nil {
			awaited, err = served(pod)
		}
		wanted := ready
		if wantsHibernation(pod) {
			wanted = hibernated
		}
		switch {
		case err != nil:
			return "", err
		case hasEnded(pod):
			return "", fmt.Errorf("the pod has ended with the phase %s", pod.Status.Phase)
		case failure(pod) != old:
			return "", errors.New(failure(pod))
		case awaited == "" && pod.Annotations[keys.StateAnnotation] != wanted:
			return news(pod), nil
		default:
			return awaited, nil
		}
	})
}
