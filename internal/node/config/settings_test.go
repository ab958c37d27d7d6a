package config

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/test/testenv"
)

func parse(t *testing.T, env map[string]string, args ...string) (parsed *Settings, err error) {
	for _, one := range new(Settings).table() {
		t.Setenv(one.variable, env[one.variable])
	}
	t.Setenv("TORPOR_ENV_FILE", cmp.Or(env["TORPOR_ENV_FILE"], os.DevNull))
	parsed = New()
	flags := pflag.NewFlagSet("node", pflag.ContinueOnError)
	apply := parsed.DeclareAll(flags)
	testenv.Must(t, flags.Parse(args))
	return parsed, apply()
}

func TestAFlagBeatsAVariableBeatsADefault(t *testing.T) {
	s := testenv.Value(parse(t, map[string]string{"VK_NODE_NAME": "from-env", "VK_NODE_POOL": " gpu\r", "OCI_REGISTRY": "r.example/vms"},
		"--node-name=from-flag", "--oci-registry="))(t)
	if s.Node.Name != "from-flag" || s.Node.Pool != "gpu" || s.Remote != nil || s.AddressWarning != 45*time.Second || s.AddressDeadline != 0 {
		t.Errorf("%+v", s)
	}
}

func TestABadValueIsNamed(t *testing.T) {
	bad := map[string]string{
		"node-name": "Upper", "node-pool": "a b", "snapshot-cpu-class": "/", "node-ip": "0.0.0.0", "node-cpu": "-1", "node-mem": "1e999999999",
		"node-storage": "lots", "node-hugepages": "-2Mi", "node-pods": "0", "reserve-percent": "100", "metrics-addr": "9091", "log-level": "loud",
		"insecure-registries": "http://r.example", "oci-registry": "vms", "bridge": "a-very-long-bridge", "subnet": "10.0.0.0/8", "guest-dns": "1.1.1.1,::1",
		"address-warning": "45", "address-deadline": "-1s", "accelerator": "xen", "guest-kernel": "absent", "guest-modules": "absent", "guest-init": "absent",
		"kubelet-port": "65536", "tls-cert": "absent", "tls-key": "absent", "client-ca": "config.go", "kubelet-auth": "off", "routes": "perhaps", "lazy-pull": "later", "mtu": "100", "nat": "maybe",
		"nat-except": "10.0.0.0", "cluster-dns": "kube-dns", "cluster-domain": "a_b", "cloud-hypervisor-firmware": "absent", "qemu-firmware": "absent",
		"snapshot-budget": "100m", "snapshot-key-file": "config.go", "registry-ca": "config.go",
		"snapshot-transfer-concurrency": "0", "networks": "lan", "default-network": "absent", "cgroup-parent": "../up", "orphan-policy": "adopt",
		"eviction-toleration-seconds": "-1", "keep-unclaimed": "30d", "review-every": "0s", "lease-namespace": "a.b",
		"metrics-readers": "prometheus", "open-destinations": "10.0.0.1:http",
		"registry-layout": "flat", "idle-cpu": "0", "env-file": "absent", "pprof-addr": "6060", "backend": "firecracker", "qemu-stands-in": "maybe", "default-cpus": "1.5", "default-memory": "512", "default-disk": "9Ti",
	}
	// Any text may be one of these, until it is used.
	for _, flag := range []string{"provider-id", "kubeconfig", "state-dir", "qemu", "cloud-hypervisor", "cgroup", "cocoon-root-dir", "leases-path", "cocoon-net-control-socket", "clone-dirs", "kubelet-dir"} {
		bad[flag] = ""
	}
	for _, one := range new(Settings).table() {
		value, listed := bad[one.flag]
		if !listed {
			t.Errorf("no bad value is tried for --%s", one.flag)
		} else if value != "" {
			_, err := parse(t, map[string]string{one.variable: value})
			testenv.Refused(t, err, "--"+one.flag, one.variable, value)
			_, err = parse(t, nil, "--"+one.flag+"="+value)
			testenv.Refused(t, err, "--"+one.flag, value)
		}
	}
}

func TestTheManualListsExactlyTheSettings(t *testing.T) {
	var rows string
	for _, one := range new(Settings).table() {
		byDefault := ""
		if one.byDefault != "" {
			byDefault = "`" + one.byDefault + "` "
		}
		rows += fmt.Sprintf("| `--%s` | `%s` | %s| %s |\n", one.flag, one.variable, byDefault, one.help)
	}
	if !strings.HasSuffix(string(testenv.Value(os.ReadFile("../../../docs/reference/configuration.md"))(t)), "---|\n"+rows) {
		t.Errorf("the manual's rows must be:\n%s", rows)
	}
}

func TestVKCocoonsVariablesAreUsedOrReportedOnce(t *testing.T) {
	s := testenv.Value(parse(t, map[string]string{"COCOON_ROOT_DIR": "/data/cocoon", "COCOON_CGROUP_PARENT": "cocoon.slice", "SNAPSHOT_TRANSFER_CONCURRENCY": "2"}))(t)
	if s.StateDir != "/data/cocoon/torpor" || s.cgroupParent != "cocoon.slice" || s.Registry.Requests != 2 || s.Orphans != "alert" {
		t.Errorf("%+v", s)
	}
	s = testenv.Value(parse(t, map[string]string{"COCOON_ROOT_DIR": "/data/cocoon", "TORPOR_STATE_DIR": "/own"}))(t)
	if s.StateDir != "/own" {
		t.Error(s.StateDir)
	}

	var names []string
	for _, group := range retired {
		names = append(names, group.variables...)
	}
	for _, name := range names[1:] {
		t.Setenv(name, "hunter2")
	}
	var said strings.Builder
	ReportRetired(slog.New(slog.NewTextHandler(&said, nil)))
	manual := string(testenv.Value(os.ReadFile("../../../docs/guides/migrating-from-vk-cocoon.md"))(t))
	for n, name := range append(names, metrics.Retired()...) {
		if strings.Count(said.String(), name) != min(n, 1) || strings.Contains(said.String(), "hunter2") || !strings.Contains(manual, strings.TrimPrefix(name, "cocoon_vk_")+"`") {
			t.Errorf("%s is not in the manual, or not once in:\n%s", name, &said)
		}
	}
}
