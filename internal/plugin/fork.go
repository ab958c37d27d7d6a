package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
)

// MaxForks is how many forks one command makes at most.
const MaxForks = 1000

// ForkOptions are the choices of Fork.
type ForkOptions struct {
	// Count, unless zero, is the number of forks. Their names then end in -1, -2 and so on.
	Count int
	// Checkpoint is empty for the state that the VM has now.
	Checkpoint string
	// Labels are those of the forks. They get none of the parent's, which could draw its Service's traffic to them.
	// If it is nil, no NetworkPolicy may select the parent without selecting them.
	Labels map[string]string
}

// notInherited are the annotations that name a VM or its source, or ask something of one VM.
var notInherited = []string{
	keys.NameAnnotation, keys.HibernateAnnotation, keys.RestoreAnnotation, keys.ForkAnnotation, keys.CloneDirAnnotation, keys.FromCheckpointAnnotation,
	keys.RollbackAnnotation, keys.RebootAnnotation, keys.ManagedAnnotation, keys.GenerationAnnotation, corev1.LastAppliedConfigAnnotation,
	keys.KeepWithControllerAnnotation, keys.ControllerEndReasonAnnotation,
}

// Fork makes pods like the named one, whose VMs are copies of its VM. It returns those that are ready.
func (c *Client) Fork(ctx context.Context, parentName, name string, o ForkOptions) ([]VM, error) {
	if o.Count < 0 || o.Count > MaxForks {
		return nil, fmt.Errorf("--count is %d, and not from 1 to %d", o.Count, MaxForks)
	}
	parent, err := c.pod(ctx, parentName)
	if err != nil {
		return nil, err
	}
	model, err := c.forkOf(ctx, parent, o)
	if err != nil {
		return nil, err
	}
	claims, err := c.writtenClaims(ctx, parent)
	if err != nil {
		return nil, err
	}
	var forks []*corev1.Pod
	for n := range max(o.Count, 1) {
		fork := model.DeepCopy()
		if fork.Name = name; o.Count > 0 {
			fork.Name = fmt.Sprint(name, "-", n+1)
		}
		forks = append(forks, fork)
	}
	return forEach(forks, func(fork *corev1.Pod) (*corev1.Pod, error) {
		created, err := c.createFork(ctx, fork, claims)
		if err != nil {
			return nil, err
		}
		return c.awaitPod(ctx, created, nil)
	})
}

func (c *Client) forkOf(ctx context.Context, parent *corev1.Pod, o ForkOptions) (*corev1.Pod, error) {
	fork := unbound(parent)
	fork.Labels, fork.OwnerReferences, fork.Spec.Hostname, fork.Spec.Subdomain = o.Labels, nil, "", ""
	for _, key := range notInherited {
		delete(fork.Annotations, key)
	}
	if o.Checkpoint == "" {
		metav1.SetMetaDataAnnotation(&fork.ObjectMeta, keys.ForkAnnotation, api.VMName(parent))
		// A copy is cheapest on its parent's node.
		fork.Spec.Affinity = cmp.Or(fork.Spec.Affinity, &corev1.Affinity{})
		fork.Spec.Affinity.NodeAffinity = cmp.Or(fork.Spec.Affinity.NodeAffinity, &corev1.NodeAffinity{})
		preferred := &fork.Spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution
		*preferred = append(*preferred, corev1.PreferredSchedulingTerm{Weight: 100, Preference: corev1.NodeSelectorTerm{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{parent.Spec.NodeName}}},
		}})
	} else {
		source, err := c.findCheckpoint(ctx, vmOf(parent), o.Checkpoint)
		if err != nil {
			return nil, err
		}
		metav1.SetMetaDataAnnotation(&fork.ObjectMeta, keys.FromCheckpointAnnotation, source.Object)
		fork.Spec.Containers[0].Image = cmp.Or(source.imageFor(parent), fork.Spec.Containers[0].Image)
	}
	if o.Labels != nil || len(parent.Labels) == 0 {
		return fork, nil
	}
	return fork, c.checkPolicies(ctx, parent)
}

// checkPolicies fails if a pod without labels may be less confined than the parent.
func (c *Client) checkPolicies(ctx context.Context, parent *corev1.Pod) error {
	const advice = "give the forks labels with --labels, or none with --labels="
	policies, err := c.Kubernetes.NetworkingV1().NetworkPolicies(c.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("a NetworkPolicy may select %s by its labels; %s: %w", parent.Name, advice, err)
	}
	n := slices.IndexFunc(policies.Items, func(policy networkingv1.NetworkPolicy) bool {
		selector, err := metav1.LabelSelectorAsSelector(&policy.Spec.PodSelector)
		return err == nil && selector.Matches(labels.Set(parent.Labels)) && !selector.Matches(labels.Set{})
	})
	if n >= 0 {
		return fmt.Errorf("the NetworkPolicy %s selects %s by its labels, and would not select a fork; %s", policies.Items[n].Name, parent.Name, advice)
	}
	return nil
}

// writtenClaims returns the claims that a pod may write to, by their names.
func (c *Client) writtenClaims(ctx context.Context, pod *corev1.Pod) (map[string]*corev1.PersistentVolumeClaim, error) {
	claims := map[string]*corev1.PersistentVolumeClaim{}
	for _, volume := range pod.Spec.Volumes {
		name := pod.Name + "-" + volume.Name
		if source := volume.PersistentVolumeClaim; source != nil && !source.ReadOnly {
			name = source.ClaimName
		} else if volume.Ephemeral == nil {
			continue
		}
		claim, err := c.Kubernetes.CoreV1().PersistentVolumeClaims(c.Namespace).Get(ctx, name, metav1.GetOptions{})
		switch {
		case err != nil:
			return nil, err
		case claim.Annotations["volume.kubernetes.io/storage-provisioner"] != api.Provisioner:
			return nil, fmt.Errorf("the pod %s writes to the claim %s, and only a claim of the class torpor can be copied", pod.Name, name)
		case volume.Ephemeral == nil:
			claims[name] = claim
		}
	}
	return claims, nil
}

// createFork also makes an empty claim in the place of each given one, which the node fills. Those outlast the pod, as any claim does.
func (c *Client) createFork(ctx context.Context, fork *corev1.Pod, claims map[string]*corev1.PersistentVolumeClaim) (*corev1.Pod, error) {
	for _, volume := range fork.Spec.Volumes {
		if source := volume.PersistentVolumeClaim; source != nil && claims[source.ClaimName] != nil {
			source.ClaimName = fork.Name + "-" + source.ClaimName
		}
	}
	if _, err := c.pods().Create(ctx, fork, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}); err != nil {
		return nil, err
	}
	for name, like := range claims {
		_, err := c.Kubernetes.CoreV1().PersistentVolumeClaims(c.Namespace).Create(ctx, &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Name: fork.Name + "-" + name},
			Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: like.Spec.AccessModes, Resources: like.Spec.Resources, StorageClassName: like.Spec.StorageClassName, VolumeMode: like.Spec.VolumeMode,
			},
		}, metav1.CreateOptions{})
		if err != nil {
			return nil, err
		}
	}
	return c.pods().Create(ctx, fork, metav1.CreateOptions{})
}
