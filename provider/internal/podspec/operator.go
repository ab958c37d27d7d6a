package podspec

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/keys"
)

// snapshotPolicies lists the valid values of that annotation. The first is the default for pods that
// cocoon-operator does not manage.
var snapshotPolicies = []string{"never", "always", "main-only"}

// IsStatic reports whether the pod only represents a VM that runs elsewhere, so that the node starts none for it.
func IsStatic(pod *corev1.Pod) bool { return normalized(pod, keys.ModeAnnotation) == "static" }

// applyOperatorKeys adds to spec what cocoon-operator's annotations and labels say. Any pod may use them.
func (t Translator) applyOperatorKeys(pod *corev1.Pod, wanted *spec.VM) (refusals []string) {
	refuse := func(format string, args ...any) { refusals = append(refusals, fmt.Sprintf(format, args...)) }
	// choice reads an annotation that has one of the given values. The default is managedDefault for the
	// operator's pods, and the first value for other pods.
	choice := func(key, managedDefault string, values ...string) string {
		value := normalized(pod, key)
		if value == "" && isTrue(pod, keys.ManagedAnnotation) {
			return managedDefault
		}
		if value != "" && !slices.Contains(values, value) {
			refuse("%s is %.40q, and not one of %s", key, value, strings.Join(values, ", "))
		}
		return cmp.Or(value, values[0])
	}

	role := pod.Labels[keys.RoleLabel]
	// The operator deletes a failed pod in these roles, so they must not fail for a late address.
	wanted.NoDeadline = role == "sub-agent" || role == "toolbox"
	policy := choice(keys.PolicyAnnotation, "always", snapshotPolicies...)
	wanted.Archive = policy == "always" || policy == "main-only" && role == "main"

	if normalized(pod, keys.OSAnnotation) == "macos" {
		refuse("%s is macos, which Torpor does not run; keep that set in a pool of vk-cocoon nodes", keys.OSAnnotation)
	} else {
		wanted.Windows = choice(keys.OSAnnotation, "linux", "linux", "windows", "android") == "windows"
	}

	parent := strings.TrimSpace(pod.Annotations[keys.ForkAnnotation])
	dir := strings.TrimSpace(pod.Annotations[keys.CloneDirAnnotation])
	checkpoint := strings.TrimSpace(pod.Annotations[keys.FromCheckpointAnnotation])
	managedMode := "clone"
	if role == "toolbox" {
		managedMode = "run"
	}
	mode := choice(keys.ModeAnnotation, managedMode, "run", "clone", "static")
	switch {
	case mode == "static":
		refuse("a pod that has been given a VM cannot become static; create a new pod instead")
	case parent != "" && dir != "":
		refuse("remove either %s or %s", keys.ForkAnnotation, keys.CloneDirAnnotation)
	case checkpoint != "" && parent+dir != "":
		refuse("remove either %s, or %s and %s", keys.FromCheckpointAnnotation, keys.ForkAnnotation, keys.CloneDirAnnotation)
	case checkpoint != "":
		wanted.From.Checkpoint = checkpoint
		if !isObjectName(checkpoint) {
			refuse("%s: %.253q is not the name of a VMCheckpoint", keys.FromCheckpointAnnotation, checkpoint)
		}
	case parent != "":
		wanted.From.Parent = parent
		if parent == wanted.Name {
			refuse("%s names the pod's own VM; name another", keys.ForkAnnotation)
		} else if err := spec.CheckName(parent); err != nil {
			refuse("%s: %v", keys.ForkAnnotation, err)
		}
	case dir != "":
		wanted.From.Dir = filepath.Clean(dir)
		if !filepath.IsAbs(dir) {
			refuse("%s: %.256q is not an absolute path", keys.CloneDirAnnotation, dir)
		}
	case mode == "clone":
		wanted.From.Template = wanted.Image
	}
	wanted.From.Refetch = isTrue(pod, keys.ForcePullAnnotation)
	if wanted.From.Refetch {
		wanted.Pull = image.Always
	}

	wanted.Network = strings.TrimSpace(pod.Annotations[keys.NetworkAnnotation])
	if wanted.Network != "" && !slices.Contains(t.Networks, wanted.Network) {
		refuse("%s is %.64q, and the node's --networks are %q", keys.NetworkAnnotation, wanted.Network, t.Networks)
	}
	// The operator binds a sub-agent to its node directly, so no scheduler has checked this selector.
	if class := pod.Spec.NodeSelector[keys.CPUClassLabel]; class != "" && class != t.CPUClass {
		refuse("it selects the snapshot CPU class %q, and the node's is %q; run it on a node of that class", class, t.CPUClass)
	}
	return refusals
}
