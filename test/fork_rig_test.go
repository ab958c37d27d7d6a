package test

import (
	"fmt"
	"os/exec"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/testenv"
)

// template is a guest of the lab's image that serves inTemplate.
const template, inTemplate = "base:v1", "published"

var publishing sync.Mutex

// publishBase does so once for the lab.
func (r *rig) publishBase() {
	publishing.Lock()
	defer publishing.Unlock()
	if repository, tag, _ := strings.Cut(template, ":"); !testenv.Value(r.manifest("HEAD", repository, tag))(r) {
		source := r.create("base", "node-1")
		source.remember(inTemplate)
		testenv.Value(source.publish(template))(r)
		source.remove()
	}
}

// managed makes a pod as the operator does, from the lab's template.
func (r *rig) managed(name, node string, edits ...func(*corev1.Pod)) *guest {
	r.Helper()
	r.publishBase()
	return r.create(name, node, append([]func(*corev1.Pod){
		cloneOf(template), annotated(generationAnnotation, "1"), annotated(policyAnnotation, "never"), r.with("terminationGracePeriodSeconds: 1"),
	}, edits...)...)
}

func forkOf(parent *guest) func(*corev1.Pod) { return annotated(forkAnnotation, parent.vmName()) }

func cloneOf(template string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		annotated(modeAnnotation, "clone")(pod)
		annotated(imageAnnotation, template)(pod)
	}
}

func (g *guest) publish(args ...string) (said string, err error) {
	args = append([]string{"snapshot", "publish", "--state-dir=" + g.dir.StateDir(g.pod.Spec.NodeName), g.pod.Namespace + "/" + g.pod.Name}, args...)
	out, err := exec.CommandContext(g.ctx, "torpor", args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, out)
	}
	return string(out), err
}

// remember has the guest serve a text that only its memory holds.
func (g *guest) remember(text string) string {
	g.Helper()
	g.await("ready", "")
	g.sh("printf " + text + " >/dev/shm/www/index.html")
	return text
}

// identity is what no two guests may have in common.
func (g *guest) identity() []string {
	g.Helper()
	g.await("ready", "")
	return append(strings.Fields(g.sh(`cat /sys/class/net/eth0/address; hostname; cat /etc/machine-id 2>/dev/null || echo none; cat /proc/sys/kernel/random/uuid
		ip -o -4 address show eth0 | awk '{print $4}'`)), g.pod.Status.PodIP)
}

func (r *rig) wantDistinct(guests ...*guest) {
	r.Helper()
	owners := map[string]string{}
	for _, g := range guests {
		has := g.identity()
		if len(has) != 6 || has[1] != g.pod.Name || !strings.HasPrefix(has[4], has[5]+"/") {
			r.Errorf("%s is %q", g.pod.Name, has)
		}
		for _, part := range has {
			if other, taken := owners[part]; taken {
				r.Errorf("%s and %s both have %s", other, g.pod.Name, part)
			}
			owners[part] = g.pod.Name
		}
	}
}
