package machine

import (
	"context"
	"errors"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/host/cgroup"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/monitor"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/netwatch"
	"github.com/torpor/torpor/snapshot"
	"github.com/torpor/torpor/vm"
)

const (
	// waitingSettleTime takes the place of lifecycle.SettleTime for a guest that was still waiting for its address.
	waitingSettleTime = 2 * time.Second
	// graceCheck is how often a guest is looked at during its grace period, whose end nothing announces.
	graceCheck = 500 * time.Millisecond
)

// run is what belongs to one hypervisor.
type run struct {
	instance vm.Instance
	phase    phase
	// monitor is nil until the guest runs, and again once it is being saved or stopped.
	monitor *monitor.Monitor
	// networkProblem says why there is no monitor for a guest that runs.
	networkProblem string
	// gate holds back the guest's packets after its last pause, until its clock is set.
	gate *monitor.Gate
	// tapChecked is when the guest's tap was last checked, and noTap is true if the hypervisor had lost it.
	tapChecked time.Time
	noTap      bool
	// limits are those that the hypervisor's cgroup is known to have.
	limits cgroup.Limits
	// deadlineReported is true once the pod has been told that its address is past the deadline.
	deadlineReported bool
	growth           growth
	// precopied is true once the step Precopy has had its turn.
	precopied bool
	// stallReported is true once the pod has been told that its guest waits for the registry.
	stallReported bool
}

// phase says how a hypervisor came to the worker, and whether its guest has had time to answer since.
type phase int

const (
	// started means that the guest's pod is Ready only by what the guest says.
	started phase = iota
	// justAdopted means that the guest ran before this daemon started, and has not had time to answer.
	justAdopted
	// justWoken means that the guest has woken from sleep, and has not had time to answer.
	justWoken
	// woken means that the guest has woken from sleep, and has had that time.
	woken
)

func (p phase) settling() bool { return p == justAdopted || p == justWoken }

func (p phase) afterSleep() bool { return p == justWoken || p == woken }

// afterSettling returns the phase once the guest has answered, or has had the time to.
func (p phase) afterSettling() phase {
	if p.afterSleep() {
		return woken
	}
	return started
}

func (r run) guestStatus() monitor.Status {
	status := r.monitor.Status()
	if r.networkProblem != "" {
		status.Address = netwatch.Evidence{Problem: r.networkProblem}
	}
	return status
}

// attend looks after a VM that has no step to take, and returns how soon it has more to do.
func (w *worker) attend(ctx context.Context, in spec.Intent) time.Duration {
	r := w.record()
	if r.Stage == lifecycle.Saved && (in.Want == lifecycle.Keep || in.Want == lifecycle.Release && r.Aside) {
		// No replacement pod may ever come. One that does gets the same address, if that is still free.
		_ = w.node.Network.Release(r.ID) // The next pass tries again.
	}
	if r.Pod == in.Pod && in.Spec.Owner != "" && in.Spec.Owner != r.Owner {
		// Another controller has adopted the pod.
		r.Owner, r.Machine.Controller = in.Spec.Owner, in.Spec.Controller
		w.store.Note(r)
	}
	if r.Asleep() {
		return w.attendSleeping(in)
	}
	w.tap.Release()
	if w.run.instance == nil {
		return lifecycle.ResyncPeriod
	}
	monitor.TrimConsole(w.dir().Console())
	switch {
	case r.Stage != lifecycle.Live:
	case w.seen.presence == lifecycle.Paused:
		// A guest that has waited for the disk was running, so it goes on even before the API server has been heard.
		if in.Want == lifecycle.Unknown && monitor.WaitsForDisk(ctx, w.run.instance) {
			_ = w.runOn(ctx) // The next pass tries again.
		}
	case in.Want == lifecycle.Run, in.Want == lifecycle.Delete, in.Want == lifecycle.Hibernate && in.Spec.PastDeadline():
		defer w.notify()
		return w.attendRunning(ctx, in)
	case w.seen.presence == lifecycle.Running && !r.Machine.Memory.NeedsIdentity:
		// A guest needs its clock set even while its pod is unknown or its save fails. A new fork's setup needs the pod.
		_ = w.ensureMonitor(ctx, in) // The next pass tries again.
	}
	return lifecycle.ResyncPeriod
}

// attendRunning keeps the monitor of a guest that its pod wants running, or that is ending, in step with the pod.
func (w *worker) attendRunning(ctx context.Context, in spec.Intent) time.Duration {
	w.keepHeadroom()
	w.followResources(in)
	if in.Want == lifecycle.Run && !w.run.noTap && !w.seen.noDisk && w.repairTap(in) {
		w.run.noTap = true
		w.mailbox.restartClock(in.Pod.UID)
		return 0
	}
	if err := w.ensureMonitor(ctx, in); err != nil {
		w.run.networkProblem = err.Error()
		w.run.phase = w.run.phase.afterSettling()
		return min(w.awaitAddress(in), lifecycle.RetryDelay.Max/4)
	}

	m := w.run.monitor
	now := m.Status()
	if r, changed := m.Remember(w.record(), now); changed {
		w.store.Note(r)
	}
	ends := in.Want == lifecycle.Delete && !w.node.archives(in.Spec) || in.Spec.PastDeadline()
	if r := w.record(); ends && r.Machine.Memory.Terminated.IsZero() {
		r.Machine.Memory.Terminated = time.Now()
		w.store.Note(r)
	}
	terminate := ends || !rebootingSince(w.record().Machine.Memory, in).IsZero()
	rest := m.Reconcile(in, w.record(), now, terminate, w.exportImage(in))

	v := w.view()
	pod := v.find(in.Pod.UID)
	facts, settleLeft := v.facts(pod), v.settleLeft(pod)
	if facts.Answered() || settleLeft <= 0 {
		w.run.phase = w.run.phase.afterSettling()
	}
	rest = min(rest, w.detectIdle(in))
	if facts.AgentDue {
		rest = min(rest, lifecycle.SettleTime-time.Since(now.Since))
	}
	switch {
	case w.run.phase.settling():
		return min(rest, settleLeft)
	case in.Want == lifecycle.Delete, terminate:
		return min(rest, graceCheck)
	}
	m.ReportCrash(in.Pod, now)
	if !facts.Address.Confirmed {
		return min(rest, w.awaitAddress(in))
	}
	w.addressConfirmed(in.Pod)
	if facts.Healthy() {
		w.guestHasWoken()
		w.measureLaunch(in.Pod)
	}
	return rest
}

// settleLeft returns how much longer a guest that was taken back may take to answer.
func (v *view) settleLeft(pod *claimant) time.Duration {
	limit := lifecycle.SettleTime
	if !v.record.Wait.Since.IsZero() {
		limit = waitingSettleTime
	}
	// The guest may have been woken long before the API server was heard.
	return limit - min(time.Since(v.guest.Since), time.Since(pod.since))
}

// ensureMonitor starts a monitor if there is none, or if the guest has been given another address.
func (w *worker) ensureMonitor(ctx context.Context, in spec.Intent) error {
	last := w.run.monitor.Status()
	if w.run.monitor != nil && !last.Moved() {
		return nil
	}
	w.stopMonitor()
	// A guest that was taken back may have lost its DHCP lease, or the node its subnet.
	nic, address, err := w.connect(w.record(), in.Spec)
	if err != nil {
		return err
	}
	external := w.node.Network.ExternalDHCP(w.record().NIC())
	w.noteAddress(address, external, last.LookedUp)

	r, launch := w.record(), w.history.launch
	setup := guest.Setup{Booted: launch.restored() && r.Machine.HasAgent(), Pod: r.Pod.UID, Address: address, ExternalLease: external, MTU: w.node.Network.MTU(r.NIC())}
	if r.Machine.Memory.NeedsIdentity {
		setup.Identity = guest.Identity{Pod: in.Pod.UID, MAC: r.Machine.MAC, Hostname: in.Spec.Advice.Hostname, MachineID: r.Machine.MachineID}
	}
	m := monitor.Start(ctx, monitor.Config{
		Instance: w.run.instance, NIC: nic, Address: address, Dir: w.dir(), Record: r, Setup: setup, Gate: w.run.gate,
		RunBegan:       w.view().runBegan(),
		WokeFromSleep:  w.run.phase.afterSleep(),
		PassedProbes:   w.run.phase == justWoken,
		LeaseInDoubt:   external && (w.run.phase.settling() || r.Machine.Memory.Restored),
		WatchAddress:   func(ctx context.Context, report func(netwatch.Evidence)) { w.node.Network.Watch(ctx, r.NIC(), report) },
		WaitedForPages: w.waitedForPages(),
		PodConfig:      w.node.podConfig, Events: w.events, Metrics: w.node.Metrics, Changed: w.mailbox.wake,
	})
	w.run.monitor, w.run.tapChecked = m, time.Now()
	if in.Want == lifecycle.Unknown {
		// The tap may have been lost while no daemon ran, so its first check is not put off.
		w.run.tapChecked = time.Time{}
	}
	if remote := w.remote(in); remote != nil && launch.restored() && launch.kind != sleepWake {
		if in.Spec.MustRestore {
			m.Go(func(ctx context.Context) { w.owner.UntagForOperator(ctx, remote, r) })
		}
		if r.Snapshot.Digest != "" {
			m.Go(func(ctx context.Context) { w.owner.CheckTagAfterWake(ctx, remote, r) })
		}
	}
	w.publish()
	return nil
}

// stopMonitor forgets what the guest has said, because that says nothing of its next run.
func (w *worker) stopMonitor() {
	m := w.run.monitor
	if m != nil {
		m.Stop()
	}
	w.run.monitor, w.run.networkProblem = nil, ""
	w.idle.Reset()
	if m != nil {
		w.store.Remember(m.Status().Apply(w.record()))
	}
}

// releaseInstance frees the handles on the hypervisor, and leaves that as it is.
func (w *worker) releaseInstance() {
	w.stopMonitor()
	if w.run.instance != nil {
		w.run.instance.Release()
	}
	w.run.instance, w.run.noTap = nil, false
}

// resume lets a paused guest run, after which its files are no longer a snapshot.
func (w *worker) resume(ctx context.Context, _ spec.Intent) error {
	if err := snapshot.Revoke(w.dir().Data()); err != nil {
		return err
	}
	w.closeGate(w.run.instance)
	err := w.run.gate.Resume(ctx, w.run.instance, w.run.monitor)
	if errors.Is(err, vm.ErrDiskFull) {
		w.run.monitor.StopProbes()
		return lifecycle.Because(lifecycle.Storage, err)
	}
	return lifecycle.Because(lifecycle.Hypervisor, err)
}

// runOn undoes a pause or a save that is not to count, even if ctx has ended.
func (w *worker) runOn(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lifecycle.QueryTimeout)
	defer cancel()
	return w.resume(ctx, spec.Intent{})
}

// closeGate holds back the packets for a guest whose agent will set its clock when it resumes.
// Paused is the guest's hypervisor if that is paused already, and otherwise nil.
func (w *worker) closeGate(paused vm.Instance) {
	w.run.gate.Open()
	w.run.gate = nil
	setsClock := w.record().Machine.HasAgent() && !w.history.launch.booting()
	if w.run.monitor != nil {
		setsClock = w.run.monitor.AgentConnected()
	}
	if setsClock && w.node.Taps != nil {
		w.run.gate = monitor.CloseGate(w.node.Taps, w.record().NIC(), paused, w.node.Log.With("vm", w.name.VM))
	}
}
