package machine

import (
	"os"
	"time"

	"github.com/torpor/torpor/internal/base/sparse"
	"github.com/torpor/torpor/internal/host/hoststat"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/metrics"
)

// unclaimed is how the census counts a machine that waits for a successor.
const unclaimed = "unclaimed"

func (m *Manager) census() metrics.Census {
	census := metrics.Census{ByState: map[string]int{unclaimed: 0}}
	for _, state := range []lifecycle.State{lifecycle.Creating, lifecycle.Ready, lifecycle.Hibernating, lifecycle.Hibernated, lifecycle.Failed} {
		census.ByState[string(state)] = 0
	}
	running := map[*watch]record{}
	m.mu.Lock()
	census.ByState[damagedState] = len(m.damaged)
	for uid, w := range m.byPod {
		if w.watch != nil {
			running[w.watch] = w.record
		}
		pod := w.find(uid)
		switch report := w.report(pod); {
		case report.Withheld || report.State == "":
		case report.Gone:
			census.ByState[unclaimed]++
		default:
			census.ByState[string(report.State)]++
			if report.Overdue {
				census.AddressOverdue++
			}
			one := metrics.Pod{VM: w.name, Pod: pod.Pod.Name, Namespace: pod.Pod.Namespace, Restarts: pod.shown.Restarts}
			one.MaySleep, one.Asleep = report.Sleep.Allowed, report.Sleep.Asleep
			one.Counted = one.Restarts > 0 || pod.shown.Running
			if since := pod.restless; !since.IsZero() {
				one.State, one.Reason, one.Pending = string(report.State), string(report.Reason), time.Since(since)
			}
			census.Pods = append(census.Pods, one)
		}
	}
	m.mu.Unlock()

	for t, r := range running {
		census.Running = append(census.Running, m.usage(t, r))
	}
	host, hostErr := hoststat.Read()
	if size, free, err := sparse.Space(m.Dir); err == nil && hostErr == nil {
		census.Host = metrics.Host{CPU: host.CPU, MemoryUsed: host.MemoryUsed, StorageFree: free, StorageTotal: size}
	}
	return census
}

// usage leaves at zero what cannot be read, as when the VM has just ended.
func (m *Manager) usage(t *watch, r record) metrics.Usage {
	u := metrics.Usage{VM: r.Name, Pod: r.Pod.Name, Namespace: r.Pod.Namespace, Backend: r.Machine.Platform.Hypervisor}
	process, _ := Guest{watch: t}.Usage()
	u.CPU, u.MemoryBytes = process.CPU, process.MemoryBytes
	u.Throttled, u.ThrottledPeriods = m.Cgroups.Throttled(r.ID)
	u.Received, u.Sent, _ = m.Network.Traffic(r.ID)
	if disk, err := os.Stat(m.pathOf(r, dataDir, diskFile)); err == nil {
		u.DiskBytes = sparse.Allocated(disk)
	}
	return u
}

// count records how a step has ended.
func (w *worker) count(t task, err error) {
	succeeded, reason := err == nil, ""
	if !succeeded {
		reason = string(reasonOf(err))
	}
	if why := lifecycle.Reason(reason); why.Permanent() && why == w.problem.Reason {
		return // It was only looked at again.
	}
	switch t.step {
	case lifecycle.Save:
		w.Metrics.Attempted(metrics.Save, succeeded)
		if t.Want != lifecycle.Delete {
			w.Metrics.Hibernating(t.Pod.Namespace, "save", succeeded)
			w.Metrics.Served("update", reason)
		}
	case lifecycle.Push:
		w.Metrics.Attempted(metrics.Push, succeeded)
		w.Metrics.Hibernating(t.Pod.Namespace, "push", succeeded)
	case lifecycle.Archive:
		w.Metrics.Attempted(metrics.Push, succeeded)
	case lifecycle.Pull:
		w.Metrics.Attempted(metrics.Pull, succeeded)
	case lifecycle.Restore:
		w.Metrics.Attempted(metrics.Wake, succeeded)
		w.Metrics.Served("update", reason)
	case lifecycle.Claim, lifecycle.Build, lifecycle.Boot, lifecycle.Clone:
		if t.step == lifecycle.Clone && t.Spec.From.Dir != "" {
			w.Metrics.Attempted(metrics.CloneFromDir, succeeded)
		}
		// Each pod counts once as a success, when it first has state.
		if r := w.record; !succeeded || t.step != lifecycle.Build && r.used() && r.Restarts == 0 && r.Stage != lifecycle.Discarded {
			w.Metrics.Served("create", reason)
		}
	case lifecycle.Erase:
		w.Metrics.Served("delete", reason)
	default:
	}
}

// unfinished names what a stored machine was in the middle of, if anything.
func (r record) unfinished(registry bool) string {
	switch {
	case !r.used():
		return "create"
	case r.Stage == lifecycle.Saved && registry && r.Snapshot.Reference == "" && !r.asleep():
		return "hibernate"
	case r.Stage == lifecycle.Parting || r.Stage == lifecycle.Discarded:
		return "delete"
	default:
		return ""
	}
}
