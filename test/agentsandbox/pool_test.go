package agentsandbox

import (
	"fmt"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// claim applies the example, and returns the guest that it gets.
func claim(r *rig.Rig) *rig.Guest {
	r.Apply(r.Example("agent-sandbox-claim.yaml"))
	r.KubectlWait("wait", "--for=condition=Ready", "sandboxclaim/task")
	return r.Existing(r.MustKubectl("get", "sandboxclaim/task", "--output=jsonpath={.status.sandbox.name}"))
}

func TestAPoolsMembersSleepUntilClaimedAndShareNothingThatIsTheirs(t *testing.T) {
	r := start(t)
	r.PublishTemplate()
	// The published VM has had no token.
	r.Apply(strings.Replace(r.Example("agent-sandbox-pool.yaml"), "      containers:", "      automountServiceAccountToken: true\n      containers:", 1))
	members := r.AwaitSleepingPool(2)
	members[0].AwaitColumns("1/1 Asleep")
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 0))
	if saved := r.MetricOf(members[0].Pod.Spec.NodeName, "torpor_sleep_saved_memory_bytes"); saved < 16*rig.MiB {
		t.Errorf("their sleep saves %v bytes", saved)
	}

	g := claim(r)
	if g.Pod.UID != members[0].Pod.UID && g.Pod.UID != members[1].Pod.UID {
		t.Fatalf("the claim has got %s, and no member of the pool", g.Pod.Name)
	}
	all := append(r.AwaitSleepingPool(2), g)
	r.WantDistinct(all...)
	for _, member := range all {
		// That is what the command itself sees, which the member has not started.
		token := member.Sh("cat /proc/1/root/var/run/secrets/kubernetes.io/serviceaccount/token")
		review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
		user := testenv.Value(r.Client.AuthenticationV1().TokenReviews().Create(r.Ctx, review, metav1.CreateOptions{}))(t).Status.User
		testenv.Must(t, rig.Same("the token's pod", fmt.Sprint(user.Extra["authentication.kubernetes.io/pod-name"]), "["+member.Pod.Name+"]"))
	}

	g.Sh("echo claimed >/dev/shm/note")
	g.Suspend()
	r.SetOperatingMode(g.Pod.Name, "Running")
	ready(r, g.Pod.Name).WantSh("cat /dev/shm/note", "claimed")

	r.MustKubectl("delete", "sandboxwarmpool/warm")
	r.MustKubectl("patch", "sandboxclaim/task", "--type=merge", `--patch={"spec": {"lifecycle": {"shutdownTime": "`+time.Now().UTC().Format(time.RFC3339)+`"}}}`)
	awaitNothingLeft(r)
}

func TestTheDefaultNetworkPolicyLetsOnlyTheRouterIn(t *testing.T) {
	r := start(t)
	router := r.CreateManaged("router", "node-1", r.InNamespace("agent-sandbox-system"), rig.Labelled("app", "sandbox-router"))
	stranger := r.CreateManaged("stranger", "node-2", rig.Labelled("app", "sandbox-router"))
	r.Apply(strings.Replace(r.Example("agent-sandbox-pool.yaml"), "replicas: 2", "replicas: 1", 1))
	router.Await("ready", "")
	stranger.Await("ready", "")
	r.AwaitSleepingPool(1)
	g := claim(r)
	fetch := func(from *rig.Guest, address string) string {
		return from.Sh("timeout 3 wget -q -O - " + address + " 2>/dev/null || echo closed")
	}
	wantPolicy := func() {
		t.Helper()
		g.AwaitSleep()
		wakes := r.MetricOf(g.Pod.Spec.NodeName, rig.WakesFromSleep)
		testenv.Must(t, rig.Same("from a stranger", fetch(stranger, g.Pod.Status.PodIP), "closed"))
		testenv.Must(t, rig.Same("wakes", r.MetricOf(g.Pod.Spec.NodeName, rig.WakesFromSleep), wakes))
		router.AwaitSh("timeout 10 wget -q -O - "+g.Pod.Status.PodIP, rig.TemplatePage)
		testenv.Must(t, rig.Same("to a pod", fetch(g, stranger.Pod.Status.PodIP), "closed"))
		testenv.Must(t, rig.Same("to the registry", fetch(g, rig.Registry+"/v2/"), "closed"))
		testenv.Must(t, rig.Same("between other pods", fetch(router, stranger.Pod.Status.PodIP), rig.TemplatePage))
	}
	wantPolicy()
	g.Suspend()
	r.Cordon(g.Pod.Spec.NodeName)
	r.SetOperatingMode(g.Pod.Name, "Running")
	g = ready(r, g.Pod.Name)
	wantPolicy()
}

func TestThePythonClientKeepsAVariableThroughASuspendARollbackAndFourForks(t *testing.T) {
	r := start(t)
	cache := testenv.Tools(t)
	testenv.Require(t, cache.CheckClients())
	r.PublishPython()
	r.Apply(rig.PythonPool("python", 1, true))
	r.AwaitSleepingPool(1)
	if said, err := cache.PythonClient(r.Ctx, "testdata/story.py").CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s\n%s", err, said, r.MustKubectl("events"))
	}
	awaitNothingLeft(r)
}
