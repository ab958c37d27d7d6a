package provider

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"

	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

const plainPod = `{"metadata": {"namespace": "team", "name": "desk", "uid": "u1", "resourceVersion": "7"},
	"spec": {"containers": [{"name": "c", "image": "app"}], "volumes": [{"name": "kube-api-access-x", "projected": {}}]}}`

var standard = translator{
	defaults: machine.Size{CPUs: 1, MemoryBytes: 512 << 20, DiskBytes: 10 << 30},
	backends: hypervisor.Set{Default: "fake", Drivers: map[string]vm.Driver{"fake": vmtest.NewFake()}},
}

// podWith patches a plain pod with YAML.
func podWith(t *testing.T, patch string) *corev1.Pod {
	pod := &corev1.Pod{}
	merged := testenv.Value(strategicpatch.StrategicMergePatch([]byte(plainPod), testenv.Value(yaml.YAMLToJSON([]byte(patch)))(t), pod))(t)
	testenv.Must(t, yaml.UnmarshalStrict(merged, pod))
	return pod
}

func container(fields string) string { return "spec: {containers: [{name: c, " + fields + "}]}" }
func volume(fields string) string    { return "spec: {volumes: [{name: v, " + fields + "}]}" }
func annotation(key, value string) string {
	return fmt.Sprintf("metadata: {annotations: {%s: %q}}", key, value)
}

func specOf(t *testing.T, patch string) machine.Spec {
	return standard.intent(podWith(t, patch), lifecycle.Run).Spec
}

func TestOnlyADeliberateDeleteIsOne(t *testing.T) {
	for patch, want := range map[string][2]lifecycle.Want{
		"{}":                                      {lifecycle.Run, lifecycle.Delete},
		annotation(stateAnnotation, "failed"):     {lifecycle.Run, lifecycle.Delete},
		annotation(hibernateAnnotation, "false"):  {lifecycle.Run, lifecycle.Delete},
		annotation(hibernateAnnotation, "true"):   {lifecycle.Hibernate, lifecycle.Release},
		annotation(hibernateAnnotation, "True\n"): {lifecycle.Hibernate, lifecycle.Release},
		annotation(keepAnnotation, "true"):        {lifecycle.Run, lifecycle.Keep},
		`status: {conditions: [{type: DisruptionTarget, status: "True"}]}`:  {lifecycle.Run, lifecycle.Keep},
		`status: {conditions: [{type: DisruptionTarget, status: "False"}]}`: {lifecycle.Run, lifecycle.Delete},
	} {
		if pod := podWith(t, patch); wantOf(pod, false) != want[0] || wantOf(pod, true) != want[1] {
			t.Errorf("%s: %d and, once deleted, %d", patch, wantOf(pod, false), wantOf(pod, true))
		}
	}
}

func TestSleepNeedsATimeThatIsUnderstood(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"5m": 5 * time.Minute, "1H30m": 90 * time.Minute, "1s": time.Second, "": 0, "0": 0, "0s": 0,
		"300": -1, "true": -1, "1d": -1, "999ms": -1, "-5m": -1, "9999999h": -1,
	} {
		pod := podWith(t, annotation(sleepAnnotation, " "+text+"\r\n"))
		spec, ignored := standard.intent(pod, lifecycle.Run).Spec, strings.Join(ignoredIn(pod), "")
		if spec.SleepAfter != max(want, 0) || spec.Refusal != "" || strings.Contains(ignored, "such as 90s") != (want < 0) {
			t.Errorf("%q gives %s, and says %q", text, spec.SleepAfter, ignored+spec.Refusal)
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
		annotation(storageAnnotation, "20Gi"):                                                        "1 512 20480",
	} {
		spec := specOf(t, patch)
		if got := fmt.Sprint(spec.Size.CPUs, spec.Size.MemoryBytes>>20, spec.Size.DiskBytes>>20); got != want || spec.Refusal != "" {
			t.Errorf("%s: %s %s, want %s", patch, got, spec.Refusal, want)
		}
	}
}

func TestARefusalNamesItsCause(t *testing.T) {
	doubling := `env: [{name: A0, value: xxxxxxxx}`
	for n := range 60 {
		doubling += fmt.Sprintf(`, {name: A%d, value: "$(A%d)$(A%d)"}`, n+1, n, n)
	}
	for patch, says := range map[string]string{
		"spec: {hostNetwork: true, hostPID: true}":                                                                              "hostNetwork, hostPID",
		"spec: {containers: [{name: d}]}":                                                                                       "more than one container",
		volume("hostPath: {path: /}"):                                                                                           "hostPath in the volume v",
		volume("persistentVolumeClaim: {claimName: c}"):                                                                         "persistentVolumeClaim in the volume v",
		volume("projected: {sources: [{clusterTrustBundle: {}}]}"):                                                              "clusterTrustBundle in the volume v",
		volume("emptyDir: {sizeLimit: 1Gi}"):                                                                                    "sizeLimit",
		volume("emptyDir: {medium: HugePages}"):                                                                                 "HugePages",
		"spec: {initContainers: [{name: i}], runtimeClassName: r, activeDeadlineSeconds: 1}":                                    "initContainers, runtimeClassName, activeDeadlineSeconds",
		"spec: {securityContext: {seccompProfile: {type: Localhost}, seLinuxOptions: {type: t}}}":                               "seLinuxOptions, a Localhost seccompProfile",
		"spec: {setHostnameAsFQDN: true, subdomain: " + strings.Repeat("s", 60) + "}":                                           "setHostnameAsFQDN",
		"metadata: {ownerReferences: [{kind: DaemonSet, controller: true, uid: d}]}\nspec: {tolerations: [{operator: Exists}]}": "DaemonSet",
		container("env: [{name: A, valueFrom: {fileKeyRef: {}}}]"):                                                              "fileKeyRef",
		container("resources: {limits: {example.com/gpu: 1}}"):                                                                  "the resource example.com/gpu",
		container("securityContext: {capabilities: {drop: [FLY]}}"):                                                             `"FLY"`,
		container("livenessProbe: {tcpSocket: {host: elsewhere, port: 80}}"):                                                    "livenessProbe: remove its host",
		container("startupProbe: {httpGet: {port: web}}"):                                                                       `startupProbe: the container has no port "web"`,
		container("lifecycle: {preStop: {tcpSocket: {port: 80}}}"):                                                              "preStop",
		container("livenessProbe: {grpc: {port: 1, mode: TLS}}"):                                                                "remove its mode",
		volume("emptyDir: {mode: 448}"):                                                                                         "the mode in the volume v",
		annotation(probePortAnnotation, "ssh"):                                                                                  `"ssh" is not a port`,
		annotation(bootAnnotation, "bios"):                                                                                      `"bios"`,
		container("resources: {limits: {memory: 1e999999999}}"):                                                                 "at most",
		container(doubling + "]"):                                                                                               "larger than 1 MiB",
		annotation(storageAnnotation, "big"):                                                                                    `"big" is not a size`,
		annotation(nameAnnotation, "a/../b"):                                                                                    nameAnnotation,
		annotation(modeAnnotation, "copy"):                                                                                      `"copy"`,
		annotation(backendAnnotation, "firecracker"):                                                                            "no driver for firecracker",
		container("resources: {limits: {hugepages-1Gi: 2Gi}}"):                                                                  "hugepages-2Mi",
	} {
		if got := specOf(t, patch).Refusal; !strings.Contains(got, says) {
			t.Errorf("%.80s: %q, want %q", patch, got, says)
		}
	}
	if got := fmt.Sprint(ignoredIn(podWith(t, annotation(hibernateAnnotation, "yes")+"\n"+"spec: {ephemeralContainers: [{name: e}]}"))); !strings.Contains(got, "ephemeralContainers") || !strings.Contains(got, `"yes"`) {
		t.Errorf("ignored: %s", got)
	}
}

func TestADaemonSetThatAsksForTheNodeByNameRuns(t *testing.T) {
	if got := specOf(t, "metadata: {ownerReferences: [{kind: DaemonSet, controller: true, uid: d}]}\nspec: {tolerations: [{key: "+taintKey+"}]}").Refusal; got != "" {
		t.Error(got)
	}
}

// A field that a newer API adds must get a row, and with it a decision.
func TestTheManualSaysWhatBecomesOfEveryField(t *testing.T) {
	manual := string(testenv.Value(os.ReadFile("../docs/reference/support.md"))(t))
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
		if specOf(t, fmt.Sprintf("metadata: {labels: {%s: %s}}", roleLabel, role)).NoDeadline != exempt {
			t.Errorf("the deadline for the role %s", role)
		}
	}
}

func TestAPatchHasOnlyWhatTheNodeOwnsAndSettles(t *testing.T) {
	pod := podWith(t, `
metadata: {annotations: {theirs: kept, `+stateAnnotation+`: failed, `+messageAnnotation+`: late}}
spec: {readinessGates: [{conditionType: theirs}]}
status: {podIP: 10.0.0.1, podIPs: [{ip: 10.0.0.1}], conditions: [{type: theirs, status: "False"}]}`)
	status := machine.Status{Generation: "3", ID: "id", Used: true, Launched: time.Now()}
	status.Report = lifecycle.Report{State: lifecycle.Ready, Live: true, Running: true, Address: netip.MustParseAddr("10.0.0.2")}

	patch := testenv.Value(patchBetween(pod, withStatus(pod, status, "10.1.0.1", time.Now())))(t)
	for _, part := range []string{`"uid":"u1"`, `"resourceVersion":"7"`, messageAnnotation + `":null`, observedAnnotation + `":"3"`} {
		if !strings.Contains(string(patch), part) || strings.Contains(string(patch), "kept") {
			t.Errorf("the patch lacks %s or has others' fields: %s", part, patch)
		}
	}
	patched := &corev1.Pod{}
	testenv.Must(t, json.Unmarshal(testenv.Value(strategicpatch.StrategicMergePatch(testenv.Value(json.Marshal(pod))(t), patch, pod))(t), patched))
	if len(patched.Status.PodIPs) != 1 || !isTrue(patched, corev1.ContainersReady) || isTrue(patched, corev1.PodReady) || len(patched.Status.Conditions) != 6 {
		t.Errorf("%v", patched.Status.String())
	}
	if again := testenv.Value(patchBetween(patched, withStatus(patched, status, "10.1.0.1", time.Now().Add(time.Hour))))(t); again != nil {
		t.Errorf("a second patch follows: %s", again)
	}
}
