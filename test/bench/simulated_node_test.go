package bench

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/torpor/torpor/internal/guest/bootfiles"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/fork/templates"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/internal/node"
	"github.com/torpor/torpor/metrics"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/netwatch/dhcp"
	"github.com/torpor/torpor/provider"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/test/rig"
	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/vmtest"
)

const (
	// simulatedVariable makes the test program run as a node. It names the state directory, whose base name is the node's name.
	simulatedVariable = "TORPOR_TEST_SIMULATED_NODE"
	// tapsVariable gives the guests real taps, on a bridge with real rules.
	tapsVariable     = "TORPOR_TEST_SIMULATED_TAPS"
	simulatedAddress = "127.0.0.1:9092"
)

// simulated is a node with the real provider, manager, lease pool and address watcher, and with fake guests. The guests live
// in its process, and survive its simulated restarts. It has taps only if asked, because a bridge takes only 1,023.
type simulated struct {
	*dhcp.Pool
	dir    string
	guests *vmtest.Fake
	// While mute is true, guests do not answer ARP. answered is the Unix time in nanoseconds of the first answer afterwards.
	mute     atomic.Bool
	answered atomic.Int64

	taps     *network.Networks
	machines *machine.Manager
	gathered *prometheus.Registry
	stop     func()
}

func runSimulatedNode(dir string) error {
	node.LimitHeapGrowth()
	s := &simulated{dir: dir, guests: vmtest.NewFake()}
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "kernel"), []byte("kernel"), 0o600), s.start()); err != nil {
		return err
	}
	routes := http.NewServeMux()
	routes.HandleFunc("/debug/pprof/", pprof.Index)
	routes.HandleFunc("/debug/pprof/profile", pprof.Profile)
	routes.HandleFunc("/metrics", func(out http.ResponseWriter, request *http.Request) {
		promhttp.HandlerFor(s.gathered, promhttp.HandlerOpts{}).ServeHTTP(out, request)
	})
	routes.HandleFunc("/mute/{on}", func(_ http.ResponseWriter, request *http.Request) {
		s.answered.Store(0)
		s.mute.Store(request.PathValue("on") == "true")
	})
	routes.HandleFunc("/answered", func(out http.ResponseWriter, _ *http.Request) { fmt.Fprint(out, s.answered.Load()) })
	routes.HandleFunc("/restart", func(out http.ResponseWriter, _ *http.Request) {
		took, err := s.restart()
		fmt.Fprintln(out, took.Seconds(), err)
	})
	return http.ListenAndServe(simulatedAddress, routes)
}

// restart returns how long a new daemon takes until every VM is ready.
func (s *simulated) restart() (time.Duration, error) {
	all := s.machines.Accounts()
	s.stop()
	began := time.Now()
	if err := s.start(); err != nil {
		return 0, err
	}
	for ticks := time.Tick(2 * time.Millisecond); len(all) > 0; {
		if status, _ := s.machines.Status(all[0].UID); status.State == lifecycle.Ready && !status.Withheld {
			all = all[1:]
		} else {
			<-ticks
		}
	}
	return time.Since(began), nil
}

func (s *simulated) start() (err error) {
	name := filepath.Base(s.dir)
	kernel := filepath.Join(s.dir, "kernel")
	log := slog.New(slog.NewTextHandler(os.Stderr, nil))
	cluster, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	provider.Tune(cluster)
	client := kubernetes.NewForConfigOrDie(cluster)
	objects, err := api.NewClient(cluster)
	if err != nil {
		return err
	}
	s.gathered = prometheus.NewRegistry()
	config := machine.Config{
		Dir: filepath.Join(s.dir, "vms"), Driver: func(string) vm.Driver { return s.guests }, Boot: bootfiles.Files{Kernel: kernel, Initramfs: kernel},
		Network: s, Images: s, Node: name, Cluster: provider.NewCluster(client, provider.Editor{}, "torpor-vms"), ReviewEvery: time.Minute, AddressWarning: 45 * time.Second,
		Reserve: func(path string, _ int64) error { return os.WriteFile(path, nil, 0o600) }, Budget: 1 << 40,
		Metrics: metrics.New(s.gathered, "fake", lifecycle.Reasons()), Log: log, Checkpoints: provider.NewCatalog(objects),
	}
	var shelfErr, remoteErr error
	s.Pool, err = dhcp.OpenPool(filepath.Join(s.dir, "leases.json"), netip.MustParsePrefix("10.208.0.0/20"))
	config.Templates, shelfErr = templates.Open(filepath.Join(s.dir, "templates"))
	config.Remote, remoteErr = snapshot.OpenRemote(os.Getenv("OCI_REGISTRY"), snapshot.Options{Insecure: []string{rig.Registry}})
	err = errors.Join(err, shelfErr, remoteErr)
	if err == nil {
		s.machines, err = machine.Open(config)
	}
	if err != nil {
		return err
	}
	s.taps = &network.Networks{Pool: s.Pool}
	if os.Getenv(tapsVariable) != "" {
		if s.taps.Bridge, err = bridge.Open("simulated", s.Gateway()); err != nil {
			return err
		}
	}
	plenty := resource.MustParse("100T")
	served := provider.New(provider.Config{
		Client: client, Heartbeat: kubernetes.NewForConfigOrDie(cluster), API: objects, Cluster: config.Cluster,
		Machines: s.machines, Log: log, AdmitCluster: func(string) error { return nil },
		Node: provider.Node{Name: name, Address: netip.MustParseAddr(rig.Hub), Capacity: corev1.ResourceList{"memory": plenty, "pods": plenty}},
		Network: provider.Network{
			Subnet: s.Gateway().Masked(), Kernel: s.taps, Route: func([]provider.Peer) error { return nil },
			Proxies: func(context.Context, netip.AddrPort) bool { return true },
		},
		SetHostPorts: func([]bridge.HostPort) error { return nil },
		Backends:     hypervisor.Set{Default: "fake", Drivers: map[string]vm.Driver{"fake": s.guests}},
		Defaults:     spec.Size{CPUs: 1, MemoryBytes: spec.MinMemory, DiskBytes: spec.MinDisk}, DNS: provider.DNS{Domain: "cluster.local"},
	})
	s.taps.Govern(served.Admission(), s.machines.Guests())
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { log.Info("stopped", "error", served.Run(ctx)) })
	s.stop = func() {
		cancel()
		running.Wait()
	}
	return nil
}

func (s *simulated) Make(_ context.Context, r image.Request) (image.Config, error) {
	return image.Config{Cmd: []string{"serve"}}, os.WriteFile(r.Disk, []byte(r.Reference), 0o600)
}

func (s *simulated) MakeEmpty(context.Context, string, int64) error { return errors.ErrUnsupported }

func (s *simulated) Export(context.Context, image.Request, func(image.Archive) error) error {
	return errors.ErrUnsupported
}

func (s *simulated) Reserve(card network.NIC, prefer netip.Addr) (netip.Addr, error) {
	return s.Pool.Reserve(card.Owner, card.MAC, prefer)
}

func (s *simulated) Release(id string) error {
	return s.Retain(func(owner string) bool { return owner != id })
}

func (s *simulated) ExternalDHCP(network.NIC) bool { return false }

func (s *simulated) MTU(network.NIC) int { return 0 }

func (s *simulated) Advise(network.NIC, dhcp.Advice) error { return nil }

func (s *simulated) Plug(card network.NIC, address netip.Addr) (string, error) {
	if s.taps.Bridge == nil {
		return card.Owner, nil
	}
	return s.taps.Plug(card, address)
}

func (s *simulated) Unplug(id string) error {
	if s.taps.Bridge == nil {
		return nil
	}
	return s.taps.Unplug(id)
}

func (s *simulated) Check(network.NIC) network.TapCondition { return network.TapCondition{} }

func (s *simulated) Traffic(string) (received, sent uint64, err error) { return 0, 0, nil }

func (s *simulated) Watch(ctx context.Context, card network.NIC, report func(netwatch.Evidence)) {
	netwatch.Watch(ctx, card.MAC, s.Pool, &simulatedPort{simulated: s, mac: card.MAC, answers: make(chan netip.Addr, 1)}, report)
}

type simulatedPort struct {
	*simulated
	mac     net.HardwareAddr
	answers chan netip.Addr
	ignored bool
}

func (p *simulatedPort) Answers() <-chan netip.Addr { return p.answers }

func (p *simulatedPort) Ask(address netip.Addr) error {
	if p.mute.Load() {
		p.ignored = true
	} else if len(p.answers) == 0 {
		p.answers <- address
		if p.ignored {
			p.answered.CompareAndSwap(0, time.Now().UnixNano())
		}
	}
	return nil
}
