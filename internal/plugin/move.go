package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/provider/keys"
)

// unbound returns a pod as its user could create it again, on any node.
func unbound(pod *corev1.Pod) *corev1.Pod {
	pod = pod.DeepCopy()
	pod.TypeMeta, pod.Status = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, corev1.PodStatus{}
	pod.ObjectMeta = metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, Labels: pod.Labels, Annotations: pod.Annotations, OwnerReferences: pod.OwnerReferences}
	for request, observed := range map[string]string{keys.RollbackAnnotation: keys.ObservedRollbackAnnotation, keys.RebootAnnotation: keys.ObservedRebootAnnotation} {
		if pod.Annotations[request] == pod.Annotations[observed] {
			delete(pod.Annotations, request)
		}
	}
	for _, key := range keys.StatusAnnotations {
		delete(pod.Annotations, key)
	}
	// Admission fills in the last three.
	s := &pod.Spec
	s.NodeName, s.EphemeralContainers, s.Priority, s.PreemptionPolicy, s.Overhead = "", nil, nil, nil, nil
	return pod
}

// Move deletes a pod in a way that keeps its VM, and creates it again for another node.
func (c *Client) Move(ctx context.Context, name, node string) (VM, error) {
	pod, err := c.pod(ctx, name)
	if err != nil {
		return VM{}, err
	}
	if pod.Spec.NodeName == node {
		return vmOf(pod), nil
	}
	next := unbound(pod)
	if next.Spec.NodeSelector == nil {
		next.Spec.NodeSelector = map[string]string{}
	}
	next.Spec.NodeSelector[corev1.LabelHostname] = node
	if err := c.checkMove(ctx, pod, next, node); err != nil {
		return VM{}, err
	}
	// Nothing may come between these two, or an interruption would leave a pod that keeps its VM against its user's will.
	steady := context.WithoutCancel(ctx)
	if _, err = c.annotate(steady, pod, map[string]*string{keys.KeepAnnotation: new("true")}); err != nil {
		return VM{}, err
	}
	if err := c.pods().Delete(steady, name, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))}); err != nil {
		var was *string
		if value, had := pod.Annotations[keys.KeepAnnotation]; had {
			was = &value
		}
		_, undoErr := c.annotate(steady, pod, map[string]*string{keys.KeepAnnotation: was})
		return VM{}, errors.Join(err, undoErr)
	}
	created := next
	if err = awaitDeletion(ctx, c, c.pods(), pod, news); err == nil {
		created, err = c.pods().Create(ctx, next, metav1.CreateOptions{})
	}
	if err != nil {
		manifest, _ := yaml.Marshal(next) // A pod always encodes.
		return VM{}, fmt.Errorf("%w\nThe VM is kept. Once the old pod is gone, this one continues it:\n%s", err, manifest)
	}
	created, err = c.awaitPod(ctx, created, nil)
	return vmOf(created), err
}

// checkMove finds out what it can before the pod is deleted.
func (c *Client) checkMove(ctx context.Context, pod, next *corev1.Pod, node string) error {
	switch owner := metav1.GetControllerOf(pod); {
	case owner != nil:
		return fmt.Errorf("the %s %s would replace the pod wherever it likes; give its template a nodeSelector, or drain the node", owner.Kind, owner.Name)
	case hasEnded(pod), pod.DeletionTimestamp != nil:
		return fmt.Errorf("the pod %s has ended or is being deleted", pod.Name)
	case slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Ephemeral != nil }):
		return fmt.Errorf("the pod %s has an ephemeral volume, which would be deleted with it", pod.Name)
	}
	// Many tenants may not read Nodes.
	switch target, err := c.Kubernetes.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{}); {
	case apierrors.IsForbidden(err):
	case err != nil:
		return err
	case target.Labels[keys.NodeLabel] == "", target.Spec.Unschedulable:
		return fmt.Errorf("%s is cordoned, or no Torpor node", node)
	}
	// The API server looks for the name last, so this error says that it has found nothing else. A quota still counts the old pod.
	_, err := c.pods().Create(ctx, next, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil || apierrors.IsAlreadyExists(err) || apierrors.IsForbidden(err) && strings.Contains(err.Error(), "exceeded quota") {
		return nil
	}
	return fmt.Errorf("the pod could not be created again, so it stays where it is: %w", err)
}
