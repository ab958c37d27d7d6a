// Package podspec translates a pod into the intent for its VM.
//
// Its functions are pure. A field that the node cannot honour is refused or reported by name, and is never
// silently ignored. Support for a new pod field starts in Translator.Intent, and its refusal in support.go.
package podspec

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/keys"
)

// portPeriod is the period and the time-out of the readiness probe that the probe-port annotation adds.
const portPeriod = 2 * time.Second

// HasCondition reports whether the pod has the condition with the status True.
func HasCondition(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == kind && c.Status == corev1.ConditionTrue
	})
}

// Identify returns the identity by which workers know the pod.
func Identify(pod *corev1.Pod) spec.Pod {
	return spec.Pod{UID: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name}
}

// Translator holds the settings of the node that affect what a pod means.
type Translator struct {
	Defaults spec.Size
	Backends hypervisor.Set
	DNS      podconfig.DNS
	Networks []string
	CPUClass string
	// KubeletPort is the port of the node's kubelet API, which no pod may take.
	KubeletPort int
	// Capacity and Allocatable are the Node's.
	Capacity, Allocatable corev1.ResourceList
}

// Intent translates a pod. If the node cannot run the pod, the spec's Refusal lists every reason.
func (t Translator) Intent(pod *corev1.Pod, want lifecycle.Want) spec.Intent {
	container := pod.Spec.Containers[0] // The API server requires at least one container.
	wanted := spec.VM{
		Name:         api.VMName(pod),
		Created:      pod.CreationTimestamp.UTC(),
		MustRestore:  isTrue(pod, keys.RestoreAnnotation),
		Image:        imageOf(pod),
		AskedBackend: pod.Annotations[keys.BackendAnnotation],
		Pull:         image.Pull(container.ImagePullPolicy),
		Boot:         image.Boot(normalized(pod, keys.BootAnnotation)),
		HasCommand:   len(container.Command)+len(container.Args) > 0,
		NeedsAgent:   agentNeededFor(pod),
		Secrets:      secretsOf(pod),
		Restart:      guest.RestartPolicy(pod.Spec.RestartPolicy),
		Grace:        podconfig.Grace(pod),
	}
	applySleep(pod, &wanted)
	wanted.Lifetime, _ = lifetimeOf(pod)
	applyHistory(pod, &wanted)
	if owner := metav1.GetControllerOf(pod); owner != nil {
		wanted.Owner = string(owner.UID)
		wanted.Controller = owner.Kind + "/" + owner.Name
	}
	// If both annotations are set, restoring the older snapshot wins, because it gives up less.
	if isTrue(pod, spec.DeclareLostAnnotation) {
		wanted.Loss = spec.DeclareLost
	}
	if isTrue(pod, spec.RestoreOlderAnnotation) {
		wanted.Loss = spec.RestoreOlder
	}
	for _, secret := range pod.Spec.ImagePullSecrets[:min(len(pod.Spec.ImagePullSecrets), maxPullSecrets)] {
		wanted.PullSecrets = append(wanted.PullSecrets, secret.Name)
	}

	for _, volume := range pod.Spec.Volumes {
		if from := volume.Image; from != nil {
			wanted.ImageVolumes = append(wanted.ImageVolumes, spec.Image{Reference: strings.TrimSpace(from.Reference), Pull: image.Pull(from.PullPolicy)})
		}
	}

	wanted.MilliCPURequest, wanted.MilliCPULimit = cpuOf(pod)
	wanted.LowestMilliCPULimit = lowestCPULimit(pod)
	if seconds, start := pod.Spec.ActiveDeadlineSeconds, pod.Status.StartTime; seconds != nil && start != nil {
		wanted.Deadline = start.Add(podconfig.Seconds(*seconds)).UTC()
	}

	refusals := slices.Concat(unsupportedIn(pod), t.refusedHostPorts(pod), t.applyOperatorKeys(pod, &wanted))
	var err error
	wanted.Backends, err = t.Backends.For(wanted.AskedBackend)
	if err != nil {
		refusals = append(refusals, fmt.Sprintf("%s: %v", keys.BackendAnnotation, err))
	}
	if err := spec.CheckName(wanted.Name); err != nil {
		refusals = append(refusals, fmt.Sprintf("%s: %v", keys.NameAnnotation, err))
	}
	if !slices.Contains([]image.Boot{"", image.Container, image.Kernel, image.Firmware}, wanted.Boot) {
		refusals = append(refusals, fmt.Sprintf("%s is %.40q, and not %s, %s or %s", keys.BootAnnotation, wanted.Boot, image.Container, image.Kernel, image.Firmware))
	}
	var sizeErr error
	wanted.Size, sizeErr = t.Size(pod)
	wanted.Asked, wanted.KernelBytes = askedOf(pod), kernelBytes(pod, wanted.Size)
	if err := cmp.Or(sizeErr, t.checkFeasible(pod, wanted.Size)); err != nil {
		wanted.NoResize = err.Error()
	}
	if podLimit(pod, corev1.ResourceMemory) > 0 || wanted.Size.HugePages {
		wanted.From.MostMemory = wanted.Size.MemoryBytes + wanted.KernelBytes
	}
	hostname, _ := t.DNS.Hostname(pod) // Each container's workload has the same error.
	names := t.DNS.For(pod)
	wanted.Advice = dhcp.Advice{Hostname: hostname, Servers: names.Servers, Search: names.Search}
	if err := errors.Join(sizeErr, t.addContainers(pod, &wanted), addPortProbe(pod, &wanted.Probes)); err != nil {
		refusals = append(refusals, strings.Split(err.Error(), "\n")...)
	}
	if len(refusals) > 0 {
		wanted.Refusal = "this node cannot run the pod as it is: " + strings.Join(refusals, "; ")
	}
	return spec.Intent{Pod: Identify(pod), Want: want, Generation: Generation(pod), Revision: pod.Generation, Spec: wanted}
}

func imageOf(pod *corev1.Pod) string {
	return strings.TrimSpace(cmp.Or(pod.Annotations[keys.ImageAnnotation], pod.Spec.Containers[0].Image))
}

// Generation returns the generation that cocoon-operator has put on the pod, or "0".
func Generation(pod *corev1.Pod) string {
	generation, _ := strconv.ParseInt(strings.TrimSpace(pod.Annotations[keys.GenerationAnnotation]), 10, 64) // An absent or invalid value counts as zero.
	return strconv.FormatInt(generation, 10)
}

// addContainers adds each container's image and probes, and returns what is wrong with the containers.
// An ephemeral one cannot get its pod refused, and shows its problem in its own status.
func (t Translator) addContainers(pod *corev1.Pod, wanted *spec.VM) (problems error) {
	for c := range podconfig.Containers(pod) {
		probes, probeErr := podconfig.Probes(pod, c.Container)
		if c.InGuest == guest.Main {
			wanted.Probes = probes
		} else {
			wanted.Others = append(wanted.Others, spec.Container{
				Name: c.Name, Role: c.Role, Image: strings.TrimSpace(c.Image), Pull: image.Pull(c.ImagePullPolicy), Probes: probes,
			})
		}
		if c.Role != guest.Ephemeral {
			workload, workloadErr := podconfig.Workload(pod, c, t.DNS, netip.IPv4Unspecified())
			problems = errors.Join(problems, c.Explain(errors.Join(probeErr, workloadErr, podconfig.CheckCommand(c.Container))))
			switch {
			case c.Role != guest.Ordinary || c.RestartPolicy == nil:
			case !workload.Restarts(lifecycle.Killed):
				wanted.RunOnce = append(wanted.RunOnce, c.InGuest)
			case wanted.Restart == guest.Never:
				wanted.Restart = guest.OnFailure
			}
		}
	}
	return problems
}

// addPortProbe adds the readiness probe of the probe-port annotation, if the main container has none.
func addPortProbe(pod *corev1.Pod, set *probe.Set) error {
	if text := strings.TrimSpace(pod.Annotations[keys.ProbePortAnnotation]); text != "" && set.Readiness == nil {
		port, bad := strconv.ParseUint(text, 10, 16)
		if bad != nil || port == 0 {
			return fmt.Errorf("%s: %.20q is not a port", keys.ProbePortAnnotation, text)
		}
		set.Readiness = &probe.Probe{
			Check:     probe.Check{Protocol: probe.TCP, Port: uint16(port)},
			Period:    portPeriod,
			Timeout:   portPeriod,
			Successes: 1,
			Failures:  3,
		}
	}
	return nil
}
