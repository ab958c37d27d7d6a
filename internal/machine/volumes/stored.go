package volumes

import (
	"context"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"

	"github.com/torpor/torpor/internal/base/wait"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/events"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/ownership"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/machine/transfer"
	"github.com/torpor/torpor/snapshot"
)

// stored serves the node's copy of a stored volume, under one name.
type stored struct {
	// These are constant, and safe for any goroutine.
	m           *Manager
	name        spec.Name
	wake        wait.Signal
	credentials *transfer.Credentials

	// Only whoever has locked the name uses these.
	store  *state.Store
	owner  *ownership.Owner
	upkeep *gc.Upkeep
	// failures counts the steps of the upkeep that have failed in a row.
	failures int

	// The manager's lock guards the rest.
	published published
	// interrupt cancels the step of the upkeep that is under way.
	interrupt context.CancelFunc
	// refused is true if the last attachment has failed.
	refused bool
}

// published is what other goroutines know of a stored volume.
type published struct {
	gc.Known
	// progress describes the step of the upkeep that is under way, and problem is why the last one failed.
	progress string
	problem  error
}

// create serves a name that has no copy yet.
func (m *Manager) create(name spec.Name) *stored {
	v := &stored{m: m, name: name, wake: wait.NewSignal(), interrupt: func() {}}
	v.credentials = &transfer.Credentials{Open: func(secret string) authn.Keychain {
		namespace, secret, _ := strings.Cut(secret, "/")
		return m.PullSecret(namespace, secret)
	}}
	recorder := events.NewRecorder(name.VM, m.Log, func(pod spec.Pod, e events.Event) {
		e.Message = fmt.Sprintf("the volume %s: %s", name.Volume(), e.Message)
		m.Event(pod, e)
	})
	v.store = &state.Store{Root: m.Root, Remote: m.Remote, Log: m.Log, Hooks: m.Hooks, Changed: v.publish}
	v.owner = &ownership.Owner{
		Name: name, Node: m.Node, Cluster: m.Cluster, Store: v.store, Remote: v.remote, Events: recorder, Log: m.Log,
		HypervisorGone: func() bool { return useOf(v.store.Record()) != lifecycle.Written },
	}
	v.upkeep = &gc.Upkeep{Owner: v.owner, Schedule: m.Schedule, Grown: m.Grown, Metrics: m.Metrics}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stored[name] = v
	m.unstarted = append(m.unstarted, v)
	m.added.Notify()
	return v
}

// find returns nil if the name is not served.
func (m *Manager) find(name spec.Name) *stored {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stored[name]
}

// usedBy returns the copy of a volume that the VM holds, or nil.
func (m *Manager) usedBy(vm, volume string) *stored {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, v := range m.stored {
		if _, uses := userOf(v.published.Record, vm); uses && name.Volume() == volume {
			return v
		}
	}
	return nil
}

// lock waits for a name. If urgent is true, it cuts short what the name's upkeep is doing.
func (m *Manager) lock(ctx context.Context, name spec.Name, urgent bool) (unlock func(), err error) {
	m.mu.Lock()
	m.waiting[name]++
	if v := m.stored[name]; v != nil && urgent {
		v.interrupt()
	}
	m.mu.Unlock()
	leave := func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.waiting[name]--; m.waiting[name] == 0 {
			delete(m.waiting, name)
		}
		if v := m.stored[name]; v != nil {
			v.wake.Notify()
		}
	}
	release, err := m.busy.Lock(ctx, name.VM)
	if err != nil {
		leave()
		return nil, err
	}
	return func() { release(); leave() }, nil
}

// use does work on a copy that a VM holds.
func (v *stored) use(ctx context.Context, work func() error) error {
	unlock, err := v.m.lock(ctx, v.name, true)
	if err != nil {
		return err
	}
	defer unlock()
	defer v.inspect()
	return work()
}

// inspect looks at the copy's files, and publishes.
func (v *stored) inspect() {
	v.store.Inspect()
	v.publish()
}

func (v *stored) publish() { v.update(func(p *published) { p.Known = v.upkeep.Known() }) }

func (v *stored) update(change func(*published)) {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	change(&v.published)
	close(v.m.changed)
	v.m.changed = make(chan struct{})
}

func (v *stored) view() published {
	v.m.mu.Lock()
	defer v.m.mu.Unlock()
	return v.published
}

// keeperOf stands in for the last pod of a copy.
func keeperOf(r state.Record) spec.Intent {
	return spec.Intent{Pod: r.Pod, Want: lifecycle.Keep, Spec: spec.VM{PullSecrets: r.PullSecrets}}
}

func (v *stored) keychains(in spec.Intent) []authn.Keychain {
	var secrets []string
	for _, name := range in.Spec.PullSecrets {
		secrets = append(secrets, in.Pod.Namespace+"/"+name)
	}
	return v.credentials.Keychains(secrets)
}

// remote returns nil if the node has no registry.
func (v *stored) remote(in spec.Intent) *snapshot.Remote {
	if v.m.Remote == nil {
		return nil
	}
	return v.m.Remote.For(snapshot.Caller{Keychains: v.keychains(in)})
}

func (v *stored) mover(show func(string)) transfer.Mover {
	return transfer.Mover{Upkeep: v.upkeep, Keychains: v.keychains, Show: show}
}

// handOff stores a record that calls for another name, and passes the copy on to that.
func (v *stored) handOff(ctx context.Context, r state.Record) error {
	unlock, err := v.m.lock(ctx, r.ServedName(), false)
	if err != nil {
		return err
	}
	defer unlock()
	if err := v.store.SaveElsewhere(r); err != nil {
		return err
	}
	next, owned := v.m.create(r.ServedName()), v.owner.Status()
	owned.Verdict = ownership.NoVerdict
	next.owner.Replace(owned)
	next.store.Replace(r, v.store.Files())
	v.forget()
	return nil
}

func (v *stored) forget() {
	v.owner.Replace(ownership.Status{})
	v.upkeep.Reset()
	v.store.Replace(state.Record{}, state.Files{Err: snapshot.ErrAbsent})
}
