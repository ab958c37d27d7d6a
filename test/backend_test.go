package test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/internal/lab/nested"
	"github.com/torpor/torpor/test/testenv"
)

func TestNoBackendIsSubstitutedSilently(t *testing.T) {
	r := newRig(t)
	present, absent := "qemu", "cloud-hypervisor"
	if onCloudHypervisor() {
		present, absent = absent, present
	}
	r.create("fire", "node-2", annotated(askedBackend, "firecracker")).await("failed", "no driver for firecracker")
	g := r.create("asks", "node-2", annotated(askedBackend, absent))
	g.await("failed", absent+" cannot run on this node")

	if onCloudHypervisor() {
		g.annotate(askedBackend, present)
	} else {
		r.reconfigure("--qemu-stands-in")
		g.awaitEvent(corev1.EventTypeNormal, "StandIn")
	}
	g.page()
	if got := g.pod.Annotations[usedBackend]; got != present || !strings.HasPrefix(g.pod.Status.ContainerStatuses[0].ContainerID, present+"://") {
		t.Errorf("the pod shows the back end %q, want %s", got, present)
	}
}

func onDisposableHost(t *testing.T) *rig {
	if os.Getenv(nested.Variable) == "" {
		testenv.Without(t, testenv.EmulatedHost, "missing: a host whose cgroups and huge pages the test may change, as the emulated one of `make test-cloud-hypervisor`")
	}
	return newRig(t)
}

func TestANodeWithBothBackendsRunsHugePagesAndQEMU(t *testing.T) {
	r := onDisposableHost(t)
	testenv.Must(t, os.WriteFile("/proc/sys/vm/nr_hugepages", []byte("64"), 0))
	r.reconfigure("--qemu=", "--oci-registry=")
	huge := r.create("huge", "node-2", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits["hugepages-2Mi"] = resource.MustParse("128Mi")
	})
	token := huge.page()
	if free := r.run("grep", "HugePages_Free", "/proc/meminfo"); strings.HasSuffix(free, " 64\n") {
		t.Error("the guest uses no huge pages")
	}
	huge.hibernate()
	other := r.create("other", "node-2", annotated(askedBackend, "qemu"))
	other.page()
	huge.wake()
	huge.wantPage(token)
	testenv.Must(t, same("the back ends", huge.pod.Annotations[usedBackend]+" "+other.pod.Annotations[usedBackend], "cloud-hypervisor qemu"))
}

func TestAHypervisorHasItsPodsLimitsAndASandbox(t *testing.T) {
	r := onDisposableHost(t)
	r.reconfigure("--cgroup=/sys/fs/cgroup/torpor-test")
	g := r.create("limited", "node-2", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests["cpu"] = resource.MustParse("500m")
		pod.Spec.Containers[0].Resources.Limits["cpu"] = resource.MustParse("900m")
	})
	token := g.page()
	g.hibernate()
	g.wake()
	g.wantPage(token)

	dir := filepath.Join("/sys/fs/cgroup/torpor-test", g.pod.Annotations[idAnnotation])
	read := func(path string) string { return strings.TrimSpace(string(testenv.Value(os.ReadFile(path))(t))) }
	pid := strconv.Itoa(g.pid(filepath.Join(g.files(), "run")))
	for name, want := range map[string]string{"cpu.weight": "20", "cpu.max": "90000 100000", "memory.max": fmt.Sprint(388 << 20)} {
		testenv.Must(t, same(name, read(filepath.Join(dir, name)), want))
	}
	var members []string
	for member := range strings.FieldsSeq(read(filepath.Join(dir, "cgroup.procs"))) {
		if member == pid {
			members = append(members, "the hypervisor")
		} else {
			members = append(members, read("/proc/"+member+"/comm"))
		}
	}
	slices.Sort(members)
	testenv.Must(t, same("the cgroup's processes", strings.Join(members, " and "), "disk-guard and the hypervisor"))
	threads := testenv.Value(filepath.Glob("/proc/" + pid + "/task/*/status"))(t)
	if !slices.ContainsFunc(threads, func(path string) bool {
		return strings.Contains(read(path), "vcpu0") && strings.Contains(read(path), "Seccomp:\t2")
	}) {
		t.Error("the guest's processor has no seccomp filter")
	}
	g.remove()
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the cgroup outlasts its pod: %v", err)
	}
}
