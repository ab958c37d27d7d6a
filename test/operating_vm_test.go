package test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/testenv"
)

func (r *rig) wantRefusalOnNode(says string, args ...string) {
	r.Helper()
	_, err := r.onNode(args...)
	testenv.Refused(r, err, says)
}

func TestOperatingANodeSaysWhyAVMIsNotReadyAndNeedsNoCluster(t *testing.T) {
	r := newRig(t)
	r.reconfigure("--address-warning=1s", "--pprof-addr=:6060")
	testenv.Value(lab.Get(r.ctx, "http://10.200.0.12:6060/debug/pprof/heap"))(t)
	_, err := lab.Get(r.ctx, "http://10.200.0.11:9091/debug/pprof/heap")
	testenv.Refused(t, err, "404")
	kept := r.managed("kept", "node-2", annotated(keepAnnotation, "true"))
	kept.remember("kept")
	kept.remove()

	restoreDHCP := r.fault("dhcp", "node-2")
	g := r.create("slow", "node-2")
	r.awaitOnNode(`(?s)State: +creating, AwaitingAddress.*Why: +waiting for the guest to take a DHCP lease.*Hypervisor: +runs the guest.*does not answer ARP`+
		`.*Timeline.*Pulled: .*Started: .*AddressOverdue: `, "vm", "describe", "default/slow")
	g.awaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.await("creating", "DHCP lease")
	story := regexp.MustCompile(`(?s)waiting for the guest to take a DHCP lease.*Reason: +AwaitingAddress.*torpor.vm/GuestRunning +True.*torpor.vm/AddressConfirmed +False.*Pulled.*Started.*AddressOverdue`)
	if said := r.output("describe", "pod", "slow"); !story.MatchString(said) {
		t.Errorf("kubectl tells another story:\n%s", said)
	}
	r.awaitOnNode(`no address yet`, "vm", "console", "default/slow")
	restoreDHCP()
	g.page()
	var listed []struct{ Pod, State, Address string }
	testenv.Must(t, json.Unmarshal([]byte(testenv.Value(r.onNode("vm", "ls", "-o", "json"))(t)), &listed))
	if got := fmt.Sprint(listed); !strings.Contains(got, "{default/kept unclaimed }") || !strings.Contains(got, "{default/slow ready "+g.pod.Status.PodIP+"}") {
		t.Errorf("listed %s", got)
	}
	r.awaitOnNode(`^default/slow\tready\n:4\n`, "__complete", "vm", "describe", "default/s")
	r.wantRefusalOnNode("no such VM", "vm", "describe", "slow")
	r.wantRefusalOnNode("the pod default/slow has it", "vm", "rm", "default/slow")
	if info := testenv.Value(os.Stat(filepath.Join(r.dir.StateDir("node-2"), "control")))(t); info.Mode().Perm() != 0o700 {
		t.Errorf("the socket's directory has the mode %s", info.Mode())
	}

	// What is typed reaches the guest, whose terminal echoes it.
	console := exec.CommandContext(r.ctx, "torpor", "vm", "console", "--state-dir="+r.dir.StateDir("node-2"), g.vmName())
	typing := r.converse(console, true)
	typing.insist("knock", `knock`)
	typing.send("\x1d")
	testenv.Must(t, same("the console's exit code", typing.exitCode(), 0))

	r.awaitOnNode("removed vk-default-kept", "vm", "rm", "vk-default-kept")
	r.managed("kept", "node-1").wantPage("kept")

	// The daemon starts while the API server is down.
	g.hibernate()
	g.wake()
	g.page()
	files, reconnect := g.files(), r.fault("apiserver", "node-2")
	r.run("torpor-lab", "node", "stop", "node-2")
	r.wantRefusalOnNode("no node runs", "vm", "ls")
	r.run("torpor-lab", "node", "start", "node-2")
	r.awaitOnNode(`(?s)waiting to hear from the API server.*Hypervisor: +runs the guest.*Cluster: .*connection refused`, "vm", "describe", g.pod.Annotations[idAnnotation])
	r.awaitOnNode(`no address yet`, "vm", "console", "default/slow")
	r.wantRefusalOnNode("add --force", "vm", "rm", "default/slow")
	r.awaitOnNode("removed", "vm", "rm", "--force", "default/slow")
	if _, err := os.Stat(filepath.Join(files, "data")); err == nil || r.hypervisors() != 1 {
		t.Errorf("its files are left, or %d hypervisors run", r.hypervisors())
	}
	reconnect()
	g.await("failed", "torpor vm rm")
	testenv.Must(t, same("the phase", g.pod.Status.Phase, corev1.PodFailed))
	g.remove()
	r.awaitUntagged("slow")
}
