package e2e

import (
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestAVMFollowsItsPod(t *testing.T) {
	r := rig.New(t)
	g := r.Create("shaped", "node-1", rig.Script(`
		memory=$(awk '/MemTotal/ { print int($2 / 1024 / 100) }' /proc/meminfo)
		echo "$(nproc) ${memory}xx $(cat /sys/block/vda/size) $(id -u) $(hostname) $PWD $GREETING" >/dev/shm/index.html`+rig.ThenServe),
		func(pod *corev1.Pod) {
			c := &pod.Spec.Containers[0]
			c.Resources.Limits = corev1.ResourceList{"cpu": resource.MustParse("1500m"), "memory": resource.MustParse("400Mi"), "ephemeral-storage": resource.MustParse("1Gi")}
			c.WorkingDir = "/tmp"
			c.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1234))}
			c.Env = []corev1.EnvVar{{Name: "WHO", Value: `"; reboot`}, {Name: "GREETING", Value: "hello $(WHO)"}}
		})
	g.WantPage(`2 4xx 2097152 1234 shaped /tmp hello "; reboot` + "\n")
}

func TestAKilledVMRestartsOnItsOwnDisk(t *testing.T) {
	r := rig.New(t)
	// These limits give the smallest VM that the node makes.
	g := r.Create("phoenix", "node-1", rig.Script("echo boot >>/boots; sync; cp /boots /dev/shm/index.html"+rig.ThenServe), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"memory": resource.MustParse("1Mi"), "ephemeral-storage": resource.MustParse("1Mi")}
	})
	g.WantPage("boot\n")
	address := g.Pod.Status.PodIP
	r.Run("torpor-lab", "kill-vm", "default/phoenix")
	g.Until("restarted", func() bool { return g.Pod.Status.ContainerStatuses[0].RestartCount == 1 })
	g.WantPage("boot\nboot\n")
	g.AwaitEvent(corev1.EventTypeWarning, "VMExited")
	if g.Pod.Status.PodIP != address {
		t.Errorf("the address changed from %s to %s", address, g.Pod.Status.PodIP)
	}
}

func TestAWrongImageCanBeCorrectedAndAnExitIsReported(t *testing.T) {
	r := rig.New(t)
	g := r.Create("job", "node-1", rig.Script("exit 3"), func(pod *corev1.Pod) {
		pod.Spec.RestartPolicy = corev1.RestartPolicyNever
		pod.Spec.Containers[0].Image += "-missing"
	})
	g.Await("creating", "MANIFEST_UNKNOWN")
	r.Run("kubectl", "set", "image", "pod/job", "main="+os.Getenv("LAB_IMAGE"))
	g.Await("failed", "exit code 3")
	if ended := g.Pod.Status.ContainerStatuses[0].State.Terminated; g.Pod.Status.Phase != corev1.PodFailed || ended == nil || ended.ExitCode != 3 {
		t.Errorf("the status does not show the exit: %v", g.Pod.Status.String())
	}
	testenv.Eventually(t, func() error { return rig.Same("hypervisors", r.Hypervisors(), 0) })
}

func TestACommandThatCannotStartSaysWhy(t *testing.T) {
	r := rig.New(t)
	g := r.Create("typo", "node-1", func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"/nope"} })
	g.Await("creating", "/nope: no such file")
	g.AwaitEvent(corev1.EventTypeWarning, "BackOff")
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	r := rig.New(t)
	r.Create("host", "node-1", func(pod *corev1.Pod) { pod.Spec.HostNetwork = true }).Until("refused", func() bool {
		return r.Metric(`torpor_vms{state="failed"}`) == 1
	})
	r.Create("lost", "node-1", rig.Annotated(rig.RestoreAnnotation, "true")).Await("failed", "vk-default-lost:hibernate does not exist")
	r.Create("named", "node-1", rig.Annotated("vm.cocoonstack.io/name", "../../etc")).Await("failed", "vm.cocoonstack.io/name")
	if r.Hypervisors() != 0 {
		t.Error("a refused pod has a VM")
	}
}

func TestAPodThatAFinalizerKeepsEnds(t *testing.T) {
	r := rig.New(t)
	g := r.Create("held", "node-1", func(pod *corev1.Pod) { pod.Finalizers = []string{"example.com/hold"} })
	g.Await("creating", "DHCP lease")
	r.Run("kubectl", "delete", "pod", "held", "--wait=false")
	g.Until("ended", func() bool { return g.Pod.Status.Phase == corev1.PodFailed })
	if r.Hypervisors() != 0 || g.State() != "" || g.Pod.Annotations[rig.IDAnnotation] != "" {
		t.Errorf("the VM or its marks are left: %v", g.Pod.Annotations)
	}
	r.Run("kubectl", "patch", "pod", "held", "--type=merge", "--patch", `{"metadata":{"finalizers":null}}`)
	g.AwaitGone()
}
