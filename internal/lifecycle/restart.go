package lifecycle

import (
	"strings"
	"time"

	"github.com/torpor/torpor/internal/base/backoff"
	"github.com/torpor/torpor/internal/guest"
)

const (
	// Killed is the exit code of a command whose VM ended under it.
	Killed = 137
	// HealthyRun is how long a VM must run for its RestartDelay to start over, as on a kubelet.
	HealthyRun = 10 * time.Minute
)

// RestartDelay is the back-off between boots of a VM whose hypervisor keeps ending.
var RestartDelay = backoff.Policy{First: time.Second, Max: 5 * time.Minute}

// ExitFacts describe a hypervisor that has ended by itself.
type ExitFacts struct {
	// SnapshotWhole is true if it ended before its guest had run past the snapshot that it was to restore.
	SnapshotWhole bool
	// FailedProbe is true if the node ended the VM for failing a probe.
	FailedProbe bool
	// Console is the end of a full-OS guest's console. A hypervisor exits alike whatever the guest did.
	Console string
	Policy  guest.RestartPolicy
}

// Outcome is what becomes of a VM whose hypervisor has ended.
type Outcome struct {
	// Stage is Saved if the VM is to be restored again, Cold if it is to boot again, and otherwise Finished.
	Stage    Stage
	ExitCode uint8
	// Problem is zero if the VM has ended well and for good.
	Problem Problem
}

// AfterExit applies the restart policy. The disk is always kept.
func AfterExit(want Want, f ExitFacts) Outcome {
	if f.SnapshotWhole {
		return Outcome{Stage: Saved, Problem: Problem{Restore, VMExited, "the hypervisor ended before its guest ran; the snapshot is whole"}}
	}
	var code uint8
	var message string
	var rebooted bool
	switch {
	case f.FailedProbe:
		code, message = Killed, "the VM was ended for failing its probe; its disk is kept"
	case strings.Contains(f.Console, "reboot: Power down"):
		message = "the guest powered off"
	case strings.Contains(f.Console, "reboot: Restarting system"):
		rebooted, message = true, "the guest rebooted"
	default:
		code, message = Killed, "the VM ended unexpectedly; its memory is lost and its disk is kept"
	}
	problem := Problem{Boot, VMExited, message}
	switch {
	// The policy of a leaving pod does not speak for its replacement.
	case rebooted, f.Policy.Restarts(int(code)), want.Leaving():
		return Outcome{Cold, code, problem}
	case code != 0:
		return Outcome{Finished, code, problem}
	default:
		return Outcome{Stage: Finished}
	}
}
