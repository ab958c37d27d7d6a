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
	Version = 4
	// OwnEnvironmentVersion is the first version in which Exec and hooks use the environment of
	// Setup.Pod.
	OwnEnvironmentVersion = 3
	// ContainersVersion is the first version that runs more than the main container, and that knows
	// Call.Container, Call.Host and claims.
	ContainersVersion = 4
)

// These limit the length of a message. A call may carry the commands, environments and volumes of a whole pod.
const (
	MaxRequest = 32 << 20
	maxStatus  = 256 << 10
	maxAnswer  = 32 << 10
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
	// MTU, unless zero, is that of the guest's NIC. It may have changed while the guest kept its lease.
	MTU int `json:"mtu,omitempty"`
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
