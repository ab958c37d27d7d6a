// Package config reads a node's settings from flags, variables and the environment file, and resolves those that
// are unset from the host.
//
// A flag overrides a variable, a variable the file, and the file the default. Every bad value is reported at
// once, with the names of its flag and its variable.
package config

import (
	"cmp"
	"crypto/x509"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/host/destination"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/node/statedir"
	"github.com/torpor/torpor/netwatch/snoop"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/snapshot/pager"
	"github.com/torpor/torpor/vm/vmproc"
)

// DefaultStateDir is the state directory of a node whose settings name none.
const DefaultStateDir = "/var/lib/torpor"

// defaultLeaseNamespace is the one that the manifests create.
const defaultLeaseNamespace = "torpor-vms"

const (
	cgroupRoot = "/sys/fs/cgroup"
	// DelegatedCgroup is the one that systemd leaves to the node, through torpor-vms.service.
	DelegatedCgroup = cgroupRoot + "/system.slice/torpor-vms.service"
	// FallbackCgroup is for a host without that unit.
	FallbackCgroup = string(cgroup.Fallback)
)

// The kubelet port uses vk-cocoon's certificate and key if they exist and no others are set.
const (
	DefaultCertificate = "/etc/cocoon/vk/tls/vk-kubelet.crt"
	DefaultKey         = "/etc/cocoon/vk/tls/vk-kubelet.key"
)

// These are the values of --kubelet-auth.
const (
	AuthWebhook = "webhook"
	AuthNone    = "none"
)

// Settings is the parsed configuration of a node. The tables in settings.go describe each field.
// A field that is zero after parsing is either detected from the host or turns its feature off.
type Settings struct {
	Node                            provider.Node
	cpu, memory, storage, hugepages *resource.Quantity
	pods                            int

	Kubeconfig, LeaseNamespace   string
	MetricsAddress, PprofAddress string
	MetricsReaders               []netip.Prefix
	LogLevel                     slog.Level
	Kubelet                      Kubelet
	credentials                  func() (credentials, error)

	StateDir, KubeletDir string
	// KeyFile is empty if the keys are the cluster's.
	KeyFile  string
	Registry snapshot.Options
	LazyPull bool
	Remote   *snapshot.Remote
	budget   *resource.Quantity

	Bridge                          string
	Subnet                          netip.Prefix
	NAT, Routes                     bool
	MTU                             int
	NATExcept                       []netip.Prefix
	OpenDestinations                []destination.Range
	GuestDNS                        []netip.Addr
	DNS                             provider.DNS
	AddressWarning, AddressDeadline time.Duration
	Networks                        map[string]string
	DefaultNetwork                  string
	Leases                          snoop.Config

	Backends                    hypervisor.Options
	Cgroup, cgroupParent        string
	qemuFirmware, cloudFirmware string
	Guest                       bootfiles.Sources
	Defaults                    spec.Size
	IdleCPU                     *resource.Quantity
	CloneDirs                   []string
	ReviewEvery, KeepUnclaimed  time.Duration
	EvictionToleration          int
	Orphans                     string
}

// Kubelet holds the settings of the kubelet port.
type Kubelet struct {
	Port                   int
	Certificate, Key, Auth string
	ClientCAs              *x509.CertPool
}

// HasFiles reports whether the port's certificate comes from the configured files or the default ones, and not from the cluster.
func (k Kubelet) HasFiles() bool {
	_, err := os.Stat(DefaultCertificate)
	return k.Certificate != "" || k.Key != "" || !errors.Is(err, os.ErrNotExist)
}

// New returns settings for one of the Declare methods to fill in.
func New() *Settings {
	s := &Settings{StateDir: DefaultStateDir}
	s.credentials, s.Registry.Keys = sync.OnceValues(s.loadCredentials), s.Keys
	return s
}

// VMDir returns the directory that has a subdirectory for each VM.
func (s *Settings) VMDir() string { return statedir.VMs(s.StateDir) }

// DeviceDir returns the directory that records which volumes of other storage the VMs have.
func (s *Settings) DeviceDir() string { return filepath.Join(s.StateDir, "devices") }

// CgroupPath returns the cgroup below which hypervisors run.
func (s *Settings) CgroupPath() string {
	if s.Cgroup == "" && s.cgroupParent != "" {
		return filepath.Join(cgroupRoot, s.cgroupParent)
	}
	if _, err := os.Stat(DelegatedCgroup); err == nil {
		return cmp.Or(s.Cgroup, DelegatedCgroup+"/vms")
	}
	return cmp.Or(s.Cgroup, FallbackCgroup)
}

// CheckLazyPull says why a guest on this node cannot resume before all of its snapshot has been pulled.
func (s *Settings) CheckLazyPull() error {
	if !s.LazyPull {
		return errors.New("--lazy-pull is off")
	}
	// The kernel would let a guest change only little of a shared mapping of the pager's file.
	return cmp.Or(vmproc.CheckPrivateRAM(), pager.Check())
}
