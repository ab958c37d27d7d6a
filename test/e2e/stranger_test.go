package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// userOf returns the user of the guest's hypervisor.
func userOf(g *rig.Guest) uint64 {
	proc := testenv.Value(procfs.NewProc(g.PID(filepath.Join(g.VMDir(), "run"))))(g)
	return testenv.Value(proc.NewStatus())(g).UIDs[1]
}

func TestAPodReachesNothingOfItsHostAndLearnsNoNames(t *testing.T) {
	t.Parallel()
	r := rig.New(t)
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	g := r.Create("stranger", "node-1", quick, r.WithContainer("readinessProbe: {httpGet: {port: 80}, periodSeconds: 1, timeoutSeconds: 60}"))
	neighbour := r.Create("secretive", "node-2", quick)
	probing := r.Create("probing", "node-1", quick, r.WithContainer("readinessProbe: {tcpSocket: {host: 10.200.0.11, port: 9091}, periodSeconds: 1}"))
	g.Await("ready", "")
	neighbour.Await("ready", "")
	g.AwaitSh(tries("kubernetes 443"), "open")
	g.WantSh(tries("10.201.1.1 9091", "10.200.0.11 9091", "10.200.0.11 10250"), "closed closed closed")
	probing.AwaitEvent(corev1.EventTypeWarning, "Unhealthy")
	testenv.Must(t, probing.Refresh())
	testenv.Must(t, rig.Same("a probe of the host has passed", probing.IsReady(), false))

	// Another host's metrics port is open to a guest, as to any machine on its network.
	page := g.Sh("wget -qO- " + rig.MetricsURL("node-2"))
	if strings.Contains(page, "secretive") || strings.Contains(page, `"default"`) || !strings.Contains(page, `pod="hidden-`) {
		t.Errorf("a stranger reads:\n%s", page)
	}

	for n, image := range []string{"http://127.0.0.1:9091/metrics", "http://10.200.0.11:9091/metrics", "localhost:9091/image", "http://" + g.Pod.Status.PodIP + "/"} {
		r.Create(fmt.Sprint("fetching-", n), "node-1", quick, rig.WithImage(image)).Await("creating", "--open-destinations")
	}
	r.Create("plain", "node-1", quick, rig.WithImage(rig.Hub+":5009/image")).Await("creating", "--insecure-registries")
}

// The node runs a script in QEMU's place, which tries to read files and then becomes QEMU.
func TestOperatingAHypervisorReadsNoCredentialsKeyOrOtherVM(t *testing.T) {
	r := rig.New(t)
	if err := errors.Join(jail.CheckLandlock(), jail.CheckUsers()); err != nil {
		testenv.Without(t, testenv.Root, fmt.Sprint("missing: ", err))
	}
	if rig.OnCloudHypervisor() {
		testenv.Without(t, testenv.QEMUNodes, "missing: nodes that run QEMU")
	}
	quick := r.WithSpec("terminationGracePeriodSeconds: 1")
	other := r.Create("other", "node-2", quick)
	token := other.Page()
	state := r.Lab.StateDir("node-2")
	files := []string{
		r.Lab.Kubeconfig("node-2"), state + "/credentials/client.pem", state + "/credentials/snapshot-keys",
		other.VMDir() + "/data/memory", other.VMDir() + "/data/disk", other.VMDir() + "/record.json",
	}
	descriptors := testenv.Value(filepath.Glob(fmt.Sprintf("/proc/%d/fd/2?", r.PID(other.VMDir()+"/run"))))(t)
	for _, file := range files {
		testenv.Value(os.Stat(file))(t)
	}

	// The script's prefix has the real QEMU's too, wherever that is installed.
	prefix, qemu := r.ScratchDir(), testenv.Value(exec.LookPath("qemu-system-x86_64"))(t)
	r.Run("mkdir", prefix+"/bin", prefix+"/real")
	testenv.Must(t, syscall.Mount(filepath.Dir(filepath.Dir(qemu)), prefix+"/real", "", syscall.MS_BIND, ""))
	r.Cleanup(func() { testenv.Must(t, syscall.Unmount(prefix+"/real", syscall.MNT_DETACH)) })
	script := fmt.Sprintf(`#!/bin/sh
[ "$1" != -S ] || for file in /etc/ld.so.cache %s; do head -c 1 "$file" >/dev/null 2>&1 && echo "read $file" >&2; done
exec "${0%%/*}/../real/bin/qemu-system-x86_64" "$@"`, strings.Join(append(files, descriptors...), " "))
	testenv.Must(t, errors.Join(os.Chmod(prefix, 0o755), os.WriteFile(prefix+"/bin/qemu", []byte(script), 0o755)))
	r.RestartNode2("--qemu="+prefix+"/bin/qemu", "--accelerator=tcg")

	g := r.Create("curious", "node-2", quick, rig.ForkOf(other))
	g.WantPage(token)
	if said := string(testenv.Value(os.ReadFile(g.VMDir() + "/run/hypervisor.log"))(t)); strings.Count(said, "read ") != 1 || !strings.Contains(said, "read /etc/ld.so.cache") || len(descriptors) == 0 {
		t.Errorf("it says:\n%s", said)
	}
	if mine, theirs := userOf(g), userOf(other); mine == theirs || !jail.IsUser(mine) || !jail.IsUser(theirs) {
		t.Errorf("the hypervisors have the users %d and %d", mine, theirs)
	}
}
