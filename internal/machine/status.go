package machine

import (
	"cmp"
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/snapshot"
)

// Status answers a pod's latest intent.
type Status struct {
	lifecycle.Report
	Generation string
	// Asked is when the generation came, and Steady when the report last changed.
	Asked, Steady time.Time

	// The rest is set once the pod owns a machine.
	ID                 string
	Image, ImageDigest string
	Hypervisor         string
	// Used means that a guest has run.
	Used bool
	// Launched is when the current run of the command began.
	Launched, Ended time.Time
	Restarts        int
	// Last is the last run that ended, if one has.
	Last     guest.Exit
	LastCode uint8
	// Snapshot is set while the registry holds the machine's newest state.
	Snapshot      string
	SnapshotBytes int64
}

// Status returns false for a pod that has no machine and wants none.
func (m *Manager) Status(uid string) (Status, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	w := m.byPod[uid]
	if w == nil {
		return Status{}, false
	}
	pod := w.find(uid)
	status := w.status(pod)
	pod.glimpsed = pod.glimpsed || status != pod.shown
	return status, true
}

func (w *worker) status(pod *claimant) Status {
	if report := w.report(pod); report != pod.report {
		pod.report, pod.steady = report, time.Now()
	}
	status := Status{Report: pod.report, Generation: pod.Generation, Asked: pod.asked, Steady: pod.steady}
	if r := w.current(); r.Pod.UID == pod.Pod.UID {
		status.ID, status.Image, status.ImageDigest, status.Hypervisor = r.ID, r.Machine.Image, r.Machine.Config.Digest, r.Machine.Platform.Hypervisor
		status.Used, status.Launched, status.Ended, status.Restarts = r.used(), w.began(), r.Ended, r.Restarts+r.Reruns
		status.Last, status.LastCode = r.Exit, r.ExitCode
		if r.Stage == lifecycle.Saved && w.pushed() {
			status.Snapshot, status.SnapshotBytes = r.Snapshot.Reference+"@"+r.Snapshot.Digest, r.Snapshot.Bytes
		}
	}
	return status
}

// pushed is false for a snapshot that went to a registry which the node no longer uses.
func (w *worker) pushed() bool {
	return w.Remote != nil && !w.files.disowned && w.record.Snapshot.Reference == w.Remote.Reference(w.record.repository())
}

func (w *worker) facts(pod *claimant) lifecycle.Facts {
	r := w.record
	f := lifecycle.Facts{
		Stage: r.Stage, VM: w.presence, Owned: r.Pod.UID == pod.Pod.UID, Used: r.used(),
		Copy: pod.Spec.From.name() != "", Archive: w.archives(pod.Spec),
		Aside: r.Aside, Announced: w.announced(), NoDisk: w.noDisk, NoPort: w.noPort,
		Registry: w.Remote != nil && !r.Aside, Local: w.localErr == nil, Pushed: w.pushed(),
		Unsure: unsure(w.localErr), Damaged: w.files.damaged,
		Sealed: w.files.seal == snapshot.Sealed, Touched: w.files.seal == snapshot.Touched, Disowned: w.files.disowned,
		Settling: w.settling, Wait: r.Wait, ExitCode: r.ExitCode, Cause: r.Cause, Removed: r.Removed,
		Doing: w.doing.step, Progress: w.progress, Since: pod.since,
	}
	if pod.Pod == w.troubled {
		f.Problem = w.problem
	}
	f.Problem = cmp.Or(f.Problem, pod.refusal.Problem)
	w.addUpkeep(&f, pod.Want)
	w.addHeard(&f, pod)
	w.addSleep(&f, pod)
	if deadline, ok := w.deadline(pod.Spec); ok {
		f.Expired = !w.settling && !time.Now().Before(deadline)
	}
	return f
}

func (w *worker) report(pod *claimant) lifecycle.Report {
	holder := w.serving()
	if pod == holder || pod.Want.Leaving() {
		return lifecycle.Render(pod.Want, w.facts(pod))
	}

	refuse := func(reason lifecycle.Reason, message string) lifecycle.Report {
		return lifecycle.Report{State: lifecycle.Failed, Reason: reason, Message: lifecycle.Clean(message)}
	}
	namesake := holder.Pod.Namespace == pod.Pod.Namespace && holder.Pod.Name == pod.Pod.Name
	switch {
	case pod.Spec.Refusal != "":
		return refuse(lifecycle.InvalidPod, pod.Spec.Refusal)
	case pod.refusal.Reason != "":
		return lifecycle.Render(pod.Want, lifecycle.Facts{VM: lifecycle.Absent, Problem: pod.refusal.Problem, Since: pod.since})
	case (holder.Want == lifecycle.Run || holder.Want == lifecycle.Hibernate) && !namesake:
		return refuse(lifecycle.NameInUse, fmt.Sprintf("another pod on this node has the VM name %s; choose another name", w.name))
	}
	message := fmt.Sprintf("waiting for an earlier pod to give up the VM name %s, since %s", w.name, pod.since.UTC().Format(time.RFC3339))
	if w.problem.Message != "" && holder.Pod.Namespace == pod.Pod.Namespace {
		message += "; its last error: " + w.problem.Message
	}
	return lifecycle.Report{State: lifecycle.Creating, Reason: "AwaitingName", Message: lifecycle.Clean(message)}
}
