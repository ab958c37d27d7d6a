package apicall

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
)

// Work handles the items of a queue until ctx ends, and then shuts that down. It retries an item until that succeeds or
// its object is gone. Conflicts are routine. Of other failures, warn is told of the first and every tenth.
func Work[T comparable](ctx context.Context, queue workqueue.TypedRateLimitingInterface[T], handle func(context.Context, T) error, warn func(T, error)) {
	defer context.AfterFunc(ctx, queue.ShutDown)()
	for {
		item, closed := queue.Get()
		if closed {
			return
		}
		err := handle(ctx, item)
		if err == nil || IsAbsent(err) {
			queue.Forget(item)
		} else if ctx.Err() == nil {
			if !apierrors.IsConflict(err) && queue.NumRequeues(item)%10 == 0 {
				warn(item, err)
			}
			queue.AddRateLimited(item)
		}
		queue.Done(item)
	}
}
