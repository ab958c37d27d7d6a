package machine

import (
	"cmp"
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
	"github.com/torpor/torpor/metrics"
)

// launch is a start of a guest that has not become healthy yet. The zero value is none.
type launch struct {
	kind  launchKind
	began time.Time
}

type launchKind int

const (
	noLaunch launchKind = iota
	coldBoot
	// diskClone is the first boot from a copy of another VM's disk.
	diskClone
	// memoryClone continues a copy of another VM's memory.
	memoryClone
	localWake
	pulledWake
	sleepWake
)

func (l launch) booting() bool { return l.kind == coldBoot || l.kind == diskClone }

func (l launch) woke() bool {
	return l.kind == localWake || l.kind == pulledWake || l.kind == sleepWake
}

// restored reports whether the guest starts from saved memory.
func (l launch) restored() bool { return l.woke() || l.kind == memoryClone }

// measureLaunch ends the launch of a guest that is healthy.
func (w *worker) measureLaunch(pod spec.Pod) {
	l, m, hypervisor := w.history.launch, w.node.Metrics, w.record().Machine.Platform.Hypervisor
	switch took := time.Since(l.began); l.kind {
	case noLaunch:
	case coldBoot:
		m.Booted(pod.Namespace, hypervisor, took)
	case diskClone, memoryClone:
		m.Cloned(pod.Namespace, hypervisor, took)
	case localWake, pulledWake:
		m.Woke(l.kind == pulledWake, took)
	case sleepWake:
		m.WokeFromSleep(took)
	}
	// A restored guest keeps its reservation, since it maps its memory only as it uses it.
	if l.booting() {
		w.node.admission.release(w.record().ID)
	}
	w.history.launch = launch{}
}

// countStep records how a step has ended.
func (w *worker) countStep(t task, err error) {
	m, succeeded := w.node.Metrics, err == nil
	var reason lifecycle.Reason
	if !succeeded {
		reason = lifecycle.ReasonOf(err)
	}
	// A permanent failure counts once, however often it is looked at again.
	if reason.Permanent() && reason == w.attempt.problem.Reason || reason == lifecycle.StateDiscarded {
		return
	}
	switch t.step {
	case lifecycle.Save:
		m.Attempted(metrics.Save, succeeded)
		if t.Want != lifecycle.Delete {
			m.Hibernating(t.Pod.Namespace, "save", succeeded)
			m.Served("update", string(reason))
		}
	case lifecycle.Push:
		m.Attempted(metrics.Push, succeeded)
		m.Hibernating(t.Pod.Namespace, "push", succeeded)
	case lifecycle.Archive:
		m.Attempted(metrics.Push, succeeded)
	case lifecycle.Pull:
		m.Attempted(metrics.Pull, succeeded)
	case lifecycle.Restore:
		m.Attempted(metrics.Wake, succeeded)
		m.Served("update", string(reason))
	case lifecycle.Claim, lifecycle.Build, lifecycle.Boot, lifecycle.Clone:
		if t.step == lifecycle.Clone && t.Spec.From.Dir != "" {
			m.Attempted(metrics.CloneFromDir, succeeded)
		}
		// Each pod counts once as a success, when it first has state.
		if r := w.record(); !succeeded || t.step != lifecycle.Build && r.Used() && r.Restarts == 0 {
			m.Served("create", string(reason))
		}
	case lifecycle.RollBack:
		m.RolledBack(succeeded)
	case lifecycle.Erase:
		m.Served("delete", string(reason))
	default:
	}
}

// countUnfinished records what a stored VM was in the middle of when the last daemon ended.
func (n *node) countUnfinished(r state.Record) {
	switch {
	case r.Machine.IsVolume():
	case !r.Used():
		n.Metrics.Resumed("create")
	case r.Hibernated() && n.Remote != nil && r.Snapshot.Reference == "":
		n.Metrics.Resumed("hibernate")
	case r.Stage == lifecycle.Parting, r.Stage == lifecycle.Discarded:
		n.Metrics.Resumed("delete")
	}
}

// collectMetrics answers a scrape.
func (n *node) collectMetrics() metrics.Inventory {
	all := metrics.Inventory{ByState: map[string]int{unclaimedState: 0, suspendedState: 0, damagedState: len(n.damaged.List())}}
	for _, s := range []lifecycle.State{lifecycle.Creating, lifecycle.Ready, lifecycle.Hibernating, lifecycle.Hibernated, lifecycle.Failed} {
		all.ByState[string(s)] = 0
	}
	for _, v := range n.workers.views() {
		if v.run.monitor != nil {
			all.Running = append(all.Running, v.usage())
		}
		for _, pod := range v.pods {
			v.addPodMetrics(&all, &pod)
		}
	}
	host, hostErr := hoststat.Read()
	if size, free, err := sparse.Space(n.Dir); err == nil && hostErr == nil {
		all.Host = metrics.Host{CPU: host.CPU, MemoryUsed: host.MemoryUsed, StorageFree: free, StorageTotal: size}
	}
	return all
}

func (v *view) addPodMetrics(all *metrics.Inventory, pod *claimant) {
	report, notified := v.report(pod), pod.shown.notified
	switch {
	case report.Withheld, report.State == "":
		return
	case report.Gone && v.record.Machine.Lifetime.Limited() && !v.record.Aside:
		all.ByState[suspendedState]++
		return
	case report.Gone:
		all.ByState[unclaimedState]++
		return
	}
	all.ByState[string(report.State)]++
	if report.Overdue {
		all.AddressOverdue++
	}
	one := metrics.Pod{
		VM: v.name.VM, Pod: pod.Pod.Name, Namespace: pod.Pod.Namespace, MaySleep: report.Sleep.Allowed, Asleep: report.Sleep.Asleep,
		Restarts: notified.Restarts(), Counted: notified.Restarts() > 0 || notified.Running,
	}
	if one.Asleep {
		one.SavedBytes = v.record.Sleep.MemoryBytes
	}
	if since := pod.shown.pendingSince; !since.IsZero() {
		one.State, one.Reason = string(report.State), string(report.Reason)
		one.Pending = time.Since(since)
	}
	if r := v.record; r.Pod == pod.Pod && r.Used() {
		one.Pushed = cmp.Or(r.Pushed, pod.Spec.Created)
		if _, scheduled := r.NextCheckpoint(pod.Spec); scheduled {
			one.CheckpointEvery = pod.Spec.CheckpointEvery
		}
	}
	all.Pods = append(all.Pods, one)
}

// usage leaves at zero whatever cannot be read, as when the hypervisor has just ended.
func (v *view) usage() metrics.Usage {
	r := v.record
	process, _ := v.run.monitor.Guest().Usage()
	u := metrics.Usage{VM: r.Name, Pod: r.Pod.Name, Namespace: r.Pod.Namespace, Backend: r.Machine.Platform.Hypervisor, CPU: process.CPU, MemoryBytes: process.MemoryBytes}
	u.Throttled, u.ThrottledPeriods = v.node.Cgroups.Throttled(r.ID)
	u.Received, u.Sent, _ = v.node.Network.Traffic(r.ID)
	if disk, err := os.Stat(v.node.root.Dir(r.ID).File(state.DiskFile)); err == nil {
		u.DiskBytes = sparse.Allocated(disk)
	}
	return u
}
