package podconfig

import (
	"iter"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/spec"
)

// Container is one of a pod's containers, of any kind.
type Container struct {
	*corev1.Container
	// InGuest is the name by which the guest knows the container.
	InGuest string
	Role    guest.Role
	// Target is the TargetContainerName of an ephemeral container.
	Target string
}

// Containers yields a pod's containers in the order in which they start. It leaves out ephemeral ones beyond the limit.
func Containers(pod *corev1.Pod) iter.Seq[Container] {
	var all []Container
	for n := range pod.Spec.InitContainers {
		c, role := &pod.Spec.InitContainers[n], guest.Init
		if ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			role = guest.Sidecar
		}
		all = append(all, Container{Container: c, InGuest: c.Name, Role: role})
	}
	for n := range pod.Spec.Containers {
		c := &pod.Spec.Containers[n]
		all = append(all, Container{Container: c, InGuest: GuestName(pod, c.Name)})
	}
	for _, c := range pod.Spec.EphemeralContainers[:min(len(pod.Spec.EphemeralContainers), guest.MaxEphemeral)] {
		all = append(all, Container{Container: new(corev1.Container(c.EphemeralContainerCommon)), InGuest: c.Name, Role: guest.Ephemeral, Target: c.TargetContainerName})
	}
	return slices.Values(all)
}

// Find returns the pod's container of the given name.
func Find(pod *corev1.Pod, name string) (_ Container, found bool) {
	for c := range Containers(pod) {
		if c.Name == name {
			return c, true
		}
	}
	return Container{}, false
}

// GuestName returns the name by which the guest knows one of a pod's containers.
func GuestName(pod *corev1.Pod, name string) string {
	// The API server requires at least one container.
	if name == pod.Spec.Containers[0].Name {
		return guest.Main
	}
	return name
}

// Explain says which container an error is about, unless that is the main one. It returns nil for nil.
func (c Container) Explain(err error) error {
	if c.InGuest == guest.Main {
		return err
	}
	return wrap("the container "+c.Name, err)
}

// restartPolicy returns the policy that the guest applies to the container.
func (c Container) restartPolicy(pod *corev1.Pod) guest.RestartPolicy {
	switch policy := guest.RestartPolicy(pod.Spec.RestartPolicy); {
	case c.Role == guest.Ephemeral:
		return guest.Never
	case c.RestartPolicy != nil:
		return guest.RestartPolicy(*c.RestartPolicy)
	case c.Role == guest.Init && policy != guest.Never:
		return guest.OnFailure
	default:
		return policy
	}
}

func (c Container) restartRules() (rules []guest.RestartRule) {
	for _, rule := range c.RestartPolicyRules {
		if on := rule.ExitCodes; on != nil {
			rules = append(rules, guest.RestartRule{
				Codes: on.Values, Except: on.Operator == corev1.ContainerRestartRuleOnExitCodesOpNotIn,
				All: rule.Action == corev1.ContainerRestartRuleActionRestartAllContainers,
			})
		}
	}
	return rules
}

// MilliCPU returns the CPU in a list of resources. No VM has more CPUs than spec.MaxCPUs, and a larger number could overflow.
func MilliCPU(list corev1.ResourceList) int64 {
	return int64(math.Round(1000 * min(list.Cpu().AsApproximateFloat64(), spec.MaxCPUs)))
}

// resources returns what the container's cgroup enforces. Where the container has no limit, that is the pod's.
func (c Container) resources(pod *corev1.Pod) guest.Resources {
	limits := corev1.ResourceList{}
	if pod.Spec.Resources != nil {
		maps.Copy(limits, pod.Spec.Resources.Limits)
	}
	maps.Copy(limits, c.Resources.Limits)
	// A memory limit changes only once the VM has the memory for it, which the container's status shows.
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if s.Name == c.Name && s.Resources != nil && !s.Resources.Limits.Memory().IsZero() {
			limits[corev1.ResourceMemory] = *s.Resources.Limits.Memory()
		}
	}
	return guest.Resources{
		MilliCPURequest: MilliCPU(c.Resources.Requests),
		MilliCPULimit:   MilliCPU(limits),
		MemoryLimit:     int64(min(limits.Memory().AsApproximateFloat64(), spec.MaxMemory)),
	}
}
