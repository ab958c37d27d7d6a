package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// The node has its default settings here, so the warning takes its real 45 s.
func TestALateLeaseHealsThroughAHibernation(t *testing.T) {
	r := newRig(t)
	restoreDHCP := r.fault("dhcp")
	g := r.create("late", "node-1")
	history := testenv.Value(r.client.CoreV1().Pods(g.pod.Namespace).Watch(t.Context(), metav1.SingleObject(g.pod.ObjectMeta)))(t)
	defer history.Stop()

	g.await("creating", "DHCP lease")
	console := filepath.Join(g.files(), "run", "console.log")
	asked := func() int {
		said, _ := os.ReadFile(console)
		return strings.Count(string(said), "no address yet")
	}
	g.until("asking for a lease", func() bool { return asked() > 0 })
	g.awaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.await("creating", "DHCP lease")
	r.wantMetric("torpor_vms_address_overdue", 1)
	r.wantMetric(`torpor_vms{state="creating"}`, 1)

	g.hibernate()
	if !g.tagged() || r.hypervisors() != 0 {
		t.Fatal("a waiting pod did not hibernate")
	}
	r.wantMetric("torpor_vms_address_overdue", 0)
	g.wake()
	g.await("creating", "DHCP lease")
	r.wantMetric("torpor_vms_address_overdue", 1)

	restoreDHCP()
	g.page()
	g.awaitEvent(corev1.EventTypeNormal, "AddressConfirmed")
	r.wantMetric("torpor_vms_address_overdue", 0)
	if warnings := g.events(corev1.EventTypeWarning, ""); warnings != 1 {
		t.Errorf("%d warnings, want one", warnings)
	}
	if restarts := g.pod.Status.ContainerStatuses[0].RestartCount; restarts != 0 || g.events(corev1.EventTypeNormal, "Woken") != 1 {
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
	r := newRig(t)
	r.reconfigure("--address-deadline=1s", "--address-warning=2s")
	restoreDHCP := r.fault("dhcp")
	role := func(role string) func(*corev1.Pod) {
		return func(pod *corev1.Pod) { pod.Labels = map[string]string{roleLabel: role} }
	}
	main, sub := r.create("main", "node-2", role("main")), r.create("sub", "node-2", role("sub-agent"))

	main.await("failed", "deadline")
	if main.pod.Status.Phase == corev1.PodFailed {
		t.Error("the phase is terminal, so the pod could not recover")
	}
	sub.awaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	sub.await("creating", "DHCP lease")
	sub.remove()

	main.hibernate()
	main.wake()
	main.await("failed", "deadline")
	restoreDHCP()
	main.page()
	main.awaitEvent(corev1.EventTypeNormal, "Recovered")
}
