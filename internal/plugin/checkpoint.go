package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
)

// Checkpoint describes one checkpoint. Its JSON form is a stable interface.
type Checkpoint struct {
	// Object is the name of its VMCheckpoint. Name is that without the pod's name and a dot, if it begins with those.
	Name   string `json:"name"`
	Object string `json:"object"`
	Pod    string `json:"pod"`
	Kind   string `json:"kind"`
	// Time is zero until it has been taken. Message then says what holds that up.
	Time    time.Time `json:"time,omitzero"`
	Bytes   int64     `json:"bytes,omitempty"`
	Message string    `json:"message,omitempty"`

	object *api.VMCheckpoint
}

func checkpointOf(o *api.VMCheckpoint) Checkpoint {
	c := Checkpoint{
		Name: strings.TrimPrefix(o.Name, o.Spec.Pod+"."), Object: o.Name, Pod: o.Spec.Pod, Kind: cmp.Or(o.Spec.Kind, "named"),
		Time: o.Status.Time, Bytes: o.Status.Bytes, Message: o.Status.Message, object: o,
	}
	if o.DeletionTimestamp != nil {
		c.Message = "it is being removed"
	} else if !o.Taken() {
		c.Message = cmp.Or(c.Message, "it has not been taken yet")
	}
	return c
}

// imageFor returns the image that a pod's first container must get to go on from the checkpoint, unless it has that.
func (c Checkpoint) imageFor(pod *corev1.Pod) string {
	if image := c.object.Status.Image; image != strings.TrimSpace(pod.Spec.Containers[0].Image) && pod.Annotations[keys.ImageAnnotation] == "" {
		return image
	}
	return ""
}

// checkpointsOf returns a VM's checkpoints, the oldest first.
func (c *Client) checkpointsOf(ctx context.Context, v VM) ([]Checkpoint, error) {
	list, err := c.API.Checkpoints(c.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, withManifests(err)
	}
	all := []Checkpoint{}
	for _, o := range list.Items {
		// A VM that is gone is known only by what the user has called it.
		if byPod := o.Status.VM == "" || v.State == ""; o.Status.VM == v.Name || byPod && o.Spec.Pod == cmp.Or(v.Pod, v.LastPod) {
			all = append(all, checkpointOf(o))
		}
	}
	slices.SortStableFunc(all, func(a, b Checkpoint) int {
		return cmp.Or(a.Time, a.object.CreationTimestamp.Time).Compare(cmp.Or(b.Time, b.object.CreationTimestamp.Time))
	})
	return all, nil
}

// History takes the name of a pod or a VM, which need not exist any more.
func (c *Client) History(ctx context.Context, name string) ([]Checkpoint, error) {
	v, missing := c.find(ctx, name)
	if missing != nil && !errors.Is(missing, errNoVM) {
		return nil, missing
	}
	all, err := c.checkpointsOf(ctx, v)
	if len(all) == 0 {
		err = cmp.Or(err, missing)
	}
	return all, err
}

// findCheckpoint takes either of a checkpoint's names.
func (c *Client) findCheckpoint(ctx context.Context, v VM, name string) (Checkpoint, error) {
	all, err := c.checkpointsOf(ctx, v)
	if n := slices.IndexFunc(all, func(one Checkpoint) bool { return one.Object == name }); n >= 0 {
		return all[n], nil
	}
	all = slices.DeleteFunc(all, func(one Checkpoint) bool { return one.Name != name })
	switch {
	case err != nil:
		return Checkpoint{}, err
	case len(all) == 0:
		return Checkpoint{}, fmt.Errorf("%s has no checkpoint %s; `kubectl torpor history %[1]s` lists them", cmp.Or(v.Pod, v.Name), name)
	case len(all) > 1:
		return Checkpoint{}, fmt.Errorf("both %s and %s are called %s; give one of those names", all[0].Object, all[1].Object, name)
	default:
		return all[0], nil
	}
}

// Checkpoint takes one of a pod's VM.
func (c *Client) Checkpoint(ctx context.Context, podName, name string) (Checkpoint, error) {
	pod, err := c.pod(ctx, podName)
	if err != nil {
		return Checkpoint{}, err
	}
	asked := &api.VMCheckpoint{ObjectMeta: metav1.ObjectMeta{Name: podName + "." + name}, Spec: api.CheckpointSpec{Pod: podName}}
	switch {
	case len(validation.IsDNS1123Subdomain(asked.Name)) > 0:
		return Checkpoint{}, fmt.Errorf("%q is no name for a checkpoint; use lower-case letters, digits, - and ., and at most %d of them",
			name, validation.DNS1123SubdomainMaxLength-len(podName)-1)
	case hasEnded(pod):
		return Checkpoint{}, fmt.Errorf("the pod %s has ended", podName)
	}
	objects := c.API.Checkpoints(c.Namespace)
	asked, err = objects.Create(ctx, asked, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return Checkpoint{}, fmt.Errorf("%s has a checkpoint %s already; choose another name, or remove that with `kubectl torpor rm %[1]s %[2]s`", podName, name)
	}
	if err != nil {
		return Checkpoint{}, withManifests(err)
	}
	// The request would otherwise wait for the next pod of that name.
	var podGone atomic.Bool
	var following sync.WaitGroup
	defer following.Wait()
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	following.Go(func() {
		quiet := &Client{Progress: func(string) {}}
		last, err := await(waiting, quiet, c.pods(), pod, func(now *corev1.Pod) (string, error) {
			if hasEnded(now) {
				return "", nil
			}
			return "its end", nil
		})
		if errors.Is(err, errDeleted) || hasEnded(last) {
			podGone.Store(true)
			stop()
		}
	})
	taken, err := await(waiting, c, objects, asked, func(now *api.VMCheckpoint) (string, error) {
		switch {
		case now.Taken():
			return "", nil
		case now.Status.Refused:
			return "", errors.New(now.Status.Message)
		case now.Status.Node == "":
			return "waiting until the VM runs, sleeps or is hibernated", nil
		default:
			return cmp.Or(now.Status.Message, "pushing what has changed"), nil
		}
	})
	if err != nil && podGone.Load() {
		// It may have been taken just before.
		if taken, err = objects.Get(ctx, asked.Name, metav1.GetOptions{}); err != nil {
			return Checkpoint{}, err
		}
		if !taken.Taken() {
			err = fmt.Errorf("the pod %s has ended or been deleted", podName)
		}
	}
	if err != nil && (taken.Status.Refused || podGone.Load()) {
		err = errors.Join(err, objects.Delete(ctx, taken.Name, metav1.DeleteOptions{}))
	}
	return checkpointOf(taken), err
}
