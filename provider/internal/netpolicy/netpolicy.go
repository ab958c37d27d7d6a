// Package netpolicy turns the cluster's NetworkPolicies, and the bandwidth that pods ask for, into rules for a node's guests.
//
// A guest gets its tap only once its rules are in force. Whatever cannot be understood or enforced allows nothing.
// Until the node has heard from the API server, the rules of its last daemon stay as they are.
package netpolicy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/provider/internal/apicall"
)

const (
	// tableCheck is how often the node looks for its rules while it has any. Its guests are cut off while they are gone.
	tableCheck = 250 * time.Millisecond
	// admitTimeout is how long a new guest waits for the API server's word on its policies, in one attempt.
	admitTimeout = 3 * time.Second
)

var errNotWritten = errors.New("the node cannot write the rules of the pod's NetworkPolicies; its log says why")

var errNotHeard = errors.New("the node has not read the cluster's NetworkPolicies, pods and namespaces yet; if this lasts, apply deploy/rbac.yaml")

// Kernel enforces rules. network.Networks implements it.
type Kernel interface {
	Enforce(network.Rules) (unlimited map[string]error, err error)
	Enforcing() bool
}

// Config is what a Controller needs.
type Config struct {
	Client kubernetes.Interface
	Kernel Kernel
	// Elsewhere has the pods of all other nodes. The caller runs it.
	Elsewhere apicall.Cache[*Endpoint]
	// Pod returns the current version of one of the node's pods, or nil if it is gone.
	Pod func(network.Pod) *corev1.Pod
	// SubnetProblem says why the node's own bridge may not get another guest, if it may not.
	SubnetProblem func(context.Context) error
	// Warn records a Warning event on a pod.
	Warn func(pod network.Pod, reason, message string)
	Log  *slog.Logger
}

// Controller implements network.Admission.
type Controller struct {
	Config
	policies   apicall.Cache[*compiled]
	namespaces apicall.Cache[*metav1.ObjectMeta]
	// heard is closed once every cache has been filled.
	heard   chan struct{}
	changed wait.Signal

	mu sync.Mutex
	sets
	// guests is keyed by the id of the VM.
	guests map[string]*guest
	// admitted has the UID of each pod that has had a tap.
	admitted map[string]bool
	// isolating is true if the last rules isolate a guest.
	isolating bool
}

// New returns a controller that does nothing until it is run.
func New(config Config) *Controller {
	c := &Controller{Config: config, heard: make(chan struct{}), changed: wait.NewSignal(), guests: map[string]*guest{}, admitted: map[string]bool{}}
	c.policies = apicall.NewCache(c.Client.NetworkingV1().NetworkPolicies(metav1.NamespaceAll), &networkingv1.NetworkPolicy{}, "", compile)
	c.namespaces = apicall.NewCache(c.Client.CoreV1().Namespaces(), &corev1.Namespace{}, "", func(n *corev1.Namespace) *metav1.ObjectMeta {
		trimmed := apicall.Identity(n.ObjectMeta)
		trimmed.Labels = n.Labels
		return &trimmed
	})
	c.sets = sets{endpoints: c.allEndpoints, known: map[string]knownSet{}, namespaceLabels: func(name string) labels.Set {
		found, _ := c.namespaces.Get("", name)
		return labelsOf(found)
	}}

	c.policies.OnChange(func(_, _ *compiled) { c.changed.Notify() })
	c.namespaces.OnChange(func(before, after *metav1.ObjectMeta) {
		c.change(func() bool { return c.namespaceChanged(labelsOf(before), labelsOf(after)) })
	})
	c.Elsewhere.OnChange(func(before, after *Endpoint) {
		if !before.same(after) {
			c.change(func() bool { return c.podChanged(before, after) })
		}
	})
	return c
}

// labelsOf returns nil only for a namespace that does not exist, since every one has its name as a label.
func labelsOf(namespace *metav1.ObjectMeta) labels.Set {
	if namespace == nil {
		return nil
	}
	return namespace.Labels
}

// change calls apply with the lock held, and has the rules written again if it returns true.
func (c *Controller) change(apply func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if apply() {
		c.changed.Notify()
	}
}

func (c *Controller) policiesIn(namespace string) []*compiled { return c.policies.In(namespace) }

// allEndpoints takes the addresses of the node's own pods from their taps, which are ahead of the pods' status.
func (c *Controller) allEndpoints() []*Endpoint {
	all := c.Elsewhere.All()
	for _, g := range c.guests {
		if g.pod != nil {
			all = append(all, g.pod)
		}
	}
	return all
}

// Run keeps the rules in step with the cluster until ctx ends. It begins once podsKnown returns true.
func (c *Controller) Run(ctx context.Context, podsKnown func() bool) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { c.policies.RunWithContext(ctx) })
	tasks.Go(func() { c.namespaces.RunWithContext(ctx) })
	if !cache.WaitForCacheSync(ctx.Done(), podsKnown, c.policies.HasSynced, c.namespaces.HasSynced, c.Elsewhere.HasSynced) {
		return
	}
	c.change(func() bool {
		for _, g := range c.guests {
			c.readPod(g)
		}
		close(c.heard)
		return true
	})
	for failures := 0; ; {
		var check <-chan time.Time
		c.mu.Lock()
		if failures > 0 {
			check = time.After(apicall.Reconnect.Delay(failures))
		} else if c.isolating {
			check = time.After(tableCheck)
		}
		c.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-c.changed:
		case <-check:
			if failures == 0 && c.Kernel.Enforcing() {
				continue
			} else if failures == 0 {
				c.Log.Warn("the rules for NetworkPolicies have been removed or are no longer protected, and are set up anew")
			}
		}
		c.mu.Lock()
		_, err := c.enforce("")
		c.mu.Unlock()
		if failures++; err == nil {
			failures = 0
		} else if failures%10 == 1 {
			c.Log.Error("cannot enforce NetworkPolicies; the pods that they select are cut off", "error", err)
		}
	}
}

// enforce writes the rules, and warns each pod of a new problem, except that of the guest which is being admitted.
// The caller must hold mu.
func (c *Controller) enforce(admitting string) (map[string]verdict, error) {
	rules, verdicts := render(c, c.guests)
	maps.DeleteFunc(c.known, func(key string, _ knownSet) bool { return rules.Sets[key] == nil })
	unlimited, err := c.Kernel.Enforce(rules)
	c.isolating = len(rules.Guests) > 0
	for owner, g := range c.guests {
		v := verdicts[owner]
		if _, isolated := rules.Guests[g.Address]; isolated && err != nil {
			v.blocked = errNotWritten
			verdicts[owner] = v
		}
		reason, message := "NetworkPolicyFailed", ""
		switch badBandwidth := cmp.Or(g.badBandwidth, unlimited[owner]); {
		case owner == admitting && cmp.Or(v.blocked, badBandwidth) != nil:
			continue
		case v.blocked != nil:
			message = fmt.Sprintf("the guest is cut off: %v", v.blocked)
		case v.problem != nil:
			message = v.problem.Error()
		case badBandwidth != nil:
			reason, message = "BandwidthInvalid", fmt.Sprintf("the guest keeps the limits that it had: %v", badBandwidth)
		}
		if message != g.warned && message != "" {
			c.Warn(g.Pod, reason, message)
		}
		g.warned = message
	}
	return verdicts, err
}

// readPod brings a guest up to date with its pod, and reports whether that has changed anything. A guest
// whose pod is gone keeps what was last known. The caller must hold mu.
func (c *Controller) readPod(g *guest) bool {
	before, bandwidth, bad := g.pod, g.bandwidth, fmt.Sprint(g.badBandwidth)
	if pod := c.Pod(g.Pod); pod != nil {
		g.pod = EndpointOf(pod)
		g.bandwidth, g.badBandwidth = bandwidthOf(pod)
	} else if before != nil {
		g.pod = new(*before)
	} else {
		return false
	}
	g.pod.Address = g.Address
	if before.same(g.pod) {
		return bandwidth != g.bandwidth || bad != fmt.Sprint(g.badBandwidth)
	}
	c.podChanged(before, g.pod)
	return true
}

// PodChanged says that one of the node's pods has been edited, or with gone that it no longer exists.
func (c *Controller) PodChanged(uid string, gone bool) {
	c.change(func() (changed bool) {
		if gone {
			delete(c.admitted, uid)
		}
		for _, g := range c.guests {
			changed = g.Pod.UID == uid && c.readPod(g) || changed
		}
		return changed
	})
}

// Resume implements network.Admission.
func (c *Controller) Resume(guests []network.Guest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, g := range guests {
		c.guests[g.Owner], c.admitted[g.Pod.UID] = &guest{Guest: g}, true
	}
}

// Forget implements network.Admission.
func (c *Controller) Forget(owner string) { c.change(func() bool { return c.remove(owner) }) }

// remove reports whether there was such a guest. The caller must hold mu.
func (c *Controller) remove(owner string) bool {
	g := c.guests[owner]
	if g != nil {
		delete(c.guests, owner)
		c.podChanged(g.pod, nil)
	}
	return g != nil
}

// Admit implements network.Admission.
func (c *Controller) Admit(wanted network.Guest, plugged bool) error {
	c.mu.Lock()
	earlier, returning := c.guests[wanted.Owner], c.admitted[wanted.Pod.UID]
	continues := plugged && earlier != nil && earlier.Pod == wanted.Pod && !earlier.refused
	unchanged := continues && earlier.Address == wanted.Address
	c.mu.Unlock()
	if unchanged {
		return nil
	}
	// On a joined bridge the rules do not depend on the address, so a new lease needs no API server.
	if !continues || !wanted.Joined {
		if err := c.awaitCluster(wanted, continues || returning); err != nil {
			return err
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	g := &guest{Guest: wanted}
	if earlier != nil && earlier.Pod == wanted.Pod {
		g.pod, g.bandwidth, g.badBandwidth, g.warned = earlier.pod, earlier.bandwidth, earlier.badBandwidth, earlier.warned
	} else {
		c.remove(wanted.Owner)
	}
	c.guests[wanted.Owner] = g
	select {
	case <-c.heard:
	default:
		return nil
	}
	c.readPod(g)
	wasIsolating := c.isolating
	verdicts, err := c.enforce(wanted.Owner)
	if err != nil || c.isolating && !wasIsolating {
		// The loop must try again, or now has rules to look after.
		c.changed.Notify()
	}
	// A guest that runs is never refused. If its rules are not in force, it has been blocked.
	var refusal error
	if !continues {
		refusal = cmp.Or(verdicts[wanted.Owner].blocked, g.badBandwidth)
	}
	switch {
	case refusal == nil:
		c.admitted[wanted.Pod.UID] = true
	case !plugged:
		c.remove(wanted.Owner)
		c.changed.Notify()
	default:
		g.refused = true
	}
	return refusal
}

// awaitCluster returns once the node knows every policy that the guest's namespace has now. Pods and policies come
// by separate watches, so a pod could otherwise start before a policy that was created ahead of it. A pod that has
// run here before may do with what the node knows, so that it can restart during an outage.
func (c *Controller) awaitCluster(g network.Guest, ranBefore bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), admitTimeout)
	defer cancel()
	select {
	case <-c.heard:
	case <-ctx.Done():
		return errNotHeard
	}
	if !g.Joined && !ranBefore {
		if err := c.SubnetProblem(ctx); err != nil {
			return err
		}
	}
	current, err := c.Client.NetworkingV1().NetworkPolicies(g.Pod.Namespace).List(ctx, metav1.ListOptions{})
	if err == nil {
		err = backoff.Policy{First: time.Millisecond, Max: 50 * time.Millisecond}.Until(ctx, func() (bool, error) {
			return !slices.ContainsFunc(current.Items, func(p networkingv1.NetworkPolicy) bool {
				cached, has := c.policies.Get(p.Namespace, p.Name)
				return !has || cached.UID != p.UID || cached.Generation < p.Generation
			}), nil
		})
	}
	if err != nil && !ranBefore {
		return fmt.Errorf("read the NetworkPolicies of the pod's namespace: %w", err)
	}
	return nil
}
