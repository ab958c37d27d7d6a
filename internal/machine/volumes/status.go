package volumes

import (
	"cmp"
	"context"
	"slices"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/gc"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// Status is how one volume stands with one VM.
type Status struct {
	Volume string
	// Held is true if the VM has to detach the volume. Attached is true if its present pod can use it, as Writes says.
	Held, Attached, Writes bool
	// Dir holds the files of a stored volume that the VM writes to.
	Dir string
	// Unpushed is true if the VM's pod was the last to have the volume, and the registry lacks its newest state.
	// Unannounced is also true while other nodes may not know that the registry has that.
	Unpushed, Unannounced bool

	// progress and problem describe the push.
	progress string
	problem  error
}

// Of returns the volumes that a VM holds, and the stored ones that its pod has left to be pushed.
func (m *Manager) Of(vm state.Record) []Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.statuses(vm)
}

// statuses needs the lock.
func (m *Manager) statuses(vm state.Record) (all []Status) {
	held := func(volume string, u state.User, ready bool) Status {
		return Status{Volume: volume, Held: true, Attached: ready && u.Pod == vm.Pod, Writes: u.Writes}
	}
	for name, v := range m.stored {
		known := v.published.Known
		if u, uses := userOf(known.Record, vm.ID); uses {
			s := held(name.Volume(), u, true)
			if u.Writes {
				s.Dir = m.Root.Dir(known.Record.ID).Data()
			}
			all = append(all, s)
		} else if known.Record.Pod == vm.Pod && isToBePushed(known) {
			all = append(all, Status{
				Volume: name.Volume(), Unpushed: !known.Pushed, Unannounced: !known.Pushed || !known.Ownership.Announced(known.Record),
				progress: v.published.progress, problem: v.published.problem,
			})
		}
	}
	for name, d := range m.devices {
		if u := d.user(vm.ID); u.VM != "" {
			all = append(all, held(name, u.User, u.Ready && d.Boot == hostBoot()))
		}
	}
	slices.SortFunc(all, func(a, b Status) int { return cmp.Compare(a.Volume, b.Volume) })
	return all
}

// isToBePushed reports whether the registry should have the copy's snapshot.
func isToBePushed(k gc.Known) bool {
	return k.HasRegistry && !k.Record.Aside && k.Record.Stage == lifecycle.Saved && k.Files.Err == nil &&
		!k.Ownership.Standing.Outdated() && useOf(k.Record) != lifecycle.Written
}

// AwaitPushes returns once none of the VM's volumes is awaited any more, or the push of one has failed.
func (m *Manager) AwaitPushes(ctx context.Context, vm state.Record, awaited func(Status) bool, show func(string)) error {
	defer show("")
	for {
		m.mu.Lock()
		all, changed := m.statuses(vm), m.changed
		m.mu.Unlock()
		n := slices.IndexFunc(all, awaited)
		if n < 0 {
			return nil
		}
		if all[n].problem != nil {
			return about(all[n].Volume, all[n].problem)
		}
		show(all[n].progress)
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Users returns the ID of every VM that holds a volume.
func (m *Manager) Users() (vms []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range m.stored {
		for _, u := range v.published.Record.Users {
			vms = append(vms, u.VM)
		}
	}
	for _, d := range m.devices {
		for _, u := range d.Users {
			vms = append(vms, u.VM)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(vms)))
}

// Devices returns those that are, or may be, published on the host.
func (m *Manager) Devices() (all []spec.Device) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.devices {
		all = append(all, d.Device)
	}
	return all
}

// WorkerOf is the disk budget's function of that name, for a stored volume.
func (m *Manager) WorkerOf(r state.Record) (gc.Worker, bool) {
	v := m.find(r.ServedName())
	if v == nil {
		return gc.Worker{}, false
	}
	return gc.Worker{Remote: v.remote(keeperOf(r)), Events: v.owner.Events, Wake: v.wake}, true
}

func userOf(r state.Record, vm string) (_ state.User, uses bool) {
	if n := slices.IndexFunc(r.Users, func(u state.User) bool { return u.VM == vm }); n >= 0 {
		return r.Users[n], true
	}
	return state.User{}, false
}

func useOf(r state.Record) lifecycle.VolumeUse {
	switch {
	case len(r.Users) == 0:
		return lifecycle.Unused
	case r.Users[0].Writes:
		return lifecycle.Written
	default:
		return lifecycle.Read
	}
}
