// Package deploy embeds the manifests that the lab applies and `torpor doctor`
// checks, so that what is shipped is what is tested.
package deploy

import (
	"embed"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"
)

var (
	// Manifests holds the files for `kubectl apply -k`.
	//go:embed kustomization.yaml crds.yaml rbac.yaml tenants.yaml admission.yaml runtimeclass.yaml storageclass.yaml
	Manifests embed.FS
	// RBAC is the manifest of a node's roles and bindings.
	//go:embed rbac.yaml
	RBAC string
	// OtherCredentials is the manifest for nodes that have no kubelet's identity.
	//go:embed other-credentials.yaml
	OtherCredentials string
	// ExamplePod runs the lab's image as a VM.
	//go:embed examples/pod.yaml
	ExamplePod string
)

// These are the roles in the manifests.
const (
	NodeRole     = "torpor:node"
	VMsRole      = "torpor:vms"
	EditorRole   = "torpor:editor"
	VMEditorRole = "torpor:vm-editor"
	// ContentsRole is the one in OtherCredentials that a cluster may choose to bind in only some namespaces.
	ContentsRole = "torpor-pod-contents"
)

// Policies are the names of the admission policies, and of their bindings.
var Policies = []string{"torpor-permits", "torpor-mirror-pods", "torpor-vm-leases", "torpor-editors", "torpor-volumes", "torpor-checkpoints"}

// Right is one verb on one resource, from the named role.
type Right struct {
	Role string
	authorizationv1.ResourceAttributes
}

// Rights lists every permission that a manifest's roles have.
func Rights(manifest string) (rights []Right, err error) {
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		// Documents of other kinds decode as a Role without rules.
		var role rbacv1.Role
		if err := yaml.Unmarshal([]byte(document), &role); err != nil {
			return nil, err
		}
		for _, rule := range role.Rules {
			for _, path := range rule.Resources {
				resource, part, _ := strings.Cut(path, "/")
				for _, verb := range rule.Verbs {
					rights = append(rights, Right{role.Name, authorizationv1.ResourceAttributes{
						Namespace: role.Namespace, Verb: verb, Group: rule.APIGroups[0], Resource: resource, Subresource: part, Name: append(rule.ResourceNames, "")[0],
					}})
				}
			}
		}
	}
	return rights, nil
}
