package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/host/process"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/registry"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
)

const (
	cgroupRoot    = "/sys/fs/cgroup"
	defaultCgroup = cgroupRoot + "/torpor"
)

func runNode(ctx context.Context, s *settings) error {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: s.logLevel}))
	klog.SetSlogLogger(log)
	client, err := s.client()
	if err != nil {
		return err
	}
	err = os.MkdirAll(s.stateDir, 0o700)
	var lock *os.File
	if err == nil {
		lock, err = process.Lock(s.stateDir)
	}
	if errors.Is(err, process.ErrRunning) {
		err = fmt.Errorf("another node uses %s", s.stateDir)
	}
	if err != nil {
		return fmt.Errorf("--state-dir (TORPOR_STATE_DIR): %w", err)
	}
	defer lock.Close()
	// A library stages a seed there, with the pod's secrets, and the host's may be shared or read-only.
	scratch := filepath.Join(s.stateDir, "tmp")
	if err := errors.Join(os.RemoveAll(scratch), os.Mkdir(scratch, 0o700), os.Setenv("TMPDIR", scratch)); err != nil {
		log.Warn("cannot make a directory for temporary files", "error", err)
	}

	home, err := s.openHome()
	if err != nil {
		return err
	}
	s.node.Host, s.admitCluster = home.Host, home.admitCluster
	reportRetired(log)
	if unknown := unknownVariables(); len(unknown) > 0 {
		log.Warn("some variables look like settings, and are none", "variables", strings.Join(unknown, ","))
	}

	for ctx.Err() == nil {
		round, restart := context.WithCancelCause(ctx)
		tasks, taskCtx := errgroup.WithContext(round)
		tasks.Go(func() error { return s.serve(taskCtx, tasks, restart, client, log) })
		err := tasks.Wait()
		if restart(nil); ctx.Err() == nil && !errors.Is(context.Cause(round), errStartOver) {
			return err
		}
	}
	log.Info("stopped; guests keep running")
	return nil
}

// serve starts what guests and probes need first, and what may take long last.
func (s *settings) serve(ctx context.Context, tasks *errgroup.Group, restart context.CancelCauseFunc, client kubernetes.Interface, log *slog.Logger) error {
	gathered := prometheus.NewRegistry()
	gathered.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	web, err := listen(ctx, s.metricsAddress, gathered)
	if err != nil {
		return fmt.Errorf("--metrics-addr (VK_METRICS_ADDR): %w", err)
	}
	tasks.Go(func() error { return web.run(ctx) })
	if s.pprofAddress != "" {
		profiles, err := listenForProfiles(ctx, s.pprofAddress)
		if err != nil {
			return fmt.Errorf("--pprof-addr (TORPOR_PPROF_ADDR): %w", err)
		}
		tasks.Go(func() error { return profiles.run(ctx) })
	}
	heartbeat, err := s.client()
	if err != nil {
		return err
	}

	config := machine.Config{
		Dir: s.machines(), Remote: s.remote, Firmware: s.firmware(), Log: log,
		AddressWarning: s.addressWarning, AddressDeadline: s.addressDeadline, CloneDirs: s.cloneDirs, Orphans: machine.OrphanPolicy(s.orphans),
		Node: s.node.Name, Cluster: provider.NewCluster(client, s.leaseNamespace), Hypervisors: machine.HostHypervisors, ReviewEvery: s.reviewEvery, KeepUnclaimed: s.keepUnclaimed,
		FreeMemory: hoststat.FreeMemory, Reserve: sparse.Reserve,
		PullSecret: func(namespace, name string) authn.Keychain { return provider.PullSecret(client, namespace, name) },
	}
	if config.Budget, err = s.budgetBytes(); err != nil {
		return err
	}
	if s.node.Capacity, s.node.HugePageBytes, err = s.capacity(); err != nil {
		return err
	}
	s.node.Room = func() (hoststat.Room, error) { return hoststat.ReadRoom(s.stateDir) }
	subnet, err := s.guestSubnet()
	if err != nil {
		return err
	}
	if !s.node.Address.IsValid() {
		if s.node.Address, err = hostAddress(subnet); err != nil {
			return err
		}
	}
	port, err := s.kubeletPort(ctx, log)
	if err != nil {
		return err
	}
	defer port.Listener.Close()
	if config.Boot, err = s.bootFiles(ctx, s.stateDir, log); err != nil {
		return err
	}
	if config.Images, err = image.Open(filepath.Join(s.stateDir, "images"), registry.New(registry.Options{Insecure: s.registry.Insecure, RootCAs: s.registry.RootCAs})); err != nil {
		return err
	}
	s.dns.Default = s.guestResolver(hostResolvers)
	s.leases.Released = func(err error) { config.Metrics.Attempted(metrics.LeaseRelease, err == nil) }
	network, err := s.network(ctx, tasks, subnet, log)
	if err != nil {
		return err
	}
	defer network.Close()
	config.Network, config.Ports, config.IdleMilliCPU = network, network, s.idleCPU.MilliValue()
	if config.Shelf, err = templates.Open(filepath.Join(s.stateDir, "templates")); err != nil {
		return err
	}
	if config.Cgroups, err = s.cgroups(log); err != nil {
		return err
	}
	backends, err := hypervisor.Detect(ctx, s.backends, hypervisor.Host{Files: config.Boot, Dir: filepath.Join(s.stateDir, "probe"), Log: log})
	if err != nil {
		return err
	}
	config.Driver = backends.Driver

	platform := backends.Driver(backends.Default).Platform()
	config.Metrics = metrics.New(gathered, platform.Hypervisor, lifecycle.Reasons())
	machines, err := machine.Open(config)
	if err != nil {
		return err
	}
	if network.Bridge != nil {
		tasks.Go(func() error { s.guardBridge(ctx, network.Bridge, restart, log); return nil })
	}
	if network.Learned != nil {
		tasks.Go(func() error { network.Learned.Run(ctx); return nil })
	}
	tasks.Go(func() error { return s.serveControl(ctx, machines, web.problem, log) })
	if problem := backends.Problem(cloudhypervisor.Name); problem != nil {
		log.Warn(problem.Error(), "qemu-stands-in", backends.StandIn)
	}
	if platform.Accelerator != qemu.KVM {
		log.Warn("guests are emulated, which is slow", "reason", backends.Reason)
	}
	if s.remote == nil {
		log.Info("no registry is set, so hibernation is local")
	} else if s.registry.KeyFile == "" {
		log.Warn("snapshots are not encrypted, so whoever can read the registry can read guests' memory; see --snapshot-key-file")
	}
	if len(s.dns.Cluster) == 0 {
		log.Info("no --cluster-dns is set, so pods cannot look up Services")
	}
	log.Info("starting", "node", s.node.Name, "hypervisor", platform.Hypervisor+" "+platform.Version, "accelerator", platform.Accelerator, "subnet", subnet.String())
	node := provider.New(provider.Config{
		Client: client, Heartbeat: heartbeat, Node: s.node, Machines: machines, Backends: backends, Defaults: s.defaults, Log: log,
		AdmitCluster: s.admitCluster, EvictionToleration: s.evictionToleration,
		Networks: slices.Sorted(maps.Keys(s.networks)), DNS: s.dns, Kubelet: port, PodCIDR: s.followPodCIDR(subnet, restart, log),
	})
	web.ready.Store(new(node.Ready))
	return node.Run(ctx)
}

func (s *settings) machines() string { return filepath.Join(s.stateDir, "vms") }

func (s *settings) cgroupPath() string {
	if s.cgroup == "" && s.cgroupParent != "" {
		return filepath.Join(cgroupRoot, s.cgroupParent)
	}
	return cmp.Or(s.cgroup, defaultCgroup)
}

// cgroups insists only on a cgroup that was asked for.
func (s *settings) cgroups(log *slog.Logger) (cgroup.Tree, error) {
	if s.cgroup == hypervisor.Off {
		return "", nil
	}
	tree, err := cgroup.Open(s.cgroupPath())
	if err != nil && s.cgroup != "" {
		return "", fmt.Errorf("--cgroup (TORPOR_CGROUP): %w", err)
	} else if err != nil {
		log.Warn("hypervisors get no cgroups, so CPU and memory limits are not enforced", "reason", err)
	}
	return tree, nil
}
