package e2e

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestIncidentAReplacementIsNoRecovery(t *testing.T) {
	r := rig.New(t)
	r.PublishTemplate()
	ended := r.Create("ended", "node-2", rig.Script("exit 3"), r.WithSpec("restartPolicy: Never"))
	failed := r.CreateManaged("twin", "node-2", restoring)
	failed.Await("failed", "must start from a snapshot")

	// The node is cut off, so that it sees the deletion and the replacement as one update.
	reconnect := r.Fault("apiserver", "node-2")
	failed.ForceDelete()
	seen := r.Record(rig.Named("twin"))
	next := r.CreateManaged("twin", "node-2")
	reconnect()
	next.Remember("next")
	seen.WantNever(r, "given the old pod's failure or deletion", func(p *corev1.Pod) bool {
		return p.UID == next.Pod.UID && (rig.IsFailed(p) || p.DeletionTimestamp != nil)
	})

	// A pod that asks for a running VM's name is refused on any node, and deleting it does not harm that VM.
	for _, node := range []string{"node-1", "node-2"} {
		claimant := r.CreateManaged("claimant", node, rig.Annotated("vm.cocoonstack.io/name", next.VMName()), rig.Annotated(rig.DeclareLostAnnotation, "true"))
		claimant.Await("failed", "has the VM name")
		claimant.Remove()
	}
	next.WantPage("next")

	// Deleting a pod that is awake discards its VM, even if the replacement pod already exists.
	next.ForceDelete()
	last := r.CreateManaged("twin", "node-2")
	last.WantPage(rig.TemplatePage)
	for _, g := range []*rig.Guest{failed, next, last} {
		if g.Events(corev1.EventTypeNormal, "Recovered")+g.Events(corev1.EventTypeNormal, "Inherited") > 0 {
			t.Errorf("the pod %s is said to have recovered or inherited", g.Pod.UID)
		}
	}

	ended.Await("failed", "exit code 3")
	r.RestartNode2()
	ended.Annotate(lab.StateAnnotation, "ready")
	ended.Await("failed", "exit code 3")
	testenv.Must(t, rig.Same("the phase", ended.Pod.Status.Phase, corev1.PodFailed))
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 1))
}
