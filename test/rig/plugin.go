package rig

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/torpor/torpor/internal/plugin"
	"github.com/torpor/torpor/test/testenv"
)

// Plugin runs `kubectl torpor` as one user.
type Plugin struct {
	*Rig
	Kubeconfig string
}

// Administrator returns the plugin with the lab's own credentials.
func (r *Rig) Administrator() Plugin { return Plugin{r, os.Getenv("KUBECONFIG")} }

// Tenant returns the plugin for a user who has only the role edit, and only in one namespace.
func (r *Rig) Tenant(namespace string) Plugin {
	r.Helper()
	p := Plugin{r, r.KubeconfigFor(namespace, "tenant")}
	r.Apply(fmt.Sprintf(`{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: tenant, namespace: %s},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}, subjects: [{kind: ServiceAccount, name: tenant, namespace: %[1]s}]}`, namespace))
	testenv.Eventually(r, func() error {
		return Same("the tenant's rights", r.Kubectl("", "auth", "can-i", "create", "vmcheckpoints", "-n", namespace, "--kubeconfig="+p.Kubeconfig).Stdout, "yes\n")
	})
	return p
}

func (p Plugin) line(args []string) []string {
	return slices.Concat([]string{"torpor"}, args, []string{"--kubeconfig=" + p.Kubeconfig})
}

// Do runs a command that must succeed, and returns its output.
func (p Plugin) Do(args ...string) string {
	p.Helper()
	return p.MustKubectl(p.line(args)...)
}

// WantRefusal checks that a command fails with an error that contains the text.
func (p Plugin) WantRefusal(says string, args ...string) {
	p.Helper()
	p.Rig.WantRefusal(says, p.line(args)...)
}

// History returns the checkpoints of a pod or a VM that have been taken and not deleted, the oldest first.
func (p Plugin) History(name string) (all []plugin.Checkpoint) {
	p.Helper()
	testenv.Must(p, json.Unmarshal([]byte(p.Do("history", name, "-o", "json")), &all))
	return slices.DeleteFunc(all, func(c plugin.Checkpoint) bool { return c.Message != "" })
}

// VM returns the line of `ls` for a VM name, which is zero if there is none.
func (p Plugin) VM(name string) plugin.VM {
	p.Helper()
	var all []plugin.VM
	testenv.Must(p, json.Unmarshal([]byte(p.Do("ls", "-o", "json")), &all))
	return append(slices.DeleteFunc(all, func(v plugin.VM) bool { return v.Name != name }), plugin.VM{})[0]
}

// CheckpointTag returns the tag of the named VMCheckpoint.
func (r *Rig) CheckpointTag(object string) string {
	r.Helper()
	return "checkpoint-" + r.MustKubectl("get", "vmcheckpoint", object, "--output=jsonpath={.metadata.uid}")
}

// RemoveCheckpointsAtEnd deletes all checkpoints of the default namespace when the test ends.
func (r *Rig) RemoveCheckpointsAtEnd() {
	r.Cleanup(func() { r.KubectlWait("delete", "vmcheckpoints", "--all") })
}
