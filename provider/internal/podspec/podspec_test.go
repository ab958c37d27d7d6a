package podspec

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider/internal/podtest"
	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

var standard = Translator{
	Defaults: spec.Size{CPUs: 1, MemoryBytes: 512 << 20, DiskBytes: 10 << 30},
	Backends: hypervisor.Set{Default: "fake", Drivers: map[string]vm.Driver{"fake": vmtest.NewFake()}},
}

func container(fields string) string { return "spec: {containers: [{name: c, " + fields + "}]}" }
func volume(fields string) string    { return "spec: {volumes: [{name: v, " + fields + "}]}" }

func specOf(t *testing.T, patch string) spec.VM {
	return standard.Intent(podtest.With(t, patch), lifecycle.Run).Spec
}

func TestOnlyADeliberateDeleteIsOne(t *testing.T) {
	for patch, want := range map[string][2]lifecycle.Want{
		"{}": {lifecycle.Run, lifecycle.Delete},
		podtest.Annotation(keys.StateAnnotation, "failed"):                  {lifecycle.Run, lifecycle.Delete},
		podtest.Annotation(keys.HibernateAnnotation, "false"):               {lifecycle.Run, lifecycle.Delete},
		podtest.Annotation(keys.HibernateAnnotation, "true"):                {lifecycle.Hibernate, lifecycle.Release},
		podtest.Annotation(keys.HibernateAnnotation, "True\n"):              {lifecycle.Hibernate, lifecycle.Release},
		podtest.Annotation(keys.KeepAnnotation, "true"):                     {lifecycle.Run, lifecycle.Keep},
		`status: {conditions: [{type: DisruptionTarget, status: "True"}]}`:  {lifecycle.Run, lifecycle.Keep},
		`status: {conditions: [{type: DisruptionTarget, status: "False"}]}`: {lifecycle.Run, lifecycle.Delete},
	} {
		if pod := podtest.With(t, patch); Want(pod, false) != want[0] || Want(pod, true) != want[1] {
			t.Errorf("%s: %d and, once deleted, %d", patch, Want(pod, false), Want(pod, true))
		}
	}
}

func TestAVMIsSizedFromResources(t *testing.T) {
	for patch, want := range map[string]string{
		"{}": "1 512 10240",
		container("resources: {requests: {cpu: 2100m, memory: 1G}}"):                                 "3 954 10240",
		container("resources: {requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 3000m, memory: 8Gi}}"): "3 8192 10240",
		container("resources: {limits: {cpu: 1m, memory: 1, ephemeral-storage: 1}}"):                 "1 128 64",
		container("resources: {limits: {memory: 64Mi, hugepages-2Mi: 1Gi}}"):                         "1 1024 10240",
		"spec: {resources: {limits: {memory: 2Gi}}}":                                                 "1 2048 10240",
		podtest.Annotation(keys.StorageAnnotation, "20Gi"):                                           "1 512 20480",
	} {
		spec := specOf(t, patch)
		if got := fmt.Sprint(spec.Size.CPUs, spec.Size.MemoryBytes>>20, spec.Size.DiskBytes>>20); got != want || spec.Refusal != "" {
			t.Errorf("%s: %s %s, want %s", patch, got, spec.Refusal, want)
		}
	}
}

func TestAVMHasRoomForAllContainersThatRunAtOnceAndForItsKernel(t *testing.T) {
	limits := func(name, list string) string {
		return fmt.Sprintf("{name: %s, resources: {limits: {%s}}}", name, list)
	}
	sidecar := func(list string) string { return limits("s, restartPolicy: Always", list) }
	// The figures are CPUs, the hypervisor's CPU limit, MiB for the containers, MiB for the kernel, and GiB of disk.
	for podSpec, want := range map[string]string{
		"containers: [" + limits("c", "memory: 1Gi") + "]":                                                                                      "1 0 1024 98 10",
		"containers: [" + limits("c", "memory: 16Mi") + "]":                                                                                     "1 0 128 0 10",
		"containers: [" + limits("c", "memory: 1Gi, cpu: 1500m") + "," + limits("d", "memory: 1Gi, cpu: 1") + "]":                               "3 2500 2048 124 10",
		"containers: [" + limits("c", "memory: 1Gi, cpu: 2, ephemeral-storage: 1Gi") + ", {name: d}, {name: e}]":                                "2 0 1536 112 11",
		"containers: [" + limits("c", "memory: 1Gi") + "], initContainers: [" + limits("i", "memory: 2Gi") + "]":                                "1 0 2048 124 10",
		"containers: [" + limits("c", "memory: 1Gi") + "], initContainers: [{name: i}]":                                                         "1 0 1024 98 10",
		"containers: [" + limits("c", "memory: 1Gi") + "], initContainers: [" + sidecar("memory: 1Gi") + "," + limits("i", "memory: 2Gi") + "]": "1 0 3072 150 10",
		"containers: [" + limits("c", "memory: 1Gi") + "], initContainers: [" + limits("i", "memory: 2Gi") + "," + sidecar("memory: 1Gi") + "]": "1 0 2048 124 10",
		"containers: [" + limits("c", "memory: 1Gi") + ", {name: d}], resources: {limits: {memory: 4Gi, cpu: 2}}":                               "2 2000 4096 176 10",
		"containers: [{name: d}], ephemeralContainers: [{name: e}]":                                                                             "1 0 512 0 10",
	} {
		v := specOf(t, "spec: {"+podSpec+"}")
		if got := fmt.Sprint(v.Size.CPUs, v.MilliCPULimit, v.Size.MemoryBytes>>20, v.KernelBytes>>20, v.Size.DiskBytes>>30); got != want || v.Refusal != "" {
			t.Errorf("%s: %s %s, want %s", podSpec, got, v.Refusal, want)
		}
	}
}

func TestTheLowestCPULimitIsOfAContainerThatKeepsRunning(t *testing.T) {
	limited := func(name, cpu string) string {
		return fmt.Sprintf("{name: %s, resources: {limits: {cpu: %s}}}", name, cpu)
	}
	for podSpec, want := range map[string]int64{
		"containers: [{name: c}]":                                                                       0,
		"containers: [{name: c}], resources: {limits: {cpu: 80m}}":                                      80,
		"containers: [{name: c}, " + limited("d", "50m") + "]":                                          50,
		"containers: [" + limited("c", "50m") + "," + limited("d", "2") + "]":                           50,
		"containers: [" + limited("c", "50m") + "], resources: {limits: {cpu: 1}}":                      50,
		"containers: [{name: c}], initContainers: [" + limited("i", "50m") + "]":                        0,
		"containers: [{name: c}], initContainers: [" + limited("s, restartPolicy: Always", "50m") + "]": 50,
	} {
		if got := specOf(t, "spec: {"+podSpec+"}").LowestMilliCPULimit; got != want {
			t.Errorf("%s: %d, want %d", podSpec, got, want)
		}
	}
}

func TestAFullOSGuestIsAPodOfOneContainer(t *testing.T) {
	got := specOf(t, "spec: {containers: [{name: d}], initContainers: [{name: i}]}").NeedsAgent
	if !slices.Equal(got, []string{"more than one container", "initContainers"}) {
		t.Error(got)
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	doubling := `env: [{name: A0, value: xxxxxxxx}`
	for n := range 60 {
		doubling += fmt.Sprintf(`, {name: A%d, value: "$(A%d)$(A%d)"}`, n+1, n, n)
	}
	crowd := "spec: {initContainers: ["
	for n := range guest.MaxContainers {
		crowd += fmt.Sprintf("{name: i%d},", n)
	}
	for patch, says := range map[string]string{
		"spec: {hostNetwork: true, hostPID: true}": "hostNetwork, hostPID",
		crowd + "]}": "beyond the first 64",
		"spec: {initContainers: [{name: i, resources: {limits: {example.com/gpu: 1}}}]}": "the resource example.com/gpu",
		"spec: {initContainers: [{name: i, startupProbe: {httpGet: {port: web}}}]}":      "the container i: startupProbe",
		container("ports: [{containerPort: 1, hostPort: 1, hostIP: 127.0.0.1}]"):         `the hostIP "127.0.0.1"`,
		container(`livenessProbe: {httpGet: {host: "a b/c", port: 80}}`):                 "do not make a valid URL",
		volume("hostPath: {path: /}"):                                                 "hostPath in the volume v",
		volume("nfs: {server: s, path: /}"):                                           "nfs in the volume v",
		volume("projected: {sources: [{}]}"):                                          "the unknown source in the volume v",
		volume("emptyDir: {medium: HugePages-1Gi}"):                                   "HugePages",
		"spec: {securityContext: {seccompProfile: {type: Localhost}}}":                "a Localhost seccompProfile",
		"spec: {setHostnameAsFQDN: true, subdomain: " + strings.Repeat("s", 60) + "}": "setHostnameAsFQDN",
		container("resources: {limits: {example.com/gpu: 1}}"):                        "the resource example.com/gpu",
		container("securityContext: {capabilities: {drop: [FLY]}}"):                   `"FLY"`,
		container("startupProbe: {httpGet: {port: web}}"):                             `startupProbe: the container has no port "web"`,
		podtest.Annotation(keys.ProbePortAnnotation, "ssh"):                           `"ssh" is not a port`,
		podtest.Annotation(keys.BootAnnotation, "bios"):                               `"bios"`,
		container("resources: {limits: {memory: 1e999999999}}"):                       "at most",
		container(doubling + "]"):                                                     "larger than 1 MiB",
		podtest.Annotation(keys.StorageAnnotation, "big"):                             `"big" is not a size`,
		podtest.Annotation(keys.NameAnnotation, "a/../b"):                             keys.NameAnnotation,
		podtest.Annotation(keys.ModeAnnotation, "copy"):                               `"copy"`,
		podtest.Annotation(keys.BackendAnnotation, "firecracker"):                     "no driver for firecracker",
		container("resources: {limits: {hugepages-1Gi: 2Gi}}"):                        "hugepages-2Mi",
	} {
		if got := specOf(t, patch).Refusal; !strings.Contains(got, says) {
			t.Errorf("%.80s: %q, want %q", patch, got, says)
		}
	}
	if got := fmt.Sprint(Ignored(podtest.With(t, podtest.Annotation(keys.HibernateAnnotation, "yes")))); !strings.Contains(got, `"yes"`) {
		t.Errorf("ignored: %s", got)
	}
}

func TestAMistypedKeyIsNamed(t *testing.T) {
	for key, want := range map[string][]string{
		"torpor.vm/hibernate":        {"torpor.vm/hibernate (did you mean vm.cocoonstack.io/hibernate?)"},
		"torpor.vm/fork-from":        {"torpor.vm/fork-from (did you mean vm.cocoonstack.io/fork-from?)"},
		"torpor.vm/sleep-afer":       {"torpor.vm/sleep-afer (it is not an annotation of Torpor's)"},
		keys.SnapshotAnnotation:      nil,
		spec.DeclareLostAnnotation:   nil,
		"example.com/hibernate":      nil,
		"vm.cocoonstack.io/vnc-port": nil,
	} {
		if got := Ignored(podtest.With(t, podtest.Annotation(key, "true"))); !slices.Equal(got, want) {
			t.Errorf("%s: %q, want %q", key, got, want)
		}
	}
}

func TestAnyRuntimeClassIsAccepted(t *testing.T) {
	for _, class := range []string{"torpor", "gvisor"} {
		if got := specOf(t, "spec: {runtimeClassName: "+class+"}").Refusal; got != "" {
			t.Errorf("%s: %s", class, got)
		}
	}
}

func TestSELinuxAndWindowsSettingsSuitEveryGuest(t *testing.T) {
	const inert = "seLinuxOptions: {type: spc_t}, windowsOptions: {runAsUserName: guest}"
	for patch, needsAgent := range map[string][]string{
		"spec: {securityContext: {" + inert + ", seLinuxChangePolicy: Recursive}}": nil,
		container("securityContext: {" + inert + "}"):                              nil,
		"spec: {securityContext: {" + inert + ", fsGroup: 0}}":                     {"securityContext"},
		container("securityContext: {" + inert + ", runAsUser: 0}"):                {"securityContext"},
	} {
		if got := specOf(t, patch); got.Refusal != "" || !slices.Equal(got.NeedsAgent, needsAgent) {
			t.Errorf("%s: the refusal is %q, and the agent is needed for %q", patch, got.Refusal, got.NeedsAgent)
		}
	}
}

func TestADaemonSetRunsOnlyIfItAsksForAVM(t *testing.T) {
	for podSpec, runs := range map[string]bool{
		"tolerations: [{key: " + keys.Taint + "}]":                    true,
		"tolerations: [{operator: Exists}], runtimeClassName: torpor": true,
		"tolerations: [{operator: Exists}], runtimeClassName: nvidia": false,
	} {
		var pod corev1.Pod
		testenv.Must(t, yaml.Unmarshal([]byte("metadata: {ownerReferences: [{kind: DaemonSet, controller: true, uid: d}]}\nspec: {"+podSpec+"}"), &pod))
		if IsHostAgent(&pod) == runs {
			t.Errorf("%s: it should get a VM: %t", podSpec, runs)
		}
	}
}

// A field that a newer API adds must get a row, and with it a decision.
func TestTheManualSaysWhatBecomesOfEveryField(t *testing.T) {
	manual := string(testenv.Value(os.ReadFile("../../../docs/reference/support.md"))(t))
	for _, kind := range []reflect.Type{
		reflect.TypeFor[corev1.PodSpec](), reflect.TypeFor[corev1.Container](), reflect.TypeFor[corev1.PodSecurityContext](),
		reflect.TypeFor[corev1.SecurityContext](), reflect.TypeFor[corev1.VolumeMount](), reflect.TypeFor[corev1.Lifecycle](),
		reflect.TypeFor[corev1.EmptyDirVolumeSource](), reflect.TypeFor[corev1.ProjectedVolumeSource](), reflect.TypeFor[corev1.KeyToPath](),
		reflect.TypeFor[corev1.ServiceAccountTokenProjection](), reflect.TypeFor[corev1.HTTPGetAction](), reflect.TypeFor[corev1.GRPCAction](),
	} {
		for field := range kind.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); !strings.Contains(manual, "`"+name+"`") {
				t.Errorf("docs/reference/support.md lacks %s of %s", name, kind.Name())
			}
		}
	}
}

func TestEveryPodGetsItsOwnValidNames(t *testing.T) {
	long := strings.Repeat("a-", 125)
	one, two := specOf(t, "metadata: {name: "+long+"1}"), specOf(t, "metadata: {name: "+long+"2}")
	if snapshot.CheckName(one.Name) != nil || one.Name == two.Name || len(one.Advice.Hostname) > 63 || specOf(t, "{}").Name != "vk-team-desk" {
		t.Errorf("%+v and %s", one, two.Name)
	}
	for role, exempt := range map[string]bool{"main": false, "sub-agent": true, "toolbox": true} {
		if specOf(t, fmt.Sprintf("metadata: {labels: {%s: %s}}", keys.RoleLabel, role)).NoDeadline != exempt {
			t.Errorf("the deadline for the role %s", role)
		}
	}
}

func TestAValueThatIsNotUnderstoodNeverLeadsToADiscard(t *testing.T) {
	for _, c := range []struct {
		key, value string
		want       lifecycle.Want
	}{
		{keys.KeepAnnotation, "yes", lifecycle.Keep}, {keys.KeepAnnotation, "1", lifecycle.Keep}, {keys.KeepAnnotation, " False ", lifecycle.Delete},
		{keys.HibernateAnnotation, "on", lifecycle.Keep}, {keys.HibernateAnnotation, "TRUE", lifecycle.Release},
		{keys.PolicyAnnotation, "allways", lifecycle.Keep}, {keys.PolicyAnnotation, "Always", lifecycle.Delete},
		{keys.ManagedAnnotation, "yes", lifecycle.Keep}, {keys.ForcePullAnnotation, "yes", lifecycle.Delete},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{c.key: c.value}}}
		if got := Want(pod, true); got != c.want || got == lifecycle.Keep && !strings.Contains(fmt.Sprint(Ignored(pod)), "the VM is kept") {
			t.Errorf("%s: %q gives the want %d, and the warnings %q", c.key, c.value, got, Ignored(pod))
		}
	}
}
