// Package node builds a running node from its settings.
//
// It only connects the other packages, and decides nothing about VMs. One node at a time runs in a state
// directory, and guests keep running when it stops.
package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/node/admin"
	"github.com/torpor/torpor/internal/node/config"
	"github.com/torpor/torpor/internal/node/keys"
	"github.com/torpor/torpor/internal/node/statedir"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
	"github.com/torpor/torpor/vm/vmproc/jail"
)

// errRestart ends one run of the node's services and starts the next, which adopts running guests and connects
// them to the network again.
var errRestart = errors.New("the node's network has changed")

// daemon is one run of the node's services.
type daemon struct {
	*config.Settings
	client kubernetes.Interface
	api    *api.Client
	owner  *statedir.Owner
	log    *slog.Logger
	// certificate is that of the kubelet port. It outlasts a run, as does its request to the cluster.
	certificate func() (certificateSource, error)
	// routing is nil if the node has no bridge of its own.
	routing *routing
	// tasks owns every goroutine of the run, and restart ends them all.
	tasks   *errgroup.Group
	restart context.CancelCauseFunc
}

// Run runs a node until ctx ends. Its guests keep running afterwards.
func Run(ctx context.Context, s *config.Settings) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: s.LogLevel}))
	klog.SetSlogLogger(log)
	LimitHeapGrowth()
	client, err := s.Client()
	if err != nil {
		return err
	}
	objects, err := s.API()
	if err != nil {
		return err
	}
	lock, err := statedir.Lock(s.StateDir)
	if err != nil {
		return fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	}
	defer lock.Close()
	// The ISO library writes a pod's secrets to TMPDIR, and the host's may be shared or read-only.
	scratch := filepath.Join(s.StateDir, "tmp")
	if err := errors.Join(os.RemoveAll(scratch), os.Mkdir(scratch, 0o700), os.Setenv("TMPDIR", scratch)); err != nil {
		log.Warn("cannot make a directory for temporary files", "error", err)
	}

	if err := s.TakeNameFromKubeconfig(); err != nil {
		return err
	}
	owner, err := statedir.ReadOwner(s.StateDir, s.Node.Name)
	if err != nil {
		return err
	}
	s.Node.Name = owner.Claimant()
	if own := s.Identity(); own == nil {
		log.Warn("the node has no identity of its own, so its credentials reach more than its pods; see `torpor doctor`")
	} else if err := own.Renew(ctx); err != nil {
		return err
	}
	// The address is known by the time of the first call.
	certificate := sync.OnceValues(func() (certificateSource, error) { return servingCertificate(ctx, s, log) })
	config.ReportRetired(log)
	if unknown := config.UnknownVariables(); len(unknown) > 0 {
		log.Warn("some variables look like settings, and are ignored; check their spelling against `torpor node --help`", "variables", strings.Join(unknown, ","))
	}

	for ctx.Err() == nil {
		runCtx, restart := context.WithCancelCause(ctx)
		tasks, taskCtx := errgroup.WithContext(runCtx)
		d := &daemon{Settings: s, client: client, api: objects, owner: owner, certificate: certificate, log: log, tasks: tasks, restart: restart}
		tasks.Go(func() error { return d.serve(taskCtx) })
		err := tasks.Wait()
		restart(nil)
		if ctx.Err() == nil && !errors.Is(context.Cause(runCtx), errRestart) {
			return err
		}
	}
	log.Info("stopped; guests keep running")
	return nil
}

// serve starts the node's services and runs until ctx ends. Health checks and DHCP start first, because probes
// and running guests need them. Detecting hypervisors can take long, so it comes last.
func (d *daemon) serve(ctx context.Context) error {
	gatherer := prometheus.NewRegistry()
	gatherer.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	health, err := d.startWeb(ctx, gatherer)
	if err != nil {
		return err
	}
	heartbeat, err := d.Client()
	if err != nil {
		return err
	}
	editor, err := d.Editor()
	if err != nil {
		return err
	}
	if d.Remote != nil && d.KeyFile == "" {
		d.tasks.Go(func() error {
			d.SharedKeys().Follow(ctx, d.log)
			return nil
		})
	}
	subnet, err := d.GuestSubnet()
	if err != nil {
		return err
	}
	if err := d.describeHost(subnet); err != nil {
		return err
	}
	port, err := d.kubeletPort(ctx)
	if err != nil {
		return err
	}
	defer port.Listener.Close()

	vms, err := d.machineConfig(ctx, subnet)
	if err != nil {
		return err
	}
	d.DNS.Default = d.GuestResolver()
	d.Leases.Released = func(err error) { vms.Metrics.Attempted(metrics.LeaseRelease, err == nil) }
	networks, err := d.openNetworks(ctx, subnet)
	if err != nil {
		return err
	}
	defer networks.Close()
	vms.Network, vms.Taps = networks, networks

	backends, err := hypervisor.Detect(ctx, d.Backends, hypervisor.Host{Files: vms.Boot, Dir: filepath.Join(d.StateDir, "probe"), Log: d.log})
	if err != nil {
		return err
	}
	vms.Driver = backends.Driver
	vms.Metrics = metrics.New(gatherer, backends.Driver(backends.Default).Platform().Hypervisor, lifecycle.Reasons())
	machines, err := machine.Open(vms)
	if err != nil {
		return err
	}
	if err := networks.ShieldHost(machines.Guests()); err != nil {
		return err
	}
	d.maintainNetworks(ctx, networks)
	d.tasks.Go(func() error {
		// The node is still useful without its socket, which it cannot create on a full disk.
		if err := admin.Serve(ctx, d.StateDir, machines, health.problem); err != nil {
			d.log.Error("torpor vm and torpor snapshot publish do not work until the node restarts", "error", err)
		}
		return nil
	})

	d.logStart(backends, subnet)
	pods := provider.New(provider.Config{
		Client:             d.client,
		Heartbeat:          heartbeat,
		Editor:             editor,
		API:                d.api,
		Cluster:            vms.Cluster,
		Node:               d.Node,
		Machines:           machines,
		Backends:           backends,
		Defaults:           d.Defaults,
		DNS:                d.DNS,
		Networks:           slices.Sorted(maps.Keys(d.Networks)),
		Kubelet:            port,
		AdmitCluster:       d.owner.Claim,
		EvictionToleration: d.EvictionToleration,
		PodCIDR:            d.followPodCIDR(subnet),
		SetHostPorts:       d.setHostPorts,
		Network:            d.clusterNetwork(networks, subnet),
		NoRegistry:         d.Remote == nil,
		KubeletDir:         d.KubeletDir,
		Log:                d.log,
	})
	networks.Govern(pods.Admission(), machines.Guests())
	health.ready.Store(new(pods.Ready))
	return pods.Run(ctx)
}

// describeHost fills in what the Node reports about this host and the settings leave open.
func (d *daemon) describeHost(guests netip.Prefix) (err error) {
	d.Node.Host = d.owner.Host
	d.Node.Room = func() (hoststat.Room, error) { return hoststat.ReadRoom(d.StateDir) }
	d.Node.Capacity, d.Node.HugePageBytes, err = d.Capacity()
	if err == nil && !d.Node.Address.IsValid() {
		d.Node.Address, err = config.HostAddress(guests)
	}
	return err
}

// logStart announces the node, and warns of what limits it.
func (d *daemon) logStart(backends hypervisor.Set, subnet netip.Prefix) {
	platform := backends.Driver(backends.Default).Platform()
	if problem := backends.Problem(cloudhypervisor.Name); problem != nil {
		d.log.Warn(problem.Error(), "qemu-stands-in", backends.StandIn)
	}
	if platform.Accelerator != qemu.KVM {
		d.log.Warn("guests are emulated, which is slow", "reason", backends.Reason)
	}
	if err := jail.CheckUsers(qemu.Devices(platform.Accelerator)...); err != nil {
		d.log.Warn("hypervisors run as the daemon's user; see `torpor doctor`", "reason", err)
	}
	if d.Remote == nil {
		d.log.Info("no registry is set, so hibernation is local")
	} else if _, err := keys.ReadFile(d.KeyFile); errors.Is(err, keys.ErrExposed) {
		d.log.Error("no snapshot is pushed or pulled", "reason", err)
	}
	d.log.Info("starting", "node", d.Node.Name, "hypervisor", platform.Hypervisor+" "+platform.Version, "accelerator", platform.Accelerator, "subnet", subnet.String())
}
