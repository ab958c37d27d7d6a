// Package podconfig gathers what a pod takes from the cluster: its environment, the
// files of its volumes, and its names.
//
// Each Secret and ConfigMap is watched by name, and only while a pod on the node
// names it. Nothing that comes from one is stored, logged or put in an error.
package podconfig

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/torpor/torpor/internal/base/locks"
	"github.com/torpor/torpor/internal/machine"
)

const (
	// patience is how long one request waits for the API server, and maxRequests how many do at once.
	patience    = 15 * time.Second
	maxRequests = 8
	maxProblems = 8
)

// Config is what a source works with.
type Config struct {
	Client kubernetes.Interface
	Host   netip.Addr
	DNS    DNS
	// Pod returns nil for one that is not on the node.
	Pod  func(machine.Pod) *corev1.Pod
	Size func(*corev1.Pod) machine.Size
}

// Source implements machine.Supplier.
type Source struct {
	Config
	ctx      context.Context
	watchers sync.WaitGroup
	requests locks.Semaphore
	links    links

	mu      sync.Mutex
	pods    map[string]*holder
	objects map[reference]*object
}

// holder is what is kept for one pod, also while its VM is saved, so that a wake asks for nothing.
type holder struct {
	changed chan struct{}

	// busy guards the rest.
	busy     sync.Mutex
	tokens   map[string]*token
	services []string
}

// New returns a source that watches until ctx ends.
func New(ctx context.Context, c Config) *Source {
	return &Source{Config: c, ctx: ctx, requests: make(locks.Semaphore, maxRequests), pods: map[string]*holder{}, objects: map[reference]*object{}}
}

// Wait returns once ctx has ended and every watch with it.
func (s *Source) Wait() { s.watchers.Wait() }

func (h *holder) signal() {
	select {
	case h.changed <- struct{}{}:
	default:
	}
}

// Edited says that a pod's labels or annotations may have changed.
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
		if delete(o.users, h); len(o.users) == 0 {
			o.stop()
			delete(s.objects, name)
		}
	}
}

// gathering is one call of Supply.
type gathering struct {
	*Source
	*holder
	ctx       context.Context
	pod       *corev1.Pod
	container *corev1.Container
	address   netip.Addr
}

// Supply implements machine.Supplier.
func (s *Source) Supply(ctx context.Context, id machine.Pod, address netip.Addr) (machine.Supplies, error) {
	// Looked up under the lock, so that a pod which has just been forgotten leaves nothing.
	s.mu.Lock()
	g := gathering{Source: s, ctx: ctx, pod: s.Pod(id), holder: s.pods[id.UID], address: address}
	if g.pod != nil && g.holder == nil {
		g.holder = &holder{changed: make(chan struct{}, 1), tokens: map[string]*token{}}
		s.pods[id.UID] = g.holder
	}
	s.mu.Unlock()
	if g.pod == nil {
		return machine.Supplies{}, errors.New("the pod is gone")
	}
	g.busy.Lock()
	defer g.busy.Unlock()
	g.container = &g.pod.Spec.Containers[0]

	supplies := machine.Supplies{Changed: g.changed}
	supplies.Stamp.Pod, supplies.Hosts, supplies.Resolver = id.UID, s.DNS.hosts(g.pod, address), s.DNS.For(g.pod).String()
	vars, envErr := g.environment()
	if envErr == nil {
		supplies.Command, supplies.Args = vars.expandAll(g.container.Command), vars.expandAll(g.container.Args)
		envErr = vars.check()
	}
	if envErr != nil {
		vars = nil
	}
	var mountErr error
	supplies.Mounts, supplies.Stamp.Expires, mountErr = g.mounts(vars)
	workload, workloadErr := Workload(g.pod, s.DNS, address)
	if err := errors.Join(mountErr, workloadErr, envErr); err != nil {
		return supplies, errors.New(strings.Join(distinct(strings.Split(err.Error(), "\n"), maxProblems), "\n"))
	}
	workload.Env = slices.Clone(vars.entries)
	_, supplies.Group = userOf(g.pod)
	supplies.Workload = &workload
	return supplies, nil
}

func missing(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}
