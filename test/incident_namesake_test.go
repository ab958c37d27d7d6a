package test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

func TestIncidentAReplacementIsNoRecovery(t *testing.T) {
	r := newRig(t)
	r.publishBase()
	ended := r.create("ended", "node-2", script("exit 3"), r.with("restartPolicy: Never"))
	failed := r.managed("twin", "node-2", restoring)
	failed.await("failed", "must start from a snapshot")

	// The node hears of the two at once.
	reconnect := r.fault("apiserver", "node-2")
	failed.forceDelete()
	seen := r.record(named("twin"))
	next := r.managed("twin", "node-2")
	reconnect()
	next.remember("next")
	seen.wantNever(r, "given its namesake's failure or deletion", func(p *corev1.Pod) bool {
		return p.UID == next.pod.UID && (isFailed(p) || p.DeletionTimestamp != nil)
	})

	// A pod that asks for a running VM's name gets none of it, on any node, and may go without harm.
	for _, node := range []string{"node-1", "node-2"} {
		claimant := r.managed("claimant", node, annotated("vm.cocoonstack.io/name", next.vmName()), annotated(declareLost, "true"))
		claimant.await("failed", "has the VM name")
		claimant.remove()
	}
	next.wantPage("next")

	// Whoever deletes a pod that is awake gives up its VM, even with the namesake already waiting.
	next.forceDelete()
	last := r.managed("twin", "node-2")
	last.wantPage(inTemplate)
	for _, g := range []*guest{failed, next, last} {
		if g.events(corev1.EventTypeNormal, "Recovered")+g.events(corev1.EventTypeNormal, "Inherited") > 0 {
			t.Errorf("the pod %s is said to have recovered or inherited", g.pod.UID)
		}
	}

	ended.await("failed", "exit code 3")
	r.reconfigure()
	ended.annotate(lab.StateAnnotation, "ready")
	ended.await("failed", "exit code 3")
	testenv.Must(t, same("the phase", ended.pod.Status.Phase, corev1.PodFailed))
	testenv.Must(t, same("hypervisors", r.hypervisors(), 1))
}
