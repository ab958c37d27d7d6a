package test

import (
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/test/testenv"
)

func TestAVMFollowsItsPod(t *testing.T) {
	r := newRig(t)
	g := r.create("shaped", "node-1", script(`
		memory=$(awk '/MemTotal/ { print int($2 / 1024 / 100) }' /proc/meminfo)
		echo "$(nproc) ${memory}xx $(cat /sys/block/vda/size) $(id -u) $(hostname) $PWD $GREETING" >/dev/shm/index.html`+serve),
		func(pod *corev1.Pod) {
			c := &pod.Spec.Containers[0]
			c.Resources.Limits = corev1.ResourceList{"cpu": resource.MustParse("1500m"), "memory": resource.MustParse("400Mi"), "ephemeral-storage": resource.MustParse("1Gi")}
			c.WorkingDir, c.SecurityContext = "/tmp", &corev1.SecurityContext{RunAsUser: new(int64(1234))}
			c.Env = []corev1.EnvVar{{Name: "WHO", Value: `"; reboot`}, {Name: "GREETING", Value: "hello $(WHO)"}}
		})
	g.wantPage(`2 3xx 2097152 1234 shaped /tmp hello "; reboot` + "\n")
}

func TestAKilledVMRestartsOnItsOwnDisk(t *testing.T) {
	r := newRig(t)
	// The smallest VM there is.
	g := r.create("phoenix", "node-1", script("echo boot >>/boots; sync; cp /boots /dev/shm/index.html"+serve), func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"memory": resource.MustParse("1Mi"), "ephemeral-storage": resource.MustParse("1Mi")}
	})
	g.wantPage("boot\n")
	address := g.pod.Status.PodIP
	r.run("torpor-lab", "kill-vm", "default/phoenix")
	g.until("restarted", func() bool { return g.pod.Status.ContainerStatuses[0].RestartCount == 1 })
	g.wantPage("boot\nboot\n")
	g.awaitEvent(corev1.EventTypeWarning, "VMExited")
	if g.pod.Status.PodIP != address {
		t.Errorf("the address changed from %s to %s", address, g.pod.Status.PodIP)
	}
}

func TestAWrongImageCanBeCorrectedAndAnExitIsReported(t *testing.T) {
	r := newRig(t)
	g := r.create("job", "node-1", script("exit 3"), func(pod *corev1.Pod) {
		pod.Spec.RestartPolicy = corev1.RestartPolicyNever
		pod.Spec.Containers[0].Image += "-missing"
	})
	g.await("creating", "MANIFEST_UNKNOWN")
	r.run("kubectl", "set", "image", "pod/job", "main="+os.Getenv("LAB_IMAGE"))
	g.await("failed", "exit code 3")
	if ended := g.pod.Status.ContainerStatuses[0].State.Terminated; g.pod.Status.Phase != corev1.PodFailed || ended == nil || ended.ExitCode != 3 {
		t.Errorf("the status does not show the exit: %v", g.pod.Status.String())
	}
	testenv.Eventually(t, func() error { return same("hypervisors", r.hypervisors(), 0) })
}

func TestACommandThatCannotStartSaysWhy(t *testing.T) {
	r := newRig(t)
	g := r.create("typo", "node-1", func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"/nope"} })
	g.await("creating", "/nope: no such file")
	g.awaitEvent(corev1.EventTypeWarning, "BackOff")
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	r := newRig(t)
	r.create("host", "node-1", func(pod *corev1.Pod) { pod.Spec.HostNetwork = true }).until("refused", func() bool {
		return r.metric(`torpor_vms{state="failed"}`) == 1
	})
	r.create("lost", "node-1", annotated(restoreAnnotation, "true")).await("failed", "vk-default-lost:hibernate does not exist")
	r.create("named", "node-1", annotated("vm.cocoonstack.io/name", "../../etc")).await("failed", "vm.cocoonstack.io/name")
	if r.hypervisors() != 0 {
		t.Error("a refused pod has a VM")
	}
}

func TestAPodThatAFinalizerKeepsEnds(t *testing.T) {
	r := newRig(t)
	g := r.create("held", "node-1", func(pod *corev1.Pod) { pod.Finalizers = []string{"example.com/hold"} })
	g.await("creating", "DHCP lease")
	r.run("kubectl", "delete", "pod", "held", "--wait=false")
	g.until("ended", func() bool { return g.pod.Status.Phase == corev1.PodFailed })
	if r.hypervisors() != 0 || g.state() != "" || g.pod.Annotations[idAnnotation] != "" {
		t.Errorf("the VM or its marks are left: %v", g.pod.Annotations)
	}
	r.run("kubectl", "patch", "pod", "held", "--type=merge", "--patch", `{"metadata":{"finalizers":null}}`)
	g.awaitGone()
}
