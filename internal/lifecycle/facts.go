package lifecycle

import (
	"net/netip"
	"slices"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/netwatch"
)

// Facts is what is known of a VM now, from the point of view of one pod.
type Facts struct {
	Stage Stage
	VM    Presence
	// Owned is true if the VM belongs to this pod.
	Owned bool
	// Used is true if a guest has run, so that there is state to lose.
	Used bool
	// Obsolete is true if a VM that is not Used no longer fits its pod, or its name has gained other state.
	Obsolete bool
	// Copy is true if the pod starts from another guest's memory and disk.
	Copy bool
	// Archive is true if the VM is to be pushed when its pod is deleted. ArchiveDone is true
	// once that has happened, or has been given up.
	Archive, ArchiveDone bool
	// NoDisk and NoTap are true if someone has removed the disk or the tap of a Live VM.
	NoDisk, NoTap bool
	// RemovalAsked is true while an administrator waits for `torpor vm rm`.
	RemovalAsked bool
	// ForkDue is true if it is time to capture the VM for the forks that wait for it.
	ForkDue bool
	// WriteDue is true if the guest has come to use much memory that its memory file lacks.
	WriteDue bool
	// MemoryNeeded is true if the host is about to run out of memory, and is to get this guest's.
	MemoryNeeded bool
	// PrecopyDue is true if the registry is to get most of a running guest before that is saved.
	PrecopyDue bool
	// PastDeadline is true once the pod has been active for longer than it allows.
	PastDeadline bool

	SnapshotFacts
	OwnershipFacts
	SleepFacts
	GuestFacts
	VolumeFacts
	ResizeFacts
	CheckpointFacts

	// ExitCode and Cause say how a Finished VM ended. Removed is true if an administrator ended it.
	ExitCode uint8
	Cause    string
	Removed  bool
	// Interrupted says why a Finished VM's containers were ended, if that was for exceeding a limit.
	Interrupted Reason

	// Postponed is the step that has failed and is waiting out its back-off, if there is one.
	Postponed Step
	// Doing is the step under way. Its effects are not in these facts yet.
	Doing Step
	// Progress says how far a long step has come.
	Progress string
	Problem  Problem
	// Since is when the VM last stopped being as its pod wants it.
	Since time.Time
}

// SnapshotFacts describe the copies of a Saved VM.
type SnapshotFacts struct {
	// Registry is true if the node has a registry for this VM's snapshots.
	Registry bool
	// Local is true if the snapshot is on this node, and Pushed if it is in the registry.
	Local, Pushed bool
	// Unsure is true if the local snapshot could not be read, and may be whole.
	Unsure bool
	// Damaged is true if the local files are not as they were saved. Someone may still repair them.
	Damaged bool
	// Sealed is true if the local snapshot is as it was indexed, and Touched if it has been written to since.
	Sealed, Touched bool
	// Partial is true if the VM's files still lack pages that only the registry has. That may be so in any stage.
	Partial bool
	// PullCheckDue is true if it is time to look after a lazy pull.
	PullCheckDue bool
	// Disowned is true if a command has said not to count on the registry's copy.
	Disowned bool
	// Confirmed is true if the tag and every blob have been seen since the pod began to leave.
	Confirmed bool
	// Surplus is true if the pod is leaving, and the node has no more use for the VM.
	Surplus bool
	// VerifyDue is true if it is time to read the registry's whole copy.
	VerifyDue bool
	// Verified is true if a copy at least as new has just been verified elsewhere, so that the local one may go.
	Verified bool
	// TagCheckDue is true if it is time to check that the tag still names the snapshot.
	TagCheckDue bool
}

// OwnershipFacts describe the VM's place in the Lease of its name.
type OwnershipFacts struct {
	// Announced is true if the Lease names the pushed snapshot. It is false for a new fork, until the step Announce makes that an ordinary hibernated VM.
	Announced bool
	// Outdated is true if the name has newer state than this VM, or its state has been discarded.
	Outdated bool
	// NameLost is true if a stopped VM's name has gone on without its state.
	NameLost bool
	// StateDiscarded is true if someone has discarded a stopped VM's state from another node, or has deleted the pod of a fork that has yet to run.
	StateDiscarded bool
	// Aside is true once a VM that has lost its name is kept under another.
	Aside bool
	// ControllerUnchecked is true if the VM's state may end with its controller, and the node has not asked about that since the pod began to leave.
	ControllerUnchecked bool
	// LeaseCheckDue is true if it is time to read the Lease again.
	LeaseCheckDue bool
}

// SleepFacts describe a VM that is saved while its guest is idle, and woken on demand.
type SleepFacts struct {
	// MaySleep is true if the pod allows sleep, and GuestIdle if its guest has been idle for long enough.
	MaySleep, GuestIdle bool
	// Asleep is true if the VM is Saved while its pod is told that it runs.
	Asleep bool
	// TapHeld is true while the node answers on a sleeping VM's tap.
	TapHeld bool
	// Demanded is true if a packet, a session or the pod needs the guest awake.
	Demanded bool
	// WakeOverdue is true if the guest has been out of reach for too long to count as ready.
	WakeOverdue bool
	// JustWoken is true while a guest that has woken from sleep has not answered yet.
	JustWoken bool
	// SleepAddress is the address that the pod keeps while it is Asleep or JustWoken.
	SleepAddress netip.Addr
}

// VolumeFacts describe the volumes of a VM's claims.
type VolumeFacts struct {
	// VolumesMissing is true if the VM cannot start before a volume is attached, or its claims are looked at again.
	VolumesMissing bool
	// VolumesHeld is true if any volume is attached to the VM.
	VolumesHeld bool
	// VolumesUnpushed is true if the pod waits for a volume that it has written to, and that only this node has.
	VolumesUnpushed bool
}

// ResizeFacts describe a VM whose pod or claims ask for another size, or for a boot.
type ResizeFacts struct {
	// GrowDue is true if a disk is to grow, and the guest can be told so.
	GrowDue bool
	// RebootDue is true if the pod asks for a boot, outright or to apply a change of its resources.
	RebootDue bool
	// DiskOnly is true if a Saved VM is to boot from its disks, because its memory cannot resume.
	DiskOnly bool
	// Rebooting is true once the containers have been told to end for that, and RebootOverdue once their grace period has passed.
	Rebooting, RebootOverdue bool
	// Resizing is true if only a change of its resources has asked for that.
	Resizing bool
}

// GuestFacts describe a running guest.
type GuestFacts struct {
	Address netwatch.Evidence
	Agent   guest.Status
	// Health is that of the main container, and Others are the pod's other containers, in the order in which they start.
	Health probe.Verdict
	Others []Container
	// FullOS is true if the guest boots its own operating system, and so need not have an agent.
	FullOS bool
	// AgentDue is true if a full-OS guest had an agent, which has not had time to answer again.
	AgentDue bool
	// Restored is true if the guest has been woken since it booted.
	Restored bool
	// NeedsIdentity is true while a fork or clone still has the MAC and hostname of its source.
	NeedsIdentity bool
	// StaleConfig is true if the guest's volumes are another pod's, or hold an expired token.
	StaleConfig bool
	// ConfigProblem says what the pod names that the node cannot get, such as a Secret.
	ConfigProblem string
	// PullProblem says why the main container does not get an image that it needs.
	PullProblem Problem
	// Stall says what the guest is waiting for, if the registry is slow to send a page.
	Stall string
	// Draining is true while the node has yet to read the end of the containers' output.
	Draining bool
	// Grace is true if the guest can be asked to end, and its grace period has not passed.
	Grace bool
	// Settling is true within SettleTime of taking back a guest that was Ready.
	Settling bool
	Wait     Wait
	// Expired is true if the wait for the address has passed a deadline that applies to the pod.
	Expired bool
}

// Wait is a guest's wait for its address. It is stored, so that a pod is warned only
// once, however often it hibernates or the daemon restarts meanwhile.
type Wait struct {
	// Since is zero while the address is confirmed.
	Since  time.Time `json:"since,omitzero"`
	Warned bool      `json:"warned,omitempty"`
}

// Answered reports whether a guest has said everything that its readiness rests on.
func (f Facts) Answered() bool {
	agentHeard := (f.FullOS || f.Agent.Command != "") && !f.AgentDue
	probesHeard := !f.Health.Pending || !f.FullOS && f.Agent.Command != guest.Running
	probing := func(c Container) bool { return c.Health.Pending && c.Command == guest.Running }
	return f.Address.Confirmed && agentHeard && probesHeard && !slices.ContainsFunc(f.Others, probing) && !f.NeedsIdentity && !f.StaleConfig
}

// Healthy reports whether the pod's guest runs, can be reached and passes its probes.
func (f Facts) Healthy() bool {
	runs := f.guestRuns() && !f.NoDisk && (!f.NoTap || f.VM != Running)
	commandRuns := f.Agent.Command == guest.Running || f.FullOS && f.Agent.Command == ""
	configured := !f.Rebooting && !f.AgentDue && !f.NeedsIdentity && !f.StaleConfig
	probesPass := !f.Health.Starting && !f.Health.Unready
	_, otherUnready := f.firstUnready(anyContainer)
	return runs && commandRuns && configured && probesPass && !otherUnready && !f.PastDeadline && f.Address.Confirmed && (!f.Settling || f.Answered())
}

func (f Facts) guestRuns() bool {
	return f.Owned && f.Stage == Live && (f.VM == Running || f.VM == Silent) && f.Doing != Save
}

// Forkable reports whether forks can be made of a VM now. Want and f are those of the pod that owns it.
func Forkable(want Want, f Facts) bool {
	switch {
	case want == Unknown, f.Partial, f.RollingBack:
		return false
	case f.Stage == Saved:
		return (f.VM == Absent || f.Asleep) && (f.Local || f.Pushed)
	default:
		// A guest that has just woken was healthy when it fell asleep.
		waking := f.JustWoken && (f.Doing == WakeUp || f.guestRuns()) && !f.Answered()
		return want == Run && (f.Healthy() || waking && !f.NoDisk && !f.WakeOverdue)
	}
}
