package podspec

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/keys"
)

const ownPrefix = "torpor.vm/"

// flags are the Boolean annotations.
var flags = []string{
	keys.HibernateAnnotation, keys.RestoreAnnotation, keys.KeepAnnotation, keys.KeepWithControllerAnnotation, keys.ForcePullAnnotation,
	keys.SleepInJobAnnotation, spec.RestoreOlderAnnotation, spec.DeclareLostAnnotation,
}

// knownKeys are the annotations that the node reads on a pod, and those that it writes there.
var knownKeys = slices.Concat(flags, keys.StatusAnnotations, []string{
	keys.NameAnnotation, keys.BackendAnnotation, keys.ForkAnnotation, keys.CloneDirAnnotation, keys.ProbePortAnnotation,
	keys.ImageAnnotation, keys.ModeAnnotation, keys.OSAnnotation, keys.StorageAnnotation, keys.NetworkAnnotation,
	keys.PolicyAnnotation, keys.ManagedAnnotation, keys.BootAnnotation, keys.SleepAnnotation, keys.GenerationAnnotation,
	keys.CheckpointEveryAnnotation, keys.CheckpointKeepAnnotation, keys.FromCheckpointAnnotation, keys.RollbackAnnotation, keys.RebootAnnotation,
	keys.DiscardAnnotation, keys.TolerationAnnotation, keys.ControllerEndReasonAnnotation, keys.WakeScheduleAnnotation,
})

// Ignored names what the node ignores in a pod. These cannot be refused, because they can be added while the pod
// runs.
func Ignored(pod *corev1.Pod) []string {
	_, ofLifetime := lifetimeOf(pod)
	names := slices.Concat(unknownKeys(pod), applyHistory(pod, &spec.VM{}), applySleep(pod, &spec.VM{}), ofLifetime)
	for _, key := range flags {
		if isInvalidFlag(pod, key) {
			names = append(names, fmt.Sprintf(`%s: %.20q (only "true" counts)`, key, strings.TrimSpace(pod.Annotations[key])))
		}
	}
	if deletionIsAmbiguous(pod) {
		names = append(names, "an invalid value that may be meant to preserve the VM (until it is corrected, the VM is kept if the pod is deleted)")
	}
	return names
}

// unknownKeys names the annotations under Torpor's own prefix that mean nothing. The other prefixes are shared with
// cocoon-operator, which has keys of its own.
func unknownKeys(pod *corev1.Pod) (names []string) {
	for _, key := range slices.Sorted(maps.Keys(pod.Annotations)) {
		if !strings.HasPrefix(key, ownPrefix) || slices.Contains(knownKeys, key) {
			continue
		}
		hint := "it is not an annotation of Torpor's"
		if n := slices.IndexFunc(knownKeys, func(known string) bool { return path.Base(known) == path.Base(key) }); n >= 0 {
			hint = "did you mean " + knownKeys[n] + "?"
		}
		names = append(names, fmt.Sprintf("%s (%s)", key, hint))
	}
	return names
}
