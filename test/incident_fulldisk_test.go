package test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

// keepWriting makes new files, and reads each back from the disk. It serves a token
// that only its memory has, how many files it has made, and how many were bad.
const keepWriting = `cd /dev/shm; cat /proc/sys/kernel/random/uuid >index.html; echo 0 0 >rounds; bad=0; n=0
	while :; do
		n=$((n + 1)); dd if=/dev/urandom of=want bs=64k count=1 2>/dev/null
		dd if=want of=/file$n bs=64k oflag=direct conv=fsync 2>/dev/null && dd if=/file$n bs=64k iflag=direct 2>/dev/null | cmp -s - want || bad=$((bad + 1))
		echo $n $bad >next; mv next rounds; sleep 0.3
	done & true` + serve

func TestIncidentAFullDiskMakesAGuestWait(t *testing.T) {
	r := newRig(t)
	r.onSmallDisk("node-2", 1<<30, "--oci-registry=")
	r.neverFailed("writer")
	g := r.create("writer", "node-2", script(keepWriting), r.with("terminationGracePeriodSeconds: 1"), func(pod *corev1.Pod) {
		pod.Spec.Tolerations = slices.DeleteFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == corev1.TaintNodeDiskPressure })
	})
	token := g.page()
	wantWriting := func() {
		t.Helper()
		g.wantNoMark(token)
		first := -1
		testenv.Eventually(t, func() error {
			page, err := lab.Get(r.ctx, "http://"+g.pod.Status.PodIP+"/rounds")
			if err != nil {
				return err
			}
			made, bad, _ := strings.Cut(strings.TrimSpace(page), " ")
			testenv.Must(t, same("the writes that failed", bad, "0"))
			rounds := testenv.Value(strconv.Atoi(made))(t)
			if first < 0 {
				first = rounds
			}
			return same("the guest goes on writing", rounds >= first+2, true)
		})
	}
	wantWriting()

	const waits = "the guest waits for room on the node's disk"
	free := r.fill("node-2")
	g.await("creating", waits)
	g.awaitEvent(corev1.EventTypeWarning, "StorageError")
	testenv.Eventually(t, func() error {
		node := testenv.Value(r.client.CoreV1().Nodes().Get(r.ctx, "node-2", metav1.GetOptions{}))(t)
		for _, taint := range node.Spec.Taints {
			if taint.Key == corev1.TaintNodeDiskPressure {
				return same("the taint's effect", taint.Effect, corev1.TaintEffectNoSchedule)
			}
		}
		return fmt.Errorf("the Node has no taint for DiskPressure: %v", node.Status.Conditions)
	})
	free()
	wantWriting()

	// The room that is set aside lets a guest hibernate in the middle of its wait.
	free = r.fill("node-2")
	g.await("creating", waits)
	g.hibernate()
	free()
	g.wake()
	wantWriting()

	// So it does when the host shuts down.
	free = r.fill("node-2")
	g.await("creating", waits)
	_, err := r.onNode("save-guests")
	testenv.Refused(t, err, "stop it first")
	r.run("torpor-lab", "node", "stop", "node-2")
	if said := testenv.Value(r.onNode("save-guests"))(t); !strings.Contains(said, "saved=1") || r.hypervisors() > 0 {
		t.Errorf("%d hypervisors are left after:\n%s", r.hypervisors(), said)
	}
	free()
	r.run("torpor-lab", "node", "start", "node-2", "--", "--oci-registry=")
	wantWriting()
	g.wantSh("dmesg | grep -c -i 'I/O error' || true", "0")
}
