package e2e

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

var outage = flag.Duration("outage", 0, "how long the outage goes on after the cluster has tainted the node; it evicts by default after 5m")

const unclaimed = `torpor_vms{state="unclaimed"}`

// createStatefulSet creates a StatefulSet whose first pod runs on node-2. Its later pods may go to either node.
func createStatefulSet(r *rig.Rig, name, tolerations string) *rig.Guest {
	defer r.Cordon("node-1")()
	r.Apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: %[1]s}, spec: {selector: {matchLabels: {app: %[1]s}}, template: {
  metadata: {labels: {app: %[1]s}}, spec: {terminationGracePeriodSeconds: 1, tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}, %s],
  containers: [{name: main, image: %q, resources: {requests: {cpu: 10m}, limits: {memory: 128Mi}}}]}}}}`, name, tolerations, os.Getenv("LAB_IMAGE")))
	g := r.Existing(name + "-0")
	g.Until("scheduled", func() bool { return g.Pod.Spec.NodeName == "node-2" })
	return g
}

// tolerationSeconds lists for how many seconds a pod tolerates the not-ready and unreachable taints, with "ever" for no
// limit.
func tolerationSeconds(pod *corev1.Pod) string {
	var all []string
	for _, t := range pod.Spec.Tolerations {
		if t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable {
			all = append(all, "ever")
			if t.TolerationSeconds != nil {
				all[len(all)-1] = fmt.Sprint(*t.TolerationSeconds)
			}
		}
	}
	return strings.Join(all, " ")
}

func awaitTolerationSeconds(g *rig.Guest, want string) {
	g.Helper()
	testenv.Eventually(g, func() error {
		testenv.Must(g, g.Refresh())
		return rig.Same("the tolerations", tolerationSeconds(g.Pod), want)
	})
}

// expireUnclaimed restarts a node so that it removes its unclaimed VMs, and waits until it has none.
func expireUnclaimed(r *rig.Rig, node string) {
	r.RestartNode(node, "--review-every=100ms", "--keep-unclaimed=1s")
	testenv.Eventually(r, func() error {
		return rig.Same("VMs on the node", len(testenv.Value(os.ReadDir(r.Lab.StateDir(node)+"/vms"))(r)), 0)
	})
}

func TestIncidentAnOutageErasesNoVM(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--review-every=1s")
	const brief = "{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 1}"
	evicted := createStatefulSet(r, "evicted", brief)
	moved := createStatefulSet(r, "moved", brief)
	stays := r.CreateManaged("stays", "node-2")
	older := r.CreateManaged("older", "node-2")
	lost := r.CreateManaged("lost", "node-2")
	evictedToken, movedToken := evicted.Page(), moved.Page()
	stays.Remember("stays")
	lost.Remember("lost")
	older.Remember("older")
	older.Hibernate()
	older.Wake()
	older.Remember("newer")
	awaitTolerationSeconds(stays, "ever ever")
	awaitTolerationSeconds(evicted, "1 ever")

	seen := r.NeverFailed("stays")
	reconnect := r.Fault("apiserver", "node-2")
	r.KubectlWait("wait", "node/node-2", `--for=jsonpath={.spec.taints[?(@.effect=="NoExecute")].key}=`+corev1.TaintNodeUnreachable)
	end := time.After(*outage)
	for _, g := range []*rig.Guest{evicted, moved} {
		g.Until("evicted", func() bool { return g.Pod.DeletionTimestamp != nil })
	}

	// An administrator force-deletes the pods of the unreachable node. No replacement pod may boot blank.
	for _, g := range []*rig.Guest{moved, older, lost} {
		g.ForceDelete()
	}
	moved = moved.Replacement()
	older = r.CreateManaged("older", "node-1")
	lost = r.CreateManaged("lost", "node-1")
	for _, g := range []*rig.Guest{moved, older, lost} {
		g.Await("creating", "is on the node node-2")
		if !strings.Contains(g.Message(), rig.RestoreOlderAnnotation) || !strings.Contains(g.Message(), rig.DeclareLostAnnotation) || r.Hypervisors() != 5 {
			t.Fatalf("%d hypervisors run, and %s says: %s", r.Hypervisors(), g.Pod.Name, g.Message())
		}
	}
	older.Annotate(rig.RestoreOlderAnnotation, "true")
	older.WantPage("older")
	older.AwaitEvent(corev1.EventTypeWarning, "StateGivenUp")
	older.Remember("newest")
	older.Hibernate()
	lost.Annotate(rig.DeclareLostAnnotation, "true")
	lost.WantPage(rig.TemplatePage)
	testenv.Must(t, rig.Same("the page of a guest that is cut off", testenv.Value(lab.Get(r.Ctx, "http://"+stays.Pod.Status.PodIP))(t), "stays"))

	<-end
	reconnect()
	stays.Until("Ready, which the cluster had taken from it", stays.IsReady)
	stays.WantPage("stays")
	seen.WantNever(r, "evicted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	evicted = evicted.Replacement()
	testenv.Eventually(t, func() error {
		return rig.Same("the taints", r.MustKubectl("get", "node/node-2", "--output=jsonpath={.spec.taints[*].key}"), "virtual-kubelet.io/provider")
	})
	evicted.WantPage(evictedToken)
	moved.WantPage(movedToken)
	for _, g := range []*rig.Guest{evicted, moved} {
		g.AwaitEvent(corev1.EventTypeNormal, "Inherited")
	}

	// The reconnected node keeps the state that was given up under another name, and leaves the VM names to their new owners.
	testenv.Eventually(t, func() error {
		kept := r.UnclaimedVMs("node-2")
		aside := slices.DeleteFunc(slices.Clone(kept), func(name string) bool { return !strings.Contains(name, "__lost-") })
		return rig.Same(fmt.Sprint("only two of ", kept, " are set aside"), len(kept) == 2 && len(aside) == 2, true)
	})
	r.AwaitMetric("node-2", unclaimed, 2)
	older.Remove()
	r.CreateManaged("older", "node-2").WantPage("newest")
	lost.WantPage(rig.TemplatePage)
	if lost.Tagged() {
		t.Error("the state that was declared lost has been pushed")
	}

	// No time limit removes a VM's only copy. That takes an administrator's --force.
	r.RestartNode2("--review-every=100ms", "--keep-unclaimed=1ms")
	for _, name := range r.UnclaimedVMs("node-2") {
		if strings.Contains(name, "__lost-") {
			r.WantRefusalOnNode2("only copy", "vm", "rm", name)
			r.AwaitOnNode2("removed", "vm", "rm", "--force", name)
		}
	}
}

func TestIncidentADrainMovesAVMAndWhatIsUnclaimedExpires(t *testing.T) {
	r := rig.New(t)
	expireUnclaimed(r, "node-2")
	r.RestartNode2("--eviction-toleration-seconds=3600")
	g := createStatefulSet(r, "drained", "")
	loner := r.CreateManaged("loner", "node-2")
	token := g.Page()
	loner.Remember("loner")
	awaitTolerationSeconds(loner, "3600 3600")

	r.Cordon("node-2")
	r.KubectlWait("drain", "node-2", "--force")
	g = g.Replacement()
	g.WantPage(token)
	g.AwaitEvent(corev1.EventTypeNormal, "Inherited")
	awaitTolerationSeconds(g, "ever ever")
	testenv.Must(t, rig.Same("the node", g.Pod.Spec.NodeName, "node-1"))
	testenv.Eventually(t, func() error {
		return rig.Same("the loner is listed", slices.Contains(r.UnclaimedVMs("node-2"), loner.VMName()), true)
	})

	// The VM still wakes from the registry after the node has removed its own copy.
	expireUnclaimed(r, "node-2")
	r.AwaitMetric("node-2", unclaimed, 0)
	r.CreateManaged("loner", "node-1").WantPage("loner")
}
