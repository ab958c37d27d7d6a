// Package hypervisor finds out which hypervisors run on this host, and which of them a pod may use.
// One hypervisor never replaces another unless a setting allows it.
package hypervisor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/torpor/torpor/vm"
	"github.com/torpor/torpor/vm/cloudhypervisor"
	"github.com/torpor/torpor/vm/qemu"
)

// Set holds a driver for every hypervisor, usable or not.
type Set struct {
	// Default is the hypervisor for pods that do not name one.
	Default string
	// StandIn lets QEMU run the pods that ask for Cloud Hypervisor, if that is unusable.
	StandIn bool
	// Reason says why the default hypervisor does or does not use KVM.
	Reason  string
	Drivers map[string]vm.Driver
}

// Driver returns the named driver. For an unknown name it returns the default driver, which rejects
// that hypervisor's snapshots.
func (s Set) Driver(name string) vm.Driver {
	if driver, known := s.Drivers[name]; known {
		return driver
	}
	return s.Drivers[s.Default]
}

// Problem returns why the named hypervisor cannot run guests here, or nil if it can.
func (s Set) Problem(name string) error {
	if u, ok := s.Drivers[name].(unusable); ok {
		return u.problem
	}
	return nil
}

// For returns the hypervisors that may run a pod which asks for the named one. A new VM uses the
// first.
func (s Set) For(asked string) ([]string, error) {
	_, known := s.Drivers[asked]
	switch problem := s.Problem(asked); {
	case asked == "":
		others := slices.DeleteFunc(slices.Sorted(maps.Keys(s.Drivers)), func(name string) bool { return name == s.Default })
		return append([]string{s.Default}, others...), nil
	case asked == "firecracker":
		return nil, fmt.Errorf("there is no driver for firecracker; use %s or %s", cloudhypervisor.Name, qemu.Name)
	case !known:
		return nil, fmt.Errorf("%.40q is neither %s nor %s", asked, cloudhypervisor.Name, qemu.Name)
	case problem == nil:
		return []string{asked}, nil
	case asked != cloudhypervisor.Name:
		return nil, problem
	case s.StandIn:
		return []string{qemu.Name}, nil
	default:
		return nil, fmt.Errorf("%w; run the pod on another node, or start this one with --qemu-stands-in", problem)
	}
}

// unusable is the driver of a hypervisor that cannot run here. It starts no VMs, but still adopts
// those that are already running.
type unusable struct {
	name    string
	problem error
	adopt   func(context.Context, string) (vm.Instance, error)
}

func cannotRun(name string, why error) unusable {
	u := unusable{name: name, problem: fmt.Errorf("%s cannot run on this node: %w", name, why), adopt: qemu.Adopt}
	if name == cloudhypervisor.Name {
		u.adopt = cloudhypervisor.Adopt
	}
	return u
}

// AdoptOnly returns a driver that adopts the named hypervisor's VMs but starts none. It needs no
// installed program and runs no test guest.
func AdoptOnly(name string) vm.Driver { return cannotRun(name, errors.New("the daemon is stopped")) }

func (u unusable) Platform() vm.Platform { return vm.Platform{Hypervisor: u.name} }

func (u unusable) CanRestore(vm.Platform) error {
	return fmt.Errorf("%w: %w", vm.ErrIncompatible, u.problem)
}

func (u unusable) Boot(context.Context, vm.Spec) (vm.Instance, error) {
	return nil, errors.Join(errors.ErrUnsupported, u.problem)
}

func (u unusable) Restore(_ context.Context, _ vm.Spec, from vm.Saved) (vm.Instance, error) {
	return nil, u.CanRestore(from.Platform)
}

func (u unusable) Adopt(ctx context.Context, dir string) (vm.Instance, error) {
	return u.adopt(ctx, dir)
}
