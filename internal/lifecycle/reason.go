package lifecycle

import "errors"

// Reason is a cause of failure, as events, container states and metrics name it.
type Reason string

// A retry may cure these.
const (
	ImagePull         Reason = "ErrImagePull"
	MissingConfig     Reason = "CreateContainerConfigError"
	Hypervisor        Reason = "HypervisorError"
	Network           Reason = "NetworkError"
	Storage           Reason = "StorageError"
	Registry          Reason = "RegistryError"
	SnapshotConflict  Reason = "SnapshotConflict"
	Cluster           Reason = "APIServerError"
	HostMemory        Reason = "InsufficientMemory"
	StateElsewhere    Reason = "StateOutOfReach"
	VMExited          Reason = "VMExited"
	VolumeUnavailable Reason = "VolumeUnavailable"
	VolumeInUse       Reason = "VolumeInUse"
	VolumeChanged     Reason = "VolumeChanged"
)

// These hold until someone changes something.
const (
	InvalidPod      Reason = "InvalidPod"
	NameInUse       Reason = "NameInUse"
	Incompatible    Reason = "IncompatibleSnapshot"
	StateLost       Reason = "StateLost"
	AddressDeadline Reason = "AddressDeadlineExceeded"
	// StateDiscarded ends a pod that has asked for nothing else, and is no failure.
	StateDiscarded Reason = "StateDiscarded"
)

// These say why a pod's containers were ended. The first two are a kubelet's names.
const (
	DeadlineExceeded Reason = "DeadlineExceeded"
	Evicted          Reason = "Evicted"
	Removed          Reason = "Removed"
)

// These are the reasons of a pod that is on its way, and has met no problem.
const (
	Starting        Reason = "Starting"
	AwaitingAddress Reason = "AwaitingAddress"
	Resizing        Reason = "Resizing"
	Rebooting       Reason = "Rebooting"
	RollingBack     Reason = "RollingBack"
)

// Permanent reports whether the reason makes a pod failed.
func (r Reason) Permanent() bool {
	return r == InvalidPod || r == NameInUse || r == Incompatible || r == StateLost || r == AddressDeadline || r == StateDiscarded
}

// Reasons lists every Reason.
func Reasons() (all []string) {
	for _, r := range []Reason{
		ImagePull, MissingConfig, Hypervisor, Network, Storage, Registry, SnapshotConflict, Cluster, HostMemory, StateElsewhere, VMExited,
		VolumeUnavailable, VolumeInUse, VolumeChanged, InvalidPod, NameInUse, Incompatible, StateLost, AddressDeadline,
	} {
		all = append(all, string(r))
	}
	return all
}

// Problem is the latest failure of a step.
type Problem struct {
	Step    Step
	Reason  Reason
	Message string
}

// ErrStartOver ends a step that has changed the facts on which it was chosen. It is not a failure.
var ErrStartOver = errors.New("the VM's record or Lease has changed")

// reasonedError is an error with its Reason.
type reasonedError struct {
	reason Reason
	error
}

func (e reasonedError) Unwrap() error { return e.error }

// Because gives err a reason, unless err is nil or already has one.
func Because(reason Reason, err error) error {
	if _, has := errors.AsType[reasonedError](err); err == nil || has {
		return err
	}
	return reasonedError{reason, err}
}

// ReasonOf returns the reason of err, which is empty for nil. An error that was given none comes from the node's disk.
func ReasonOf(err error) Reason {
	reasoned, _ := errors.AsType[reasonedError](Because(Storage, err))
	return reasoned.reason
}
