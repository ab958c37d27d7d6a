package provider

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/apicall"
	"github.com/torpor/torpor/provider/internal/podspec"
)

const cocoonSetGroup = "cocoonset.cocoonstack.io"

// TopController returns the controller of a ReplicaSet or Job, because a Deployment or CronJob replaces those with
// differently named ones. Any other controller is its own top.
func (c cluster) TopController(ctx context.Context, namespace string, controller spec.Controller) (spec.Controller, error) {
	var object metav1.Object
	var err error
	switch kind, name, _ := strings.Cut(controller.Name, "/"); kind {
	case "ReplicaSet":
		object, err = call(ctx, c, func(ctx context.Context) (*appsv1.ReplicaSet, error) {
			return c.client.AppsV1().ReplicaSets(namespace).Get(ctx, name, metav1.GetOptions{})
		})
	case "Job":
		object, err = call(ctx, c, func(ctx context.Context) (*batchv1.Job, error) {
			return c.client.BatchV1().Jobs(namespace).Get(ctx, name, metav1.GetOptions{})
		})
	default:
		return controller, nil
	}
	if apicall.IsAbsent(err) {
		return controller, nil
	}
	if err != nil {
		return controller, fmt.Errorf("find the controller of %.320s: %w", controller.Name, err)
	}
	if top := metav1.GetControllerOf(object); top != nil && (controller.UID == "" || controller.UID == string(object.GetUID())) {
		return podspec.ControllerOf(*top), nil
	}
	return controller, nil
}

// SetDeleted reports whether the controller is a CocoonSet that has been deleted.
func (c cluster) SetDeleted(ctx context.Context, namespace, controller, uid string) (bool, error) {
	name, isSet := strings.CutPrefix(controller, "CocoonSet/")
	if !isSet {
		return false, nil
	}
	apis := c.client.Discovery().RESTClient()
	set, err := getJSON[metav1.PartialObjectMetadata](ctx, c, apis.Get().AbsPath("apis", cocoonSetGroup, "v1").Namespace(namespace).Resource("cocoonsets").Name(name))
	if err == nil {
		return string(set.UID) != uid || set.DeletionTimestamp != nil, nil
	}
	if apicall.IsAbsent(err) {
		return true, nil
	}
	// If the operator's CRD is not installed, the API server's 404 looks like a proxy's. The list of API groups
	// tells them apart.
	if apierrors.IsNotFound(err) {
		list, _ := getJSON[metav1.APIGroupList](ctx, c, apis.Get().AbsPath("apis")) // After an error the list is empty.
		if len(list.Groups) > 0 && !slices.ContainsFunc(list.Groups, func(g metav1.APIGroup) bool { return g.Name == cocoonSetGroup }) {
			return true, nil
		}
	}
	return false, fmt.Errorf("find out whether the CocoonSet %.253s still exists: %w", name, err)
}

// controllerObject is what the node reads of a controller of any kind.
type controllerObject struct {
	metav1.PartialObjectMetadata
	Status struct {
		// Conditions are decoded only if they are needed, since not every kind has the usual ones.
		Conditions json.RawMessage `json:"conditions"`
	} `json:"status"`
}

// LifetimeOver counts neither an error nor a kind that the API server does not serve as the controller's end.
func (c cluster) LifetimeOver(ctx context.Context, namespace string, lifetime spec.Lifetime) (bool, error) {
	object, err := c.getController(ctx, namespace, lifetime.Controller)
	switch {
	case apicall.IsAbsent(err):
		return true, nil
	case err != nil:
		return false, fmt.Errorf("read %.320s: %w", lifetime.Name, err)
	case string(object.UID) != lifetime.UID:
		return true, nil
	case object.DeletionTimestamp != nil:
		// A controller that leaves its pods behind says nothing of their VMs until it is gone.
		return !slices.Contains(object.Finalizers, metav1.FinalizerOrphanDependents), nil
	case lifetime.EndReason == "" || len(object.Status.Conditions) == 0:
		return false, nil
	}
	var conditions []metav1.Condition
	if err := json.Unmarshal(object.Status.Conditions, &conditions); err != nil {
		return false, fmt.Errorf("read the conditions of %.320s: %w", lifetime.Name, err)
	}
	// A condition from before the last edit may be about to change.
	return slices.ContainsFunc(conditions, func(c metav1.Condition) bool {
		return c.Reason == lifetime.EndReason && (c.ObservedGeneration == 0 || c.ObservedGeneration >= object.Generation)
	}), nil
}

func (c cluster) getController(ctx context.Context, namespace string, controller spec.Controller) (object controllerObject, err error) {
	kindName, name, _ := strings.Cut(controller.Name, "/")
	kind := schema.FromAPIVersionAndKind(controller.APIVersion, kindName).GroupKind()
	served, err := c.findKind(ctx, kind)
	if err != nil {
		// The cause is not wrapped, so that a missing kind is not taken for a missing object.
		return object, cmp.Or(ctx.Err(), errors.New(err.Error()))
	}
	request := c.client.Discovery().RESTClient().Get().AbsPath(served.path).NamespaceIfScoped(namespace, served.Namespaced).Resource(served.Name).Name(name)
	if object, err = getJSON[controllerObject](ctx, c, request); err != nil && !apicall.IsAbsent(err) {
		c.resources.Delete(kind)
	}
	return object, err
}

// servedKind says where the objects of one kind are.
type servedKind struct {
	path string
	metav1.APIResource
}

// findKind goes by the versions that are served now, since a VM may outlast the one that its pod named.
func (c cluster) findKind(ctx context.Context, kind schema.GroupKind) (found servedKind, err error) {
	if known, is := c.resources.Load(kind); is {
		return known.(servedKind), nil
	}
	apis, paths := c.client.Discovery().RESTClient(), []string{"/api/v1"}
	if kind.Group != "" {
		list, err := getJSON[metav1.APIGroupList](ctx, c, apis.Get().AbsPath("apis"))
		if err != nil {
			return found, err
		}
		paths = nil
		if n := slices.IndexFunc(list.Groups, func(g metav1.APIGroup) bool { return g.Name == kind.Group }); n >= 0 {
			for _, version := range list.Groups[n].Versions {
				paths = append(paths, "/apis/"+version.GroupVersion)
			}
		}
	}
	for _, path := range paths {
		list, err := getJSON[metav1.APIResourceList](ctx, c, apis.Get().AbsPath(path))
		if err != nil {
			return found, err
		}
		if n := slices.IndexFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Kind == kind.Kind && !strings.Contains(r.Name, "/") }); n >= 0 {
			found = servedKind{path, list.APIResources[n]}
			c.resources.Store(kind, found)
			return found, nil
		}
	}
	return found, fmt.Errorf("the API server does not serve %.320s; if that is for good, discard the VM's state with `kubectl torpor rm`", kind)
}

func getJSON[T controllerObject | metav1.PartialObjectMetadata | metav1.APIGroupList | metav1.APIResourceList](ctx context.Context, c cluster, request *rest.Request) (T, error) {
	return call(ctx, c, func(ctx context.Context) (object T, err error) {
		result := request.SetHeader("Accept", "application/json").Do(ctx)
		if err := result.Error(); err != nil {
			return object, err
		}
		text, _ := result.Raw() // Raw returns the error that was checked above.
		err = json.Unmarshal(text, &object)
		return object, err
	})
}
