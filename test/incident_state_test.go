package test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/testenv"
)

func TestIncidentsThatThreatenSavedState(t *testing.T) {
	newRig(t).publishBase()
	for name, incident := range map[string]func(*rig){
		"a namespace is made anew":          renewTheNamespace,
		"the registry loses a repository":   loseTheRepository,
		"a Deployment gets a new template":  changeTheTemplate,
		"another node's tag is to be taken": removeFromAnotherNode,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			incident(newRig(t))
		})
	}
}

// eventMessage waits for the pod's warning with the given reason.
func (g *guest) eventMessage(reason string) string {
	g.awaitEvent(corev1.EventTypeWarning, reason)
	return g.output("get", "events", "--namespace="+g.pod.Namespace, "--output=jsonpath={.items[0].message}", "--field-selector=reason="+reason+",involvedObject.uid="+string(g.pod.UID))
}

func renewTheNamespace(r *rig) {
	tenant := r.in("tenant")
	first := r.managed("desk", "node-1", tenant)
	first.remember("first")
	first.hibernate()
	(&administrator{rig: r}).RenewNamespace("tenant")

	second := r.managed("desk", "node-1", tenant)
	second.wantPage(inTemplate)
	command := regexp.MustCompile("`kubectl (.+)`").FindStringSubmatch(second.eventMessage("EarlierNamespace"))
	if command == nil {
		r.Fatal("the warning has no command")
	}
	second.remove()
	r.output(strings.Fields(command[1])...)
	r.managed("desk", "node-2", tenant).wantPage("first")
}

func loseTheRepository(r *rig) {
	g := r.managed("forgotten", "node-1")
	g.remember("forgotten")
	files := g.files()
	g.hibernate()
	snapshot := g.pod.Annotations["torpor.vm/snapshot"]
	g.remove()
	testenv.Eventually(r, func() error {
		_, err := os.Stat(files)
		return same("the spare copy is gone", os.IsNotExist(err), true)
	})
	testenv.Must(r, crane.Delete(strings.Replace(snapshot, ":hibernate@", "@", 1)))

	waiting := r.managed("forgotten", "node-2")
	waiting.await("creating", "was only in the registry, which no longer has it")
	r.awaitOnNode(`vk-default-forgotten +default/forgotten .*missing`, "snapshot", "ls")
	r.wantRefusalOnNode("--force", "snapshot", "rm", g.vmName())
	r.awaitOnNode(`cluster .*removed`, "snapshot", "rm", "--force", g.vmName())
	waiting.wantPage(inTemplate)
}

func changeTheTemplate(r *rig) {
	manifest := func(revision string) string {
		return fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: fixed}, spec: {strategy: {type: Recreate}, selector: {matchLabels: {app: fixed}}, template: {
  metadata: {labels: {app: fixed, revision: %s}, annotations: {vm.cocoonstack.io/name: fixed, %s: "true", %s: clone}},
  spec: {terminationGracePeriodSeconds: 1, tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}],
  containers: [{name: main, image: %q, resources: {requests: {cpu: 10m}}}]}}}}`, revision, keepAnnotation, modeAnnotation, template)
	}
	podOf := func(revision string) *guest {
		var pods *corev1.PodList
		testenv.Eventually(r, func() error {
			pods = testenv.Value(r.client.CoreV1().Pods(metav1.NamespaceDefault).List(r.ctx, metav1.ListOptions{LabelSelector: "app=fixed,revision=" + revision}))(r)
			return same("pods", len(pods.Items), 1)
		})
		return &guest{r, &pods.Items[0]}
	}
	r.apply(manifest("one"))
	memory := podOf("one").remember("fixed")
	r.apply(manifest("two"))
	next := podOf("two")
	next.wantPage(memory)
	// Without the annotation, the Deployment's end discards the VM.
	next.annotate(keepAnnotation, "false")
}

func removeFromAnotherNode(r *rig) {
	g := r.managed("remote", "node-1")
	memory := g.remember("remote")
	g.hibernate()
	g.wake()
	g.wantPage(memory)
	r.awaitOnNode(`vk-default-remote +default/remote .*outdated.* node-1`, "snapshot", "ls")
	r.wantRefusalOnNode("the pod default/remote on the node node-1 has it", "snapshot", "rm", "--force", g.vmName())
	r.wantRefusalOnNode("the cluster cannot be asked", "snapshot", "rm", "--force", "--kubeconfig="+os.DevNull, g.vmName())
	if !g.tagged() {
		r.Error("the tag is gone")
	}
}

func TestIncidentDamagedFilesHoldUpOnlyTheirOwnVM(t *testing.T) {
	r := newRig(t)
	sleeper := r.managed("bystander", "node-2", sleepy)
	torn, moved := r.managed("torn", "node-2"), r.managed("moved-away", "node-2")
	for _, g := range []*guest{sleeper, torn, moved} {
		g.remember(g.pod.Name)
	}
	moved.hibernate()
	moved.wake()
	moved.remember("newer")
	state, record, movedID := r.dir.StateDir("node-2"), filepath.Join(torn.files(), "record.json"), moved.pod.Annotations[idAnnotation]
	sleeper.awaitSleep()
	address := sleeper.pod.Status.PodIP

	r.run("torpor-lab", "node", "stop", "node-2")
	whole := testenv.Value(os.ReadFile(record))(t)
	for _, path := range []string{record, state + "/leases.json", state + "/node.json"} {
		testenv.Must(t, os.Truncate(path, 20))
	}
	testenv.Must(t, os.MkdirAll(state+"/vms/junk/data", 0o700))
	testenv.Must(t, os.Rename(moved.files(), filepath.Join(state, "away")))
	r.Cleanup(func() { testenv.Must(t, os.RemoveAll(filepath.Join(state, "away"))) })
	r.run("torpor-lab", "node", "start", "node-2")

	sleeper.wantPage("bystander")
	testenv.Must(t, same("the address", sleeper.pod.Status.PodIP, address))
	torn.await("creating", "record.json: not valid JSON")
	moved.await("creating", "its hypervisor still runs")
	r.awaitOnNode(movedID+` +damaged`, "vm", "ls")

	testenv.Must(t, os.WriteFile(record, whole, 0o600))
	torn.wantPage("torn")
	moved.annotate(restoreOlder, "true")
	moved.wantPage("moved-away")
	sleeper.remove()
	testenv.Must(t, same("hypervisors", r.hypervisors(), 2))
}
