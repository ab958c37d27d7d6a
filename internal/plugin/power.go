package plugin

import (
	"context"
	"errors"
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

// awaitRequest waits until the node has repeated one annotation of a pod in another, and the VM is as the pod wants.
func (c *Client) awaitRequest(ctx context.Context, pod *corev1.Pod, key, observed string, outcome func(*corev1.Pod) error) (VM, error) {
	request := pod.Annotations[key]
	pod, err := c.awaitPod(ctx, pod, func(now *corev1.Pod) (string, error) {
		switch rollback := condition(now, keys.RolledBackCondition); {
		case now.Annotations[key] != request:
			return "", fmt.Errorf("someone else has changed %s", key)
		case now.Annotations[observed] == request:
			return "", outcome(now)
		case rollback.Reason == keys.RollbackInProgress && rollback.Message != "":
			return rollback.Message, nil
		default:
			return news(now), nil
		}
	})
	return vmOf(pod), err
}

// Reboot boots a VM from its disks. It wakes a hibernated one for that.
func (c *Client) Reboot(ctx context.Context, name string) (VM, error) {
	pod, err := c.pod(ctx, name)
	if err == nil {
		pod, err = c.annotate(ctx, pod, map[string]*string{keys.RebootAnnotation: new(token()), keys.HibernateAnnotation: nil})
	}
	if err != nil {
		return VM{}, err
	}
	return c.awaitRequest(ctx, pod, keys.RebootAnnotation, keys.ObservedRebootAnnotation, func(*corev1.Pod) error { return nil })
}

// Rollback returns a pod to a checkpoint, and to the image that it had then. The VM's message names the checkpoint that undoes that.
func (c *Client) Rollback(ctx context.Context, name, checkpoint string) (VM, error) {
	before, err := c.pod(ctx, name)
	if err != nil {
		return VM{}, err
	}
	target, err := c.findCheckpoint(ctx, vmOf(before), checkpoint)
	if err != nil {
		return VM{}, err
	}
	pod, err := c.edit(ctx, before, map[string]*string{keys.RollbackAnnotation: new(target.Object + "@" + token())}, target.imageFor(before))
	if err != nil {
		return VM{}, err
	}
	var outcome corev1.PodCondition
	v, err := c.awaitRequest(ctx, pod, keys.RollbackAnnotation, keys.ObservedRollbackAnnotation, func(now *corev1.Pod) error {
		if outcome = condition(now, keys.RolledBackCondition); outcome.Status != corev1.ConditionTrue {
			return fmt.Errorf("the rollback is refused: %s", outcome.Message)
		}
		return nil
	})
	if outcome.Reason == keys.RollbackRefused && target.imageFor(before) != "" {
		_, undoErr := c.edit(ctx, before, map[string]*string{}, before.Spec.Containers[0].Image)
		err = errors.Join(err, undoErr)
	}
	v.Message = outcome.Message
	return v, err
}
