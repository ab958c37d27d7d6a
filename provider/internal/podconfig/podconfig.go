// Package podconfig gathers what a pod takes from the cluster: its environment, the
// files of its volumes, and its DNS configuration.
//
// Each Secret and ConfigMap is watched by name, and only while a pod on the node
// names it. Nothing that comes from one is stored, logged or put in an error.
package podconfig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/image"
	"github.com/torpor/torpor/internal/machine/spec"
)

const (
	// requestTimeout bounds one request to the API server, and maxRequests is how many run at once.
	requestTimeout = 15 * time.Second
	maxRequests    = 8
	maxProblems    = 8
	// maxPodConfig bounds the configs of all containers together, and keeps them within guest.MaxRequest.
	maxPodConfig = 24 << 20
)

// Config is what a Source needs.
type Config struct {
	Client kubernetes.Interface
	Host   netip.Addr
	DNS    DNS
	// Pod returns the current version of a pod, or nil if it is not on the node.
	Pod  func(spec.Pod) *corev1.Pod
	Size func(*corev1.Pod) spec.Size
	// MountOptions returns those of a claim's volume.
	MountOptions func(namespace, claim string) []string
}

// Source implements spec.ConfigSource.
type Source struct {
	Config
	ctx          context.Context
	watchers     sync.WaitGroup
	requests     locks.Semaphore
	serviceCache serviceCache

	mu      sync.Mutex
	pods    map[string]*podCache
	objects map[reference]*object
}

// podCache holds what has been fetched for one pod. It is kept while the pod's VM is saved, so that a wake makes
// no request.
type podCache struct {
	changed chan struct{}

	// busy guards the fields below.
	busy         sync.Mutex
	tokens       map[string]*token
	anchors      map[string]trustAnchors
	certificates map[string]*podCertificate
	services     []string
}

// New returns a source that watches until ctx ends.
func New(ctx context.Context, c Config) *Source {
	return &Source{Config: c, ctx: ctx, requests: make(locks.Semaphore, maxRequests), pods: map[string]*podCache{}, objects: map[reference]*object{}}
}

// Wait returns once the source's context has ended and all its watches have stopped.
func (s *Source) Wait() { s.watchers.Wait() }

func (h *podCache) signal() {
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// Edited signals that a pod's labels or annotations may have changed, which its downward API volumes show.
func (s *Source) Edited(uid string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.pods[uid]; h != nil {
		h.signal()
	}
}

// Forget ends the watches of a pod that is gone or has ended.
func (s *Source) Forget(uid string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.pods[uid]
	delete(s.pods, uid)
	for name, o := range s.objects {
		delete(o.users, h)
		if len(o.users) == 0 {
			o.stop()
			delete(s.objects, name)
		}
	}
}

// builder holds the state of one call of Supply.
type builder struct {
	*Source
	*podCache
	ctx     context.Context
	pod     *corev1.Pod
	address netip.Addr
	// container is the one whose config is being built.
	container Container
}

// Supply implements spec.ConfigSource.
func (s *Source) Supply(ctx context.Context, id spec.Pod, address netip.Addr) (spec.PodConfig, error) {
	// The pod is looked up under the lock, so that no cache entry is made for a pod that has just been forgotten.
	s.mu.Lock()
	b := builder{Source: s, ctx: ctx, pod: s.Pod(id), podCache: s.pods[id.UID], address: address}
	if b.pod != nil && b.podCache == nil {
		b.podCache = &podCache{
			changed: make(chan struct{}, 1), tokens: map[string]*token{}, anchors: map[string]trustAnchors{}, certificates: map[string]*podCertificate{},
		}
		s.pods[id.UID] = b.podCache
	}
	s.mu.Unlock()
	if b.pod == nil {
		return spec.PodConfig{}, errors.New("the pod is gone")
	}
	b.busy.Lock()
	defer b.busy.Unlock()

	config := spec.PodConfig{Changed: b.changed, Problems: map[string]string{}}
	config.Stamp.Pod = id.UID
	config.Hosts = s.DNS.hosts(b.pod, address)
	config.Resolver = s.DNS.For(b.pod).String()
	config.ShareProcesses = isSet(b.pod.Spec.ShareProcessNamespace)
	config.Grace = Seconds(ptr.Deref(b.pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds))
	var problems []string
	room := maxPodConfig
	for b.container = range Containers(b.pod) {
		built, expires, err := b.build()
		size := sizeOf(built)
		if size > room {
			built.Workload, built.Mounts = nil, nil
			err = fmt.Errorf("with it, the environments and volumes of the pod's containers hold over %d MiB", maxPodConfig>>20)
		} else {
			room -= size
		}
		if err != nil {
			config.Problems[built.Name] = err.Error()
			problems = append(problems, strings.Split(b.container.Explain(err).Error(), "\n")...)
		}
		config.Stamp.Expires = earlier(config.Stamp.Expires, expires)
		if built.Name == guest.Main {
			config.Container = built
		} else {
			config.Others = append(config.Others, built)
		}
	}
	if len(problems) > 0 {
		return config, errors.New(strings.Join(distinct(problems, maxProblems), "\n"))
	}
	return config, nil
}

// build returns the config of one container, which has no workload if there is an error. Expires is when the first token in it does.
func (b builder) build() (c guest.Container, expires time.Time, err error) {
	c = guest.Container{Name: b.container.InGuest, Role: b.container.Role}
	if c.Name != guest.Main {
		c.Image = image.Redact(strings.TrimSpace(b.container.Image))
	}
	if target := b.container.Target; target != "" {
		c.Target = new(GuestName(b.pod, target))
	}
	workload, workloadErr := Workload(b.pod, b.container, b.DNS, b.address)
	vars, envErr := b.environment()
	if envErr == nil {
		workload.Command = vars.expandAll(b.container.Command)
		workload.Args = vars.expandAll(b.container.Args)
		envErr = vars.check()
	}
	if envErr != nil {
		vars = nil
	}
	var mountErr error
	c.Mounts, expires, mountErr = b.mounts(vars)
	if err := errors.Join(mountErr, workloadErr, envErr); err != nil {
		return c, expires, errors.New(strings.Join(distinct(strings.Split(err.Error(), "\n"), maxProblems), "\n"))
	}
	workload.Env = slices.Clone(vars.entries)
	c.Workload = &workload
	return c, expires, nil
}

// sizeOf returns the length of a container's config on its way to the guest.
func sizeOf(c guest.Container) int {
	text, _ := json.Marshal(c) // Plain values always encode.
	return len(text)
}

// wrap prefixes an error with what it is about. It returns nil for nil.
func wrap(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}
