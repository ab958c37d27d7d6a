package rig

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/torpor/torpor/test/testenv"
)

// RestartNode restarts a node's daemon with extra flags, and again without them when the test ends.
func (r *Rig) RestartNode(node string, flags ...string) {
	restart := func(flags ...string) {
		r.Run("torpor-lab", "node", "stop", node)
		r.Run("torpor-lab", append([]string{"node", "start", node, "--"}, flags...)...)
	}
	r.Cleanup(func() { restart() })
	restart(flags...)
}

// RestartNode2 is RestartNode for node-2, the node that tests reconfigure by convention.
func (r *Rig) RestartNode2(flags ...string) { r.RestartNode("node-2", flags...) }

// Cordon keeps new pods from a node, until off is called or the test ends.
func (r *Rig) Cordon(node string) (off func()) {
	r.MustKubectl("cordon", node)
	off = func() { r.MustKubectl("uncordon", node) }
	r.Cleanup(off)
	return off
}

// Vacate stops the daemon on a host, and frees the subnet of the host's Node for another. The daemon claims it again when it starts.
func (r *Rig) Vacate(host string) {
	r.Run("torpor-lab", "node", "stop", host)
	r.MustKubectl("annotate", "node", host, "torpor.vm/subnet-")
}

// RunPrograms replaces the daemon on a host with the one in the directory programs, as a node with another name and state directory.
func (r *Rig) RunPrograms(host, node, programs, kubeconfig string) {
	r.Helper()
	line := []string{"node", "start", host, "--programs=" + programs, "--", "--node-name=" + node, "--state-dir=" + r.Lab.StateDir(node), "--kubeconfig=" + kubeconfig}
	if !OnCloudHypervisor() {
		line = append(line, "--accelerator=tcg") // A new state directory would repeat the slow KVM probe.
	}
	r.Vacate(host)
	r.Run("torpor-lab", line...)

	running := testenv.Value(os.Stat(fmt.Sprintf("/proc/%d/exe", r.PID(filepath.Join(string(r.Lab), host)))))(r)
	if !os.SameFile(running, testenv.Value(os.Stat(filepath.Join(programs, "torpor")))(r)) {
		r.Fatalf("%s does not run the torpor in %s", host, programs)
	}
}

// RestoreHost removes the node that RunPrograms made, and starts the host's own again.
func (r *Rig) RestoreHost(host, node string) {
	r.Run("torpor-lab", "node", "stop", host)
	r.MustKubectl("delete", "node", node, "--ignore-not-found")
	testenv.Must(r, os.RemoveAll(r.Lab.StateDir(node)))
	r.Run("torpor-lab", "node", "start", host)
}

// OnNode2 runs torpor as the administrator of node-2 would, and returns its output.
func (r *Rig) OnNode2(args ...string) (string, error) {
	cmd := exec.CommandContext(r.Ctx, "nsenter", append([]string{"--net=" + r.NetNS("node-2"), "torpor"}, args...)...)
	cmd.Env = append(os.Environ(), "TORPOR_STATE_DIR="+r.Lab.StateDir("node-2"))
	said, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, said)
	}
	return string(said), err
}

// AwaitOnNode2 repeats a torpor command on node-2 until it succeeds and its output matches the pattern.
func (r *Rig) AwaitOnNode2(pattern string, args ...string) {
	r.Helper()
	testenv.Eventually(r, func() error {
		if said, err := r.OnNode2(args...); err != nil || !regexp.MustCompile(pattern).MatchString(said) {
			return errors.Join(err, fmt.Errorf("torpor %q does not say %s:\n%s", args, pattern, said))
		}
		return nil
	})
}

// WantRefusalOnNode2 checks that a torpor command on node-2 fails with an error that contains the text.
func (r *Rig) WantRefusalOnNode2(says string, args ...string) {
	r.Helper()
	_, err := r.OnNode2(args...)
	testenv.Refused(r, err, says)
}

// UnclaimedVMs returns the names of the VMs that a node keeps although no pod claims them.
func (r *Rig) UnclaimedVMs(node string) (names []string) {
	var listed []struct{ Name, Unclaimed string }
	testenv.Must(r, json.Unmarshal([]byte(r.Run("torpor", "snapshot", "ls", "-o", "json", "--oci-registry=", "--state-dir="+r.Lab.StateDir(node))), &listed))
	for _, one := range listed {
		if one.Unclaimed != "" {
			names = append(names, one.Name)
		}
	}
	return names
}
