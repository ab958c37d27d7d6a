package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/provider/keys"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// keptWithDeployment creates a Deployment that makes no pods. It returns a pod edit that ties the VM's state to that.
func keptWithDeployment(r *rig.Rig, name string) func(*corev1.Pod) {
	r.Apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: %[1]s}, spec: {paused: true, selector: {matchLabels: {of: %[1]s}},
  template: {metadata: {labels: {of: %[1]s}}, spec: {containers: [{name: c, image: none}]}}}}`, name))
	uid := types.UID(r.MustKubectl("get", "deployment", name, "--output=jsonpath={.metadata.uid}"))
	return func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "Deployment", Name: name, UID: uid, Controller: new(true)}}
		rig.Annotated(keys.KeepWithControllerAnnotation, "true")(pod)
	}
}

func TestIncidentOfAControllerThatOutlivesItsNode(t *testing.T) {
	r := rig.New(t)
	g := r.CreateManaged("stranded", "node-2", keptWithDeployment(r, "stranded"))
	g.Await("ready", "")
	g.Remove()
	testenv.Must(t, rig.Same("it is kept", g.Tagged(), true))

	r.Run("torpor-lab", "node", "stop", "node-2")
	r.MustKubectl("delete", "node", "node-2")
	r.MustKubectl("delete", "clusterrole,clusterrolebinding,serviceaccount,secret", "--all-namespaces", "--selector=torpor.vm/node-name=node-2")
	t.Cleanup(func() {
		r.Run("cp", r.Admit("node-2", "--valid-for=720h"), r.Lab.Kubeconfig("node-2"))
		r.Run("torpor-lab", "node", "start", "node-2", "--", "--review-every=1s")
		testenv.Eventually(t, func() error { return rig.Same("what the returned node keeps", len(r.UnclaimedVMs("node-2")), 0) })
		r.RestartNode2()
	})
	r.KubectlWait("delete", "deployment/stranded")
	r.AwaitUntagged("stranded")
	testenv.Eventually(t, func() error {
		return rig.Same("a record is left", strings.Contains(r.MustKubectl("get", "leases,savedvms", "--all-namespaces", "--output=yaml"), g.VMName()), false)
	})
}
