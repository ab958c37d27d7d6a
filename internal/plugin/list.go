package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/keys"
)

// VM describes one VM. Its JSON form is a stable interface.
type VM struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Pod is empty for a VM that has none, and LastPod is then the one that it had.
	Pod     string `json:"pod,omitempty"`
	LastPod string `json:"lastPod,omitempty"`
	State   string `json:"state"`
	Message string `json:"message,omitempty"`
	Node    string `json:"node,omitempty"`
	Address string `json:"address,omitempty"`
	Size    string `json:"size,omitempty"`
	// Copies are the nodes that have the newest state, and InRegistry is true if the registry has that.
	Copies     []string `json:"copies,omitempty"`
	InRegistry bool     `json:"inRegistry"`
	// PushedAt is the time of the newest state that the registry has been given.
	PushedAt        time.Time `json:"pushedAt,omitzero"`
	CheckpointEvery string    `json:"checkpointEvery,omitempty"`

	// id is that of saved state without a pod.
	id string
}

func vmOf(pod *corev1.Pod) VM {
	a := pod.Annotations
	v := VM{
		Namespace: pod.Namespace, Name: api.VMName(pod), Pod: pod.Name, State: cmp.Or(a[keys.StateAnnotation], "pending"),
		Message: cmp.Or(a[keys.MessageAnnotation], condition(pod, corev1.PodScheduled).Message), Node: pod.Spec.NodeName, Address: pod.Status.PodIP,
		Size: a[keys.SizeAnnotation], InRegistry: a[keys.SnapshotAnnotation] != "", CheckpointEvery: a[keys.CheckpointEveryAnnotation],
	}
	v.PushedAt, _ = time.Parse(time.RFC3339, a[keys.PushedAnnotation]) // It is absent before the first push.
	if v.Size != "" && (v.State != hibernated || strings.HasPrefix(a[keys.CopiesAnnotation], "node")) {
		v.Copies = []string{v.Node}
	}
	switch {
	case hasEnded(pod):
		v.State = "ended"
	case v.State == ready && condition(pod, keys.AsleepCondition).Status == corev1.ConditionTrue:
		v.State = "asleep"
	case v.State == ready && condition(pod, corev1.ContainersReady).Status == corev1.ConditionTrue && condition(pod, corev1.PodReady).Reason == "" &&
		condition(pod, corev1.PodReady).Status != corev1.ConditionTrue:
		// Only the cluster leaves a pod like that.
		v.State, v.Message = "unknown", "the node does not answer"
	}
	return v
}

func vmOfSaved(saved *api.SavedVM) VM {
	s := saved.Status
	v := VM{
		Namespace: saved.Namespace, Name: s.VM, LastPod: s.Pod, State: "saved", Node: s.Node, Size: s.Size,
		Copies: s.Copies, InRegistry: s.InRegistry, PushedAt: s.PushedAt, id: s.ID,
	}
	if !s.InRegistry && len(s.Copies) == 0 {
		v.State = "lost"
	}
	return v
}

// List returns the VMs whose pods match a selector. Without one, it also returns those that have no pod.
func (c *Client) List(ctx context.Context, selector string) ([]VM, error) {
	pods, err := c.listPods(ctx, selector)
	if err != nil {
		return nil, err
	}
	all, hasPod := []VM{}, map[[2]string]bool{}
	for _, pod := range pods {
		if pod.Annotations[keys.DiscardAnnotation] == "" {
			all, hasPod[[2]string{pod.Namespace, api.VMName(pod)}] = append(all, vmOf(pod)), true
		}
	}
	if selector != "" {
		return all, nil
	}
	saved, err := c.API.SavedVMs(c.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, withManifests(err)
	}
	for _, one := range saved.Items {
		if !hasPod[[2]string{one.Namespace, one.Status.VM}] {
			all = append(all, vmOfSaved(one))
		}
	}
	slices.SortStableFunc(all, func(a, b VM) int { return cmp.Compare(a.Namespace, b.Namespace) })
	return all, nil
}

// errNoVM means that nothing but checkpoints can be left under a name.
var errNoVM = errors.New("`kubectl torpor ls` lists the VMs")

// find takes the name of a pod, of a VM, or of the last pod that a VM had.
func (c *Client) find(ctx context.Context, name string) (VM, error) {
	if pod, err := c.pod(ctx, name); !apierrors.IsNotFound(err) {
		return vmOf(pod), err
	}
	all, err := c.List(ctx, "")
	all = slices.DeleteFunc(all, func(v VM) bool { return v.Name != name && v.LastPod != name })
	switch {
	case err != nil:
		return VM{}, err
	case len(all) == 0:
		return VM{Namespace: c.Namespace, Name: name, LastPod: name}, fmt.Errorf("the namespace %s has no pod or VM %s; %w", c.Namespace, name, errNoVM)
	case len(all) > 1:
		return VM{}, fmt.Errorf("both %s and %s answer to %s; name the VM", all[0].Name, all[1].Name, name)
	default:
		return all[0], nil
	}
}

// Description is all that is known of one VM. Its JSON form is a stable interface.
type Description struct {
	VM
	Checkpoints []Checkpoint `json:"checkpoints"`
}

// Describe takes the name of a pod or a VM.
func (c *Client) Describe(ctx context.Context, name string) (d Description, err error) {
	if d.VM, err = c.find(ctx, name); err == nil {
		d.Checkpoints, err = c.checkpointsOf(ctx, d.VM)
	}
	return d, err
}
