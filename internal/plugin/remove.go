package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
)

// Removal is what is to go. Its JSON form is a stable interface.
type Removal struct {
	// State is nil unless a VM's saved state goes.
	State       *VM          `json:"state,omitempty"`
	Checkpoints []Checkpoint `json:"checkpoints,omitempty"`
}

// PlanRemoval returns the named checkpoints of a pod or a VM. Without any, it returns the VM's saved state, and also
// all its checkpoints if all is true.
func (c *Client) PlanRemoval(ctx context.Context, name string, checkpoints []string, all bool) (r Removal, err error) {
	v, missing := c.find(ctx, name)
	switch {
	case missing != nil && !errors.Is(missing, errNoVM):
		return r, missing
	case len(checkpoints) > 0 && all:
		return r, errors.New("name checkpoints, or else give --all")
	case len(checkpoints) == 0 && v.Pod != "":
		return r, fmt.Errorf("the pod %s has this VM; delete the pod first, or name a checkpoint", v.Pod)
	case len(checkpoints) == 0 && missing == nil:
		r.State = &v
	}
	if all {
		r.Checkpoints, err = c.checkpointsOf(ctx, v)
	}
	for _, name := range checkpoints {
		one, err := c.findCheckpoint(ctx, v, name)
		if err != nil {
			return r, err
		}
		r.Checkpoints = append(r.Checkpoints, one)
	}
	if r.State == nil && len(r.Checkpoints) == 0 {
		err = cmp.Or(err, missing)
	}
	return r, err
}

// Remove removes exactly what was planned, and nothing that has taken its name since.
func (c *Client) Remove(ctx context.Context, r Removal) error {
	if r.State != nil {
		if err := c.discard(ctx, *r.State); err != nil {
			return err
		}
	}
	objects := c.API.Checkpoints(c.Namespace)
	for _, one := range r.Checkpoints {
		err := objects.Delete(ctx, one.Object, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(one.object.UID))})
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	for _, one := range r.Checkpoints {
		if err := awaitDeletion(ctx, c, objects, one.object, func(*api.VMCheckpoint) string { return "waiting for a node to remove it from the registry" }); err != nil {
			return err
		}
	}
	return nil
}

// discarder returns a pod that runs nothing. It meets the strictest Pod Security Standard, and any quota that has room.
func discarder(v VM) *corev1.Pod {
	size := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m"), corev1.ResourceMemory: resource.MustParse("128Mi")}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "discard-", Annotations: map[string]string{keys.NameAnnotation: v.Name, keys.DiscardAnnotation: v.id}},
		Spec: corev1.PodSpec{
			RuntimeClassName: new(runtimeClass), RestartPolicy: corev1.RestartPolicyNever, AutomountServiceAccountToken: new(false),
			Containers: []corev1.Container{{
				Name: "none", Image: "none", Resources: corev1.ResourceRequirements{Limits: size},
				SecurityContext: &corev1.SecurityContext{
					RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
					SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
				},
			}},
		},
	}
}

func (c *Client) discard(ctx context.Context, v VM) error {
	pod, err := c.pods().Create(ctx, discarder(v), metav1.CreateOptions{})
	if err != nil {
		return err
	}
	_, err = await(ctx, c, c.pods(), pod, func(now *corev1.Pod) (string, error) {
		switch {
		case now.Status.Phase == corev1.PodSucceeded:
			return "", nil
		case now.Annotations[keys.StateAnnotation] == failed, hasEnded(now):
			return "", errors.New(news(now))
		default:
			return news(now), nil
		}
	})
	if ctx.Err() != nil {
		return err
	}
	if err := errors.Join(err, c.pods().Delete(ctx, pod.Name, metav1.DeleteOptions{})); err != nil {
		return err
	}
	saved := c.API.SavedVMs(c.Namespace)
	shown, err := saved.Get(ctx, api.SavedVMName(v.Name), metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && shown.Status.ID != v.id {
		return nil
	}
	if err != nil {
		return err
	}
	return awaitDeletion(ctx, c, saved, shown, func(*api.SavedVM) string { return "waiting until it is no longer listed" })
}
