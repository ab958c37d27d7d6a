package rig

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

const (
	// agentSandbox is where `make agent-sandbox` puts the controller, seen from the directory of a test package.
	agentSandbox = "../../bin/agent-sandbox"

	// pythonImage runs commands for agent-sandbox's client, and pythonTemplate is a published VM of it.
	pythonImage, pythonTemplate = Registry + "/lab/python:1", "python:v1"
)

//go:embed testdata/runtime.py
var pythonRuntime string

// StartAgentSandbox runs agent-sandbox's controller until the test ends. Its CRDs stay.
func (r *Rig) StartAgentSandbox() {
	r.Helper()
	controller := filepath.Join(agentSandbox, "agent-sandbox-controller")
	if _, err := os.Stat(controller); err != nil {
		testenv.Require(r, fmt.Errorf("missing: agent-sandbox's controller; `make agent-sandbox` builds it: %w", err))
	}
	crds := "--filename=" + filepath.Join(agentSandbox, "crds")
	r.MustKubectl("apply", "--server-side", crds)
	r.KubectlWait("wait", "--for=condition=Established", crds)
	r.StartDaemon(nil, controller, "--extensions", "--leader-elect=false", "--metrics-bind-address=0", "--health-probe-bind-address=0")
}

// PublishPython pushes pythonImage and publishes pythonTemplate, unless the lab's registry has them.
func (r *Rig) PublishPython() {
	if repository, tag, _ := strings.Cut(pythonTemplate, ":"); testenv.Value(r.ManifestRequest(http.MethodHead, repository, tag))(r) {
		return
	}
	r.PushSystem(pythonImage, testenv.Workload(r, "python"), v1.Config{Cmd: []string{"python3", "-c", pythonRuntime}, Env: []string{"PATH=/usr/bin:/bin"}})
	source := r.Create("python", "node-1", WithoutToken, Hasty, WithImage(pythonImage), r.WithContainer("readinessProbe: {tcpSocket: {port: 8888}, periodSeconds: 1}"))
	source.Await("ready", "")
	// What a first command needs is then in the template's memory.
	testenv.Value(r.Execute(source.Pod.Status.PodIP, "true"))(r)
	testenv.Value(source.Publish(pythonTemplate))(r)
	source.Remove()
}

// PythonPool returns the manifest of a template and a pool of that name. Its members are clones of pythonTemplate, or else
// boot pythonImage. Only the lab's shell can reach them.
func PythonPool(name string, replicas int, clones bool) string {
	mode, image := "run", pythonImage
	if clones {
		mode, image = "clone", pythonTemplate
	}
	return fmt.Sprintf(`{apiVersion: extensions.agents.x-k8s.io/v1beta1, kind: SandboxTemplate, metadata: {name: %[1]s}, spec: {
  networkPolicy: {ingress: [{from: [{ipBlock: {cidr: %[2]s/32}}]}]},
  podTemplate: {metadata: {annotations: {%[3]s: %[4]s, torpor.vm/keep-with-controller: "true", torpor.vm/sleep-after: 5s}},
    spec: {runtimeClassName: torpor, terminationGracePeriodSeconds: 1, containers: [{name: main, image: "%[5]s",
      readinessProbe: {tcpSocket: {port: 8888}, periodSeconds: 1}, resources: {requests: {cpu: 1m, memory: 1Mi}, limits: {memory: 256Mi}}}]}}}}
---
{apiVersion: extensions.agents.x-k8s.io/v1beta1, kind: SandboxWarmPool, metadata: {name: %[1]s}, spec: {replicas: %[6]d, sandboxTemplateRef: {name: %[1]s}}}`,
		name, Hub, ModeAnnotation, mode, image, replicas)
}

// Execute runs a command in a guest of pythonImage, and returns its output.
func (r *Rig) Execute(address, command string) (string, error) {
	request, err := http.NewRequestWithContext(r.Ctx, http.MethodPost, "http://"+address+":8888/execute", strings.NewReader(fmt.Sprintf(`{"command": %q}`, command)))
	if err != nil {
		return "", err
	}
	response, err := (&http.Client{Timeout: testenv.Patience}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var answer struct{ Stdout string }
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer.Stdout, err
}

// SetOperatingMode asks for a Sandbox to be Running or Suspended, and does not wait for that.
func (r *Rig) SetOperatingMode(sandbox, mode string) {
	r.Helper()
	r.MustKubectl("patch", "sandbox", sandbox, "--type=merge", `--patch={"spec": {"operatingMode": "`+mode+`"}}`)
}

// Suspend suspends the Sandbox of the guest, and waits until that says so.
func (g *Guest) Suspend() {
	g.Helper()
	g.SetOperatingMode(g.Pod.Name, "Suspended")
	g.KubectlWait("wait", "--for=condition=Suspended", "sandbox/"+g.Pod.Name)
}

// AwaitSleepingPool waits until so many pods belong to warm pools, and all of them sleep.
func (r *Rig) AwaitSleepingPool(size int) (members []*Guest) {
	r.Helper()
	testenv.Eventually(r, func() error {
		members = r.Guests("agents.x-k8s.io/warm-pool-sandbox")
		for _, g := range members {
			if lab.Asleep(g.Pod) != corev1.ConditionTrue {
				return fmt.Errorf("%s is awake: %v", g.Pod.Name, g.Pod.Annotations)
			}
		}
		return Same("the pool's size", len(members), size)
	})
	return members
}
