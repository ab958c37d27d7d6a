package machine

import (
	"fmt"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/lifecycle"
)

// Status answers a pod's latest intent.
type Status struct {
	lifecycle.Report
	Generation string
	// Asked is when the generation came, and Steady is when the report last changed.
	Asked, Steady time.Time

	// The remaining fields are set once the pod has a VM.
	ID                 string
	Image, ImageDigest string
	Hypervisor         string
	// Used is true if a guest has run.
	Used bool
	// Launched is when the current run of the command began.
	Launched, Ended time.Time
	Restarts        int
	// Last and LastCode describe the last run that ended, if one has.
	Last     guest.Exit
	LastCode uint8
	// Snapshot is the reference of the VM's newest state, while the registry has that.
	Snapshot      string
	SnapshotBytes int64
}

// shown is what a pod has been told. No decision reads it.
type shown struct {
	// report is the last that was rendered, and steady is since when it has been the same.
	report lifecycle.Report
	steady time.Time
	// notified is the last status of which the observer was told. misread is true if someone has read another since.
	notified Status
	misread  bool
	// pendingSince is since when the pod has been neither ready nor hibernated.
	pendingSince time.Time
}

func (s *shown) remember(status Status) { s.report, s.steady = status.Report, status.Steady }

// enter keeps pendingSince, which starts over when a hibernation begins or ends.
func (s *shown) enter(now, was lifecycle.State) {
	switch {
	case now == lifecycle.Ready, now == lifecycle.Hibernated:
		s.pendingSince = time.Time{}
	case s.pendingSince.IsZero(), (now == lifecycle.Hibernating) != (was == lifecycle.Hibernating):
		s.pendingSince = time.Now()
	}
}

func (v *view) status(pod *claimant) Status {
	s := Status{Report: v.report(pod), Generation: pod.Generation, Asked: pod.asked, Steady: pod.shown.steady}
	if s.Report != pod.shown.report {
		s.Steady = time.Now()
	}
	r := v.guest.Apply(v.record)
	if r.Pod.UID != pod.Pod.UID {
		return s
	}
	s.ID = r.ID
	s.Image, s.ImageDigest = r.Machine.Image, r.Machine.Config.Digest
	s.Hypervisor = r.Machine.Platform.Hypervisor
	s.Used = r.Used()
	s.Launched, s.Ended = v.runBegan(), r.Ended
	s.Restarts = r.Restarts + r.Reruns
	s.Last, s.LastCode = r.Exit, r.ExitCode
	if r.Stage == lifecycle.Saved && v.pushed {
		s.Snapshot = r.Snapshot.Reference + "@" + r.Snapshot.Digest
		s.SnapshotBytes = r.Snapshot.Bytes
	}
	return s
}

// report describes the VM to the served pod, and tells any other pod why it does not have the name.
func (v *view) report(pod *claimant) lifecycle.Report {
	served := v.served()
	if pod.Want.Leaving() || pod.Pod == served.Pod {
		return lifecycle.Render(pod.Want, v.facts(pod))
	}
	refuse := func(reason lifecycle.Reason, message string) lifecycle.Report {
		return lifecycle.Report{State: lifecycle.Failed, Reason: reason, Message: lifecycle.Clean(message)}
	}
	switch {
	case pod.Spec.Refusal != "":
		return refuse(lifecycle.InvalidPod, pod.Spec.Refusal)
	case pod.refusal.Reason != "":
		return lifecycle.Render(pod.Want, lifecycle.Facts{VM: lifecycle.Absent, Problem: pod.refusal.Problem, Since: pod.since})
	case (served.Want == lifecycle.Run || served.Want == lifecycle.Hibernate) && served.Pod.Name != pod.Pod.Name:
		return refuse(lifecycle.NameInUse, fmt.Sprintf("another pod on this node has the VM name %s; choose another name", v.name.VM))
	}
	message := fmt.Sprintf("waiting for an earlier pod to give up the VM name %s, since %s", v.name.VM, pod.since.UTC().Format(time.RFC3339))
	if problem := v.attempt.problem.Message; problem != "" {
		message += "; its last error: " + problem
	}
	return lifecycle.Report{State: lifecycle.Creating, Reason: "AwaitingName", Message: lifecycle.Clean(message)}
}
