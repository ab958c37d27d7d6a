// Package provider connects a node's VMs to Kubernetes. It passes each pod's intent to the VM's worker, and
// publishes the worker's status on the pod. The translations in both directions are in the packages below it.
//
// Pods are identified by UID. The node changes only the fields that it owns, and only when they differ. It
// removes a terminating pod only after the pod's VM has been saved or discarded.
package provider

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	vklog "github.com/virtual-kubelet/virtual-kubelet/log"
	vkslog "github.com/virtual-kubelet/virtual-kubelet/log/slog"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/netwatch/bridge"
	"github.com/torpor/torpor/provider/api"
	"github.com/torpor/torpor/provider/internal/checkpoints"
	"github.com/torpor/torpor/provider/internal/kubelet"
	"github.com/torpor/torpor/provider/internal/nodestatus"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/internal/podspec"
	"github.com/torpor/torpor/provider/internal/savedvms"
	"github.com/torpor/torpor/provider/internal/storage"
)

// Tune sets a client configuration's rate limit and user agent. The limit lets every pod of a full node change at
// once.
func Tune(config *rest.Config) {
	config.QPS = 200
	config.Burst = 2000
	config.UserAgent = "torpor"
}

// Config is what a Provider needs.
type Config struct {
	Client kubernetes.Interface
	// Heartbeat is an optional second client for the Node, so that renewing its Lease never waits behind pod
	// updates.
	Heartbeat kubernetes.Interface
	// Editor is an optional client for the edits that NodeRestriction forbids Client: of pods' tolerations, of the Node's
	// role label, and of PersistentVolumes.
	Editor kubernetes.Interface
	// API is the client for Torpor's own objects, and Cluster the one that Machines has.
	API      *api.Client
	Cluster  ownership.Cluster
	Node     Node
	Machines *machine.Manager
	Backends hypervisor.Set
	// Defaults is the size of a VM whose pod names no resources.
	Defaults spec.Size
	DNS      DNS
	// Networks are the names of the networks that pods may ask for.
	Networks []string
	// Kubelet is the port for the kubelet API, which is not served if the port has no listener.
	Kubelet KubeletPort
	// AdmitCluster is optional. It is called with the cluster's UID before the node changes anything there, and
	// its error ends Run.
	AdmitCluster func(uid string) error
	// EvictionToleration replaces the cluster's default toleration of an unreachable node on pods. It is in
	// seconds, and zero means for ever.
	EvictionToleration int
	// PodCIDR is optional. It is called every few seconds with the Node's IPv4 podCIDR, if there is one.
	PodCIDR func(netip.Prefix)
	// SetHostPorts replaces the ports that the host forwards to this node's guests.
	SetHostPorts func([]bridge.HostPort) error
	Network      Network
	// NoRegistry is true if no state can leave the node.
	NoRegistry bool
	// KubeletDir is the directory in which the host's CSI drivers expect a kubelet.
	KubeletDir string
	Log        *slog.Logger
}

type (
	// Node describes the host to the cluster.
	Node = nodestatus.Node
	// DNS is the node's configuration of name resolution for pods.
	DNS = podconfig.DNS
	// Resolver is the content of a resolv.conf.
	Resolver = podconfig.Resolver
	// KubeletPort says where the kubelet API is served, and how its callers are checked.
	KubeletPort = kubelet.Port
)

// ParseResolver reads the text of a resolv.conf.
func ParseResolver(text string) Resolver { return podconfig.ParseResolver(text) }

// Provider runs one virtual node.
type Provider struct {
	client, heartbeat, editor kubernetes.Interface
	node                      Node
	machines                  *machine.Manager
	log                       *slog.Logger
	translator                podspec.Translator
	factory                   informers.SharedInformerFactory
	pods                      coreinformers.PodInformer
	// statusQueue holds the pods whose status may need to be written.
	statusQueue  workqueue.TypedRateLimitingInterface[cache.ObjectName]
	observer     observer
	podConfigs   *podconfig.Source
	kubelet      KubeletPort
	podCIDR      func(netip.Prefix)
	admitCluster func(uid string) error
	toleration   int64
	setHostPorts func([]bridge.HostPort) error
	// hostPortsChanged is notified when a pod with a host port has changed.
	hostPortsChanged wait.Signal

	reporter    *nodestatus.Reporter
	network     clusterNetwork
	storage     *storage.Storage
	checkpoints *checkpoints.Controller
	savedVMs    *savedvms.Mirror
	noRegistry  bool
	// followsClaims is true once a change of a claim is to be passed on to its pods.
	followsClaims atomic.Bool
	proxies       func(context.Context, netip.AddrPort) bool
	// clusterDNS is nil until the node has found the cluster's DNS by itself.
	clusterDNS atomic.Pointer[[]netip.Addr]

	// syncMu keeps an older version of a pod from reaching the manager after a newer one.
	syncMu sync.Mutex
	// written maps a pod's name to the pod as this node last wrote it, until the cache has caught up.
	written sync.Map
	// ended maps the UID of a terminating pod to the last status of its VM.
	ended             sync.Map
	outage            outage
	synced            atomic.Bool
	tolerationWarning rate.Sometimes
	contactErr        atomic.Pointer[error]
}

// New returns a provider. It makes no request until it is run.
func New(c Config) *Provider {
	factory := informers.NewSharedInformerFactory(c.Client, 0)
	factory.InformerFor(&corev1.Pod{}, podInformer(c.Node.Name))
	p := &Provider{
		client:    c.Client,
		heartbeat: cmp.Or(c.Heartbeat, c.Client),
		editor:    cmp.Or(c.Editor, c.Client),
		node:      c.Node,
		machines:  c.Machines,
		log:       c.Log,
		translator: podspec.Translator{
			Defaults: c.Defaults, Backends: c.Backends, DNS: c.DNS, Networks: c.Networks, CPUClass: c.Node.CPUClass, KubeletPort: c.Kubelet.Number(),
			Capacity: c.Node.Capacity, Allocatable: c.Node.Allocatable(),
		},
		setHostPorts:      c.SetHostPorts,
		hostPortsChanged:  wait.NewSignal(),
		kubelet:           c.Kubelet,
		podCIDR:           c.PodCIDR,
		admitCluster:      c.AdmitCluster,
		toleration:        int64(c.EvictionToleration),
		factory:           factory,
		tolerationWarning: rate.Sometimes{Interval: time.Minute},
		pods:              factory.Core().V1().Pods(),
	}
	p.translator.DNS.Found, p.proxies = p.foundDNS, c.Network.Proxies
	p.network, p.storage = p.newClusterNetwork(c.Network), p.newStorage(c)
	p.checkpoints, p.savedVMs, p.noRegistry = p.newCheckpoints(c), p.newSavedVMs(c), c.NoRegistry
	p.reporter = nodestatus.New(nodestatus.Config{
		Client: p.heartbeat, Editor: p.editor, Node: p.node, Backends: c.Backends, KubeletPort: c.Kubelet.Number(), Subnet: c.Network.Subnet, SubnetProblem: p.network.peers.Conflict,
		VolumesInUse: p.volumesInUse, Log: p.log,
	})
	p.contactErr.Store(new(errors.New("the node has not registered yet")))
	return p
}

// Ready returns nil if the node can take pods, and otherwise the reason why it cannot.
func (p *Provider) Ready() error {
	if err := *p.contactErr.Load(); err != nil {
		return err
	}
	if !p.synced.Load() {
		return errors.New("the node has not listed its pods yet")
	}
	return nil
}

// Run runs the node until ctx ends, and may be called once. It outlasts any outage of the API server, also at
// start-up.
func (p *Provider) Run(ctx context.Context) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx = vklog.WithLogger(ctx, vkslog.FromSlog(slog.New(libraryLog{p.log.Handler()})))
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	retries := workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](50*time.Millisecond, 3*time.Second)
	p.statusQueue = workqueue.NewTypedRateLimitingQueue(retries)
	defer p.statusQueue.ShutDown()
	// With the default rate limit, a pod that hibernates a few times would get only one event in five minutes.
	events := record.NewBroadcaster(record.WithCorrelatorOptions(record.CorrelatorOptions{BurstSize: 200, QPS: 0.2}))
	events.StartRecordingToSink(&coreclient.EventSinkImpl{Interface: p.client.CoreV1().Events("")})
	p.observer = observer{p, p.statusQueue, events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "torpor", Host: p.node.Name})}

	p.podConfigs = podconfig.New(ctx, podconfig.Config{
		Client:       p.client,
		Host:         p.node.Address,
		DNS:          p.translator.DNS,
		Pod:          p.current,
		MountOptions: p.storage.MountOptions,
		Size: func(pod *corev1.Pod) spec.Size {
			size, _ := p.translator.Size(pod) // A pod whose size is invalid gets no VM.
			return size
		},
	})

	tasks.Go(func() {
		defer events.Shutdown()
		defer p.podConfigs.Wait()
		p.machines.Run(ctx, p.observer, p.podConfigs)
	})
	if p.kubelet.Listener != nil {
		server := &kubelet.Server{Port: p.kubelet, Node: p.node.Name, Client: p.client, Pods: p.pods.Lister(), Machines: p.machines, Log: p.log}
		tasks.Go(func() {
			if err := server.Run(ctx); err != nil {
				p.log.Error("kubectl logs and exec do not work until the node restarts", "error", err)
			}
		})
	}
	err := p.checkIdentity(ctx)
	if errors.Is(err, context.Canceled) {
		return nil
	}
	if err != nil {
		return err
	}
	tasks.Go(func() { p.reporter.Run(ctx) })
	tasks.Go(func() { p.checkContact(ctx) })
	for range publishers {
		tasks.Go(func() { p.runPublisher(ctx) })
	}

	informer := p.pods.Informer()
	tasks.Go(func() { informer.RunWithContext(ctx) })
	tasks.Go(func() { p.network.run(ctx, informer.HasSynced) })
	tasks.Go(func() { p.storage.Run(ctx) })
	// Pods wait for the first search, so that a restart of the daemon does not change their name servers.
	searchesDNS := len(p.translator.DNS.Cluster) == 0
	if searchesDNS {
		p.updateClusterDNS(ctx)
	}
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return nil
	}
	p.awaitClaims(ctx)
	if err := p.watchPods(); err != nil {
		return fmt.Errorf("follow pods: %w", err)
	}
	p.synced.Store(true)
	tasks.Go(func() { p.resync(ctx) })
	tasks.Go(func() { p.checkpoints.Run(ctx) })
	tasks.Go(func() { p.savedVMs.Run(ctx) })
	tasks.Go(func() { p.keepHostPorts(ctx) })
	if searchesDNS {
		tasks.Go(func() { p.followClusterDNS(ctx) })
	}
	err = p.runPodController(ctx)
	if ctx.Err() == nil {
		return fmt.Errorf("run the pod controller: %w", err)
	}
	return nil
}
