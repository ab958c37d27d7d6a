// Package guest is the protocol between a node and the agent in its guests.
//
// Each side sends its whole state as one line of JSON, so a lost or torn line
// needs no repair: the next one replaces it. The stream has no sessions and
// carries on across hibernation, so the agent echoes the number of the last
// request and the node believes only statuses that postdate its own.
//
// A hibernated guest keeps the agent it booted with. Fields may be added, but
// never change meaning.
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
	// PortName is that of a virtio-serial port.
	PortName = "torpor.agent"
	// VsockPort is below 1024, so no unprivileged process of the guest can take it.
	VsockPort = 747
)

// Version is the protocol version.
const Version = 1

// The longest lines that are read. A request carries a command and its
// environment, which Linux itself limits to 2 MiB.
const (
	MaxRequest = 8 << 20
	MaxStatus  = 16 << 10
)

// Request goes from the node to the agent. Without Setup it only asks for a Status.
type Request struct {
	Version int    `json:"version"`
	Seq     uint64 `json:"seq"`
	Setup   *Setup `json:"setup,omitempty"`
}

// Setup is sent after every boot, wake and restart of the daemon.
type Setup struct {
	// Booted stays on the node. It says that the agent is likely to listen already.
	Booted bool `json:"-"`

	Time    time.Time `json:"time"`
	Entropy []byte    `json:"entropy"`
	// Address is the one reserved for the guest. A guest that holds another
	// gives it up and asks for a new lease.
	Address netip.Addr `json:"address,omitzero"`
	// Workload is used once per boot.
	Workload Workload `json:"workload"`
}

// Workload is the command that a guest exists to run.
type Workload struct {
	Hostname string   `json:"hostname"`
	Args     []string `json:"args"`
	Env      []string `json:"env,omitempty"`
	Dir      string   `json:"dir,omitempty"`
	// User is "user" or "user:group", by name or number.
	User    string        `json:"user,omitempty"`
	Restart RestartPolicy `json:"restart,omitempty"`
}

// RestartPolicy says which exits are followed by another start.
type RestartPolicy string

// The restart policies. The empty one means Always.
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
	// Restarts counts the command's restarts since boot.
	Restarts uint16 `json:"restarts,omitempty"`
	ExitCode uint8  `json:"exitCode,omitempty"`
	// Problem says why the guest or its command could not start.
	Problem string `json:"problem,omitempty"`
}

// CommandState is how far the workload has come.
type CommandState string

// The command's states. The empty one means that the agent has not answered.
const (
	Starting CommandState = "starting"
	Running  CommandState = "running"
	// BackingOff means that the command exited and will be started again.
	BackingOff CommandState = "backing-off"
	// Exited means that it will not, and that the disk has been synced.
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

// Receive returns the next whole message, passing over lines that are torn,
// malformed or longer than limit.
func Receive[T Request | Status](r *bufio.Reader, limit int) (T, error) {
	var line []byte
	for {
		part, err := r.ReadSlice('\n')
		if len(line) <= limit {
			line = append(line, part...)
		}
		if errors.Is(err, bufio.ErrBufferFull) {
			continue
		}
		var message T
		if err != nil {
			return message, err
		}
		if len(line) > 1 && len(line) <= limit && json.Unmarshal(line, &message) == nil {
			return message, nil
		}
		line = line[:0]
	}
}
