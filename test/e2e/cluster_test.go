package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/ownership/clustertest"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// leaseNamespace is where the lab's nodes keep the Leases of VM names.
const leaseNamespace = "torpor-vms"

func TestTheRealClusterConforms(t *testing.T) {
	r := rig.New(t)
	r.Cleanup(func() { r.MustKubectl("delete", "namespace", "conformance", "--wait=false") })
	clustertest.Conformance(t, provider.NewCluster(r.Client, provider.Editor{}, leaseNamespace), &administrator{Rig: r})
	config := testenv.Value(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))(t)
	clustertest.CatalogConformance(t, provider.NewCatalog(testenv.Value(api.NewClient(config))(t)), (&administrator{Rig: r}).AddPod("conformance", "parent"))
}

// administrator makes the changes that the conformance suite asks for in the real cluster.
type administrator struct {
	*rig.Rig
	hasSets bool
}

// RenewNamespace deletes and recreates a namespace. It finalizes the old one itself, to avoid the namespace controller's
// delay.
func (a *administrator) RenewNamespace(name string) ownership.Namespace {
	namespaces := a.Client.CoreV1().Namespaces()
	a.MustKubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
	a.MustKubectl("delete", "pods,serviceaccounts,configmaps", "--all", "--namespace="+name)
	var made *corev1.Namespace
	testenv.Eventually(a, func() (err error) {
		if old, err := namespaces.Get(a.Ctx, name, metav1.GetOptions{}); err == nil {
			old.Spec.Finalizers = nil
			_, _ = namespaces.Finalize(a.Ctx, old, metav1.UpdateOptions{}) // If this fails, so does Create, and both are repeated.
		}
		made, err = namespaces.Create(a.Ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		return err
	})
	a.InNamespace(name)
	return ownership.Namespace{Name: name, UID: string(made.UID), Created: made.CreationTimestamp.Time}
}

func (a *administrator) GrantHandOver(to ownership.Namespace, from string) {
	a.Apply(fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: hand-over-%s, namespace: %s}, data: {from: %q}}", to.UID, leaseNamespace, from))
}

// AddPod creates a pod that no node runs. A finalizer keeps the pod after its deletion begins.
func (a *administrator) AddPod(namespace, name string) spec.Pod {
	pods := a.Client.CoreV1().Pods(namespace)
	pod := testenv.Value(pods.Create(a.Ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: []string{"torpor.test/hold"}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}},
	}, metav1.CreateOptions{}))(a)
	a.Cleanup(func() {
		testenv.Value(pods.Patch(a.Ctx, name, types.MergePatchType, []byte(`{"metadata": {"finalizers": null}}`), metav1.PatchOptions{}))(a)
	})
	return spec.Pod{UID: string(pod.UID), Namespace: namespace, Name: name}
}

func (a *administrator) DeletePod(pod spec.Pod) {
	testenv.Must(a, a.Client.CoreV1().Pods(pod.Namespace).Delete(a.Ctx, pod.Name, metav1.DeleteOptions{}))
}

// AddController creates a controller whose owner is in an unknown API group, so that the garbage collector leaves it alone.
func (a *administrator) AddController(namespace, controller, above string) {
	kind, name, _ := strings.Cut(controller, "/")
	ownerKind, owner, _ := strings.Cut(above, "/")
	const template = "template: {metadata: {labels: {app: none}}, spec: {restartPolicy: %s, containers: [{name: main, image: none}]}}"
	version := "apps/v1"
	spec := "replicas: 0, selector: {matchLabels: {app: none}}, " + fmt.Sprintf(template, "Always")
	if kind == "Job" {
		version = "batch/v1"
		spec = "suspend: true, " + fmt.Sprintf(template, "Never")
	}
	a.Apply(fmt.Sprintf("{apiVersion: %s, kind: %s, spec: {%s}, metadata: {name: %s, namespace: %s, ownerReferences: [{apiVersion: torpor.test/v1, kind: %s, name: %s, uid: none, controller: true}]}}",
		version, kind, spec, name, namespace, ownerKind, owner))
}

func (a *administrator) AddSet(namespace, name string) string {
	if !a.hasSets {
		defineSets(a.Rig)
	}
	a.hasSets = true
	return string(testenv.Value(createSet(a.Rig, namespace, name))(a))
}

func (a *administrator) DeleteSet(namespace, name string) {
	testenv.Must(a, deleteSet(a.Rig, namespace, name))
}

func (a *administrator) SetReason(namespace, name, reason string) {
	a.MustKubectl("patch", "cocoonset", name, "--namespace="+namespace, "--type=merge", "--patch", fmt.Sprintf(`{"status": {"conditions": [{"type": "Ready", "reason": %q}]}}`, reason))
}

func (a *administrator) SetOutOfService(node string, out bool) {
	taints := "[]"
	if out {
		taints = "[{key: " + corev1.TaintNodeOutOfService + ", effect: NoExecute}]"
	}
	a.Apply(fmt.Sprintf("{apiVersion: v1, kind: Node, metadata: {name: %s}, spec: {taints: %s}}", node, taints))
}
