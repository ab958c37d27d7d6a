// Package guest is the protocol between a node and the agent in its guests.
//
// Each side sends its whole state as one line of JSON, so a lost or torn line needs no repair: the
// next one replaces it. The byte stream can carry on across a hibernation. The agent therefore echoes
// the number of the last request, and the node ignores statuses from before its own request.
//
// Calls, such as running a program, have streams of their own, whose frames are lines on the same
// connection. They end when the node reconnects.
//
// A hibernated guest keeps the agent that it booted with. Fields may be added, but must never change
// their meaning.
package guest

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/netip"
	"time"
)

// The agent listens on whichever of these its VM has.
const (
	// PortName is the name of the agent's virtio-serial port.
	PortName = "torpor.agent"
	// VsockPort is below 1024, so no unprivileged process of the guest can take it.
	VsockPort = 747
)

const (
	// Version is the protocol version. An agent of version 2 does not support the Clock call.
	Version = 3
	// OwnEnvironmentVersion is the first version in which Exec and hooks use the environment of
	// Setup.Pod.
	OwnEnvironmentVersion = 3
)

// These limit the length of a message. A request or a call may carry a command and its environment,
// which Linux itself limits to 2 MiB.
const (
	MaxRequest = 8 << 20
	maxStatus  = 32 << 10
)

// Request goes from the node to the agent. Without Setup it only asks for a Status.
type Request struct {
	Version int    `json:"version"`
	Seq     uint64 `json:"seq"`
	Setup   *Setup `json:"setup,omitempty"`
}

// Setup is sent after every boot, wake and restart of the daemon.
type Setup struct {
	// Booted tells Follow that the agent is probably listening already. It is not sent.
	Booted bool `json:"-"`

	Time    time.Time `json:"time"`
	Entropy []byte    `json:"entropy"`
	// Pod is the UID of the pod that the guest now runs for. The agent starts programs only with that
	// pod's config.
	Pod string `json:"pod,omitempty"`
	// Address is the address reserved for the guest. A guest that holds another one gives it up and
	// asks for a new lease.
	Address netip.Addr `json:"address,omitzero"`
	// ExternalLease is true if an external DHCP server leases the address, for a limited time. The guest renews
	// its lease, or asks for a new one if the node knows of none.
	ExternalLease bool `json:"lent,omitempty"`
	// Identity is sent to a forked or cloned guest until its status reports that machine id.
	Identity Identity `json:"identity,omitzero"`
}

// Identity is what distinguishes a forked or cloned guest from its source.
type Identity struct {
	// Pod is the same as Setup.Pod, for an agent of version 2.
	Pod       string `json:"pod"`
	MAC       string `json:"mac"`
	Hostname  string `json:"hostname"`
	MachineID string `json:"machineId"`
}

// RestartPolicy says which exits are followed by another start.
type RestartPolicy string

// These are the restart policies. The empty one means Always.
const (
	Always    RestartPolicy = "Always"
	OnFailure RestartPolicy = "OnFailure"
	Never     RestartPolicy = "Never"
)

// Restarts reports whether an exit with the given code is followed by a start.
func (p RestartPolicy) Restarts(code int) bool {
	return p != Never && (p != OnFailure || code != 0)
}

// Status goes from the agent to the node, after each request and each change.
type Status struct {
	Version int    `json:"version"`
	Seq     uint64 `json:"seq"`
	// BootID is random, and kept only in the guest's memory.
	BootID  string       `json:"bootId"`
	Command CommandState `json:"command"`
	// Restarts counts the command's restarts since boot, and so numbers its runs.
	Restarts uint32 `json:"restarts,omitempty"`
	ExitCode uint8  `json:"exitCode,omitempty"`
	// Problem says why the guest or its command could not start.
	Problem string `json:"problem,omitempty"`

	// Started is when the current run began. Last describes the run that ended with ExitCode.
	Started time.Time `json:"started,omitzero"`
	Last    Exit      `json:"last,omitzero"`
	// Logged is how many bytes the command has written since boot. A change triggers a status only
	// while no Logs call is reading them.
	Logged uint64 `json:"logged,omitempty"`
	// Supplied identifies the pod config that the guest has.
	Supplied Stamp `json:"supplied,omitzero"`
	// Unset says why the last Setup could not set the clock or reseed the random number generator.
	Unset string `json:"unset,omitempty"`
	// MachineID is the machine id of the last Identity that the guest has fully applied.
	MachineID string `json:"machineId,omitempty"`
}

// MaxMessage limits the size of a command's termination message.
const MaxMessage = 4096

// Exit describes a run that has ended.
type Exit struct {
	Started time.Time `json:"started,omitzero"`
	Ended   time.Time `json:"ended,omitzero"`
	// OutOfMemory is true if the guest's kernel killed the command for lack of memory.
	OutOfMemory bool   `json:"outOfMemory,omitempty"`
	Message     string `json:"message,omitempty"`
}

// CommandState is the state of the pod's command.
type CommandState string

// These are the command's states. The empty one means that the agent has not answered.
const (
	Starting CommandState = "starting"
	Running  CommandState = "running"
	// BackingOff means that the command exited and will be started again.
	BackingOff CommandState = "backing-off"
	// Exited means that the command will not be started again, and that the disk has been synced.
	Exited CommandState = "exited"
)

// Send writes one message. The leading newline ends any torn line before it.
func Send[T Request | Status](w io.Writer, message T) error {
	line, err := json.Marshal(message)
	if err != nil {
		return err
	}
	_, err = w.Write(append(append([]byte{'\n'}, line...), '\n'))
	return err
}

// Receive returns the next complete message. It passes frames to mux, and skips lines that are torn,
// malformed or longer than limit. It calls pay, for rate limiting, with the size of everything except
// frames that mux expected. Both mux and pay may be nil.
func Receive[T Request | Status](r *bufio.Reader, limit int, mux *Mux, pay func(bytes int) error) (message T, err error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		ended := err == nil
		if !ended && !errors.Is(err, bufio.ErrBufferFull) {
			return message, err
		}
		cost := len(part)
		if len(line) <= max(limit, maxFrame) {
			line = append(line, part...)
			cost = 0
			if ended || len(line) > max(limit, maxFrame) {
				cost = len(line)
			}
		}
		if ended && mux != nil && len(line) <= maxFrame {
			if expected := mux.deliver(line[:len(line)-1]); expected {
				cost = 0
			}
		}
		if cost > 0 && pay != nil {
			if err := pay(cost); err != nil {
				return message, err
			}
		}
		if !ended {
			continue
		}
		var decoded T
		if line[0] == '{' && len(line) <= limit && json.Unmarshal(line, &decoded) == nil {
			return decoded, nil
		}
		line = line[:0]
	}
}
