package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestTheExampleDeploymentServesAndRollsOut(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply(r.Example("deployment.yaml"))
	r.KubectlWait("rollout", "status", "deployment/site")
	for _, g := range r.Guests("app=site") {
		g.WantSh("wget -qO- 127.0.0.1:8080; echo $API_KEY; touch /tmp/x 2>&1; grep -e CapBnd -e NoNewPrivs /proc/self/status",
			"hello from a ConfigMap\nexample-key\ntouch: /tmp/x: Read-only file system\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1")
		testenv.Eventually(t, func() error {
			ready := r.MustKubectl("get", "endpointslices", "--selector=kubernetes.io/service-name=site", "--output=jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses}")
			return rig.Same("its address is in "+ready, strings.Contains(ready, `"`+g.Pod.Status.PodIP+`"`), true)
		})
	}
	r.MustKubectl("scale", "deployment/site", "--replicas=1")
	r.MustKubectl("set", "env", "deployment/site", "VERSION=2")
	r.KubectlWait("rollout", "status", "deployment/site")
	testenv.Eventually(t, func() error { return rig.Same("pods", len(r.Guests("app=site")), 1) })
	testenv.Must(t, rig.Same("the version", r.MustKubectl("exec", "deployment/site", "--", "sh", "-c", "echo $VERSION"), "2\n"))
}

func TestTheExampleStatefulSetAndJobRun(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply(r.Example("statefulset.yaml"))
	r.KubectlWait("rollout", "status", "statefulset/desks")
	r.Existing("desks-1").WantSh("hostname -f", "desks-1.desks.default.svc.cluster.local")

	r.Apply(r.Example("job.yaml"))
	r.KubectlWait("wait", "--for=condition=Complete", "job/squares")
	pods := r.Guests("job-name=squares")
	testenv.Must(t, rig.Same("the Job's pods", len(pods), 2))
	for _, g := range pods {
		index := g.Pod.Annotations["batch.kubernetes.io/job-completion-index"]
		testenv.Must(t, rig.Same("the log", g.Logs(), fmt.Sprintf("%s squared is %[1]s\n", index)))
	}
}

func TestTheExampleStatefulSetScalesAndDrainsWhileItsPodsAreHibernated(t *testing.T) {
	r := rig.New(t)
	uncordon := r.Cordon("node-1")
	r.Apply(strings.Replace(r.Example("statefulset.yaml"), "replicas: 2", "replicas: 1", 1))
	first := r.Existing("desks-0")
	token := first.Page()
	first.Hibernate()
	r.MustKubectl("scale", "statefulset/desks", "--replicas=2")
	second := r.Existing("desks-1")
	secondToken := second.Page()
	uncordon()

	// The manual suggests this for pods that need a budget.
	r.Apply(`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: desks},
  spec: {selector: {matchLabels: {app: desks}}, maxUnavailable: 1, unhealthyPodEvictionPolicy: AlwaysAllow}}`)
	r.Cordon("node-2")
	r.KubectlWait("drain", "node-2")
	first.Replacement().WantPage(token)
	second.Replacement().WantPage(secondToken)
}

func TestADaemonSetThatToleratesEverythingRollsOutAndGetsNoVM(t *testing.T) {
	r := rig.New(t)
	r.Apply(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: everywhere}, spec: {selector: {matchLabels: {app: everywhere}}, template: {
  metadata: {labels: {app: everywhere}}, spec: {tolerations: [{operator: Exists}], containers: [{name: c, image: "` + os.Getenv("LAB_IMAGE") + `"}]}}}}`)
	r.KubectlWait("rollout", "status", "daemonset/everywhere")
	r.MustKubectl("set", "env", "daemonset/everywhere", "RELEASE=2")
	r.KubectlWait("rollout", "status", "daemonset/everywhere")
	pods := r.Guests("app=everywhere")
	for _, g := range pods {
		if pod := g.Pod; pod.Status.Reason != "Skipped" || pod.Status.PodIP != "" || len(pod.Spec.Containers[0].Env) == 0 {
			t.Errorf("%v", pod.Status.String())
		}
		g.AwaitEvent(corev1.EventTypeWarning, "Skipped")
	}
	testenv.Must(t, rig.Same("the pods and the VMs", fmt.Sprint(len(pods), r.Hypervisors()), "2 0"))
}

func TestTheRuntimeClassGivesEvenADaemonSetItsVM(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	r.Apply(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: classy}, spec: {selector: {matchLabels: {app: classy}}, template: {
  metadata: {labels: {app: classy}}, spec: {runtimeClassName: torpor, tolerations: [{operator: Exists}], nodeSelector: {kubernetes.io/hostname: node-1},
  terminationGracePeriodSeconds: 1, containers: [{name: c, image: "` + os.Getenv("LAB_IMAGE") + `", resources: {requests: {cpu: 10m}, limits: {memory: 128Mi}}}]}}}}`)
	testenv.Eventually(t, func() error { return rig.Same("pods", len(r.Guests("app=classy")), 1) })
	g := r.Guests("app=classy")[0]
	g.Await("ready", "")
	testenv.Must(t, rig.Same("the selected label", g.Pod.Spec.NodeSelector["torpor.vm/node"], "true"))
	testenv.Must(t, rig.Same("the overhead", g.Pod.Spec.Overhead.Memory().String(), "200Mi"))
	// Of the overhead, the guest gets only what its kernel takes.
	g.WantSh(`awk '/MemTotal/ {print ($2 > 128 * 1024 && $2 < 204 * 1024)}' /proc/meminfo`, "1")
}

func TestThePullPolicyAndPullSecretsApplyToImages(t *testing.T) {
	r := rig.New(t)
	address, authority := startPrivateRegistry(r)
	image := address + "/team/app:1"
	testenv.Must(t, crane.Push(testenv.Value(crane.Pull(os.Getenv("LAB_IMAGE")))(t), image, teamLogin(r, authority)...))
	r.MustKubectl("create", "secret", "docker-registry", "team", "--docker-server="+address, "--docker-username=team", "--docker-password=sesame")
	r.RestartNode2("--registry-ca=" + authority)
	using := func(policy string) func(*corev1.Pod) {
		return r.WithContainer(fmt.Sprintf("{image: %q, imagePullPolicy: %s, command: [\"true\"]}", image, policy))
	}
	completes := func(g *rig.Guest) {
		g.Until("completed", func() bool { return g.Pod.Status.Phase == corev1.PodSucceeded })
	}

	never := r.Create("never", "node-2", using("Never"), r.WithSpec("restartPolicy: Never"))
	never.Await("creating", "imagePullPolicy is Never")
	completes(r.Create("allowed", "node-2", using("Always"), r.WithSpec("{restartPolicy: Never, imagePullSecrets: [{name: team}]}")))
	completes(never)
	r.Create("stranger", "node-2", using("Always")).Await("creating", "UNAUTHORIZED")
}
