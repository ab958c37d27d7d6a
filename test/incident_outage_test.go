package test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

var outage = flag.Duration("outage", 0, "how long the outage goes on after the cluster has tainted the node; it evicts by default after 5m")

const unclaimed = `torpor_vms{state="unclaimed"}`

// statefulSet starts its pod on node-2, and then lets it go anywhere.
func (r *rig) statefulSet(name, tolerations string) *guest {
	r.output("cordon", "node-1")
	defer r.output("uncordon", "node-1")
	r.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: %[1]s}, spec: {selector: {matchLabels: {app: %[1]s}}, template: {
  metadata: {labels: {app: %[1]s}}, spec: {terminationGracePeriodSeconds: 1, tolerations: [{key: virtual-kubelet.io/provider, operator: Exists}, %s],
  containers: [{name: main, image: %q, resources: {requests: {cpu: 10m}, limits: {memory: 128Mi}}}]}}}}`, name, tolerations, os.Getenv("LAB_IMAGE")))
	g := r.existing(name + "-0")
	g.until("scheduled", func() bool { return g.pod.Spec.NodeName == "node-2" })
	return g
}

// bounds says for how many seconds a pod tolerates the two taints of an outage.
func bounds(pod *corev1.Pod) string {
	var all []string
	for _, t := range pod.Spec.Tolerations {
		if t.Key == corev1.TaintNodeNotReady || t.Key == corev1.TaintNodeUnreachable {
			if all = append(all, "ever"); t.TolerationSeconds != nil {
				all[len(all)-1] = fmt.Sprint(*t.TolerationSeconds)
			}
		}
	}
	return strings.Join(all, " ")
}

func (g *guest) awaitBounds(want string) {
	g.Helper()
	testenv.Eventually(g, func() error {
		testenv.Must(g, g.refresh())
		return same("the tolerations", bounds(g.pod), want)
	})
}

// kept names the VMs that a node lists as unclaimed.
func (r *rig) kept(node string) (names []string) {
	var listed []struct{ Name, Unclaimed string }
	testenv.Must(r, json.Unmarshal([]byte(r.run("torpor", "snapshot", "ls", "-o", "json", "--oci-registry=", "--state-dir="+r.dir.StateDir(node))), &listed))
	for _, one := range listed {
		if one.Unclaimed != "" {
			names = append(names, one.Name)
		}
	}
	return names
}

// expire has a node give up its spare copies.
func (r *rig) expire(node string) {
	r.restartWith(node, "--review-every=100ms", "--keep-unclaimed=1s")
	testenv.Eventually(r, func() error {
		return same("VMs on the node", len(testenv.Value(os.ReadDir(r.dir.StateDir(node)+"/vms"))(r)), 0)
	})
}

func TestIncidentAnOutageErasesNoVM(t *testing.T) {
	r := newRig(t)
	r.reconfigure("--review-every=1s")
	const brief = "{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 1}"
	evicted, moved := r.statefulSet("evicted", brief), r.statefulSet("moved", brief)
	stays, older, lost := r.managed("stays", "node-2"), r.managed("older", "node-2"), r.managed("lost", "node-2")
	evictedToken, movedToken := evicted.page(), moved.page()
	stays.remember("stays")
	lost.remember("lost")
	older.remember("older")
	older.hibernate()
	older.wake()
	older.remember("newer")
	stays.awaitBounds("ever ever")
	evicted.awaitBounds("1 ever")

	seen := r.neverFailed("stays")
	reconnect := r.fault("apiserver", "node-2")
	r.wait("wait", "node/node-2", `--for=jsonpath={.spec.taints[?(@.effect=="NoExecute")].key}=`+corev1.TaintNodeUnreachable)
	end := time.After(*outage)
	for _, g := range []*guest{evicted, moved} {
		g.until("evicted", func() bool { return g.pod.DeletionTimestamp != nil })
	}

	// Someone clears pods off the node that seems dead. No successor boots blank.
	for _, g := range []*guest{moved, older, lost} {
		g.forceDelete()
	}
	moved, older, lost = moved.successor(), r.managed("older", "node-1"), r.managed("lost", "node-1")
	for _, g := range []*guest{moved, older, lost} {
		g.await("creating", "is on the node node-2")
		if !strings.Contains(g.message(), restoreOlder) || !strings.Contains(g.message(), declareLost) || r.hypervisors() != 5 {
			t.Fatalf("%d hypervisors run, and %s says: %s", r.hypervisors(), g.pod.Name, g.message())
		}
	}
	older.annotate(restoreOlder, "true")
	older.wantPage("older")
	older.awaitEvent(corev1.EventTypeWarning, "StateGivenUp")
	older.remember("newest")
	older.hibernate()
	lost.annotate(declareLost, "true")
	lost.wantPage(inTemplate)
	testenv.Must(t, same("the page of a guest that is cut off", testenv.Value(lab.Get(r.ctx, "http://"+stays.pod.Status.PodIP))(t), "stays"))

	<-end
	reconnect()
	stays.until("Ready, which the cluster had taken from it", stays.isReady)
	stays.wantPage("stays")
	seen.wantNever(r, "evicted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	evicted = evicted.successor()
	testenv.Eventually(t, func() error {
		return same("the taints", r.output("get", "node/node-2", "--output=jsonpath={.spec.taints[*].key}"), "virtual-kubelet.io/provider")
	})
	evicted.wantPage(evictedToken)
	moved.wantPage(movedToken)
	for _, g := range []*guest{evicted, moved} {
		g.awaitEvent(corev1.EventTypeNormal, "Inherited")
	}

	// The node that is back keeps what was given up, and leaves the names to their new owners.
	testenv.Eventually(t, func() error {
		kept := r.kept("node-2")
		aside := slices.DeleteFunc(slices.Clone(kept), func(name string) bool { return !strings.Contains(name, "__lost-") })
		return same(fmt.Sprint("only two of ", kept, " are set aside"), len(kept) == 2 && len(aside) == 2, true)
	})
	r.awaitMetric("node-2", unclaimed, 2)
	older.remove()
	r.managed("older", "node-2").wantPage("newest")
	lost.wantPage(inTemplate)
	if lost.tagged() {
		t.Error("the state that was declared lost has been pushed")
	}

	// No time limit removes those only copies. An administrator does.
	r.reconfigure("--review-every=100ms", "--keep-unclaimed=1ms")
	for _, name := range r.kept("node-2") {
		if strings.Contains(name, "__lost-") {
			r.wantRefusalOnNode("only copy", "vm", "rm", name)
			r.awaitOnNode("removed", "vm", "rm", "--force", name)
		}
	}
}

func TestIncidentADrainMovesAVMAndWhatIsUnclaimedExpires(t *testing.T) {
	r := newRig(t)
	r.expire("node-2")
	r.reconfigure("--eviction-toleration-seconds=3600")
	g := r.statefulSet("drained", "")
	loner := r.managed("loner", "node-2")
	token := g.page()
	loner.remember("loner")
	loner.awaitBounds("3600 3600")

	r.Cleanup(func() { r.output("uncordon", "node-2") })
	r.wait("drain", "node-2", "--force")
	g = g.successor()
	g.wantPage(token)
	g.awaitEvent(corev1.EventTypeNormal, "Inherited")
	g.awaitBounds("ever ever")
	testenv.Must(t, same("the node", g.pod.Spec.NodeName, "node-1"))
	testenv.Eventually(t, func() error {
		return same("the loner is listed", slices.Contains(r.kept("node-2"), loner.vmName()), true)
	})

	// The registry's copy outlasts the node's.
	r.expire("node-2")
	r.awaitMetric("node-2", unclaimed, 0)
	r.managed("loner", "node-1").wantPage("loner")
}
