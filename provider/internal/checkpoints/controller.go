package checkpoints

import (
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	// maxRequests is how many of a pod's requests its worker knows of at once. The others follow.
	maxRequests = 64
	// othersWait is how long the node that took a checkpoint has to remove it, before any other node does.
	othersWait = 30 * time.Second
	// askedOf is the index of the checkpoints that wait, by their pod.
	askedOf = "askedOf"
)

// Config is what a Controller needs.
type Config struct {
	Client *api.Client
	Node   string
	// Asked is called when the requests of a pod have changed.
	Asked func(pod cache.ObjectName)
	// Untag removes a checkpoint from the registry. It is nil on a node that has none.
	Untag func(context.Context, checkpoint.Checkpoint) error
	Log   *slog.Logger
}

// Controller follows the cluster's checkpoints.
type Controller struct {
	Config
	all      apicall.Cache[*summary]
	removals workqueue.TypedRateLimitingInterface[cache.ObjectName]
}

// summary is what the controller keeps of a checkpoint.
type summary struct {
	metav1.ObjectMeta
	// pod is empty unless the checkpoint is still to be taken.
	pod     string
	forFork bool
	// remove is true if it has been deleted and may have tags, and own if this node has pushed those.
	remove, own bool
}

// New returns a controller that does nothing until it is run.
func New(config Config) *Controller {
	c := &Controller{Config: config}
	c.all = apicall.NewCache(c.Client.Checkpoints(metav1.NamespaceAll), &api.VMCheckpoint{}, "", c.summarize)
	_ = c.all.AddIndexers(cache.Indexers{askedOf: func(object any) ([]string, error) { // This fails only for a name that is taken.
		if s := object.(*summary); s.pod != "" {
			return []string{cache.NewObjectName(s.Namespace, s.pod).String()}, nil
		}
		return nil, nil
	}})
	return c
}

func (c *Controller) summarize(object *api.VMCheckpoint) *summary {
	s := &summary{ObjectMeta: apicall.Identity(object.ObjectMeta), own: object.Status.Node == c.Node}
	s.CreationTimestamp = object.CreationTimestamp
	switch {
	case object.DeletionTimestamp != nil:
		s.remove = slices.Contains(object.Finalizers, finalizer)
	case !object.Taken() && !object.Status.Refused:
		s.pod, s.forFork = object.Spec.Pod, checkpoint.Kind(object.Spec.Kind) == checkpoint.ForFork
	}
	return s
}

// Requests returns the checkpoints that are asked of a pod, the oldest first.
func (c *Controller) Requests(pod cache.ObjectName) (requests []spec.CheckpointRequest) {
	asked := c.all.Indexed(askedOf, pod.String())
	slices.SortFunc(asked, func(a, b *summary) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})
	for _, s := range asked[:min(len(asked), maxRequests)] {
		requests = append(requests, spec.CheckpointRequest{Name: s.Name, UID: string(s.UID), ForFork: s.forFork})
	}
	return requests
}

// Run runs until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	c.removals = workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](time.Second, 5*time.Minute))
	c.all.OnChange(c.changed)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { c.all.RunWithContext(ctx) })
	apicall.Work(ctx, c.removals, c.remove, func(name cache.ObjectName, err error) {
		c.Log.Warn("cannot remove a deleted checkpoint; retrying", "checkpoint", name.String(), "error", err)
	})
}

func (c *Controller) changed(before, after *summary) {
	for _, s := range []*summary{before, after} {
		if s != nil && s.pod != "" {
			c.Asked(cache.NewObjectName(s.Namespace, s.pod))
		}
	}
	switch {
	case after == nil || !after.remove || c.Untag == nil:
	case after.own:
		c.removals.Add(cache.MetaObjectToName(after))
	default:
		c.removals.AddAfter(cache.MetaObjectToName(after), othersWait+rand.N(othersWait))
	}
}

func (c *Controller) remove(ctx context.Context, name cache.ObjectName) error {
	if s, exists := c.all.Get(name.Namespace, name.Name); !exists || !s.remove {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	objects := c.Client.Checkpoints(name.Namespace)
	object, err := objects.Get(ctx, name.Name, metav1.GetOptions{})
	if err != nil || object.DeletionTimestamp == nil {
		return err
	}
	if err := c.Untag(ctx, fromObject(object)); err != nil {
		return err
	}
	object.Finalizers = withoutFinalizer(object)
	_, err = objects.Update(ctx, object, metav1.UpdateOptions{})
	return err
}
