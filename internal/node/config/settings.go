package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
)

// setting is one flag and its environment variable. To add a setting, add a field to Settings and a row to a
// table.
type setting struct {
	flag, variable, byDefault, help string
	set                             func(text string) error
}

// into returns a setter that parses its text into field.
func into[T any](field *T, parse func(string) (T, error)) func(string) error {
	return func(text string) (err error) {
		*field, err = parse(text)
		return err
	}
}

// table lists the settings in the order in which they are applied.
func (s *Settings) table() []setting {
	return slices.Concat(s.stateDirTable(), []setting{
		{"node-name", "VK_NODE_NAME", "", "the Node's name, which no other host may use; if unset, the one in its kubeconfig, the one that it has had, or else torpor-HOSTNAME-SUFFIX", into(&s.Node.Name, NodeName)},
		{"node-pool", "VK_NODE_POOL", "default", "the value of the Node's label cocoonstack.io/pool", into(&s.Node.Pool, labelValue)},
		{"snapshot-cpu-class", "VK_SNAPSHOT_CPU_CLASS", "", "the value of the Node's label cocoonstack.io/snapshot-cpu-class", into(&s.Node.CPUClass, labelValue)},
		{"provider-id", "VK_PROVIDER_ID", "", "the providerID of a new Node; torpor://NAME if unset", into(&s.Node.ProviderID, plain)},
		{"node-ip", "VK_NODE_IP", "", "the Node's address; detected if unset", into(&s.Node.Address, address)},
		{"node-cpu", "VK_NODE_CPU", "", "CPU capacity; detected if unset", into(&s.cpu, quantity("1m", "1M"))},
		{"node-mem", "VK_NODE_MEM", "", "memory capacity; detected if unset", into(&s.memory, quantity("1Mi", "1Pi"))},
		{"node-storage", "VK_NODE_STORAGE", "", "ephemeral-storage capacity; the size of the state directory's file system if unset", into(&s.storage, quantity("1Mi", "1Ei"))},
		{"node-hugepages", "VK_NODE_HUGEPAGES", "", "capacity in huge pages, as a size; detected if unset", into(&s.hugepages, quantity("0", "1Pi"))},
		{"node-pods", "VK_NODE_PODS", "256", "the maximum number of pods on the node", into(&s.pods, integer(1, 65533))},
		{"reserve-percent", "VK_RESERVE_PERCENT", "20", "the percentage of CPU, memory and storage that is not offered to pods", into(&s.Node.ReservePercent, integer(0, 99))},

		{"kubeconfig", "KUBECONFIG", "", "kubeconfig files, separated by colons; if unset, ~/.kube/config or the in-cluster service account", into(&s.Kubeconfig, plain)},
		{"metrics-addr", "VK_METRICS_ADDR", ":9091", "the address that serves /metrics, /healthz and /readyz", into(&s.MetricsAddress, listenAddress)},
		{"metrics-readers", "TORPOR_METRICS_READERS", "", "comma-separated addresses and networks that see the names of pods in the metrics; others, except loopback, see pseudonyms", into(&s.MetricsReaders, list(addressOrNetwork))},
		{"pprof-addr", "TORPOR_PPROF_ADDR", "", "the address that serves /debug/pprof/ without authentication, such as 127.0.0.1:6060; off if unset", into(&s.PprofAddress, listenAddress)},
		{"kubelet-port", "VK_KUBELET_PORT", "10250", "the port that serves logs, exec and statistics, on every address of the host", into(&s.Kubelet.Port, integer(1, 65535))},
		{"tls-cert", "VK_TLS_CERT", "", "the kubelet port's certificate file; if unset, " + DefaultCertificate + ", one from the cluster, or else a self-signed one", into(&s.Kubelet.Certificate, existing)},
		{"tls-key", "VK_TLS_KEY", "", "the private key file for --tls-cert; " + DefaultKey + " if unset", into(&s.Kubelet.Key, existing)},
		{"client-ca", "TORPOR_CLIENT_CA", "", "a PEM file of the CAs for the kubelet port's client certificates; the API server's client CAs if unset", into(&s.Kubelet.ClientCAs, onlyAuthorities)},
		{"kubelet-auth", "TORPOR_KUBELET_AUTH", AuthWebhook, "webhook to have the API server check each caller of the kubelet port, or none to allow anyone", into(&s.Kubelet.Auth, OneOf(AuthWebhook, AuthNone))},
		{"log-level", "VK_LOG_LEVEL", "info", "debug, info, warn or error", into(&s.LogLevel, logLevel)},
	}, s.registryTable(), []setting{
		{"bridge", "TORPOR_BRIDGE", "torpor0", "the bridge that the node creates for its guests", into(&s.Bridge, linkName)},
		{"subnet", "TORPOR_SUBNET", "", "the guests' IPv4 subnet, from /16 to /30; if unset, the Node's podCIDR or else " + fallbackSubnet, into(&s.Subnet, subnet)},
		{"nat", "TORPOR_NAT", "true", "masquerade the guests' traffic to other networks behind the host's address", into(&s.NAT, boolean)},
		{"nat-except", "TORPOR_NAT_EXCEPT", "", "comma-separated networks to which the guests' traffic is not masqueraded", into(&s.NATExcept, list(network4))},
		{"open-destinations", "TORPOR_OPEN_DESTINATIONS", "", "comma-separated addresses of the host, and link-local ones, that guests may reach and pods' images may come from, each as ADDRESS[/BITS][:PORT]", into(&s.OpenDestinations, list(destination.Parse))},
		{"routes", "TORPOR_ROUTES", "true", "add a route to the pods of each node on the host's link, unless something else routes them", into(&s.Routes, boolean)},
		{"mtu", "TORPOR_MTU", "", "the guests' MTU; that of the host's uplink if unset", into(&s.MTU, integer(576, 9000))},
		{"cluster-dns", "TORPOR_CLUSTER_DNS", "", "comma-separated addresses of the cluster's DNS servers, for pods with dnsPolicy ClusterFirst; the cluster's DNS Service if unset", into(&s.DNS.Cluster, list(address4))},
		{"cluster-domain", "TORPOR_CLUSTER_DOMAIN", "cluster.local", "the cluster's DNS domain", into(&s.DNS.Domain, domain)},
		{"guest-dns", "TORPOR_GUEST_DNS", "", "comma-separated DNS servers for pods that do not use the cluster's; the host's if unset", into(&s.GuestDNS, list(address4))},
		{"networks", "TORPOR_NETWORKS", "", "comma-separated name=bridge pairs for the networks that pods may ask for; a bridge other than --bridge needs its own DHCP server", into(&s.Networks, networks)},
		{"default-network", "TORPOR_DEFAULT_NETWORK", "", "the name in --networks for pods that ask for no network; the node's own bridge if unset", s.setDefaultNetwork},
		{"leases-path", "VK_LEASES_PATH", "/var/lib/cocoon/net/leases.json", "cocoon-net's DHCP lease file, which need not exist", into(&s.Leases.LeaseFile, absolute)},
		{"cocoon-net-control-socket", "VK_COCOON_NET_CONTROL_SOCKET", "/run/cocoon-net/control.sock", "cocoon-net's control socket, through which the node releases DHCP leases", into(&s.Leases.ControlSocket, absolute)},
		{"address-warning", "TORPOR_ADDRESS_WARNING", "45s", "how long a guest may take to confirm its IP address before its pod gets a warning", into(&s.AddressWarning, duration(time.Millisecond))},
		{"address-deadline", "TORPOR_ADDRESS_DEADLINE", "0", "how long a guest may take to confirm its IP address before its pod is marked failed until it does; 0 is no limit", into(&s.AddressDeadline, duration(0))},

		{"backend", "TORPOR_BACKEND", hypervisor.Auto, "the hypervisor for pods that name none: cloud-hypervisor, qemu, or auto for the first of those that works here",
			into(&s.Backends.Default, OneOf(hypervisor.Auto, cloudhypervisor.Name, qemu.Name))},
		{"qemu-stands-in", "TORPOR_QEMU_STANDS_IN", "false", "use QEMU for pods that ask for Cloud Hypervisor, if Cloud Hypervisor cannot run here", into(&s.Backends.StandIn, boolean)},
		{"cloud-hypervisor", "TORPOR_CLOUD_HYPERVISOR", "", "the path of cloud-hypervisor, or off; looked for on PATH if unset", into(&s.Backends.CloudHypervisor, plain)},
		{"qemu", "TORPOR_QEMU", "", "the path of qemu-system-x86_64, or off; looked for on PATH if unset", into(&s.Backends.QEMU, plain)},
		{"cloud-hypervisor-firmware", "TORPOR_CLOUD_HYPERVISOR_FIRMWARE", "", "Cloud Hypervisor's UEFI firmware, for disk images; the distribution's CLOUDHV.fd if unset", into(&s.cloudFirmware, existing)},
		{"qemu-firmware", "TORPOR_QEMU_FIRMWARE", "", "QEMU's UEFI firmware as a single file, for disk images; the distribution's OVMF.fd if unset", into(&s.qemuFirmware, existing)},
		{"accelerator", "TORPOR_ACCELERATOR", hypervisor.Auto, "kvm, tcg for emulation, or auto for KVM if a test guest runs under it",
			into(&s.Backends.Accelerator, OneOf(hypervisor.Auto, qemu.KVM, qemu.TCG))},
		{"cgroup", "TORPOR_CGROUP", "", "the cgroup v2 directory for hypervisors, or off; if unset, one below that of torpor-vms.service, or else " + FallbackCgroup + " if the host allows it", into(&s.Cgroup, plain)},
		{"cgroup-parent", "COCOON_CGROUP_PARENT", "", "the cgroup for hypervisors as a path below " + cgroupRoot + ", used if --cgroup is unset", into(&s.cgroupParent, relative)},
		{"clone-dirs", "TORPOR_CLONE_DIRS", "", "comma-separated directories below which a pod's clone-from-dir annotation may name a snapshot", into(&s.CloneDirs, list(absolute))},
		{"kubelet-dir", "TORPOR_KUBELET_DIR", "/var/lib/kubelet", "the directory in which the host's CSI drivers expect a kubelet; it need not exist", into(&s.KubeletDir, absolute)},
		{"orphan-policy", "VK_ORPHAN_POLICY", string(machine.AlertOrphans), "what to do at start-up with a VM that has no pod and is not hibernated: keep hibernates it, alert also warns, and destroy discards it",
			into(&s.Orphans, OneOf(string(machine.AlertOrphans), string(machine.KeepOrphans), string(machine.DestroyOrphans)))},
		{"eviction-toleration-seconds", "EVICTION_TOLERATION_SECONDS", "0", "how long a pod with the default tolerations stays on the node during an outage; 0 is no limit", into(&s.EvictionToleration, integer(0, math.MaxInt32))},
		{"keep-unclaimed", "TORPOR_KEEP_UNCLAIMED", "720h", "how long the node keeps a spare copy of a VM whose pod is gone; 0 is no limit", into(&s.KeepUnclaimed, duration(0))},
		{"review-every", "TORPOR_REVIEW_EVERY", "1m", "how often a hibernated or kept VM is checked against the registry and other nodes", into(&s.ReviewEvery, duration(100*time.Millisecond))},
		{"idle-cpu", "TORPOR_IDLE_CPU", "100m", "the most CPU that a VM may use and still count as idle, if its pod allows it to sleep", into(&s.IdleCPU, quantity("1m", "255"))},
		{"lease-namespace", "TORPOR_LEASE_NAMESPACE", defaultLeaseNamespace, "the namespace of the VMs' ownership Leases and of the snapshot keys, which must be the same on all nodes", into(&s.LeaseNamespace, Namespace)},
		{"guest-kernel", "TORPOR_GUEST_KERNEL", "", "the guests' kernel; the newest /boot/vmlinuz-* if unset", into(&s.Guest.Kernel, existing)},
		{"guest-modules", "TORPOR_GUEST_MODULES", "", "the directory of the guest kernel's modules; ../lib/modules/RELEASE relative to the kernel if unset", into(&s.Guest.Modules, existing)},
		{"guest-init", "TORPOR_GUEST_INIT", "", "the path of torpor-guest; if unset, the one beside torpor, or else one that the node builds", into(&s.Guest.Init, existing)},
		{"default-cpus", "TORPOR_DEFAULT_CPUS", "1", "the number of CPUs of a VM whose pod requests none", into(&s.Defaults.CPUs, integer(1, spec.MaxCPUs))},
		{"default-memory", "TORPOR_DEFAULT_MEMORY", "512Mi", "the memory of a VM whose pod requests none", into(&s.Defaults.MemoryBytes, size(spec.MinMemory, spec.MaxMemory))},
		{"default-disk", "TORPOR_DEFAULT_DISK", "10Gi", "the disk size of a VM whose pod requests none; only written data takes space", into(&s.Defaults.DiskBytes, size(spec.MinDisk, spec.MaxDisk))},
	})
}

// stateDirTable lists the settings that locate the state directory, which every command on a node takes.
func (s *Settings) stateDirTable() []setting {
	return []setting{
		{"env-file", "TORPOR_ENV_FILE", DefaultEnvFile, "a file of variables for the other settings, with one NAME=value on each line", loadEnvFile},
		{"cocoon-root-dir", "COCOON_ROOT_DIR", "", "vk-cocoon's root directory; if --state-dir is unset, its subdirectory torpor is the state directory", func(text string) error {
			return into(&s.StateDir, absolute)(filepath.Join(text, "torpor"))
		}},
		{"state-dir", "TORPOR_STATE_DIR", "", "the directory for the VMs' records, disks, memory, snapshots and DHCP leases; " + DefaultStateDir + " if unset", into(&s.StateDir, absolute)},
	}
}

// registryTable lists the settings for snapshots and their registry. The last one uses the others.
func (s *Settings) registryTable() []setting {
	return []setting{
		{"snapshot-budget", "TORPOR_SNAPSHOT_BUDGET", "", "how much space saved VMs may take in the state directory before spare copies are dropped; half the file system if unset", into(&s.budget, wholeBytes)},
		{"snapshot-key-file", "TORPOR_SNAPSHOT_KEY_FILE", "", "a file of keys that encrypt snapshots in the registry, one on each line, in place of the cluster's Secret", into(&s.KeyFile, keyFile)},
		{"registry-ca", "TORPOR_REGISTRY_CA", "", "a PEM file of CAs to trust for registries, in addition to the host's", into(&s.Registry.ExtraCAs, authorities)},
		{"insecure-registries", "TORPOR_INSECURE_REGISTRIES", "", "comma-separated registries that may use plain HTTP, each as host[:port]; one on loopback always may", into(&s.Registry.Insecure, list(registryHost))},
		{"snapshot-transfer-concurrency", "SNAPSHOT_TRANSFER_CONCURRENCY", "8", "the number of concurrent requests in one push or pull", into(&s.Registry.Requests, integer(1, 64))},
		{"lazy-pull", "TORPOR_LAZY_PULL", "true", "whether a guest resumes before all of its snapshot has been pulled", into(&s.LazyPull, boolean)},
		{"registry-layout", "TORPOR_REGISTRY_LAYOUT", string(snapshot.RepositoryPerVM), "per-vm gives each VM a repository below --oci-registry, and single keeps all VMs in that one repository",
			into(&s.Registry.Layout, registryLayout)},
		{"oci-registry", "OCI_REGISTRY", "", "the registry for snapshots, as host[:port][/path]; if unset, hibernated VMs stay only on this node", func(text string) (err error) {
			s.Remote, err = snapshot.OpenRemote(text, s.Registry)
			return err
		}},
	}
}

// DeclareAll adds a flag for every setting of a node. Call the returned function once the flags are parsed.
func (s *Settings) DeclareAll(flags *pflag.FlagSet) (apply func() error) {
	apply = declare(flags, s.table())
	for _, flag := range []string{"qemu-stands-in", "nat", "routes", "lazy-pull"} {
		flags.Lookup(flag).NoOptDefVal = "true"
	}
	return apply
}

// DeclareStateDir is like DeclareAll, for only the settings that locate the state directory.
func (s *Settings) DeclareStateDir(flags *pflag.FlagSet) (apply func() error) {
	return declare(flags, s.stateDirTable())
}

// DeclareProxy is like DeclareAll, for only the settings that kube-proxy shares with the node.
func (s *Settings) DeclareProxy(flags *pflag.FlagSet) (apply func() error) {
	return declare(flags, slices.Concat(s.stateDirTable(), s.only("node-name", "kubeconfig", "bridge")))
}

// DeclareCluster is like DeclareAll, for only the settings that an administrator's commands need. It reads no environment file.
func (s *Settings) DeclareCluster(flags *pflag.FlagSet) (apply func() error) {
	return declare(flags, s.only("kubeconfig", "lease-namespace"))
}

func (s *Settings) only(flags ...string) []setting {
	return slices.DeleteFunc(s.table(), func(one setting) bool { return !slices.Contains(flags, one.flag) })
}

// DeclareSnapshots is like DeclareAll, for only the settings that locate snapshots and their ownership Leases.
func (s *Settings) DeclareSnapshots(flags *pflag.FlagSet) (apply func() error) {
	return declare(flags, slices.Concat(s.stateDirTable(), s.registryTable(), s.only("kubeconfig", "lease-namespace")))
}

// declare adds a flag for each setting, and returns a function that applies them all.
func declare(flags *pflag.FlagSet, table []setting) func() error {
	for _, one := range table {
		flags.String(one.flag, one.byDefault, fmt.Sprintf("%s [%s]", one.help, one.variable))
	}
	flags.SortFlags = false
	return func() (problems error) {
		for _, one := range table {
			flag := flags.Lookup(one.flag)
			text := Variable(one.variable)
			if flag.Changed {
				text = strings.TrimSpace(flag.Value.String())
			}
			text = cmp.Or(text, one.byDefault)
			if text == "" {
				continue
			}
			if err := one.set(text); err != nil {
				problems = errors.Join(problems, fmt.Errorf("bad value %.200q for --%s (%s): %w", text, one.flag, one.variable, err))
			}
		}
		return problems
	}
}
