package machine

import (
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/lifecycle"
	"github.com/torpor/torpor/internal/machine/spec"
	"github.com/torpor/torpor/internal/machine/state"
)

// Status answers a pod's latest intent.
type Status struct {
	lifecycle.Report
	Generation string
	Revision   int64
	// Asked is when the generation came, and Steady is when the report last changed.
	Asked, Steady time.Time

	// Containers are in the order in which they start.
	Containers []ContainerStatus

	// The remaining fields are set once the pod has a VM.
	ID         string
	Hypervisor string
	// Used is true if a guest has run.
	Used bool
	// RunsContainers is false for a full-OS guest, and for one whose agent knows only the main container.
	RunsContainers bool
	Resize         ResizeStatus
	// Disks are the guest's claims.
	Disks []state.Disk
	// Ended is when a Finished VM ended.
	Ended time.Time
	// Snapshot is the reference of the VM's newest state, while the registry has that.
	Snapshot      string
	SnapshotBytes int64
	// Pushed is the time of the newest state that the registry has been given, and OnNode is false if only the registry has the VM.
	Pushed   time.Time
	OnNode   bool
	Size     spec.Size
	Rollback RollbackStatus
	// Rebooted is the pod's request for a boot, once that has begun.
	Rebooted string
}

// Container returns the status of the named container, which is zero if the pod has none.
func (s Status) Container(name string) ContainerStatus {
	if n := slices.IndexFunc(s.Containers, func(c ContainerStatus) bool { return c.Name == name }); n >= 0 {
		return s.Containers[n]
	}
	return ContainerStatus{}
}

// Restarts counts the restarts of all containers.
func (s Status) Restarts() (count int) {
	for _, c := range s.Containers {
		count += c.Restarts
	}
	return count
}

func (s Status) equal(other Status) bool { return reflect.DeepEqual(s, other) }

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
	s := Status{Report: v.report(pod), Generation: pod.Generation, Revision: pod.Revision, Asked: pod.asked, Steady: pod.shown.steady}
	if s.Report != pod.shown.report {
		s.Steady = time.Now()
	}
	s.Containers = v.containerStatuses(pod, s.Report)
	r := v.record
	if r.Pod.UID != pod.Pod.UID {
		return s
	}
	s.ID = r.ID
	s.Hypervisor = r.Machine.Platform.Hypervisor
	s.Used, s.RunsContainers = r.Used(), r.Machine.RunsContainers()
	s.Ended, s.Size, s.Rollback = r.Ended, r.Machine.Size, v.rollbackStatus(pod)
	s.Pushed, s.OnNode = r.Pushed, r.Stage != lifecycle.Saved || v.files.Err == nil
	if !r.Machine.RebootAsked(pod.Spec) {
		s.Rebooted = pod.Spec.Reboot
	}
	s.Resize, s.Disks = v.resizeStatus(pod.Spec), r.Machine.Disks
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
