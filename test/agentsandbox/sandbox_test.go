package agentsandbox

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestASuspendedSandboxResumesOnTheOtherNodeWithItsProcessesVolumeAndName(t *testing.T) {
	r := start(t)
	r.Apply(r.Example("agent-sandbox.yaml") + `          volumeMounts: [{name: home, mountPath: /home}]
  volumeClaimTemplates: [{metadata: {name: home}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}}]`)
	caller, g := r.CreateManaged("caller", "node-1"), ready(r, "box")
	token := g.Page()
	g.Sh("echo kept >/home/note")
	call := "timeout 5 wget -q -O - " + r.MustKubectl("get", "sandbox/box", "--output=jsonpath={.status.serviceFQDN}")
	caller.Await("ready", "")
	caller.AwaitSh(call, strings.TrimSpace(token))

	for range 2 {
		from := g.Pod.Spec.NodeName
		g.Suspend()
		testenv.Must(t, rig.Same("pods, which hold requests", r.MustKubectl("get", "pods", "--output=name"), "pod/caller\n"))
		testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 1))
		uncordon := r.Cordon(from)
		r.SetOperatingMode("box", "Running")
		g = ready(r, "box")
		uncordon()
		if g.Pod.Spec.NodeName == from || g.Events(corev1.EventTypeWarning, "") > 0 {
			t.Errorf("it has moved from %s to %s, with the events\n%s", from, g.Pod.Spec.NodeName, r.MustKubectl("events", "--for=pod/box"))
		}
		g.WantPage(token)
		g.WantSh("cat /home/note", "kept")
		caller.AwaitSh(call, strings.TrimSpace(token))
	}
}

// clonedBox is the example, which starts sooner as a clone.
func clonedBox(r *rig.Rig) string {
	r.PublishTemplate()
	return strings.NewReplacer(rig.LabImage, rig.Template, "annotations:\n", "annotations:\n        "+rig.ModeAnnotation+": clone\n").Replace(r.Example("agent-sandbox.yaml"))
}

func TestASandboxThatEndsLeavesNothing(t *testing.T) {
	box := clonedBox(start(t))
	expire := func(policy string) []string {
		return []string{"patch", "sandbox/box", "--type=merge", fmt.Sprintf(`--patch={"spec": {"shutdownPolicy": %q, "shutdownTime": %q}}`, policy, time.Now().UTC().Format(time.RFC3339))}
	}
	for name, end := range map[string][]string{
		"deleted":                   {"delete", "sandbox/box"},
		"deleted in the foreground": {"delete", "sandbox/box", "--cascade=foreground"},
		"expired and deleted":       expire("Delete"),
		"expired and retained":      expire("Retain"),
	} {
		for _, suspended := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", suspended ", suspended), func(t *testing.T) {
				r := rig.New(t)
				r.Apply(box)
				g := ready(r, "box")
				g.Remember("earlier")
				// It then has a tag, and a copy on each node.
				g.Suspend()
				r.Cordon(g.Pod.Spec.NodeName)
				r.SetOperatingMode("box", "Running")
				g = ready(r, "box")
				g.WantPage("earlier")
				if suspended {
					g.Suspend()
				}
				r.MustKubectl(end...)
				awaitNothingLeft(r)
			})
		}
	}
}

func TestANewSandboxOfTheSameNameGetsNothingOfTheOld(t *testing.T) {
	r := start(t)
	box := clonedBox(r)
	// No review comes between the old and the new.
	for _, node := range rig.Nodes {
		r.RestartNode(node, "--review-every=24h")
	}
	r.Apply(box)
	for _, elsewhere := range []bool{false, true} {
		g := ready(r, "box")
		g.WantPage(rig.TemplatePage)
		g.Remember("earlier")
		g.Suspend()
		r.MustKubectl("delete", "sandbox/box")
		avoided := map[bool]string{true: "node-1", false: "node-2"}[g.Pod.Spec.NodeName == "node-1" == elsewhere]
		uncordon := r.Cordon(avoided)
		r.Apply(box)
		ready(r, "box").WantPage(rig.TemplatePage)
		uncordon()
	}
	for _, node := range rig.Nodes {
		r.RestartNode(node, "--review-every=2s")
	}
	r.MustKubectl("delete", "sandbox/box")
	awaitNothingLeft(r)
}

func TestASandboxThatTheNodeMayNotReadKeepsItsState(t *testing.T) {
	r := start(t)
	r.Apply(clonedBox(r))
	g := ready(r, "box")
	g.Remember("precious")
	rules := r.MustKubectl("get", "clusterrole/torpor:node", "--output=jsonpath={.rules}")
	setRules := func(rules string) {
		r.MustKubectl("patch", "clusterrole/torpor:node", "--type=merge", `--patch={"rules": `+rules+`}`)
	}
	t.Cleanup(func() { setRules(rules) })
	setRules(strings.ReplaceAll(rules, `"sandboxes"`, `"others"`))
	g.Suspend()
	testenv.Eventually(t, func() error {
		return rig.Same("warnings", g.Events(corev1.EventTypeWarning, "ControllerUnknown") > 0, true)
	})
	r.Cordon(g.Pod.Spec.NodeName)
	r.SetOperatingMode("box", "Running")
	ready(r, "box").WantPage("precious")
}
