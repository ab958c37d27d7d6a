package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/torpor/torpor/internal/lab"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/test/testenv"
)

func TestOperatingTheDoctorFindsEachFaultAndSaysHowToFixIt(t *testing.T) {
	r := rig.New(t)
	kernel := testenv.Value(testenv.Tools(t).Kernel())(t)
	// examine runs the doctor. want maps a check's name to its verdict, followed by a text that its finding must contain.
	examine := func(want map[string]string, flags ...string) {
		t.Helper()
		cmd := exec.CommandContext(r.Ctx, "nsenter", append([]string{
			"--net=" + r.NetNS("node-2"), "torpor", "doctor", "-o", "json", "--node-name=node-2", "--state-dir=" + r.Lab.StateDir("node-2"),
			"--subnet=10.201.2.0/24", "--kubeconfig=" + r.Lab.Kubeconfig("node-2"), "--guest-kernel=" + kernel,
		}, flags...)...)
		said, _ := cmd.Output()
		var findings []struct{ Check, Verdict, Detail, Fix string }
		testenv.Must(t, json.Unmarshal(said, &findings))
		code := 0
		for _, f := range findings {
			verdict, text, _ := strings.Cut(want[f.Check], " ")
			if f.Verdict == "failed" {
				code = 1
			}
			if (f.Fix == "") != (f.Verdict == "ok") || verdict == "" && f.Verdict == "failed" || verdict != "" && (f.Verdict != verdict || !strings.Contains(f.Detail+f.Fix, text)) {
				t.Errorf("%+v, want %q", f, want[f.Check])
			}
			delete(want, f.Check)
		}
		left, _ := filepath.Glob(r.Lab.StateDir("node-2") + "/.torpor-doctor-*")
		if len(want)+len(left)+r.Hypervisors() > 0 || cmd.ProcessState.ExitCode() != code {
			t.Errorf("it exits with %d, leaves %q or a guest, or has not checked %q", cmd.ProcessState.ExitCode(), left, want)
		}
	}

	examine(map[string]string{
		"kernel": "ok", "disk": "ok", "guest kernel": "ok", "qemu": "ok version", "kvm": "warning an emulated one runs", "bridge": "ok", "firewall": "ok", "daemon": "ok",
		"api server": "ok", "permissions": "ok", "registry push": "ok", "registry pull": "ok", "registry delete": "ok by tag", "encryption": "ok",
		"identity": "ok renewed", "serving certificate": "warning kubectl certificate approve",
		"policies": "ok", "services": "ok has only Torpor", "dns": "ok " + lab.DNSService,
	}, "--accelerator=tcg")

	nft := func(rules string) { r.Run("nsenter", "--net="+r.NetNS("node-2"), "nft", rules) }
	nft("table ip strict { chain passing { type filter hook forward priority 0; policy drop; }; }")
	t.Cleanup(func() { nft("delete table ip strict") })
	host, _, _ := strings.Cut(os.Getenv("OCI_REGISTRY"), ":")
	testenv.Serve(t, host+":5002", "REGISTRY_STORAGE_DELETE_ENABLED=false")
	powerless := r.KubeconfigFor("default", "nobody")
	examine(map[string]string{
		"hypervisor": "failed install qemu-system-x86", "firewall": "warning strict passing", "bridge": "failed overlaps", "permissions": "failed create leases in torpor-vms",
		"registry delete": "warning by tag",
	}, "--qemu=off", "--subnet=10.200.0.0/16", "--kubeconfig="+powerless, "--oci-registry="+host+":5002/vms", "--insecure-registries="+host+":5002")

	nft(`add rule ip strict passing iifname torpor0 accept`)
	examine(map[string]string{
		"disk": "failed torpor snapshot gc", "guest kernel": "failed linux-image", "firewall": "ok", "ports": "failed VK_METRICS_ADDR", "permissions": "warning administrator",
		"registry push": "failed connection refused",
	}, "--state-dir="+testenv.SmallDisk(t, 64<<20)+"/new", "--guest-kernel="+powerless, "--kubeconfig="+os.Getenv("KUBECONFIG"), fmt.Sprint("--oci-registry=", host, ":5003/vms"))

	// The doctor knows a kubelet by its name.
	kubelet := filepath.Join(t.TempDir(), "kubelet")
	r.Run("cp", "/bin/sh", kubelet)
	r.Run("mkfifo", kubelet+".never")
	r.StartDaemon(nil, kubelet, "-c", `read line <"$0.never"`, kubelet)
	nft("table inet firewalld { chain leaving { type filter hook output priority 0; ct original ip daddr 10.202.0.1 reject; }; }")
	t.Cleanup(func() { nft("delete table inet firewalld") })
	examine(map[string]string{"hypervisor": "failed", "firewall": "warning --zone=trusted", "services": "warning do not start a second one"}, "--qemu=off", "--oci-registry=")

	r.Fault("apiserver", "node-2")
	examine(map[string]string{"api server": "failed connection refused", "hypervisor": "failed", "registry": "warning OCI_REGISTRY"}, "--qemu=off", "--oci-registry=")
	examine(map[string]string{"settings": "failed VK_NODE_PODS"}, "--node-pods=many")
}
