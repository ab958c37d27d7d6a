package podspec

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/keys"
)

// snapshotPolicies begins with the default for pods that are not the operator's.
var snapshotPolicies = []string{"never", "always", "main-only"}

func word(pod *corev1.Pod, key string) string {
	return strings.ToLower(strings.TrimSpace(pod.Annotations[key]))
}

func IsStatic(pod *corev1.Pod) bool { return word(pod, keys.ModeAnnotation) == "static" }

// readOperators adds what cocoon-operator's annotations and labels say, which any pod may have.
func (t Translator) readOperators(pod *corev1.Pod, spec *machine.Spec) (refusals []string) {
	refuse := func(format string, args ...any) { refusals = append(refusals, fmt.Sprintf(format, args...)) }
	// choice gives the operator's pods its default, and other pods the first of the values.
	choice := func(key, operators string, values ...string) string {
		value := word(pod, key)
		if value == "" && flag(pod, keys.ManagedAnnotation) {
			return operators
		} else if value != "" && !slices.Contains(values, value) {
			refuse("%s is %.40q, and not one of %s", key, value, strings.Join(values, ", "))
		}
		return cmp.Or(value, values[0])
	}

	role := pod.Labels[keys.RoleLabel]
	// The operator answers their failure by deleting them.
	spec.NoDeadline = role == "sub-agent" || role == "toolbox"
	policy := choice(keys.PolicyAnnotation, "always", snapshotPolicies...)
	spec.Archive = policy == "always" || policy == "main-only" && role == "main"

	if word(pod, keys.OSAnnotation) == "macos" {
		refuse("%s is macos, which Torpor does not run; keep that set in a pool of vk-cocoon nodes", keys.OSAnnotation)
	} else {
		spec.Windows = choice(keys.OSAnnotation, "linux", "linux", "windows", "android") == "windows"
	}

	parent, dir := strings.TrimSpace(pod.Annotations[keys.ForkAnnotation]), strings.TrimSpace(pod.Annotations[keys.CloneDirAnnotation])
	switch mode := choice(keys.ModeAnnotation, map[bool]string{true: "run", false: "clone"}[role == "toolbox"], "run", "clone", "static"); {
	case mode == "static":
		refuse("a pod that has been given a VM cannot become static")
	case parent != "" && dir != "":
		refuse("remove either %s or %s", keys.ForkAnnotation, keys.CloneDirAnnotation)
	case parent != "":
		if spec.From.Parent = parent; parent == spec.Name {
			refuse("%s names the pod's own VM", keys.ForkAnnotation)
		} else if err := machine.CheckName(parent); err != nil {
			refuse("%s: %v", keys.ForkAnnotation, err)
		}
	case dir != "":
		if spec.From.Dir = filepath.Clean(dir); !filepath.IsAbs(dir) {
			refuse("%s: %.256q is not an absolute path", keys.CloneDirAnnotation, dir)
		}
	case mode == "clone":
		spec.From.Template = spec.Image
	}
	if spec.From.Refetch = flag(pod, keys.ForcePullAnnotation); spec.From.Refetch {
		spec.Pull = image.Always
	}

	if spec.Network = strings.TrimSpace(pod.Annotations[keys.NetworkAnnotation]); spec.Network != "" && !slices.Contains(t.Networks, spec.Network) {
		refuse("%s is %.64q, and the node's --networks are %q", keys.NetworkAnnotation, spec.Network, t.Networks)
	}
	// A sub-agent is bound to its node without a scheduler to check this.
	if class := pod.Spec.NodeSelector[keys.CPUClassLabel]; class != "" && class != t.CPUClass {
		refuse("it selects the snapshot CPU class %q, and the node's is %q", class, t.CPUClass)
	}
	return refusals
}
