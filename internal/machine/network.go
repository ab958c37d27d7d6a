package machine

import (
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/internal/network"
	"github.com/torpor/torpor/vm"
)

const (
	// fullOSRenewal is how often a full-OS guest renews its DHCP lease. That is how a client that
	// ignores the state of its link, as dhclient does, learns of a move.
	fullOSRenewal = time.Minute
	// tapCheckInterval is the least time between two checks of a healthy guest's tap.
	tapCheckInterval = lifecycle.ResyncPeriod / 2
)

// Guests returns the NIC and the address of every VM on the node.
func (m *Manager) Guests() (all []network.Guest) {
	for _, v := range m.node.workers.views() {
		if v.record.ID != "" {
			all = append(all, network.Guest{NIC: v.record.NIC(), Address: v.record.Machine.Address})
		}
	}
	return all
}

// connect gives the VM its tap and its address, or finds them in place.
func (w *worker) connect(r state.Record, wanted spec.VM) (nic vm.NIC, address netip.Addr, err error) {
	nic = vm.NIC{MAC: r.Machine.HardwareAddr(), FirstMAC: r.Machine.FirstHardwareAddr()}
	address, err = w.node.Network.Reserve(r.NIC(), r.Machine.Address)
	if err == nil {
		nic.Tap, err = w.node.Network.Plug(r.NIC(), address)
	}
	// A pod that is gone has no spec, and so its last DHCP options stand.
	if advice := wanted.Advice; err == nil && r.Machine.FullOS() && advice.Hostname != "" {
		advice.Renew = fullOSRenewal
		err = w.node.Network.Advise(r.NIC(), advice)
	}
	return nic, address, lifecycle.Because(lifecycle.Network, err)
}

// unplug removes the VM's tap, and ends everything that attends to it.
func (w *worker) unplug() error {
	w.releaseTap()
	return lifecycle.Because(lifecycle.Network, w.node.Network.Unplug(w.record().ID))
}

func (w *worker) releaseTap() {
	w.run.gate.Open()
	w.tap.Release()
	w.idle.Stop()
}

// repairTap puts back what someone has changed of a running guest's tap. It reports whether
// the hypervisor has lost the tap itself, which only a new hypervisor can open again.
func (w *worker) repairTap(in spec.Intent) (lost bool) {
	m := w.run.monitor
	switch {
	case m == nil && !w.run.phase.settling():
		return false // The tap has only just been made.
	case m != nil && m.Status().Address.Problem == "" && time.Since(w.run.tapChecked) < tapCheckInterval:
		return false
	}
	w.run.tapChecked = time.Now()
	tap := w.node.Network.Check(w.record().NIC())
	if tap.Missing || tap.Idle && (m == nil || !m.Prompting()) {
		w.events.Warning(in.Pod, "PortLost", "the guest's tap is gone; the node saves the VM and wakes it on a new one")
		return true
	}
	if tap.Altered && m != nil {
		w.replug(in)
	}
	return false
}

func (w *worker) replug(in spec.Intent) {
	if _, _, err := w.connect(w.record(), in.Spec); err == nil {
		w.events.Warning(in.Pod, "PortMended", "the guest's tap was down, off its bridge or without its filter, and is put back")
	}
}

// noteAddress stores the address of a running guest if it has changed, and begins the wait for the guest to confirm it.
// The address is external if another DHCP server leases it, and overheard if the guest has just been heard getting it.
func (w *worker) noteAddress(address netip.Addr, external, overheard bool) {
	r := w.record()
	if address == r.Machine.Address {
		return
	}
	r.Machine.MoveTo(address)
	if external && overheard && address.IsValid() {
		r.Machine.Memory.Moved = false
	}
	if !external || r.Wait.Since.IsZero() {
		r.Wait.Since = time.Now()
	}
	w.store.Note(r)
}

// addressConfirmed ends the wait for the address, if there is one.
func (w *worker) addressConfirmed(pod spec.Pod) {
	r := w.record()
	if r.Wait.Since.IsZero() {
		return
	}
	waited := time.Since(r.Wait.Since)
	if w.history.launch.woke() && !r.Wait.Warned {
		w.node.Metrics.Awaited(pod.Namespace, true)
	}
	r.Wait = lifecycle.Wait{}
	r.Machine.Memory.Moved = false
	w.store.Note(r)
	w.run.deadlineReported = false
	w.node.Metrics.Confirmed(waited)
	w.events.Normal(pod, "AddressConfirmed", "the guest confirmed its address %s after %s", r.Machine.Address, waited.Round(time.Millisecond))
}

// awaitAddress warns the pod of a guest that is late with its address, and returns when it has more to say.
// The node goes on waiting in any case.
func (w *worker) awaitAddress(in spec.Intent) time.Duration {
	r := w.record()
	if r.Wait.Since.IsZero() {
		r.Wait.Since = time.Now()
		w.store.Note(r)
	}
	rest := lifecycle.ResyncPeriod
	switch untilWarning := w.node.AddressWarning - time.Since(r.Wait.Since); {
	case r.Wait.Warned:
	case untilWarning > 0:
		rest = untilWarning
	default:
		w.warnOfLateAddress(in.Pod)
	}
	switch deadline, has := w.node.addressDeadline(r, in.Spec); {
	case !has:
	case time.Now().Before(deadline):
		rest = min(rest, time.Until(deadline))
	case !w.run.deadlineReported:
		w.run.deadlineReported = true
		w.node.Metrics.Failed(string(lifecycle.AddressDeadline))
		w.events.Warning(in.Pod, string(lifecycle.AddressDeadline), "no confirmed address within %s; the pod is marked failed until there is one", w.node.AddressDeadline)
	}
	return rest
}

func (w *worker) warnOfLateAddress(pod spec.Pod) {
	r := w.record()
	r.Wait.Warned = true
	w.store.Note(r)
	if w.history.launch.woke() {
		w.node.Metrics.Awaited(pod.Namespace, false)
	}
	late := "confirmed its address " + r.Machine.Address.String()
	if !r.Machine.Address.IsValid() {
		late = "got a lease from its network's DHCP server"
	}
	w.events.Warning(pod, "AddressOverdue", "the guest has not %s within %s; the node keeps waiting, and the pod recovers by itself", late, w.node.AddressWarning)
}

// addressDeadline returns when the current wait for the address is reported as a failure, if it ever is.
func (n *node) addressDeadline(r state.Record, wanted spec.VM) (deadline time.Time, has bool) {
	return r.Wait.Since.Add(n.AddressDeadline), n.AddressDeadline > 0 && !wanted.NoDeadline && !r.Wait.Since.IsZero()
}
