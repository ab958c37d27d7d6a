// Package checkpoints keeps checkpoints as VMCheckpoint objects. It tells pods which are asked of them, and removes a
// deleted one from the registry.
package checkpoints

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/checkpoint"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	// finalizer is on each checkpoint that may have tags.
	finalizer = "torpor.vm/registry"
	// vmLabel is a hash of the VM name.
	vmLabel = "torpor.vm/name-hash"
	// writtenFor names a pod of the node that last wrote the object, by which deploy/admission.yaml allows that.
	writtenFor = "torpor.vm/written-for"
)

// Catalog implements checkpoint.Catalog.
type Catalog struct{ Client *api.Client }

func fromObject(o *api.VMCheckpoint) checkpoint.Checkpoint {
	return checkpoint.Checkpoint{
		Namespace: o.Namespace, Name: o.Name, UID: string(o.UID), Pod: o.Spec.Pod, Kind: checkpoint.Kind(o.Spec.Kind), Status: checkpoint.Status(o.Status),
	}
}

func hashOf(vm string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(vm))) }

// explain returns nil for nil.
func explain(err error, name string) error {
	switch {
	case err == nil:
		return nil
	case apicall.IsAbsent(err), errors.Is(err, checkpoint.ErrGone):
		return checkpoint.ErrGone
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
		err = fmt.Errorf("%w; apply Torpor's manifests", err)
	}
	return lifecycle.Because(lifecycle.Cluster, fmt.Errorf("the checkpoint %.253s: %w", name, err))
}

func (c Catalog) get(ctx context.Context, namespace, name string) (*api.VMCheckpoint, error) {
	object, err := c.Client.Checkpoints(namespace).Get(ctx, name, metav1.GetOptions{})
	if err == nil && object.DeletionTimestamp != nil {
		err = checkpoint.ErrGone
	}
	return object, err
}

// Get implements checkpoint.Catalog.
func (c Catalog) Get(ctx context.Context, namespace, name string) (checkpoint.Checkpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	object, err := c.get(ctx, namespace, name)
	if err != nil {
		return checkpoint.Checkpoint{}, explain(err, name)
	}
	return fromObject(object), nil
}

// List implements checkpoint.Catalog.
func (c Catalog) List(ctx context.Context, vm spec.Name) (all []checkpoint.Checkpoint, err error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	list, err := c.Client.Checkpoints(vm.Namespace).List(ctx, metav1.ListOptions{LabelSelector: vmLabel + "=" + hashOf(vm.VM)})
	if err != nil {
		return nil, fmt.Errorf("list the VM's checkpoints: %w", err)
	}
	for _, object := range list.Items {
		if object.DeletionTimestamp == nil && object.Status.VM == vm.VM {
			all = append(all, fromObject(object))
		}
	}
	return all, nil
}

// Ask implements checkpoint.Catalog.
func (c Catalog) Ask(ctx context.Context, by spec.Pod, asked checkpoint.Checkpoint) (checkpoint.Checkpoint, error) {
	found, err := c.Get(ctx, asked.Namespace, asked.Name)
	if !errors.Is(err, checkpoint.ErrGone) {
		return found, err
	}
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Pod", Name: by.Name, UID: types.UID(by.UID)}
	if kind, name, has := strings.Cut(asked.Owner.Name, "/"); has {
		owner = metav1.OwnerReference{APIVersion: asked.Owner.APIVersion, Kind: kind, Name: name, UID: types.UID(asked.Owner.UID)}
	}
	object, err := c.Client.Checkpoints(asked.Namespace).Create(ctx, &api.VMCheckpoint{
		ObjectMeta: metav1.ObjectMeta{Name: asked.Name, Annotations: map[string]string{writtenFor: by.Name}, OwnerReferences: []metav1.OwnerReference{owner}},
		Spec:       api.CheckpointSpec{Pod: asked.Pod, Kind: string(asked.Kind)},
	}, metav1.CreateOptions{})
	switch {
	case apierrors.IsAlreadyExists(err):
		return c.Get(ctx, asked.Namespace, asked.Name)
	case err != nil:
		return found, explain(err, asked.Name)
	default:
		return fromObject(object), nil
	}
}

// change calls write with the newest version of a checkpoint, until there is no conflict.
func (c Catalog) change(ctx context.Context, which checkpoint.Checkpoint, write func(context.Context, *api.VMCheckpoint) error) error {
	ctx, cancel := context.WithTimeout(ctx, apicall.Timeout)
	defer cancel()
	return explain(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		object, err := c.get(ctx, which.Namespace, which.Name)
		switch {
		case err != nil:
			return err
		case string(object.UID) != which.UID:
			return checkpoint.ErrGone
		default:
			return write(ctx, object)
		}
	}), which.Name)
}

// Save implements checkpoint.Catalog.
func (c Catalog) Save(ctx context.Context, by spec.Pod, saved checkpoint.Checkpoint) error {
	objects := c.Client.Checkpoints(saved.Namespace)
	return c.change(ctx, saved, func(ctx context.Context, object *api.VMCheckpoint) (err error) {
		if object.Taken() {
			return nil
		}
		before := *object.DeepCopy()
		if len(saved.Repositories) > 0 {
			metav1.SetMetaDataLabel(&object.ObjectMeta, vmLabel, hashOf(saved.VM))
			object.Finalizers = append(withoutFinalizer(object), finalizer)
		}
		// A controller stays an owner, and so does one that a user has set.
		ownedByPod := len(object.OwnerReferences) == 1 && object.OwnerReferences[0].Kind == "Pod"
		if saved.Taken() && ownedByPod && (saved.Kind == checkpoint.Scheduled || saved.Kind == checkpoint.Undo) {
			object.OwnerReferences = nil
		}
		if !reflect.DeepEqual(before, object.ObjectMeta) {
			metav1.SetMetaDataAnnotation(&object.ObjectMeta, writtenFor, by.Name)
			if object, err = objects.Update(ctx, object, metav1.UpdateOptions{}); err != nil {
				return err
			}
		}
		object.Status = api.CheckpointStatus(saved.Status)
		_, err = objects.UpdateStatus(ctx, object, metav1.UpdateOptions{})
		return err
	})
}

func withoutFinalizer(object *api.VMCheckpoint) []string {
	return slices.DeleteFunc(slices.Clone(object.Finalizers), func(name string) bool { return name == finalizer })
}

// Delete implements checkpoint.Catalog.
func (c Catalog) Delete(ctx context.Context, by spec.Pod, deleted checkpoint.Checkpoint) error {
	objects := c.Client.Checkpoints(deleted.Namespace)
	err := c.change(ctx, deleted, func(ctx context.Context, object *api.VMCheckpoint) error {
		if object.Annotations[writtenFor] != by.Name {
			metav1.SetMetaDataAnnotation(&object.ObjectMeta, writtenFor, by.Name)
			if _, err := objects.Update(ctx, object, metav1.UpdateOptions{}); err != nil {
				return err
			}
		}
		return objects.Delete(ctx, object.Name, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(deleted.UID)})
	})
	if errors.Is(err, checkpoint.ErrGone) {
		return nil
	}
	return err
}
