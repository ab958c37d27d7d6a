package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// keepWriting makes new files, and reads each back from the disk. It serves a token
// that only its memory has, how many files it has made, and how many were bad.
const keepWriting = `cd /dev/shm; cat /proc/sys/kernel/random/uuid >index.html; echo 0 0 >rounds; bad=0; n=0
	while :; do
		n=$((n + 1)); dd if=/dev/urandom of=want bs=64k count=1 2>/dev/null
		dd if=want of=/file$n bs=64k oflag=direct conv=fsync 2>/dev/null && dd if=/file$n bs=64k iflag=direct 2>/dev/null | cmp -s - want || bad=$((bad + 1))
		echo $n $bad >next; mv next rounds; sleep 0.3
	done & true` + rig.ThenServe

func TestIncidentAFullDiskMakesAGuestWait(t *testing.T) {
	r := rig.New(t)
	r.OnSmallDisk("node-2", 1<<30, "--oci-registry=")
	r.NeverFailed("writer")
	g := r.Create("writer", "node-2", rig.Script(keepWriting), r.WithSpec("terminationGracePeriodSeconds: 1"), func(pod *corev1.Pod) {
		pod.Spec.Tolerations = slices.DeleteFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == corev1.TaintNodeDiskPressure })
	})
	token := g.Page()
	wantWriting := func() {
		t.Helper()
		g.WantHealthy(token)
		first := -1
		testenv.Eventually(t, func() error {
			page, err := lab.Get(r.Ctx, "http://"+g.Pod.Status.PodIP+"/rounds")
			if err != nil {
				return err
			}
			made, bad, _ := strings.Cut(strings.TrimSpace(page), " ")
			testenv.Must(t, rig.Same("the writes that failed", bad, "0"))
			rounds := testenv.Value(strconv.Atoi(made))(t)
			if first < 0 {
				first = rounds
			}
			return rig.Same("the guest goes on writing", rounds >= first+2, true)
		})
	}
	wantWriting()

	const waits = "the guest waits for room on the node's disk"
	free := r.FillDisk("node-2")
	g.Await("creating", waits)
	g.AwaitEvent(corev1.EventTypeWarning, "StorageError")
	testenv.Eventually(t, func() error {
		node := testenv.Value(r.Client.CoreV1().Nodes().Get(r.Ctx, "node-2", metav1.GetOptions{}))(t)
		for _, taint := range node.Spec.Taints {
			if taint.Key == corev1.TaintNodeDiskPressure {
				return rig.Same("the taint's effect", taint.Effect, corev1.TaintEffectNoSchedule)
			}
		}
		return fmt.Errorf("the Node has no taint for DiskPressure: %v", node.Status.Conditions)
	})
	free()
	wantWriting()

	// The node reserves space, so a guest can hibernate while it waits for the full disk.
	free = r.FillDisk("node-2")
	g.Await("creating", waits)
	g.Hibernate()
	free()
	g.Wake()
	wantWriting()

	// The reserved space also lets the node save the guest when the host shuts down.
	free = r.FillDisk("node-2")
	g.Await("creating", waits)
	_, err := r.OnNode2("save-guests")
	testenv.Refused(t, err, "stop it first")
	r.Run("torpor-lab", "node", "stop", "node-2")
	if said := testenv.Value(r.OnNode2("save-guests"))(t); !strings.Contains(said, "saved=1") || r.Hypervisors() > 0 {
		t.Errorf("%d hypervisors are left after:\n%s", r.Hypervisors(), said)
	}
	free()
	r.Run("torpor-lab", "node", "start", "node-2", "--", "--oci-registry=")
	wantWriting()
	g.WantSh("dmesg | grep -c -i 'I/O error' || true", "0")
}
