package agentsandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

// start runs the controller, and checks that nothing is left once the test has deleted its objects.
func start(t *testing.T) *rig.Rig {
	r := rig.New(t)
	for _, node := range rig.Nodes {
		r.RestartNode(node, "--review-every=2s")
	}
	r.StartAgentSandbox()
	t.Cleanup(func() { awaitNothingLeft(r) })
	return r
}

func awaitNothingLeft(r *rig.Rig) {
	r.Helper()
	files := func(pattern string) string {
		return strings.Join(testenv.Value(filepath.Glob(filepath.Join(string(r.Lab), pattern)))(r), " ")
	}
	testenv.Eventually(r, func() error {
		return errors.Join(
			rig.Same("objects", r.MustKubectl("get", "pods,savedvms,vmcheckpoints,pvc,pv", "--output=name"), ""),
			rig.Same("Leases of VMs", strings.Count(r.MustKubectl("get", "leases", "--namespace=torpor-vms", "--output=yaml"), "vk-default-"), 0),
			rig.Same("copies", files("node-*/state/vms/*"), ""),
			rig.Same("tags", files("registry/data/docker/registry/v2/repositories/torpor/vk-*/_manifests/tags/*"), ""),
			rig.Same("hypervisors", r.Hypervisors(), 0))
	})
}

// ready waits for a Sandbox to be Ready, and returns its guest.
func ready(r *rig.Rig, sandbox string) *rig.Guest {
	r.Helper()
	g := r.Existing(sandbox)
	g.Await("ready", "")
	r.KubectlWait("wait", "--for=condition=Ready", "sandbox/"+sandbox)
	return g
}
