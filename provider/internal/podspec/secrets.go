package podspec

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/provider/internal/podconfig"
)

// secretsOf names the Secrets, tokens and private keys that the pod's guest is given. Pull secrets stay on the node.
func secretsOf(pod *corev1.Pod) (names []string) {
	secret := func(name string) { names = append(names, "the Secret "+name) }
	for c := range podconfig.Containers(pod) {
		for _, from := range c.EnvFrom {
			if from.SecretRef != nil {
				secret(from.SecretRef.Name)
			}
		}
		for _, variable := range c.Env {
			if from := variable.ValueFrom; from != nil && from.SecretKeyRef != nil {
				secret(from.SecretKeyRef.Name)
			}
		}
	}
	for _, volume := range pod.Spec.Volumes {
		projected := podconfig.Projection(volume)
		if projected == nil {
			continue
		}
		for _, source := range projected.Sources {
			switch {
			case source.Secret != nil:
				secret(source.Secret.Name)
			case source.ServiceAccountToken != nil:
				names = append(names, "a token of the service account "+pod.Spec.ServiceAccountName)
			case source.PodCertificate != nil:
				names = append(names, "the key of a pod certificate")
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
