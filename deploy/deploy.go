// Package deploy embeds the manifests that the lab applies, so that what is
// shipped is what is tested.
package deploy

import _ "embed"

var (
	// RBAC is what a node may do.
	//go:embed rbac.yaml
	RBAC string
	// ExamplePod runs the lab's image as a VM.
	//go:embed examples/pod.yaml
	ExamplePod string
)
