package guest

import (
	"slices"
	"time"
)

// Status goes from the agent to the node, after each request and each change.
type Status struct {
	Version int    `json:"version"`
	Seq     uint64 `json:"seq"`
	// BootID is random, and kept only in the guest's memory.
	BootID string `json:"bootId"`
	// ContainerStatus describes the main container. Its Problem may also be one of the whole guest.
	ContainerStatus
	// Others describes the other containers.
	Others []ContainerStatus `json:"others,omitempty"`
	// Evicted says which limit the pod has exceeded, if the agent has ended its containers for that.
	Evicted string `json:"evicted,omitempty"`

	// Supplied identifies the pod config that the guest has.
	Supplied Stamp `json:"supplied,omitzero"`
	// Unset says why the last Setup could not set the clock or reseed the random number generator.
	Unset string `json:"unset,omitempty"`
	// MachineID is the machine id of the last Identity that the guest has fully applied.
	MachineID string `json:"machineId,omitempty"`
}

// Containers returns the status of every container, beginning with the main one.
func (s Status) Containers() []ContainerStatus {
	return append([]ContainerStatus{s.ContainerStatus}, s.Others...)
}

// Container returns the status of the named container. Its Command is empty if the agent has no such container.
func (s Status) Container(name string) ContainerStatus {
	if name == Main {
		return s.ContainerStatus
	}
	if n := slices.IndexFunc(s.Others, func(c ContainerStatus) bool { return c.Name == name }); n >= 0 {
		return s.Others[n]
	}
	return ContainerStatus{Name: name}
}

// Ended reports whether every container has ended for good.
func (s Status) Ended() bool {
	return s.Command == Exited && !slices.ContainsFunc(s.Others, func(c ContainerStatus) bool { return c.Command != Exited })
}

// ContainerStatus is the state of one container.
type ContainerStatus struct {
	Name    string       `json:"name,omitempty"`
	Command CommandState `json:"command"`
	// Restarts counts the command's restarts since boot, and so numbers its runs.
	Restarts uint32 `json:"restarts,omitempty"`
	ExitCode uint8  `json:"exitCode,omitempty"`
	// Problem says why the command could not start.
	Problem string `json:"problem,omitempty"`

	// Started is when the current run began, and is zero before the first. Last describes the run that ended with ExitCode.
	Started time.Time `json:"started,omitzero"`
	Last    Exit      `json:"last,omitzero"`
	// Logged is how many bytes the command has written since boot. A change triggers a status only
	// while no Logs call is reading them.
	Logged uint64 `json:"logged,omitempty"`
	// Probed is true once a Probed call has said that the current run passed its startup probe.
	Probed bool `json:"probed,omitempty"`
	// Root says which image the container's root was made from. It is zero if that root is the disk
	// itself, and while the container has none.
	Root Origin `json:"root,omitzero"`
	// Needs is the next image that the container's config names and the guest lacks.
	Needs ImageUse `json:"needs,omitzero"`
}

// These limit the size of one container's termination message, and of all of a pod's together, as on a kubelet.
const (
	MaxMessage  = 4 << 10
	MaxMessages = 12 << 10
)

// Exit describes a run that has ended.
type Exit struct {
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
	// OutOfMemory is true if the guest's kernel killed the command for lack of memory.
	OutOfMemory bool `json:"outOfMemory,omitempty"`
	// StartError is true if the command could not be started at all.
	StartError bool   `json:"startError,omitempty"`
	Message    string `json:"message,omitempty"`
}

// CommandState is the state of a container's command.
type CommandState string

// These are a command's states. The empty one means that the agent has not answered.
const (
	Starting CommandState = "starting"
	Running  CommandState = "running"
	// BackingOff means that the command exited and will be started again.
	BackingOff CommandState = "backing-off"
	// Exited means that the command will not be started again. Once that is true of every container,
	// the disk has been synced.
	Exited CommandState = "exited"
)
