package e2e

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

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestIncidentsThatThreatenSavedState(t *testing.T) {
	rig.New(t).PublishTemplate()
	for name, incident := range map[string]func(*rig.Rig){
		"a namespace is made anew":          renewTheNamespace,
		"the registry loses a repository":   loseTheRepository,
		"a Deployment gets a new template":  changeTheTemplate,
		"another node's tag is to be taken": removeFromAnotherNode,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			incident(rig.New(t))
		})
	}
}

// eventMessage waits for the pod's warning with the given reason.
func eventMessage(g *rig.Guest, reason string) string {
	g.AwaitEvent(corev1.EventTypeWarning, reason)
	return g.MustKubectl("get", "events", "--namespace="+g.Pod.Namespace, "--output=jsonpath={.items[0].message}", "--field-selector=reason="+reason+",involvedObject.uid="+string(g.Pod.UID))
}

func renewTheNamespace(r *rig.Rig) {
	tenant := r.InNamespace("tenant")
	first := r.CreateManaged("desk", "node-1", tenant)
	first.Remember("first")
	first.Hibernate()
	(&administrator{Rig: r}).RenewNamespace("tenant")

	second := r.CreateManaged("desk", "node-1", tenant)
	second.WantPage(rig.TemplatePage)
	command := regexp.MustCompile("`kubectl (.+)`").FindStringSubmatch(eventMessage(second, "EarlierNamespace"))
	if command == nil {
		r.Fatal("the warning has no command")
	}
	second.Remove()
	r.MustKubectl(strings.Fields(command[1])...)
	r.CreateManaged("desk", "node-2", tenant).WantPage("first")
}

func loseTheRepository(r *rig.Rig) {
	g := r.CreateManaged("forgotten", "node-1")
	g.Remember("forgotten")
	files := g.VMDir()
	g.Hibernate()
	snapshot := g.Pod.Annotations["torpor.vm/snapshot"]
	g.Remove()
	testenv.Eventually(r, func() error {
		_, err := os.Stat(files)
		return rig.Same("the spare copy is gone", os.IsNotExist(err), true)
	})
	testenv.Must(r, crane.Delete(strings.Replace(snapshot, ":hibernate@", "@", 1)))

	waiting := r.CreateManaged("forgotten", "node-2")
	waiting.Await("creating", "was only in the registry, which no longer has it")
	r.AwaitOnNode2(`vk-default-forgotten +default/forgotten .*missing`, "snapshot", "ls")
	r.WantRefusalOnNode2("--force", "snapshot", "rm", g.VMName())
	r.AwaitOnNode2(`cluster .*removed`, "snapshot", "rm", "--force", g.VMName())
	waiting.WantPage(rig.TemplatePage)
}

func changeTheTemplate(r *rig.Rig) {
	manifest := func(revision string) string {
		return fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: fixed}, spec: {strategy: {type: Recreate}, selector: {matchLabels: {app: fixed}}, template: {
  metadata: {labels: {app: fixed, revision: %s}, annotations: {vm.cocoonstack.io/name: fixed, %s: "true", %s: clone}},
  spec: {terminationGracePeriodSeconds: 1, tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}],
  containers: [{name: main, image: %q, resources: {requests: {cpu: 10m}}}]}}}}`, revision, rig.KeepAnnotation, rig.ModeAnnotation, rig.Template)
	}
	podOf := func(revision string) *rig.Guest {
		var pods *corev1.PodList
		testenv.Eventually(r, func() error {
			pods = testenv.Value(r.Client.CoreV1().Pods(metav1.NamespaceDefault).List(r.Ctx, metav1.ListOptions{LabelSelector: "app=fixed,revision=" + revision}))(r)
			return rig.Same("pods", len(pods.Items), 1)
		})
		return r.GuestOf(&pods.Items[0])
	}
	r.Apply(manifest("one"))
	memory := podOf("one").Remember("fixed")
	r.Apply(manifest("two"))
	next := podOf("two")
	next.WantPage(memory)
	// Without the keep annotation, deleting the Deployment discards the VM.
	next.Annotate(rig.KeepAnnotation, "false")
}

func removeFromAnotherNode(r *rig.Rig) {
	g := r.CreateManaged("remote", "node-1")
	memory := g.Remember("remote")
	g.Hibernate()
	g.Wake()
	g.WantPage(memory)
	r.AwaitOnNode2(`vk-default-remote +default/remote .*outdated.* node-1`, "snapshot", "ls")
	r.WantRefusalOnNode2("the pod default/remote on the node node-1 has it", "snapshot", "rm", "--force", g.VMName())
	r.WantRefusalOnNode2("the cluster cannot be asked", "snapshot", "rm", "--force", "--kubeconfig="+os.DevNull, g.VMName())
	if !g.Tagged() {
		r.Error("the tag is gone")
	}
}

func TestIncidentDamagedFilesHoldUpOnlyTheirOwnVM(t *testing.T) {
	r := rig.New(t)
	sleeper := r.CreateManaged("bystander", "node-2", rig.Sleepy)
	torn := r.CreateManaged("torn", "node-2")
	moved := r.CreateManaged("moved-away", "node-2")
	for _, g := range []*rig.Guest{sleeper, torn, moved} {
		g.Remember(g.Pod.Name)
	}
	moved.Hibernate()
	moved.Wake()
	moved.Remember("newer")
	state := r.Lab.StateDir("node-2")
	record := filepath.Join(torn.VMDir(), "record.json")
	movedID := moved.Pod.Annotations[rig.IDAnnotation]
	sleeper.AwaitSleep()
	address := sleeper.Pod.Status.PodIP

	r.Run("torpor-lab", "node", "stop", "node-2")
	whole := testenv.Value(os.ReadFile(record))(t)
	for _, path := range []string{record, state + "/leases.json", state + "/node.json"} {
		testenv.Must(t, os.Truncate(path, 20))
	}
	testenv.Must(t, os.MkdirAll(state+"/vms/junk/data", 0o700))
	testenv.Must(t, os.Rename(moved.VMDir(), filepath.Join(state, "away")))
	r.Cleanup(func() { testenv.Must(t, os.RemoveAll(filepath.Join(state, "away"))) })
	r.Run("torpor-lab", "node", "start", "node-2")

	sleeper.WantPage("bystander")
	testenv.Must(t, rig.Same("the address", sleeper.Pod.Status.PodIP, address))
	torn.Await("creating", "record.json: not valid JSON")
	moved.Await("creating", "its hypervisor still runs")
	r.AwaitOnNode2(movedID+` +damaged`, "vm", "ls")

	testenv.Must(t, os.WriteFile(record, whole, 0o600))
	torn.WantPage("torn")
	moved.Annotate(rig.RestoreOlderAnnotation, "true")
	moved.WantPage("moved-away")
	sleeper.Remove()
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 2))
}
