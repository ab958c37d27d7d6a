package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/internal/lab/nested"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestNoBackendIsSubstitutedSilently(t *testing.T) {
	r := rig.New(t)
	present, absent := "qemu", "cloud-hypervisor"
	if rig.OnCloudHypervisor() {
		present, absent = absent, present
	}
	r.Create("fire", "node-2", rig.Annotated(rig.AskedBackendAnnotation, "firecracker")).Await("failed", "no driver for firecracker")
	g := r.Create("asks", "node-2", rig.Annotated(rig.AskedBackendAnnotation, absent))
	g.Await("failed", absent+" cannot run on this node")

	if rig.OnCloudHypervisor() {
		g.Annotate(rig.AskedBackendAnnotation, present)
	} else {
		r.RestartNode2("--qemu-stands-in")
		g.AwaitEvent(corev1.EventTypeNormal, "StandIn")
	}
	g.Page()
	if got := g.Pod.Annotations[rig.UsedBackendAnnotation]; got != present || !strings.HasPrefix(g.Pod.Status.ContainerStatuses[0].ContainerID, present+"://") {
		t.Errorf("the pod shows the back end %q, want %s", got, present)
	}
}

func onDisposableHost(t *testing.T) *rig.Rig {
	if os.Getenv(nested.Variable) == "" {
		testenv.Without(t, testenv.EmulatedHost, "missing: a host whose cgroups and huge pages the test may change, as the emulated one of `make test-cloud-hypervisor`")
	}
	return rig.New(t)
}

func TestANodeWithBothBackendsRunsHugePagesAndQEMU(t *testing.T) {
	r := onDisposableHost(t)
	testenv.Must(t, os.WriteFile("/proc/sys/vm/nr_hugepages", []byte("64"), 0))
	r.RestartNode2("--qemu=", "--oci-registry=")
	huge := r.Create("huge", "node-2", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Limits["hugepages-2Mi"] = resource.MustParse("128Mi")
	})
	token := huge.Page()
	if free := r.Run("grep", "HugePages_Free", "/proc/meminfo"); strings.HasSuffix(free, " 64\n") {
		t.Error("the guest uses no huge pages")
	}
	huge.Hibernate()
	other := r.Create("other", "node-2", rig.Annotated(rig.AskedBackendAnnotation, "qemu"))
	other.Page()
	huge.Wake()
	huge.WantPage(token)
	testenv.Must(t, rig.Same("the back ends", huge.Pod.Annotations[rig.UsedBackendAnnotation]+" "+other.Pod.Annotations[rig.UsedBackendAnnotation], "cloud-hypervisor qemu"))
}

func TestAHypervisorHasItsPodsLimitsAndASandbox(t *testing.T) {
	r := onDisposableHost(t)
	r.RestartNode2("--cgroup=/sys/fs/cgroup/torpor-test")
	g := r.Create("limited", "node-2", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests["cpu"] = resource.MustParse("500m")
		pod.Spec.Containers[0].Resources.Limits["cpu"] = resource.MustParse("900m")
	})
	token := g.Page()
	g.Hibernate()
	g.Wake()
	g.WantPage(token)

	dir := filepath.Join("/sys/fs/cgroup/torpor-test", g.Pod.Annotations[rig.IDAnnotation])
	read := func(path string) string { return strings.TrimSpace(string(testenv.Value(os.ReadFile(path))(t))) }
	pid := strconv.Itoa(g.PID(filepath.Join(g.VMDir(), "run")))
	for name, want := range map[string]string{"cpu.weight": "20", "cpu.max": "90000 100000", "memory.max": fmt.Sprint(336<<20 + 336<<20/64 + 128<<20)} {
		testenv.Must(t, rig.Same(name, read(filepath.Join(dir, name)), want))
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
	testenv.Must(t, rig.Same("the cgroup's processes", strings.Join(members, " and "), "disk-guard and the hypervisor"))
	threads := testenv.Value(filepath.Glob("/proc/" + pid + "/task/*/status"))(t)
	if !slices.ContainsFunc(threads, func(path string) bool {
		return strings.Contains(read(path), "vcpu0") && strings.Contains(read(path), "Seccomp:\t2")
	}) {
		t.Error("the guest's processor has no seccomp filter")
	}
	g.Remove()
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the cgroup outlasts its pod: %v", err)
	}
}

// takeMemory fills a file in memory, as another program might, until measure says that only so much is left.
func takeMemory(t *testing.T, measure func() (int64, error), left int64) *os.File {
	ballast := os.NewFile(uintptr(testenv.Value(unix.MemfdCreate("ballast", unix.MFD_CLOEXEC))(t)), "ballast")
	t.Cleanup(func() { ballast.Close() })
	for size := int64(0); testenv.Value(measure())(t) > left; size += 16 << 20 {
		testenv.Must(t, unix.Fallocate(int(ballast.Fd()), 0, size, 16<<20))
	}
	return ballast
}

func TestAHostThatIsShortOfMemoryPutsAnIdleGuestToSleepForAnother(t *testing.T) {
	r := onDisposableHost(t)
	needed := r.Create("needed", "node-1", rig.WithShell("512Mi"))
	token := needed.Page()
	needed.Hibernate()
	idle := r.Create("idle", "node-1", rig.WithShell("512Mi"), rig.Annotated(lab.SleepAnnotation, "24h"))
	idle.Page()
	idle.Shell("dd if=/dev/zero of=/ram/fill bs=1M count=250", nil)

	// With its hypervisor, each of them needs 648 MiB.
	ballast := takeMemory(t, hoststat.FreeMemory, 560<<20)
	needed.Wake()
	needed.WantPage(token)
	idle.AwaitColumns("1/1 Asleep")
	testenv.Must(t, ballast.Truncate(0))
	idle.WantSh("ls /ram", "fill")
}

func TestAHostThatRunsShortOfMemoryKillsNoGuestEvenWithoutItsDaemon(t *testing.T) {
	r := onDisposableHost(t)
	const tree, left = "/sys/fs/cgroup/torpor-short", 100 << 20
	r.RestartNode2("--cgroup=" + tree)
	g := r.Create("greedy", "node-2", rig.WithShell("1Gi"))
	token := g.Page()
	number := func(pattern, path string) int64 {
		found := regexp.MustCompile(pattern).FindSubmatch(testenv.Value(os.ReadFile(path))(t))
		return testenv.Value(strconv.ParseInt(string(found[1]), 10, 64))(t)
	}

	ballast := takeMemory(t, hoststat.SpareMemory, left)
	testenv.Eventually(t, func() error {
		return rig.Same("the limit follows", number(`(\d+)`, tree+"/memory.high")-number(`(?m)^anon (\d+)`, tree+"/memory.stat") < 2*left, true)
	})
	r.Run("torpor-lab", "node", "kill", "node-2")
	throttled := number(`high (\d+)`, tree+"/memory.events")
	g.Shell("(dd if=/dev/zero of=/ram/fill bs=1M count=800 && touch /ram/done) >/dev/null 2>&1 </dev/null &", nil)
	testenv.Eventually(t, func() error {
		held, limit := number(`(?m)^anon (\d+)`, tree+"/memory.stat"), number(`(\d+)`, tree+"/memory.high")
		return rig.Same(fmt.Sprintf("the kernel holds the guest back at %d of %d bytes", held, limit), held > limit*9/10 && number(`high (\d+)`, tree+"/memory.events") > throttled, true)
	})

	testenv.Must(t, unix.Fallocate(int(ballast.Fd()), 0, 1<<40, left))
	r.Run("torpor-lab", "node", "start", "node-2", "--", "--cgroup="+tree)
	g.AwaitEvent(corev1.EventTypeWarning, "InsufficientMemory")
	g.AwaitEvent(corev1.EventTypeNormal, "Saved")
	testenv.Must(t, ballast.Truncate(0))
	g.Await("ready", "")
	g.AwaitSh("ls /ram", "done\nfill")
	g.WantHealthy(token)
	testenv.Must(t, rig.Same("kills", number(`oom_kill (\d+)`, "/proc/vmstat"), 0))
}
