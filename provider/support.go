package provider

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

type feature struct {
	name string
	used bool
}

func usedOf(features []feature) (names []string) {
	for _, f := range features {
		if f.used {
			names = append(names, f.name)
		}
	}
	return names
}

// unsupportedIn names what a pod would be wrong without.
func unsupportedIn(pod *corev1.Pod) (refusals []string) {
	spec, container := pod.Spec, pod.Spec.Containers[0]
	names := usedOf([]feature{
		{"more than one container", len(spec.Containers) > 1},
		{"initContainers", len(spec.InitContainers) > 0},
		{"hostNetwork", spec.HostNetwork},
		{"hostPID", spec.HostPID},
		{"hostIPC", spec.HostIPC},
		{"hostPort", slices.ContainsFunc(container.Ports, func(p corev1.ContainerPort) bool { return p.HostPort != 0 })},
		// The API server adds a token's volume to nearly every pod.
		{"volumes", slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool {
			return v.Projected == nil || !strings.HasPrefix(v.Name, "kube-api-access-")
		})},
		{fmt.Sprintf("all but %d imagePullSecrets", maxPullSecrets), len(spec.ImagePullSecrets) > maxPullSecrets},
		{"resourceClaims", len(spec.ResourceClaims) > 0},
		{"envFrom", len(container.EnvFrom) > 0},
		{"env with valueFrom", slices.ContainsFunc(container.Env, func(e corev1.EnvVar) bool { return e.ValueFrom != nil })},
		{forkAnnotation, pod.Annotations[forkAnnotation] != ""},
		{cloneDirAnnotation, pod.Annotations[cloneDirAnnotation] != ""},
		{networkAnnotation, pod.Annotations[networkAnnotation] != ""},
	})
	if len(names) > 0 {
		refusals = append(refusals, "remove "+strings.Join(names, ", "))
	}
	for _, only := range []struct{ key, value string }{{modeAnnotation, "run"}, {osAnnotation, "linux"}} {
		if value := pod.Annotations[only.key]; value != "" && value != only.value {
			refusals = append(refusals, fmt.Sprintf("%s is %.40q, and only %q is supported", only.key, value, only.value))
		}
	}
	return refusals
}

// ignoredIn names what a pod runs without.
func ignoredIn(pod *corev1.Pod) []string {
	spec, container := pod.Spec, pod.Spec.Containers[0]
	nonRoot := spec.SecurityContext != nil && spec.SecurityContext.RunAsNonRoot != nil && *spec.SecurityContext.RunAsNonRoot
	own := container.SecurityContext
	if own != nil && own.RunAsNonRoot != nil {
		nonRoot = *own.RunAsNonRoot
	}
	names := usedOf([]feature{
		{"readinessProbe", container.ReadinessProbe != nil},
		{"livenessProbe", container.LivenessProbe != nil},
		{"startupProbe", container.StartupProbe != nil},
		{"lifecycle hooks", container.Lifecycle != nil},
		{"stdin", container.Stdin},
		{"tty", container.TTY},
		{"runAsNonRoot", nonRoot},
		{"readOnlyRootFilesystem", own != nil && own.ReadOnlyRootFilesystem != nil && *own.ReadOnlyRootFilesystem},
		{"hostAliases", len(spec.HostAliases) > 0},
		{"dnsConfig", spec.DNSConfig != nil},
		{"activeDeadlineSeconds", spec.ActiveDeadlineSeconds != nil},
		{"ephemeralContainers", len(spec.EphemeralContainers) > 0},
		{probePortAnnotation, pod.Annotations[probePortAnnotation] != ""},
	})
	for _, key := range []string{hibernateAnnotation, restoreAnnotation, keepAnnotation} {
		if value := strings.TrimSpace(pod.Annotations[key]); value != "" && !flag(pod, key) && !strings.EqualFold(value, "false") {
			names = append(names, fmt.Sprintf(`%s: %.20q (only "true" counts)`, key, value))
		}
	}
	return names
}
