package provider

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
)

// external marks the status of a pod that stands for a VM which runs elsewhere.
const external lifecycle.Reason = "External"

// snapshotPolicies begins with the default for pods that are not the operator's.
var snapshotPolicies = []string{"never", "always", "main-only"}

func word(pod *corev1.Pod, key string) string {
	return strings.ToLower(strings.TrimSpace(pod.Annotations[key]))
}

func isStatic(pod *corev1.Pod) bool { return word(pod, modeAnnotation) == "static" }

// staticStatus is Ready whatever is asked. The pod gets no podIP, since anyone who can
// write its annotation could then have the cluster send requests anywhere.
func staticStatus(pod *corev1.Pod) machine.Status {
	return machine.Status{
		Report:     lifecycle.Report{State: lifecycle.Ready, Reason: external, Running: true, Started: true},
		Generation: generationOf(pod), Launched: pod.CreationTimestamp.Time,
	}
}

// readOperators adds what cocoon-operator's annotations and labels say, which any pod may have.
func (t translator) readOperators(pod *corev1.Pod, spec *machine.Spec) (refusals []string) {
	refuse := func(format string, args ...any) { refusals = append(refusals, fmt.Sprintf(format, args...)) }
	// choice gives the operator's pods its default, and other pods the first of the values.
	choice := func(key, operators string, values ...string) string {
		value := word(pod, key)
		if value == "" && flag(pod, managedAnnotation) {
			return operators
		} else if value != "" && !slices.Contains(values, value) {
			refuse("%s is %.40q, and not one of %s", key, value, strings.Join(values, ", "))
		}
		return cmp.Or(value, values[0])
	}

	role := pod.Labels[roleLabel]
	// The operator answers their failure by deleting them.
	spec.NoDeadline = role == "sub-agent" || role == "toolbox"
	policy := choice(policyAnnotation, "always", snapshotPolicies...)
	spec.Archive = policy == "always" || policy == "main-only" && role == "main"

	if word(pod, osAnnotation) == "macos" {
		refuse("%s is macos, which Torpor does not run; keep that set in a pool of vk-cocoon nodes", osAnnotation)
	} else {
		spec.Windows = choice(osAnnotation, "linux", "linux", "windows", "android") == "windows"
	}

	parent, dir := strings.TrimSpace(pod.Annotations[forkAnnotation]), strings.TrimSpace(pod.Annotations[cloneDirAnnotation])
	switch mode := choice(modeAnnotation, map[bool]string{true: "run", false: "clone"}[role == "toolbox"], "run", "clone", "static"); {
	case mode == "static":
		refuse("a pod that has been given a VM cannot become static")
	case parent != "" && dir != "":
		refuse("remove either %s or %s", forkAnnotation, cloneDirAnnotation)
	case parent != "":
		if spec.From.Parent = parent; parent == spec.Name {
			refuse("%s names the pod's own VM", forkAnnotation)
		} else if err := machine.CheckName(parent); err != nil {
			refuse("%s: %v", forkAnnotation, err)
		}
	case dir != "":
		if spec.From.Dir = filepath.Clean(dir); !filepath.IsAbs(dir) {
			refuse("%s: %.256q is not an absolute path", cloneDirAnnotation, dir)
		}
	case mode == "clone":
		spec.From.Template = spec.Image
	}
	if spec.From.Refetch = flag(pod, forcePullAnnotation); spec.From.Refetch {
		spec.Pull = image.Always
	}

	if spec.Network = strings.TrimSpace(pod.Annotations[networkAnnotation]); spec.Network != "" && !slices.Contains(t.networks, spec.Network) {
		refuse("%s is %.64q, and the node's --networks are %q", networkAnnotation, spec.Network, t.networks)
	}
	// A sub-agent is bound to its node without a scheduler to check this.
	if class := pod.Spec.NodeSelector[cpuClassLabel]; class != "" && class != t.cpuClass {
		refuse("it selects the snapshot CPU class %q, and the node's is %q", class, t.cpuClass)
	}
	return refusals
}
