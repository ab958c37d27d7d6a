package podspec

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/keys"
)

const (
	maxPullSecrets = 64
	// maxSources bounds a pod's mounts and its references to Secrets and ConfigMaps, each of which takes a watch.
	maxSources = 1024
	// tokenPrefix begins the name of the volume that the API server adds to nearly every pod.
	tokenPrefix = "kube-api-access-"
	// runtimeClass is the name of the class in deploy/runtimeclass.yaml.
	runtimeClass = "torpor"
)

type feature struct {
	name string
	used bool
}

func namesInUse(features []feature) (names []string) {
	for _, f := range features {
		if f.used {
			names = append(names, f.name)
		}
	}
	return names
}

// unsupportedIn returns a refusal for the fields that the node cannot honour, and whose omission would change the
// pod's meaning.
func unsupportedIn(pod *corev1.Pod) (refusals []string) {
	podSpec := pod.Spec
	names := slices.Concat(namesInUse([]feature{
		{fmt.Sprintf("containers and initContainers beyond the first %d", guest.MaxContainers), len(podSpec.Containers)+len(podSpec.InitContainers) > guest.MaxContainers},
		{"hostNetwork", podSpec.HostNetwork},
		{"hostPID", podSpec.HostPID},
		{"hostIPC", podSpec.HostIPC},
		{fmt.Sprintf("imagePullSecrets beyond the first %d", maxPullSecrets), len(podSpec.ImagePullSecrets) > maxPullSecrets},
		{fmt.Sprintf("mounts and references to Secrets and ConfigMaps beyond the first %d", maxSources), countSources(pod) > maxSources},
		{fmt.Sprintf("claims beyond the first %d", spec.MaxClaims), len(podconfig.Claims(pod)) > spec.MaxClaims},
		{"resourceClaims", len(podSpec.ResourceClaims) > 0},
		{"an os other than linux", podSpec.OS != nil && podSpec.OS.Name != corev1.Linux},
	}), unsupportedVolumes(pod))
	for _, c := range slices.Concat(podSpec.InitContainers, podSpec.Containers) {
		for _, name := range unsupportedInContainer(pod, c) {
			if !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	if len(names) > 0 {
		refusals = append(refusals, "remove "+strings.Join(names, ", "))
	}
	if slices.ContainsFunc(podSpec.Volumes, func(v corev1.Volume) bool { return v.HostPath != nil || v.NFS != nil }) {
		refusals = append(refusals, "a VM cannot hibernate with a directory of the host, so keep data on a claim of the storage class torpor")
	}
	return refusals
}

func unsupportedInContainer(pod *corev1.Pod, c corev1.Container) []string {
	ofPod := cmp.Or(pod.Spec.SecurityContext, &corev1.PodSecurityContext{})
	ofContainer := cmp.Or(c.SecurityContext, &corev1.SecurityContext{})
	seccomp := cmp.Or(ofContainer.SeccompProfile, ofPod.SeccompProfile)
	appArmor := cmp.Or(ofContainer.AppArmorProfile, ofPod.AppArmorProfile)
	names := namesInUse([]feature{
		{"restartPolicyRules with an unknown action", slices.ContainsFunc(c.RestartPolicyRules, func(r corev1.ContainerRestartRule) bool {
			return r.Action != corev1.ContainerRestartRuleActionRestart && r.Action != corev1.ContainerRestartRuleActionRestartAllContainers
		})},
		{"a Localhost seccompProfile", seccomp != nil && seccomp.Type == corev1.SeccompProfileTypeLocalhost},
		{"a Localhost appArmorProfile", appArmor != nil && appArmor.Type == corev1.AppArmorProfileTypeLocalhost},
	})
	for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
		if strings.Contains(string(name), "/") {
			names = append(names, "the resource "+string(name))
		}
	}
	return names
}

// HostAgentHint says how the pod of a DaemonSet gets a VM.
const HostAgentHint = "a DaemonSet gets a VM only if it has the runtimeClassName " + runtimeClass + ", or tolerates " + keys.Taint + " by name"

// IsHostAgent reports whether the pod is that of a DaemonSet which has landed on the node only because it tolerates every taint.
func IsHostAgent(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return owner != nil && owner.Kind == "DaemonSet" && !asksForVM(pod)
}

// asksForVM reports whether a pod names Torpor's RuntimeClass or its taint. Tolerating every taint does not count.
// The class is checked too, because the API server does not add its toleration to a pod that tolerates every taint.
func asksForVM(pod *corev1.Pod) bool {
	return ptr.Deref(pod.Spec.RuntimeClassName, "") == runtimeClass ||
		slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == keys.Taint })
}

func countSources(pod *corev1.Pod) (count int) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		count += len(c.VolumeMounts) + len(c.EnvFrom)
		for _, variable := range c.Env {
			if variable.ValueFrom != nil {
				count++
			}
		}
	}
	for _, volume := range pod.Spec.Volumes {
		if files := podconfig.Projection(volume); files != nil {
			count += len(files.Sources)
		}
	}
	return count
}

// unsupportedVolumes names the volumes that the node cannot provide. It accepts only known kinds, so that a kind
// from a newer API is refused too.
func unsupportedVolumes(pod *corev1.Pod) (names []string) {
	for _, volume := range pod.Spec.Volumes {
		var kinds []string
		switch empty, files := volume.EmptyDir, podconfig.Projection(volume); {
		case files != nil:
			for _, source := range files.Sources {
				if source == (corev1.VolumeProjection{}) {
					kinds = append(kinds, sourceName(source))
				}
			}
		case volume.Image != nil, podconfig.ClaimName(pod, volume) != "":
		case empty == nil:
			kinds = append(kinds, sourceName(volume.VolumeSource))
		case podconfig.Media[empty.Medium] == "":
			kinds = append(kinds, "the medium "+string(empty.Medium))
		}
		for _, kind := range kinds {
			names = append(names, fmt.Sprintf("%s in the volume %s", kind, volume.Name))
		}
	}
	return names
}

// sourceName returns the JSON name of the field that is set in a volume's source.
func sourceName[T corev1.VolumeSource | corev1.VolumeProjection](source T) string {
	var fields map[string]json.RawMessage
	text, _ := json.Marshal(source) // Plain values always encode.
	_ = json.Unmarshal(text, &fields)
	return cmp.Or(strings.Join(slices.Sorted(maps.Keys(fields)), " and "), "the unknown source")
}

// agentNeededFor names the fields that only Torpor's guest agent can honour. A full-OS guest has no agent, so it
// is refused if there are any.
func agentNeededFor(pod *corev1.Pod) []string {
	podSpec, c := pod.Spec, pod.Spec.Containers[0]
	runs := func(p *corev1.Probe) bool { return p != nil && p.Exec != nil }
	namesHost := func(p *corev1.Probe) bool {
		return p != nil && (p.HTTPGet != nil && p.HTTPGet.Host != "" || p.TCPSocket != nil && p.TCPSocket.Host != "")
	}
	return namesInUse([]feature{
		{"more than one container", len(podSpec.Containers) > 1},
		{"initContainers", len(podSpec.InitContainers) > 0},
		{"the container's own restartPolicy", c.RestartPolicy != nil},
		{"a probe with a host", namesHost(c.StartupProbe) || namesHost(c.ReadinessProbe) || namesHost(c.LivenessProbe)},
		{"fileKeyRef", slices.ContainsFunc(c.Env, func(e corev1.EnvVar) bool { return e.ValueFrom != nil && e.ValueFrom.FileKeyRef != nil })},
		{"command", len(c.Command) > 0},
		{"args", len(c.Args) > 0},
		{"workingDir", c.WorkingDir != ""},
		{"securityContext", hasSecuritySettings(pod)},
		{"lifecycle", c.Lifecycle != nil},
		{"an exec probe", runs(c.StartupProbe) || runs(c.ReadinessProbe) || runs(c.LivenessProbe)},
		{"hostAliases", len(podSpec.HostAliases) > 0},
		{"dnsConfig.options", podSpec.DNSConfig != nil && len(podSpec.DNSConfig.Options) > 0},
		{"volumeMounts other than whole claims and a volume of files at " + spec.SeedPath, slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool {
			isDisk := m.SubPath+m.SubPathExpr == "" && slices.ContainsFunc(podSpec.Volumes, func(v corev1.Volume) bool {
				isSeed := path.Clean(m.MountPath) == spec.SeedPath && podconfig.Projection(v) != nil
				// Only the disk itself can keep such a guest from writing.
				isClaim := podconfig.ClaimName(pod, v) != "" && (!m.ReadOnly || v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ReadOnly)
				return v.Name == m.Name && (isSeed || isClaim)
			})
			return !isDisk && !strings.HasPrefix(m.Name, tokenPrefix)
		})},
	})
}

// hasSecuritySettings reports whether the pod or its container has a security setting with an effect. Those for SELinux
// and Windows have none, as on a Linux kubelet without SELinux.
func hasSecuritySettings(pod *corev1.Pod) bool {
	ofPod := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	ofPod.SELinuxOptions, ofPod.SELinuxChangePolicy, ofPod.WindowsOptions = nil, nil, nil
	ofContainer := ptr.Deref(pod.Spec.Containers[0].SecurityContext, corev1.SecurityContext{})
	ofContainer.SELinuxOptions, ofContainer.WindowsOptions = nil, nil
	return !reflect.ValueOf(ofPod).IsZero() || !reflect.ValueOf(ofContainer).IsZero()
}
