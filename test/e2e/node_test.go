package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestANodeDescribesItself(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--node-pool=gpu", "--snapshot-cpu-class=zen4", "--node-mem=10Gi", "--reserve-percent=10")
	var node *corev1.Node
	testenv.Eventually(t, func() error {
		node = testenv.Value(r.Client.CoreV1().Nodes().Get(r.Ctx, "node-2", metav1.GetOptions{}))(t)
		return rig.Same("the pool", node.Labels["cocoonstack.io/pool"], "gpu")
	})
	for key, want := range map[string]string{
		"kubernetes.io/hostname": "node-2", "cocoonstack.io/snapshot-cpu-class": "zen4", "node-role.kubernetes.io/cocoon-vm": "", "type": "virtual-kubelet",
		"torpor.vm/node": "true",
	} {
		if got, has := node.Labels[key]; !has || got != want {
			t.Errorf("the label %s is %q, want %q", key, got, want)
		}
	}
	if !slices.Contains(node.Spec.Taints, corev1.Taint{Key: "virtual-kubelet.io/provider", Value: "cocoon", Effect: corev1.TaintEffectNoSchedule}) {
		t.Errorf("the taints are %v", node.Spec.Taints)
	}
	capacity, offered := node.Status.Capacity, node.Status.Allocatable
	if _, has := capacity["hugepages-2Mi"]; !has || capacity.Cpu().Value() != int64(runtime.NumCPU()) || capacity.Pods().Value() != 256 ||
		offered.Memory().String() != "9Gi" || offered.StorageEphemeral().Sign() <= 0 {
		t.Errorf("capacity %v, allocatable %v", capacity, offered)
	}

	accelerator := node.Labels["torpor.vm/accelerator"]
	reason := node.Annotations["torpor.vm/accelerator-reason"]
	logged := strings.Contains(string(testenv.Value(os.ReadFile(r.Lab.Log("node-2")))(t)), "guests are emulated")
	if proven := reason == "a test guest ran under KVM"; reason == "" || proven != (accelerator == "kvm") || logged != (accelerator == "tcg") {
		t.Errorf("accelerator %q, reason %q, emulation logged: %t", accelerator, reason, logged)
	}
}

func TestADeletedNodeComesBack(t *testing.T) {
	r := rig.New(t)
	r.Run("kubectl", "delete", "node", "node-2", "--wait=false")
	testenv.Eventually(t, func() error {
		node, err := r.Client.CoreV1().Nodes().Get(r.Ctx, "node-2", metav1.GetOptions{})
		if err != nil {
			return err
		}
		return rig.Same("taints", len(node.Spec.Taints), 1)
	})
}

func TestAStartThatCannotWorkSaysWhy(t *testing.T) {
	r := rig.New(t)
	for want, line := range map[string][]string{
		"another node uses": {"torpor", "node", "--state-dir", r.Lab.StateDir("node-1")},
		"VK_NODE_PODS":      {"env", "VK_NODE_PODS=many", "torpor", "node"},
		"--kubeconfig":      {"torpor", "node", "--kubeconfig", filepath.Join(t.TempDir(), "absent")},
		"no lab is up":      {"env", lab.DirVariable + "=" + filepath.Join(t.TempDir(), "absent"), "torpor-lab", "run", "--", "true"},
		"already up":        {"torpor-lab", "up"},
		"no node runs":      {"torpor-lab", "kill-vm", "default/nobody"},
	} {
		if said, err := exec.CommandContext(t.Context(), line[0], line[1:]...).CombinedOutput(); err == nil || !strings.Contains(string(said), want) {
			t.Errorf("%q: %v, %s; want a failure that says %q", line, err, said, want)
		}
	}
}

func TestDownRemovesOnlyALab(t *testing.T) {
	rig.New(t)
	precious := filepath.Join(t.TempDir(), "thesis")
	testenv.Must(t, os.WriteFile(precious, nil, 0o600))
	said, err := exec.CommandContext(t.Context(), "env", lab.DirVariable+"="+filepath.Dir(precious), "torpor-lab", "down").CombinedOutput()
	if _, lost := os.Stat(precious); err == nil || lost != nil {
		t.Errorf("%v, %v: %s", err, lost, said)
	}
}
