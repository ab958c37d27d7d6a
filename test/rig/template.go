package rig

import (
	"fmt"
	"os/exec"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/testenv"
)

const (
	// Template names a published snapshot of the lab's image.
	Template = "base:v1"
	// TemplatePage is what the guest in Template serves.
	TemplatePage = "published"
)

var publishing sync.Mutex

// PublishTemplate publishes Template, unless the lab's registry already has it.
func (r *Rig) PublishTemplate() {
	publishing.Lock()
	defer publishing.Unlock()
	if repository, tag, _ := strings.Cut(Template, ":"); !testenv.Value(r.ManifestRequest("HEAD", repository, tag))(r) {
		source := r.Create("base", "node-1", WithoutToken)
		source.Remember(TemplatePage)
		testenv.Value(source.Publish(Template))(r)
		source.Remove()
	}
}

// WithoutToken keeps the service account's token from a pod, whose VM can then be published.
func WithoutToken(pod *corev1.Pod) { pod.Spec.AutomountServiceAccountToken = new(false) }

// CreateManaged creates a pod as cocoon-operator does. It is a clone of Template, which starts much sooner than a guest
// boots.
func (r *Rig) CreateManaged(name, node string, edits ...func(*corev1.Pod)) *Guest {
	r.Helper()
	r.PublishTemplate()
	return r.Create(name, node, append([]func(*corev1.Pod){
		CloneOf(Template), Annotated(GenerationAnnotation, "1"), Annotated(PolicyAnnotation, "never"), r.WithSpec("terminationGracePeriodSeconds: 1"),
	}, edits...)...)
}

// Publish runs `torpor snapshot publish` for the pod, and returns its output.
func (g *Guest) Publish(args ...string) (said string, err error) {
	args = append([]string{"snapshot", "publish", "--state-dir=" + g.Lab.StateDir(g.Pod.Spec.NodeName), g.Pod.Namespace + "/" + g.Pod.Name}, args...)
	out, err := exec.CommandContext(g.Ctx, "torpor", args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, out)
	}
	return string(out), err
}

// Identity returns what no two guests may share: the MAC, hostname, machine ID, a random number, and the address as the guest
// and the pod show it.
func (g *Guest) Identity() []string {
	g.Helper()
	g.Await("ready", "")
	return append(strings.Fields(g.Sh(`cat /sys/class/net/eth0/address; hostname; cat /etc/machine-id 2>/dev/null || echo none; cat /proc/sys/kernel/random/uuid
		ip -o -4 address show eth0 | awk '{print $4}'`)), g.Pod.Status.PodIP)
}

// WantDistinct checks that each guest has its own pod's hostname and address, and shares no part of its Identity with
// another.
func (r *Rig) WantDistinct(guests ...*Guest) {
	r.Helper()
	owners := map[string]string{}
	for _, g := range guests {
		has := g.Identity()
		if len(has) != 6 || has[1] != g.Pod.Name || !strings.HasPrefix(has[4], has[5]+"/") {
			r.Errorf("%s is %q", g.Pod.Name, has)
		}
		for _, part := range has {
			if other, taken := owners[part]; taken {
				r.Errorf("%s and %s both have %s", other, g.Pod.Name, part)
			}
			owners[part] = g.Pod.Name
		}
	}
}
