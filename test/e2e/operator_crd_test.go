package e2e

import (
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/torpor/torpor/test/rig"
)

// defineSets installs a minimal CocoonSet CRD until the test ends. Its objects have only a name and a UID.
func defineSets(r *rig.Rig) {
	const definition = "cocoonsets.cocoonset.cocoonstack.io"
	manifest := `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: ` + definition + `}, spec: {
  group: cocoonset.cocoonstack.io, scope: Namespaced, names: {kind: CocoonSet, plural: cocoonsets},
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`
	if got := r.Kubectl(manifest, "create", "--filename=-"); got.Code != 0 {
		r.Fatal(got.Stderr)
	}
	r.Cleanup(func() { r.MustKubectl("delete", "crd", definition) })
	r.KubectlWait("wait", "--for=condition=Established", "crd/"+definition)
}

func createSet(r *rig.Rig, namespace, name string) (types.UID, error) {
	text, err := r.Client.CoreV1().RESTClient().Post().AbsPath("apis", operatorGroup, "namespaces", namespace, sets).
		SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").
		Body(fmt.Appendf(nil, `{"apiVersion": %q, "kind": "CocoonSet", "metadata": {"name": %q}}`, operatorGroup, name)).DoRaw(r.Ctx)
	var made metav1.PartialObjectMetadata
	err = errors.Join(err, json.Unmarshal(text, &made))
	return made.UID, err
}

func deleteSet(r *rig.Rig, namespace, name string) error {
	return r.Client.CoreV1().RESTClient().Delete().AbsPath("apis", operatorGroup, "namespaces", namespace, sets, name).Do(r.Ctx).Error()
}
