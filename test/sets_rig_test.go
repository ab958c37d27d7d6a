package test

import (
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// defineSets lets the cluster store CocoonSets that have nothing but a name and a UID, until the test ends.
func (r *rig) defineSets() {
	const definition = "cocoonsets.cocoonset.cocoonstack.io"
	manifest := `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: ` + definition + `}, spec: {
  group: cocoonset.cocoonstack.io, scope: Namespaced, names: {kind: CocoonSet, plural: cocoonsets},
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`
	if got := r.kubectl(manifest, "create", "--filename=-"); got.code != 0 {
		r.Fatal(got.stderr)
	}
	r.Cleanup(func() { r.output("delete", "crd", definition) })
	r.wait("wait", "--for=condition=Established", "crd/"+definition)
}

func (r *rig) createSet(namespace, name string) (types.UID, error) {
	text, err := r.client.CoreV1().RESTClient().Post().AbsPath("apis", operatorGroup, "namespaces", namespace, sets).
		SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").
		Body(fmt.Appendf(nil, `{"apiVersion": %q, "kind": "CocoonSet", "metadata": {"name": %q}}`, operatorGroup, name)).DoRaw(r.ctx)
	var made metav1.PartialObjectMetadata
	err = errors.Join(err, json.Unmarshal(text, &made))
	return made.UID, err
}

func (r *rig) deleteSet(namespace, name string) error {
	return r.client.CoreV1().RESTClient().Delete().AbsPath("apis", operatorGroup, "namespaces", namespace, sets, name).Do(r.ctx).Error()
}
