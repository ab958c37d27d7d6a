package test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/torpor/torpor/test/testenv"
)

func (r *rig) pods(selector string) []corev1.Pod {
	return testenv.Value(r.client.CoreV1().Pods(metav1.NamespaceDefault).List(r.ctx, metav1.ListOptions{LabelSelector: selector}))(r).Items
}

func TestTheExampleDeploymentServesAndRollsOut(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.apply(r.example("deployment.yaml"))
	r.wait("rollout", "status", "deployment/site")
	for _, pod := range r.pods("app=site") {
		g := &guest{r, &pod}
		g.wantSh("wget -qO- 127.0.0.1:8080; echo $API_KEY; touch /tmp/x 2>&1; grep -e CapBnd -e NoNewPrivs /proc/self/status",
			"hello from a ConfigMap\nexample-key\ntouch: /tmp/x: Read-only file system\nCapBnd:\t0000000000000000\nNoNewPrivs:\t1")
		testenv.Eventually(t, func() error {
			ready := r.output("get", "endpointslices", "--selector=kubernetes.io/service-name=site", "--output=jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].addresses}")
			return same("its address is in "+ready, strings.Contains(ready, `"`+pod.Status.PodIP+`"`), true)
		})
	}
	r.output("scale", "deployment/site", "--replicas=1")
	r.output("set", "env", "deployment/site", "VERSION=2")
	r.wait("rollout", "status", "deployment/site")
	testenv.Eventually(t, func() error { return same("pods", len(r.pods("app=site")), 1) })
	testenv.Must(t, same("the version", r.output("exec", "deployment/site", "--", "sh", "-c", "echo $VERSION"), "2\n"))
}

func TestTheExampleStatefulSetAndJobRun(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.apply(r.example("statefulset.yaml"))
	r.wait("rollout", "status", "statefulset/desks")
	r.existing("desks-1").wantSh("hostname -f", "desks-1.desks.default.svc.cluster.local")

	r.apply(r.example("job.yaml"))
	r.wait("wait", "--for=condition=Complete", "job/squares")
	pods := r.pods("job-name=squares")
	testenv.Must(t, same("the Job's pods", len(pods), 2))
	for _, pod := range pods {
		index := pod.Annotations["batch.kubernetes.io/job-completion-index"]
		testenv.Must(t, same("the log", (&guest{r, &pod}).logs(), fmt.Sprintf("%s squared is %[1]s\n", index)))
	}
}

func TestADaemonSetThatToleratesEverythingGetsNoVMAndNoNewPods(t *testing.T) {
	r := newRig(t)
	r.apply(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: everywhere}, spec: {selector: {matchLabels: {app: everywhere}}, template: {
  metadata: {labels: {app: everywhere}}, spec: {tolerations: [{operator: Exists}], containers: [{name: c, image: "` + os.Getenv("LAB_IMAGE") + `"}]}}}}`)
	testenv.Eventually(t, func() error { return same("pods", len(r.pods("app=everywhere")), 2) })
	first := r.pods("app=everywhere")
	for _, pod := range first {
		(&guest{r, &pod}).await("failed", "a DaemonSet gets a VM only if")
	}
	// The controller looks at the pods again for each edit of its own object.
	for generation := 2; generation < 5; generation++ {
		r.output("patch", "daemonset/everywhere", "--patch", fmt.Sprintf(`{"spec": {"minReadySeconds": %d}}`, generation))
		r.wait("wait", "daemonset/everywhere", fmt.Sprint("--for=jsonpath={.status.observedGeneration}=", generation))
	}
	for n, pod := range r.pods("app=everywhere") {
		if n >= len(first) || pod.UID != first[n].UID || pod.Status.Phase != corev1.PodPending || r.hypervisors() != 0 {
			t.Fatalf("a pod was replaced, has ended, or has a VM: %v", pod.Status.String())
		}
	}
}

func TestThePullPolicyAndPullSecretsApplyToImages(t *testing.T) {
	r := newRig(t)
	address, authority := r.private()
	image := address + "/team/app:1"
	testenv.Must(t, crane.Push(testenv.Value(crane.Pull(os.Getenv("LAB_IMAGE")))(t), image, r.asTeam(authority)...))
	r.output("create", "secret", "docker-registry", "team", "--docker-server="+address, "--docker-username=team", "--docker-password=sesame")
	r.reconfigure("--registry-ca=" + authority)
	using := func(policy string) func(*corev1.Pod) {
		return r.withContainer(fmt.Sprintf("{image: %q, imagePullPolicy: %s, command: [\"true\"]}", image, policy))
	}
	completes := func(g *guest) { g.until("completed", func() bool { return g.pod.Status.Phase == corev1.PodSucceeded }) }

	never := r.create("never", "node-2", using("Never"), r.with("restartPolicy: Never"))
	never.await("creating", "imagePullPolicy is Never")
	completes(r.create("allowed", "node-2", using("Always"), r.with("{restartPolicy: Never, imagePullSecrets: [{name: team}]}")))
	completes(never)
	r.create("stranger", "node-2", using("Always")).await("creating", "UNAUTHORIZED")
}
