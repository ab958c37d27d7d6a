// Package lifecycle decides what a machine does next, and what is said of it.
//
// Both are pure functions of what is wanted and what is observed now. Nothing
// that was reported is ever an input, so no mark can outlast its cause, and
// every wish is heard in every state.
package lifecycle

import (
	"net/netip"
	"time"

	"github.com/torpor/torpor/internal/guest"
	"github.com/torpor/torpor/internal/guest/probe"
	"github.com/torpor/torpor/netwatch"
)

// Want is what a pod asks of its machine.
type Want int

const (
	// Unknown is the want until the cluster has been heard. It changes nothing.
	Unknown Want = iota
	// Run wants the guest running, or asleep while it is idle if the pod allows that.
	Run
	// Hibernate wants it hibernated.
	Hibernate
	// Keep means that the pod is going without anyone having given up its VM,
	// which is hibernated and stays here for a successor.
	Keep
	// Release means that the pod was deleted while it asked to hibernate. The VM is
	// hibernated, and leaves this node once the registry's copy has been verified.
	Release
	// Delete means that the pod was deleted on purpose.
	Delete
)

// Leaving reports whether the pod is going or gone.
func (w Want) Leaving() bool { return w >= Keep }

// Stage is what a machine's files hold. It is stored, before the action that it
// allows.
type Stage string

const (
	// None means that there is no machine yet.
	None Stage = ""
	// Blank has an identity and no disk.
	Blank Stage = "blank"
	// Cold has a disk and no memory.
	Cold Stage = "cold"
	// Live is the only stage in which a guest may run.
	Live Stage = "live"
	// Saved has a snapshot, here or in the registry, that no guest has run past.
	Saved Stage = "saved"
	// Parting has the last snapshot of a deleted pod, which is still to be pushed.
	Parting Stage = "parting"
	// Finished has ended, and its restart policy does not start it again.
	Finished Stage = "finished"
	// Discarded is being removed.
	Discarded Stage = "discarded"
)

// Presence is what the host says of the hypervisor.
type Presence int

const (
	// Unseen means that it is not known whether there is one.
	Unseen Presence = iota
	// Absent is proven.
	Absent
	// Silent exists and did not answer.
	Silent
	// Paused has a guest that Resume would let run.
	Paused
	// Running has a guest that runs.
	Running
	// Broken has a guest that can never run again.
	Broken
)

// Facts is what is known of a machine now.
type Facts struct {
	Stage Stage
	VM    Presence
	// Owned means that the machine belongs to the pod whose want is followed.
	Owned bool
	// Used means that a guest has run, so there is state to lose.
	Used bool
	// Copy means that the pod starts from another guest's memory and disk, and Archive
	// that its own are pushed when it is deleted.
	Copy, Archive bool

	// Registry means that the node has one for snapshots.
	Registry bool
	// Local and Pushed say where a Saved machine's snapshot is.
	Local, Pushed bool
	// Announced means that other nodes have been told of the pushed one.
	Announced bool
	// Aside means that another machine has taken the name.
	Aside bool
	// NoDisk and NoPort mean that someone has removed those of a Live machine.
	NoDisk, NoPort bool
	// Unsure means that the local snapshot could not be read, and may be whole.
	Unsure bool
	// Damaged means that it is there and not as it was saved, which someone may put right.
	Damaged bool
	// Sealed means that the local snapshot is as it was indexed, and Touched that
	// it has been written to since.
	Sealed, Touched bool
	// Disowned means that someone has said not to count on the registry's copy.
	Disowned bool
	// Outdated is true if the name has newer state than a Saved machine, or has been discarded.
	Outdated bool
	// Confirmed is true if the tag and every blob have been seen since the pod began to leave.
	Confirmed bool
	// Surplus is true if the node has no more use for a Saved machine whose pod is leaving.
	Surplus bool
	// VerifyDue is true if it is time to read the registry's copy of such a machine.
	VerifyDue bool

	// MaySleep means that the pod allows that, and Drowsy that its guest has been idle for long enough.
	MaySleep, Drowsy bool
	// Asleep means that a Saved machine stands for one that runs. Held means that the node
	// answers on its port, and Called that something needs the guest.
	Asleep, Held, Called bool
	// Overslept means that it has been out of reach for too long to pass for ready.
	Overslept bool
	// Roused means that it has just woken, and is taken to be as it fell asleep until it answers.
	Roused bool
	// Kept is the address that it keeps through both.
	Kept netip.Addr

	Address netwatch.Evidence
	Agent   guest.Status
	// System means that the guest boots by itself, and need have no agent.
	System bool
	Health probe.Verdict
	// AgentDue means that a system had an agent, which has not had time to answer again.
	AgentDue bool
	// Restored means that the guest has been woken since it booted.
	Restored bool
	// Unnamed means that a copy of a guest has not taken on its own identity yet.
	Unnamed bool
	// Unsupplied means that the guest's files are another pod's, or hold an expired
	// token. Missing is what the node cannot get for it.
	Unsupplied bool
	Missing    string
	// Draining means that the node is still to read the end of the command's output.
	Draining bool
	// Grace means that a guest that can be asked to end has time left to.
	Grace bool
	// Settling means that a guest that was well has just been taken back, and
	// has not had time to say so again.
	Settling bool
	Wait     Wait
	// Expired means that the wait has outlasted a deadline that applies.
	Expired bool
	// ExitCode and Cause say how a Finished machine ended, and Removed that an administrator ended it.
	ExitCode uint8
	Cause    string
	Removed  bool

	// Doing is the step under way. Its effects are not in these facts yet.
	Doing Step
	// Progress says how far a long step has come.
	Progress string
	Problem  Problem
	// Since is when the machine last stopped being as wanted.
	Since time.Time
}

// Wait is a guest's wait for its address. It is stored, so that a pod is warned
// once however often it hibernates or the daemon restarts meanwhile.
type Wait struct {
	// Since is zero while the address is confirmed.
	Since  time.Time `json:"since,omitzero"`
	Warned bool      `json:"warned,omitempty"`
}

// Problem is the latest failure of a step.
type Problem struct {
	Step    Step
	Reason  Reason
	Message string
}

// Reason is a cause of failure, in events, container states and metrics.
type Reason string

// The reasons that a retry may make good.
const (
	ImagePull        Reason = "ErrImagePull"
	MissingConfig    Reason = "CreateContainerConfigError"
	Hypervisor       Reason = "HypervisorError"
	Network          Reason = "NetworkError"
	Storage          Reason = "StorageError"
	Registry         Reason = "RegistryError"
	SnapshotConflict Reason = "SnapshotConflict"
	Cluster          Reason = "APIServerError"
	HostMemory       Reason = "InsufficientMemory"
	StateElsewhere   Reason = "StateOutOfReach"
	VMExited         Reason = "VMExited"
)

// The reasons that hold until someone changes something.
const (
	InvalidPod      Reason = "InvalidPod"
	NameInUse       Reason = "NameInUse"
	Incompatible    Reason = "IncompatibleSnapshot"
	StateLost       Reason = "StateLost"
	AddressDeadline Reason = "AddressDeadlineExceeded"
)

// Permanent reports whether the reason makes a pod failed.
func (r Reason) Permanent() bool {
	return r == InvalidPod || r == NameInUse || r == Incompatible || r == StateLost || r == AddressDeadline
}

// Reasons lists them all.
func Reasons() (all []string) {
	for _, r := range []Reason{
		ImagePull, MissingConfig, Hypervisor, Network, Storage, Registry, SnapshotConflict, Cluster, HostMemory, StateElsewhere, VMExited,
		InvalidPod, NameInUse, Incompatible, StateLost, AddressDeadline,
	} {
		all = append(all, string(r))
	}
	return all
}
