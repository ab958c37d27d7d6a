// Package podspec translates a pod into the intent for its VM.
//
// Its functions are pure. A field that the node cannot honour is refused or reported by name, and is never
// silently ignored. Support for a new pod field starts in Translator.Intent, and its refusal in support.go.
package podspec

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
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
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/provider/internal/keys"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/snapshot"
)

const (
	// portPeriod is that of the probe for an annotation's port.
	portPeriod = 2 * time.Second
	// leastSleepAfter keeps a guest from spending its time falling asleep and waking.
	leastSleepAfter = time.Second
)

// flag reads an annotation such as hibernate. A value that is neither true nor
// false counts as absent, and Ignored names it.
func flag(pod *corev1.Pod, key string) bool {
	return strings.EqualFold(strings.TrimSpace(pod.Annotations[key]), "true")
}

// sleepAfter returns zero for a pod that does not ask for sleep, or not in a way that is understood.
func sleepAfter(pod *corev1.Pod) (after time.Duration, understood bool) {
	after, err := time.ParseDuration(cmp.Or(word(pod, keys.SleepAnnotation), "0"))
	if err != nil || after != 0 && after < leastSleepAfter {
		return 0, false
	}
	return after, true
}

// Want tells a deliberate delete from a pod that is only being taken away.
func Want(pod *corev1.Pod, deleted bool) lifecycle.Want {
	switch hibernates := flag(pod, keys.HibernateAnnotation); {
	case !deleted && hibernates:
		return lifecycle.Hibernate
	case !deleted:
		return lifecycle.Run
	case HasCondition(pod, corev1.DisruptionTarget), flag(pod, keys.KeepAnnotation), fateUnclear(pod):
		return lifecycle.Keep
	case hibernates:
		return lifecycle.Release
	default:
		return lifecycle.Delete
	}
}

// unclearFlag reports whether an annotation such as hibernate is set, and neither true nor false.
func unclearFlag(pod *corev1.Pod, key string) bool {
	return !slices.Contains([]string{"", "true", "false"}, word(pod, key))
}

// fateUnclear reports whether an annotation that could save a deleted pod's VM has a value that is not understood.
func fateUnclear(pod *corev1.Pod) bool {
	policy := word(pod, keys.PolicyAnnotation)
	return unclearFlag(pod, keys.KeepAnnotation) || unclearFlag(pod, keys.HibernateAnnotation) ||
		policy == "" && unclearFlag(pod, keys.ManagedAnnotation) || policy != "" && !slices.Contains(snapshotPolicies, policy)
}

func HasCondition(pod *corev1.Pod, kind corev1.PodConditionType) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == kind && c.Status == corev1.ConditionTrue
	})
}

func Identify(pod *corev1.Pod) machine.Pod {
	return machine.Pod{UID: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name}
}

// Translator holds what the node contributes to a pod's meaning.
type Translator struct {
	Defaults machine.Size
	Backends hypervisor.Set
	DNS      podconfig.DNS
	Networks []string
	CPUClass string
}

func (t Translator) Intent(pod *corev1.Pod, want lifecycle.Want) machine.Intent {
	container := pod.Spec.Containers[0] // The API server requires one.
	spec := machine.Spec{
		Name:         vmName(pod),
		Created:      pod.CreationTimestamp.UTC(),
		MustRestore:  flag(pod, keys.RestoreAnnotation),
		Image:        imageOf(pod),
		AskedBackend: pod.Annotations[keys.BackendAnnotation],
		Pull:         image.Pull(container.ImagePullPolicy),
		Boot:         image.Boot(strings.ToLower(strings.TrimSpace(pod.Annotations[keys.BootAnnotation]))),
		HasCommand:   len(container.Command)+len(container.Args) > 0,
		NeedsAgent:   agentNeededFor(pod),
		Restart:      guest.RestartPolicy(pod.Spec.RestartPolicy),
		Grace:        podconfig.Grace(pod),
	}
	spec.SleepAfter, _ = sleepAfter(pod)
	if owner := metav1.GetControllerOf(pod); owner != nil {
		spec.Owner, spec.Controller = string(owner.UID), owner.Kind+"/"+owner.Name
	}
	// With both, the older snapshot comes first, since it gives up less.
	if flag(pod, machine.DeclareLostAnnotation) {
		spec.Loss = machine.DeclareLost
	}
	if flag(pod, machine.RestoreOlderAnnotation) {
		spec.Loss = machine.RestoreOlder
	}
	for _, secret := range pod.Spec.ImagePullSecrets[:min(len(pod.Spec.ImagePullSecrets), maxPullSecrets)] {
		spec.PullSecrets = append(spec.PullSecrets, secret.Name)
	}

	limits, requests := resourcesOf(pod)
	// No VM has more processors than this, and a larger number could overflow.
	milli := func(list corev1.ResourceList) int64 {
		return int64(math.Round(1000 * min(list.Cpu().AsApproximateFloat64(), machine.MaxCPUs)))
	}
	spec.MilliCPURequest, spec.MilliCPULimit = milli(requests), milli(limits)

	refusals := slices.Concat(unsupportedIn(pod), t.readOperators(pod, &spec))
	var err error
	if spec.Backends, err = t.Backends.For(spec.AskedBackend); err != nil {
		refusals = append(refusals, fmt.Sprintf("%s: %v", keys.BackendAnnotation, err))
	}
	if err := machine.CheckName(spec.Name); err != nil {
		refusals = append(refusals, fmt.Sprintf("%s: %v", keys.NameAnnotation, err))
	}
	if !slices.Contains([]image.Boot{"", image.Container, image.Kernel, image.Firmware}, spec.Boot) {
		refusals = append(refusals, fmt.Sprintf("%s is %.40q, and not %s, %s or %s", keys.BootAnnotation, spec.Boot, image.Container, image.Kernel, image.Firmware))
	}
	var sizeErr, probeErr error
	spec.Size, sizeErr = t.Size(pod)
	if limits.Memory().Sign() > 0 || spec.Size.HugePages {
		spec.From.MostMemory = spec.Size.MemoryBytes
	}
	spec.Probes, probeErr = probesOf(pod)
	workload, workloadErr := podconfig.Workload(pod, t.DNS, netip.IPv4Unspecified())
	names := t.DNS.For(pod)
	spec.Advice = dhcp.Advice{Hostname: workload.Hostname, Servers: names.Servers, Search: names.Search}
	if err := errors.Join(sizeErr, probeErr, workloadErr, podconfig.CheckCommand(&container)); err != nil {
		refusals = append(refusals, strings.Split(err.Error(), "\n")...)
	}
	if len(refusals) > 0 {
		spec.Refusal = "this node cannot run the pod as it is: " + strings.Join(refusals, "; ")
	}
	return machine.Intent{Pod: Identify(pod), Want: want, Generation: Generation(pod), Spec: spec}
}

func imageOf(pod *corev1.Pod) string {
	return strings.TrimSpace(cmp.Or(pod.Annotations[keys.ImageAnnotation], pod.Spec.Containers[0].Image))
}

func Generation(pod *corev1.Pod) string {
	generation, _ := strconv.ParseInt(strings.TrimSpace(pod.Annotations[keys.GenerationAnnotation]), 10, 64) // Zero when absent.
	return strconv.FormatInt(generation, 10)
}

// vmName follows the operator's rule for pods that have no name from it.
func vmName(pod *corev1.Pod) string {
	if name := pod.Annotations[keys.NameAnnotation]; name != "" {
		return name
	}
	name := "vk-" + pod.Namespace + "-" + pod.Name
	if len(name) <= snapshot.MaxName {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:snapshot.MaxName-17], "-."), sum[:8])
}

// probesOf adds one for the operator's port, if the pod has no readiness probe of its own.
func probesOf(pod *corev1.Pod) (probe.Set, error) {
	set, err := podconfig.Probes(pod)
	if text := strings.TrimSpace(pod.Annotations[keys.ProbePortAnnotation]); text != "" && set.Readiness == nil {
		port, bad := strconv.ParseUint(text, 10, 16)
		if bad != nil || port == 0 {
			return set, errors.Join(err, fmt.Errorf("%s: %.20q is not a port", keys.ProbePortAnnotation, text))
		}
		set.Readiness = &probe.Probe{Check: probe.Check{Protocol: probe.TCP, Port: uint16(port)}, Period: portPeriod, Timeout: portPeriod, Successes: 1, Failures: 3}
	}
	return set, err
}
