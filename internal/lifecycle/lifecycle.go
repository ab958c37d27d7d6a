// Package lifecycle holds the node's policy for a VM, as pure functions.
//
// Decide chooses the next step and Render describes the VM, both from what its pod wants and
// what is observed now. Nothing that Render says is ever an input, so no status outlasts its
// cause. The other files judge who owns a VM name, which pod is served, whether a local copy
// may be removed, and whether a VM restarts.
package lifecycle

import (
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
)

// Want is what a pod asks of its VM.
type Want int

const (
	// Unknown is the want until the node has heard from the API server. It changes nothing.
	Unknown Want = iota
	// Run wants the guest running, or asleep while it is idle if the pod allows that.
	Run
	// Hibernate wants the VM hibernated.
	Hibernate
	// Keep means that the pod is going, and no one has given up its VM. The VM is
	// hibernated, and stays on this node for a replacement pod.
	Keep
	// Release means that the pod was deleted while it asked to hibernate. The VM is
	// hibernated, and leaves this node once the registry's copy has been verified.
	Release
	// Delete means that the pod was deleted on purpose.
	Delete
)

// Leaving reports whether the pod is going or gone.
func (w Want) Leaving() bool { return w >= Keep }

// Presence is what the host says of a VM's hypervisor.
type Presence int

const (
	// Unseen means that the node has not looked for the hypervisor yet.
	Unseen Presence = iota
	// Absent means that it is proven that there is no hypervisor.
	Absent
	// Silent means that the hypervisor exists and did not answer.
	Silent
	// Paused means that the guest would run if it were resumed.
	Paused
	// Running means that the guest runs.
	Running
	// Broken means that the guest can never run again.
	Broken
)

const (
	// ResyncPeriod is how often a VM is looked at without a prompt. That makes up for
	// lost events, and lets a permanent failure clear once its cause is gone.
	ResyncPeriod = 15 * time.Second
	// SettleTime is how long a guest that was Ready may take to answer again, after a restart of
	// the daemon or a wake from sleep, before its pod stops being Ready.
	SettleTime = 15 * time.Second
	// QueryTimeout is how long a hypervisor may take to answer before it counts as Silent.
	QueryTimeout = 5 * time.Second
	// StepTimeout ends a step that waits for a hypervisor. It allows for flushing a slow disk.
	StepTimeout = 10 * time.Minute
)

// RetryDelay is the back-off between attempts at a step that fails.
var RetryDelay = backoff.Policy{First: 250 * time.Millisecond, Max: ResyncPeriod}
