package test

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

	"github.com/torpor/torpor/test/testenv"
)

// One guest lives through every step.
func TestIncidentWhatIsRemovedBehindTheNodesBackIsNoticed(t *testing.T) {
	r := newRig(t)
	r.reconfigure("--review-every=200ms")
	g := r.managed("exposed", "node-2")
	memory, links := g.remember("memory"), r.links("node-2")
	tap := func() netlink.Link { return r.taps()[0] }
	nft := func(args ...string) string {
		return r.run("nsenter", append([]string{"--net=" + r.space("node-2"), "nft"}, args...)...)
	}

	t.Log("the guest hangs")
	hypervisor := r.pid(filepath.Join(g.files(), "run"))
	testenv.Must(t, syscall.Kill(hypervisor, syscall.SIGSTOP))
	g.await("creating", "")
	testenv.Must(t, syscall.Kill(hypervisor, syscall.SIGCONT))
	g.wantNoMark(memory)

	t.Log("its tap is taken down, and then away")
	testenv.Must(t, links.LinkSetDown(tap()))
	g.awaitEvent(corev1.EventTypeWarning, "PortMended")
	g.wantNoMark(memory)
	testenv.Must(t, links.LinkDel(tap()))
	g.awaitEvent(corev1.EventTypeWarning, "PortLost")
	g.awaitEvent(corev1.EventTypeNormal, "Woken")
	g.wantNoMark(memory)

	t.Log("the bridge, the firewall's rules and the Node go")
	rules := nft("list", "ruleset")
	testenv.Must(t, same("there is a rule for NAT", strings.Contains(rules, "masquerade"), true))
	nft("flush", "ruleset")
	testenv.Eventually(t, func() error { return same("the rules", nft("list", "ruleset"), rules) })
	testenv.Must(t, links.LinkDel(testenv.Value(links.LinkByName("torpor0"))(t)))
	g.wantNoMark(memory)
	r.output("delete", "node", "node-2", "--wait=false")
	r.wait("wait", "--for=create", "node/node-2")
	g.wantNoMark(memory)

	t.Log("its snapshot goes from the registry")
	g.hibernate()
	r.deleteTag("exposed")
	g.awaitEvent(corev1.EventTypeWarning, "SnapshotMissing")
	g.until("tagged", g.tagged)
	g.await("hibernated", "")
	testenv.Must(t, os.RemoveAll(filepath.Join(testenv.Value(filepath.Glob(r.dir.StateDir("node-2") + "/vms/*/data/snapshot.json"))(t)[0], "..")))
	g.wake()
	g.wantNoMark(memory)

	t.Log("its hypervisor is killed")
	g.awaitAgent()
	g.sh("echo kept >/kept; sync")
	r.run("torpor-lab", "kill-vm", "default/exposed")
	g.until("restarted", func() bool { return g.container().RestartCount == 1 && g.isReady() })
	g.wantSh("cat /kept", "kept")

	t.Log("its disk is removed")
	testenv.Must(t, os.Remove(filepath.Join(g.files(), "data", "disk")))
	g.await("failed", "disk has been removed")
	g.wantSh("cat /kept", "kept")
	r.run("torpor-lab", "kill-vm", "default/exposed")
	g.await("failed", "disk is gone")
	testenv.Must(t, same("hypervisors", r.hypervisors(), 0))
}

func TestIncidentADaemonInTheWrongPlaceDeletesNothing(t *testing.T) {
	r := newRig(t)
	g := r.managed("homebound", "node-2")
	memory := g.remember("memory")
	refused := func(says string, flags ...string) {
		t.Helper()
		said, err := exec.CommandContext(r.ctx, "torpor-lab", append([]string{"node", "start", "node-2", "--", "--orphan-policy=destroy"}, flags...)...).CombinedOutput()
		testenv.Refused(t, errors.Join(err, errors.New(string(said))), "it exited", says)
	}
	r.run("torpor-lab", "node", "stop", "node-2")
	r.Cleanup(func() { r.run("torpor-lab", "node", "start", "node-2") })
	refused(`has the VMs of the node "node-2"`, "--node-name=node-3")
	refused("another node uses", "--state-dir="+r.dir.StateDir("node-1"))
	refused("a daemon with another state directory is the node node-1", "--node-name=node-1", "--state-dir="+t.TempDir(), "--accelerator=tcg", "--bridge=spare0", "--subnet=10.205.0.0/24", "--nat=false")
	links := r.links("node-2")
	testenv.Must(t, links.LinkDel(testenv.Value(links.LinkByName("spare0"))(t)))

	// The directory comes from another cluster.
	path, cluster := filepath.Join(r.dir.StateDir("node-2"), "node.json"), r.output("get", "namespace", "kube-system", "--output=jsonpath={.metadata.uid}")
	home := testenv.Value(os.ReadFile(path))(t)
	testenv.Must(t, os.WriteFile(path, []byte(strings.Replace(string(home), cluster, "another", 1)), 0o600))
	refused("has VMs of another cluster")
	testenv.Must(t, os.WriteFile(path, home, 0o600))

	r.run("torpor-lab", "node", "start", "node-2")
	g.awaitAgent()
	g.wantNoMark(memory)
}
