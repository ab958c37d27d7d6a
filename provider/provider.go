// Package provider is the Kubernetes edge of a node: it turns pods into intent,
// and what is known of machines into pod status.
//
// Pods are told apart by UID. The node changes only the fields that it owns,
// only when they differ, and removes a pod only when its VM has been dealt with.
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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/torpor/torpor/internal/hypervisor"
	"github.com/torpor/torpor/internal/machine"
	"github.com/torpor/torpor/provider/internal/kubelet"
	"github.com/torpor/torpor/provider/internal/nodestatus"
	"github.com/torpor/torpor/provider/internal/podconfig"
	"github.com/torpor/torpor/provider/internal/podspec"
)

// Tune readies a client's configuration for a node. Its limit lets every pod of a full one change at once.
func Tune(config *rest.Config) {
	config.QPS, config.Burst, config.UserAgent = 200, 2000, "torpor"
}

// Config is what a provider works with.
type Config struct {
	Client kubernetes.Interface
	// Heartbeat, unless nil, serves the Node, so that its Lease never queues behind pods.
	Heartbeat kubernetes.Interface
	Node      Node
	Machines  *machine.Manager
	Backends  hypervisor.Set
	// Defaults sizes a VM whose pod does not.
	Defaults machine.Size
	DNS      DNS
	// Networks are the names that pods may ask for.
	Networks []string
	// Kubelet is not served without a listener.
	Kubelet KubeletPort
	// AdmitCluster, unless nil, hears the cluster's UID before the node does anything there. Its error ends Run.
	AdmitCluster func(uid string) error
	// EvictionToleration replaces the cluster's default on pods, in seconds. Zero is for ever.
	EvictionToleration int
	// PodCIDR, unless nil, hears the Node's every few seconds, if it has one for IPv4.
	PodCIDR func(netip.Prefix)
	Log     *slog.Logger
}

type (
	// Node describes the host to the cluster.
	Node = nodestatus.Node
	// DNS is how pods find names.
	DNS = podconfig.DNS
	// Resolver is what a resolv.conf says.
	Resolver = podconfig.Resolver
	// KubeletPort is where and for whom the kubelet API is served.
	KubeletPort = kubelet.Port
)

// ParseResolver reads the text of a resolv.conf.
func ParseResolver(text string) Resolver { return podconfig.ParseResolver(text) }

// Provider runs one virtual node.
type Provider struct {
	client, heartbeat kubernetes.Interface
	node              Node
	machines          *machine.Manager
	log               *slog.Logger
	translator        podspec.Translator
	factory           informers.SharedInformerFactory
	pods              coreinformers.PodInformer
	// stale holds the pods whose status may need writing.
	stale        workqueue.TypedRateLimitingInterface[cache.ObjectName]
	observer     observer
	supplies     *podconfig.Source
	kubelet      KubeletPort
	podCIDR      func(netip.Prefix)
	admitCluster func(uid string) error
	toleration   int64

	// handing keeps an older version of a pod from being handed over after a newer one.
	handing sync.Mutex
	// written has, by name, each pod as this node has written it, until the cache has that too.
	written sync.Map
	// ended has the last status of deleted pods that are still there, by UID.
	ended    sync.Map
	absence  absence
	synced   atomic.Bool
	unlifted rate.Sometimes
	contact  atomic.Pointer[error]
}

// New makes no call.
func New(c Config) *Provider {
	factory := informers.NewSharedInformerFactory(c.Client, 0)
	factory.InformerFor(&corev1.Pod{}, podInformer(c.Node.Name))
	p := &Provider{
		client:       c.Client,
		heartbeat:    cmp.Or(c.Heartbeat, c.Client),
		node:         c.Node,
		machines:     c.Machines,
		log:          c.Log,
		translator:   podspec.Translator{Defaults: c.Defaults, Backends: c.Backends, DNS: c.DNS, Networks: c.Networks, CPUClass: c.Node.CPUClass},
		kubelet:      c.Kubelet,
		podCIDR:      c.PodCIDR,
		admitCluster: c.AdmitCluster,
		toleration:   int64(c.EvictionToleration),
		factory:      factory,
		unlifted:     rate.Sometimes{Interval: time.Minute},
		pods:         factory.Core().V1().Pods(),
	}
	p.contact.Store(new(errors.New("the node has not registered yet")))
	return p
}

// Ready says why the node cannot take pods.
func (p *Provider) Ready() error {
	if err := *p.contact.Load(); err != nil {
		return err
	}
	if !p.synced.Load() {
		return errors.New("the node has not listed its pods yet")
	}
	return nil
}

// Run works until ctx ends, and may be called once. It outlasts any outage of
// the API server, also at start-up.
func (p *Provider) Run(ctx context.Context) error {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(vklog.WithLogger(ctx, vkslog.FromSlog(slog.New(quiet{p.log.Handler()}))))
	defer cancel()

	p.stale = workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](50*time.Millisecond, 3*time.Second))
	defer p.stale.ShutDown()
	// By default, a pod that hibernates a few times would get one event in five minutes.
	events := record.NewBroadcaster(record.WithCorrelatorOptions(record.CorrelatorOptions{BurstSize: 200, QPS: 0.2}))
	events.StartRecordingToSink(&coreclient.EventSinkImpl{Interface: p.client.CoreV1().Events("")})
	p.observer = observer{p, p.stale, events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "torpor", Host: p.node.Name})}

	p.supplies = podconfig.New(ctx, podconfig.Config{Client: p.client, Host: p.node.Address, DNS: p.translator.DNS, Pod: p.current, Size: func(pod *corev1.Pod) machine.Size {
		size, _ := p.translator.Size(pod) // A pod without one has no VM.
		return size
	}})

	tasks.Go(func() {
		defer events.Shutdown()
		defer p.supplies.Wait()
		p.machines.Run(ctx, p.observer, p.supplies)
	})
	if p.kubelet.Listener != nil {
		server := &kubelet.Server{Port: p.kubelet, Node: p.node.Name, Client: p.client, Pods: p.pods.Lister(), Machines: p.machines, Log: p.log}
		tasks.Go(func() {
			if err := server.Run(ctx); err != nil {
				p.log.Error("kubectl logs and exec do not work until the node restarts", "error", err)
			}
		})
	}
	if err := p.checkPlace(ctx); errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	reporter := nodestatus.New(nodestatus.Config{Client: p.heartbeat, Node: p.node, Backends: p.translator.Backends, KubeletPort: p.kubelet.Number(), Log: p.log})
	tasks.Go(func() { reporter.Run(ctx) })
	tasks.Go(func() { p.checkContact(ctx) })
	for range publishers {
		tasks.Go(func() { p.publishAll(ctx) })
	}

	informer := p.pods.Informer()
	tasks.Go(func() { informer.RunWithContext(ctx) })
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return nil
	}
	if err := p.follow(); err != nil {
		return fmt.Errorf("follow pods: %w", err)
	}
	p.synced.Store(true)
	tasks.Go(func() { p.resync(ctx) })
	if err := p.runPodController(ctx); ctx.Err() == nil {
		return fmt.Errorf("run the pod controller: %w", err)
	}
	return nil
}

// observer passes on what machines have to say.
type observer struct {
	provider *Provider
	stale    workqueue.TypedInterface[cache.ObjectName]
	recorder record.EventRecorder
}

func (o observer) Changed(pod machine.Pod) { o.stale.Add(cache.NewObjectName(pod.Namespace, pod.Name)) }

func (o observer) Ended(pod machine.Pod, last machine.Status) {
	// Stored first, so that a pod which goes meanwhile leaves nothing.
	if o.provider.ended.Store(pod.UID, last); o.provider.current(pod) == nil {
		o.provider.ended.Delete(pod.UID)
	}
}

func (o observer) Event(pod machine.Pod, event machine.Event) {
	kind := corev1.EventTypeNormal
	if event.Warning {
		kind = corev1.EventTypeWarning
	}
	about := &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: types.UID(pod.UID)}
	o.recorder.Event(about, kind, event.Reason, event.Message)
}
