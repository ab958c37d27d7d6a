package plugin

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/provider/keys"
)

// Hibernate returns the VMs that are hibernated, and an error for the others.
func (c *Client) Hibernate(ctx context.Context, s Selection) ([]VM, error) {
	return c.setHibernation(ctx, s, new("true"))
}

// Wake returns the VMs that are ready, and an error for the others.
func (c *Client) Wake(ctx context.Context, s Selection) ([]VM, error) {
	return c.setHibernation(ctx, s, nil)
}

func (c *Client) setHibernation(ctx context.Context, s Selection, value *string) ([]VM, error) {
	pods, err := c.selected(ctx, s)
	if err != nil {
		return nil, err
	}
	return forEach(pods, func(pod *corev1.Pod) (*corev1.Pod, error) {
		pod, err := c.annotate(ctx, pod, map[string]*string{keys.HibernateAnnotation: value})
		if err != nil {
			return nil, err
		}
		return c.awaitPod(ctx, pod, func(now *corev1.Pod) (string, error) {
			if wantsHibernation(now) != (value != nil) {
				return "", fmt.Errorf("someone else has changed %s; if a controller manages the pod, ask that", keys.HibernateAnnotation)
			}
			return "", nil
		})
	})
}

// request sets an annotation that the node repeats in another once it has served it.
func (c *Client) request(ctx context.Context, pod *corev1.Pod, annotations map[string]*string, key, observed string, outcome func(*corev1.Pod) (string, error)) (VM, error) {
	pod, err := c.annotate(ctx, pod, annotations)
	if err == nil {
		pod, err = c.awaitPod(ctx, pod, func(now *corev1.Pod) (string, error) {
			if now.Annotations[key] != *annotations[key] {
				return "", fmt.Errorf("someone else has changed %s", key)
			}
			if now.Annotations[observed] != *annotations[key] {
				if rollback := condition(now, keys.RolledBackCondition); rollback.Reason == keys.RollbackInProgress && rollback.Message != "" {
					return rollback.Message, nil
				}
				return news(now), nil
			}
			return outcome(now)
		})
	}
	if err != nil {
		return VM{}, err
	}
	return vmOf(pod), nil
}

// Reboot boots a VM from its disks. It wakes a hibernated one for that.
func (c *Client) Reboot(ctx context.Context, name string) (VM, error) {
	pod, err := c.pod(ctx, name)
	if err != nil {
		return VM{}, err
	}
	annotations := map[string]*string{keys.RebootAnnotation: new(token()), keys.HibernateAnnotation: nil}
	return c.request(ctx, pod, annotations, keys.RebootAnnotation, keys.ObservedRebootAnnotation, func(*corev1.Pod) (string, error) { return "", nil })
}

// Rollback returns a pod to a checkpoint. The VM's message then names the checkpoint that undoes that.
func (c *Client) Rollback(ctx context.Context, name, checkpoint string) (VM, error) {
	pod, err := c.pod(ctx, name)
	if err != nil {
		return VM{}, err
	}
	target, err := c.findCheckpoint(ctx, vmOf(pod), checkpoint)
	if err != nil {
		return VM{}, err
	}
	var outcome corev1.PodCondition
	annotations := map[string]*string{keys.RollbackAnnotation: new(target.Object + "@" + token())}
	v, err := c.request(ctx, pod, annotations, keys.RollbackAnnotation, keys.ObservedRollbackAnnotation, func(now *corev1.Pod) (string, error) {
		if outcome = condition(now, keys.RolledBackCondition); outcome.Status != corev1.ConditionTrue {
			return "", fmt.Errorf("the rollback is refused: %s", outcome.Message)
		}
		return "", nil
	})
	v.Message = outcome.Message
	return v, err
}
