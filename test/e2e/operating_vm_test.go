package e2e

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
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestOperatingANodeSaysWhyAVMIsNotReadyAndNeedsNoCluster(t *testing.T) {
	r := rig.New(t)
	r.RestartNode2("--address-warning=1s", "--pprof-addr=:6060")
	testenv.Value(lab.Get(r.Ctx, "http://10.200.0.12:6060/debug/pprof/heap"))(t)
	_, err := lab.Get(r.Ctx, "http://10.200.0.11:9091/debug/pprof/heap")
	testenv.Refused(t, err, "404")
	kept := r.CreateManaged("kept", "node-2", rig.Annotated(rig.KeepAnnotation, "true"))
	kept.Remember("kept")
	kept.Remove()

	restoreDHCP := r.Fault("dhcp", "node-2")
	g := r.Create("slow", "node-2")
	r.AwaitOnNode2(`(?s)State: +creating, AwaitingAddress.*Why: +waiting for the guest to take a DHCP lease.*Hypervisor: +runs the guest.*does not answer ARP`+
		`.*Timeline.*Pulled: .*Started: .*AddressOverdue: `, "vm", "describe", "default/slow")
	g.AwaitEvent(corev1.EventTypeWarning, "AddressOverdue")
	g.Await("creating", "DHCP lease")
	story := regexp.MustCompile(`(?s)waiting for the guest to take a DHCP lease.*Reason: +AwaitingAddress.*torpor.vm/GuestRunning +True.*torpor.vm/AddressConfirmed +False.*Pulled.*Started.*AddressOverdue`)
	if said := r.MustKubectl("describe", "pod", "slow"); !story.MatchString(said) {
		t.Errorf("kubectl tells another story:\n%s", said)
	}
	r.AwaitOnNode2(`no address yet`, "vm", "console", "default/slow")
	restoreDHCP()
	g.Page()
	var listed []struct{ Pod, State, Address string }
	testenv.Must(t, json.Unmarshal([]byte(testenv.Value(r.OnNode2("vm", "ls", "-o", "json"))(t)), &listed))
	if got := fmt.Sprint(listed); !strings.Contains(got, "{default/kept unclaimed }") || !strings.Contains(got, "{default/slow ready "+g.Pod.Status.PodIP+"}") {
		t.Errorf("listed %s", got)
	}
	r.AwaitOnNode2(`^default/slow\tready\n:4\n`, "__complete", "vm", "describe", "default/s")
	r.WantRefusalOnNode2("no such VM", "vm", "describe", "slow")
	r.WantRefusalOnNode2("the pod default/slow has it", "vm", "rm", "default/slow")
	if info := testenv.Value(os.Stat(filepath.Join(r.Lab.StateDir("node-2"), "control")))(t); info.Mode().Perm() != 0o700 {
		t.Errorf("the socket's directory has the mode %s", info.Mode())
	}

	// What is typed reaches the guest, whose terminal echoes it.
	console := exec.CommandContext(r.Ctx, "torpor", "vm", "console", "--state-dir="+r.Lab.StateDir("node-2"), g.VMName())
	typing := r.StartSession(console, true)
	typing.SendUntil("knock", `knock`)
	typing.Send("\x1d")
	testenv.Must(t, rig.Same("the console's exit code", typing.ExitCode(), 0))

	r.AwaitOnNode2("removed vk-default-kept", "vm", "rm", "vk-default-kept")
	r.CreateManaged("kept", "node-1").WantPage("kept")

	// The daemon starts while the API server is down.
	g.Hibernate()
	g.Wake()
	g.Page()
	files, reconnect := g.VMDir(), r.Fault("apiserver", "node-2")
	r.Run("torpor-lab", "node", "stop", "node-2")
	r.WantRefusalOnNode2("no node runs", "vm", "ls")
	r.Run("torpor-lab", "node", "start", "node-2")
	r.AwaitOnNode2(`(?s)waiting to hear from the API server.*Hypervisor: +runs the guest.*Cluster: .*connection refused`, "vm", "describe", g.Pod.Annotations[rig.IDAnnotation])
	r.AwaitOnNode2(`no address yet`, "vm", "console", "default/slow")
	r.WantRefusalOnNode2("add --force", "vm", "rm", "default/slow")
	r.AwaitOnNode2("removed", "vm", "rm", "--force", "default/slow")
	if _, err := os.Stat(filepath.Join(files, "data")); err == nil || r.Hypervisors() != 1 {
		t.Errorf("its files are left, or %d hypervisors run", r.Hypervisors())
	}
	reconnect()
	g.Await("failed", "torpor vm rm")
	testenv.Must(t, rig.Same("the phase", g.Pod.Status.Phase, corev1.PodFailed))
	g.Remove()
	r.AwaitUntagged("slow")
}
