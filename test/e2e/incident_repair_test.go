package e2e

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

// One guest goes through every step, so the order of the steps matters.
func TestIncidentWhatIsRemovedBehindTheNodesBackIsNoticed(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--review-every=200ms")
	g := r.CreateManaged("exposed", "node-2")
	memory, links := g.Remember("memory"), r.Links("node-2")
	tap := func() netlink.Link { return r.Node2Taps()[0] }

	t.Log("the guest hangs")
	hypervisor := r.PID(filepath.Join(g.VMDir(), "run"))
	testenv.Must(t, syscall.Kill(hypervisor, syscall.SIGSTOP))
	g.Await("creating", "")
	testenv.Must(t, syscall.Kill(hypervisor, syscall.SIGCONT))
	g.WantHealthy(memory)

	t.Log("its tap is taken down, and then away")
	testenv.Must(t, links.LinkSetDown(tap()))
	g.AwaitEvent(corev1.EventTypeWarning, "PortMended")
	g.WantHealthy(memory)
	testenv.Must(t, links.LinkDel(tap()))
	g.AwaitEvent(corev1.EventTypeWarning, "PortLost")
	g.AwaitEvent(corev1.EventTypeNormal, "Woken")
	g.WantHealthy(memory)

	t.Log("the bridge, the firewall's rules and the Node go")
	rules := r.NFT("node-2", "list", "table", "ip", "torpor-torpor0")
	testenv.Must(t, rig.Same("there is a rule for NAT", strings.Contains(rules, "masquerade"), true))
	r.FlushFirewall("node-2")
	testenv.Eventually(t, func() error {
		return rig.Same("the rules are back", strings.Contains(r.NFT("node-2", "list", "ruleset"), rules), true)
	})
	testenv.Must(t, links.LinkDel(testenv.Value(links.LinkByName("torpor0"))(t)))
	g.WantHealthy(memory)
	r.MustKubectl("delete", "node", "node-2", "--wait=false")
	r.KubectlWait("wait", "--for=create", "node/node-2")
	g.WantHealthy(memory)

	t.Log("its snapshot goes from the registry")
	g.Hibernate()
	r.DeleteTag("exposed")
	g.AwaitEvent(corev1.EventTypeWarning, "SnapshotMissing")
	g.Until("tagged", g.Tagged)
	g.Await("hibernated", "")
	testenv.Must(t, os.RemoveAll(filepath.Join(testenv.Value(filepath.Glob(r.Lab.StateDir("node-2") + "/vms/*/data/snapshot.json"))(t)[0], "..")))
	g.Wake()
	g.WantHealthy(memory)

	t.Log("its hypervisor is killed")
	g.AwaitAgent()
	g.Sh("echo kept >/kept; sync")
	r.Run("torpor-lab", "kill-vm", "default/exposed")
	g.Until("restarted", func() bool { return g.Container().RestartCount == 1 && g.IsReady() })
	g.WantSh("cat /kept", "kept")

	t.Log("its disk is removed")
	testenv.Must(t, os.Remove(filepath.Join(g.VMDir(), "data", "disk")))
	g.Await("failed", "disk has been removed")
	g.WantSh("cat /kept", "kept")
	r.Run("torpor-lab", "kill-vm", "default/exposed")
	g.Await("failed", "disk is gone")
	testenv.Must(t, rig.Same("hypervisors", r.Hypervisors(), 0))
}

func TestIncidentADaemonInTheWrongPlaceDeletesNothing(t *testing.T) {
	r := rig.New(t)
	g := r.CreateManaged("homebound", "node-2")
	memory := g.Remember("memory")
	refused := func(says string, flags ...string) {
		t.Helper()
		said, err := exec.CommandContext(r.Ctx, "torpor-lab", append([]string{"node", "start", "node-2", "--", "--orphan-policy=destroy"}, flags...)...).CombinedOutput()
		testenv.Refused(t, errors.Join(err, errors.New(string(said))), "it exited", says)
	}
	r.Run("torpor-lab", "node", "stop", "node-2")
	r.Cleanup(func() { r.Run("torpor-lab", "node", "start", "node-2") })
	refused(`has the VMs of the node "node-2"`, "--node-name=node-3", "--kubeconfig="+r.Admit("node-3"))
	refused("the kubeconfig is for the node node-2", "--node-name=node-3")
	refused("another node uses", "--state-dir="+r.Lab.StateDir("node-1"))
	refused("a daemon with another state directory is the node node-1", "--node-name=node-1", "--kubeconfig="+r.Lab.Kubeconfig("node-1"), "--state-dir="+t.TempDir(), "--accelerator=tcg", "--bridge=spare0", "--subnet=10.205.0.0/24", "--nat=false")
	links := r.Links("node-2")
	testenv.Must(t, links.LinkDel(testenv.Value(links.LinkByName("spare0"))(t)))

	// The state directory is made to look as if it came from another cluster.
	path := filepath.Join(r.Lab.StateDir("node-2"), "node.json")
	cluster := r.MustKubectl("get", "namespace", "kube-system", "--output=jsonpath={.metadata.uid}")
	home := testenv.Value(os.ReadFile(path))(t)
	testenv.Must(t, os.WriteFile(path, []byte(strings.Replace(string(home), cluster, "another", 1)), 0o600))
	refused("has VMs of another cluster")
	testenv.Must(t, os.WriteFile(path, home, 0o600))

	r.Run("torpor-lab", "node", "start", "node-2")
	g.AwaitAgent()
	g.WantHealthy(memory)
}
