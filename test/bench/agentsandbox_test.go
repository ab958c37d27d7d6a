package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// sandboxUser does what agent-sandbox's client does: it watches a claim, and then calls the address in that.
type sandboxUser struct {
	*rig.Rig
	claims, sandboxes dynamic.ResourceInterface
}

func newSandboxUser(r *rig.Rig) sandboxUser {
	client := testenv.Value(dynamic.NewForConfig(testenv.Value(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))(r)))(r)
	resource := func(group, name string) dynamic.ResourceInterface {
		return client.Resource(schema.GroupVersionResource{Group: group, Version: "v1beta1", Resource: name}).Namespace(metav1.NamespaceDefault)
	}
	return sandboxUser{r, resource("extensions.agents.x-k8s.io", "sandboxclaims"), resource("agents.x-k8s.io", "sandboxes")}
}

// awaitReady returns the status of a claim or a Sandbox, once that is Ready.
func (u sandboxUser) awaitReady(kind dynamic.ResourceInterface, object *unstructured.Unstructured) (status sandboxStatus) {
	watcher := testenv.Value(kind.Watch(u.Ctx, metav1.SingleObject(metav1.ObjectMeta{Name: object.GetName(), ResourceVersion: object.GetResourceVersion()})))(u)
	defer watcher.Stop()
	for !meta.IsStatusConditionTrue(status.Conditions, "Ready") {
		select {
		case event := <-watcher.ResultChan():
			var whole struct{ Status sandboxStatus }
			testenv.Must(u, json.Unmarshal(testenv.Value(json.Marshal(event.Object))(u), &whole))
			status = whole.Status
		case <-time.After(testenv.Patience):
			u.Fatalf("%s is stuck: %+v", object.GetName(), status)
		}
	}
	return status
}

// sandboxStatus has the fields of both kinds.
type sandboxStatus struct {
	Conditions []metav1.Condition
	PodIPs     []string
	Sandbox    struct {
		Name   string
		PodIPs []string
	}
}

func (u sandboxUser) wantOutput(addresses []string, command, want string) {
	testenv.Must(u, rig.Same("the output", testenv.Value(u.Execute(addresses[0], command))(u), want))
}

// claim returns the seconds from the claim until the output of its first command.
func (u sandboxUser) claim(name, pool string) (g *rig.Guest, seconds float64) {
	var claim unstructured.Unstructured
	var status sandboxStatus
	testenv.Must(u, yaml.Unmarshal(fmt.Appendf(nil, "{apiVersion: extensions.agents.x-k8s.io/v1beta1, kind: SandboxClaim, metadata: {name: %s}, spec: {warmPoolRef: {name: %s}}}", name, pool), &claim))
	seconds = timed(func() {
		status = u.awaitReady(u.claims, testenv.Value(u.claims.Create(u.Ctx, &claim, metav1.CreateOptions{}))(u))
		u.wantOutput(status.Sandbox.PodIPs, "echo mine | tee /dev/shm/note", "mine\n")
	})
	return u.Existing(status.Sandbox.Name), seconds
}

// resume returns the seconds from the request until the first reply, on the node that the sandbox has not run on.
func (u sandboxUser) resume(g *rig.Guest) float64 {
	g.Suspend()
	defer u.Cordon(g.Pod.Spec.NodeName)()
	return timed(func() {
		asked := testenv.Value(u.sandboxes.Patch(u.Ctx, g.Pod.Name, types.MergePatchType, []byte(`{"spec": {"operatingMode": "Running"}}`), metav1.PatchOptions{}))(u)
		u.wantOutput(u.awaitReady(u.sandboxes, asked).PodIPs, "cat /dev/shm/note", "mine\n")
	})
}

func BenchmarkAgentSandboxLatency(b *testing.B) {
	r := rig.New(b)
	r.StartAgentSandbox()
	r.PublishPython()
	r.Apply(rig.PythonPool("cold", 0, false) + "\n---\n" + rig.PythonPool("warm", 1, true))
	u := newSandboxUser(r)
	var cold, warm, resumed samples
	// The first round is not counted, because it gives each node the image.
	for n := range 2*rounds + 2 {
		r.AwaitSleepingPool(1)
		uncordon := r.Cordon(rig.Nodes[n%2])
		g, booted := u.claim(fmt.Sprint("cold-", n), "cold")
		uncordon()
		moved := u.resume(g)
		r.KubectlWait("delete", "sandboxclaims", "--all", "--cascade=foreground")
		_, claimed := u.claim(fmt.Sprint("warm-", n), "warm")
		r.KubectlWait("delete", "sandboxclaims", "--all", "--cascade=foreground")
		if n > 0 {
			cold, warm, resumed = append(cold, booted), append(warm, claimed), append(resumed, moved)
		}
	}
	reportTarget(r, cold.median() >= 5*warm.median(), "from a claim until the first output: %v s with a sleeping pool, %v s with a cold boot: %.1f times sooner, of 5",
		warm, cold, cold.median()/warm.median())
	reportTarget(r, cold.median() >= 2*resumed.median(), "from a resume until the first reply on another node: %v s: %.1f times sooner than a cold boot, of 2",
		resumed, cold.median()/resumed.median())
}

func BenchmarkAgentSandboxPoolMemory(b *testing.B) {
	const count, batch = 100, 10
	r := rig.New(b)
	r.RestartNode("node-1", "--pprof-addr=:6060")
	r.Cordon("node-2")
	r.StartAgentSandbox()
	// Small members keep the pool within 30 GiB of disk.
	source := r.Create("small", "node-1", rig.WithoutToken, rig.Hasty, r.WithContainer("resources: {requests: {memory: 1Mi}, limits: {memory: 128Mi}}"))
	source.Page()
	testenv.Value(source.Publish("small:v1"))(b)
	source.Remove()
	// The scheduler would otherwise count 200 MiB of overhead for each member.
	r.Apply(`{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: torpor-sleeping}, handler: torpor,
  scheduling: {tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}]}}`)
	// The first members are not counted, because they also allocate what all share.
	r.Apply(strings.NewReplacer("runtimeClassName: torpor", "runtimeClassName: torpor-sleeping", "base:v1", "small:v1", "cpu: 10m", "cpu: 1m").
		Replace(r.Example("agent-sandbox-pool.yaml")))
	r.AwaitSleepingPool(2)
	daemon, kernel := unreclaimable(r)
	for size := 2 + batch; size <= 2+count; size += batch {
		r.MustKubectl("scale", "sandboxwarmpool/warm", fmt.Sprint("--replicas=", size))
		r.AwaitSleepingPool(size)
	}
	reportSleepersMemory(r, count, "sleeping pool members", daemon, kernel)
}
