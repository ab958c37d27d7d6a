package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// The node has its default settings here, so the test waits 45 s for the warning.
func TestALateLeaseHealsThroughAHibernation(t *testing.T) {
	r := rig.New(t)
	restoreDHCP := r.Fault("dhcp")
	g := r.Create("late", "node-1")
	history := testenv.Value(r.Client.CoreV1().Pods(g.Pod.Namespace).Watch(t.Context(), metav1.SingleObject(g.Pod.ObjectMeta)))(t)
	defer history.Stop()

	g.Await("creating", "DHCP lease")
	console := filepath.Join(g.VMDir(), "run", "console.log")
	asked := func() int {
		said, _ := os.ReadFile(console)
		return strings.Count(string(said), "no address yet")
	}
	g.Until("asking for a lease", func() bool { return asked() > 0 })
	g.AwaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.Await("creating", "DHCP lease")
	r.WantMetric("torpor_vms_address_overdue", 1)
	r.WantMetric(`torpor_vms{state="creating"}`, 1)

	g.Hibernate()
	if !g.Tagged() || r.Hypervisors() != 0 {
		t.Fatal("a waiting pod did not hibernate")
	}
	r.WantMetric("torpor_vms_address_overdue", 0)
	g.Wake()
	g.Await("creating", "DHCP lease")
	r.WantMetric("torpor_vms_address_overdue", 1)

	restoreDHCP()
	g.Page()
	g.AwaitEvent(corev1.EventTypeNormal, "AddressConfirmed")
	r.WantMetric("torpor_vms_address_overdue", 0)
	if warnings := g.Events(corev1.EventTypeWarning, ""); warnings != 1 {
		t.Errorf("%d warnings, want one", warnings)
	}
	if restarts := g.Pod.Status.ContainerStatuses[0].RestartCount; restarts != 0 || g.Events(corev1.EventTypeNormal, "Woken") != 1 {
		t.Errorf("the guest was not woken once, or restarted %d times", restarts)
	}
	for change := range history.ResultChan() {
		pod := change.Object.(*corev1.Pod)
		if state := pod.Annotations[lab.StateAnnotation]; state == "failed" || pod.Status.Phase == corev1.PodFailed {
			t.Fatalf("the pod was failed on the way: %v", pod.Annotations)
		} else if state == "ready" {
			return
		}
	}
	t.Error("the pod's history ends before it is ready")
}

func TestADeadlineFailsOnlyMainPodsAndLifts(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--address-deadline=1s", "--address-warning=2s")
	restoreDHCP := r.Fault("dhcp")
	role := func(role string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) { pod.Labels = map[string]string{rig.RoleLabel: role} }
	}
	main := r.Create("main", "node-2", role("main"))
	sub := r.Create("sub", "node-2", role("sub-agent"))

	main.Await("failed", "deadline")
	if main.Pod.Status.Phase == corev1.PodFailed {
		t.Error("the phase is terminal, so the pod could not recover")
	}
	sub.AwaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	sub.Await("creating", "DHCP lease")
	sub.Remove()

	main.Hibernate()
	main.Wake()
	main.Await("failed", "deadline")
	restoreDHCP()
	main.Page()
	main.AwaitEvent(corev1.EventTypeNormal, "Recovered")
}
